// A ring from every lcore to every other. Each has one writer and one reader, so no lcore ever
// waits for another. What an lcore sends in a pass crosses together, at the end of that pass.
#pragma once

#include <array>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "dataplane/dpdk/mempool.h"
#include "dataplane/dpdk/ring.h"
#include "dataplane/lcore/lcore.h"

namespace urnic::dataplane {

template <typename Element>
class Mesh {
  static_assert(std::is_trivially_copyable_v<Element> && sizeof(Element) % 4 == 0);

 public:
  /// One lcore's end. As a task, it sends what has been queued, so it comes after the tasks that
  /// queue.
  class alignas(abi::kBlockBytes) End final : public Task {
   public:
    End(Mesh& mesh, unsigned lcore) : mesh_(mesh), lcore_(lcore), queued_(mesh.lcores_.size()) {}

    void send(unsigned to, const Element& element) {
      queued_[to].push_back(element);
      has_queued_ = true;
    }
    /// How many elements for that lcore are not yet in its ring.
    [[nodiscard]] size_t queued(unsigned to) const { return queued_[to].size(); }
    /// Whether a ring was full at the end of the last pass.
    [[nodiscard]] bool is_backed_up() const { return is_backed_up_; }

    /// Calls `visit(element)` for up to a burst from each other lcore. False if none had any.
    template <typename Visit>
    bool receive(const Visit& visit) {
      bool any = false;
      for (unsigned from = 0; from < queued_.size(); ++from) {
        if (from == lcore_) continue;
        std::array<Element, kBurst> elements;
        const unsigned count = mesh_.ring(from, lcore_).pop(elements.data(), kBurst);
        for (const Element& element : std::span(elements).first(count)) visit(element);
        any |= count != 0;
      }
      return any;
    }
    [[nodiscard]] bool has_arrivals() const {
      for (unsigned from = 0; from < queued_.size(); ++from) {
        if (from != lcore_ && !mesh_.ring(from, lcore_).empty()) return true;
      }
      return false;
    }

    bool poll(Time /*now*/) override {
      if (!has_queued_) return false;
      bool any = false;
      has_queued_ = false;
      for (unsigned to = 0; to < queued_.size(); ++to) {
        std::vector<Element>& queue = queued_[to];
        if (queue.empty()) continue;
        const unsigned sent = mesh_.ring(lcore_, to).push(queue.data(), queue.size());
        queue.erase(queue.begin(), queue.begin() + sent);
        has_queued_ |= !queue.empty();
        any |= sent != 0;
        if (sent != 0) mesh_.lcores_[to].wake();
      }
      is_backed_up_ = has_queued_;
      return any;
    }
    [[nodiscard]] Time next_deadline(Time now) const override {
      return has_queued_ ? now + kFullQueueRetry : transport::kNever;
    }

   private:
    Mesh& mesh_;
    unsigned lcore_;
    std::vector<std::vector<Element>> queued_;  ///< by destination
    bool has_queued_ = false;
    bool is_backed_up_ = false;
  };

  /// `ring_size` is a power of two. Throws abi::Error.
  Mesh(Lcores& lcores, unsigned ring_size) : lcores_(lcores) {
    for (unsigned from = 0; from < lcores.size(); ++from) {
      for (unsigned to = 0; to < lcores.size(); ++to) {
        std::optional<Ring>& ring = rings_.emplace_back();
        if (from != to) ring.emplace(ring_size, sizeof(Element));
      }
      ends_.emplace_back(*this, from);
    }
  }

  /// What the rings take of DPDK's memory.
  static size_t bytes_for(unsigned lcores, unsigned ring_size) {
    constexpr size_t kRingHeaderBytes = 1024;
    return size_t{lcores} * (lcores - 1) * (kRingHeaderBytes + ring_size * sizeof(Element));
  }

  End& end(unsigned lcore) { return ends_[lcore]; }

 private:
  Ring& ring(unsigned from, unsigned to) { return *rings_[from * lcores_.size() + to]; }

  Lcores& lcores_;
  std::vector<std::optional<Ring>> rings_;
  std::deque<End> ends_;
};

}  // namespace urnic::dataplane
