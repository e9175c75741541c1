// A DPDK ring between two threads. A push releases the elements and what they point to, and a pop
// acquires them.
#pragma once

#include <memory>

struct rte_ring;

namespace urnic::dataplane {

class Ring {
 public:
  /// `size` is a power of two, and one more than the ring holds. Throws abi::Error.
  Ring(unsigned size, unsigned element_bytes);

  // Both return how many elements they moved.
  unsigned push(const void* elements, unsigned count);
  unsigned pop(void* elements, unsigned most);
  /// It is read with no order, so it only decides whether to try, or to sleep behind a fence.
  [[nodiscard]] bool empty() const;

 private:
  std::unique_ptr<rte_ring, void (*)(rte_ring*)> ring_;
  unsigned element_bytes_;
};

}  // namespace urnic::dataplane
