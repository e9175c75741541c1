#include "dataplane/dpdk/ring.h"

#include <rte_errno.h>
#include <rte_ring.h>

#include "dataplane/dpdk/eal.h"
#include "dataplane/dpdk/race_notes.h"

// DPDK 24.11's rte_ring_elem.h declares these without C linkage, so that its own names do not link.
namespace unmangled {
extern "C" {
rte_ring* rte_ring_create_elem(const char* name, unsigned element_bytes, unsigned count, int socket,
                               unsigned flags);
ssize_t rte_ring_get_memsize_elem(unsigned element_bytes, unsigned count);
}
}  // namespace unmangled

namespace urnic::dataplane {

Ring::Ring(unsigned size, unsigned element_bytes)
    : ring_(unmangled::rte_ring_create_elem(fresh_dpdk_name("ring").c_str(), element_bytes, size,
                                            SOCKET_ID_ANY, RING_F_SP_ENQ | RING_F_SC_DEQ),
            rte_ring_free),
      element_bytes_(element_bytes) {
  if (!ring_) throw dpdk_error("cannot allocate a ring", rte_errno);
  // Its counts are read as volatiles. What its elements point to is still watched.
  note_ordered_elsewhere(ring_.get(), unmangled::rte_ring_get_memsize_elem(element_bytes, size));
}

unsigned Ring::push(const void* elements, unsigned count) {
  return rte_ring_sp_enqueue_burst_elem(ring_.get(), elements, element_bytes_, count, nullptr);
}

unsigned Ring::pop(void* elements, unsigned most) {
  return rte_ring_sc_dequeue_burst_elem(ring_.get(), elements, element_bytes_, most, nullptr);
}

bool Ring::empty() const { return rte_ring_empty(ring_.get()) != 0; }

}  // namespace urnic::dataplane
