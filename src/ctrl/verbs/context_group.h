// A context that a program opened, and those that were imported from it. They can name each other's
// domains, regions and device memory, so a change to a region concerns every lcore that serves any
// of them, and no other lcore.
//
// It is for the holder of the control lock.
#pragma once

#include <functional>
#include <vector>

#include "ctrl/stalled.h"
#include "ctrl/verbs/handle_table.h"

namespace urnic::ctrl {

/// What one context has.
struct ContextObjects {
  [[nodiscard]] std::vector<QueueSet*> sets_on(unsigned lcore) const;

  HandleTable entries;
  std::vector<std::unique_ptr<QueueSet>> sets;  ///< by the index of their doorbell page
};

class ContextGroup {
 public:
  explicit ContextGroup(Adapter& adapter) : adapter_(adapter) {}

  [[nodiscard]] Adapter& adapter() const { return adapter_; }

  std::vector<ContextObjects*> members;

  // Reaching the group's queues and keys. Each of these throws Stalled, without running `function`,
  // if one of the group's copies is waiting for a page.

  /// Runs `function` on that lcore, between two of its passes.
  void call_on(unsigned lcore, const std::function<void()>& function);
  /// Runs `function` while no lcore is using any of the group's keys. No lcore waits for another.
  void call_exclusively(const std::function<void()>& function);
  /// The same, but only if the group has windows, which are the only keys that an lcore changes.
  void call_apart_from_binds(const std::function<void()>& function);
  [[nodiscard]] bool has_stalled_copy();
  /// For WritesInOrder. It throws no Stalled.
  void land_late_writes(const transport::ContextCheck& check);

  /// The group's memory is held until each hold() has had its release(). hold() throws Stalled.
  void hold();
  /// Returns once the frames that were kept have been delivered.
  void release();

  // Where the group's queues are served. Those that move queues throw Stalled, and can be repeated.

  /// The lcore for queues that are tied to no others.
  [[nodiscard]] unsigned choose_lcore() const;
  /// Nothing while the group may use any number of lcores.
  [[nodiscard]] std::optional<unsigned> only_lcore() const { return only_lcore_; }
  void place(QueueSet& set, unsigned lcore);
  /// For a set that has no queues left.
  void withdraw(QueueSet& set);
  void count_cqs(QueueSet& set, int change);
  /// Moves all of the member's sets that are on one lcore, since they may share CQs.
  void move(ContextObjects& member, unsigned from, unsigned to);
  /// One QP binds a window that another then uses, so such a group has one lcore.
  void prepare_for_windows();
  /// In an XRC domain one program's QP fills another's queues, so all who have one share an lcore.
  void prepare_for_xrc();
  /// From now on a stalled copy of that domain counts as the group's own.
  void note_xrc_domain(const transport::XrcDomain& domain);

 private:
  [[nodiscard]] bool has_xrc_domain(const void* identity) const;
  [[nodiscard]] transport::Engine& engine(unsigned lcore) const {
    return adapter_.device().lane(lcore).engine();
  }
  [[nodiscard]] dataplane::Lcore& lcore_at(unsigned index) const {
    return adapter_.device().lcores()[index];
  }
  [[nodiscard]] std::vector<unsigned> lcores() const;
  void for_each_set_on(unsigned lcore, const std::function<void(QueueSet&)>& visit) const;
  /// For that lcore.
  [[nodiscard]] bool is_stalled_on(unsigned lcore) const;
  void begin_holds(std::span<const unsigned> lcores);
  void end_holds(std::span<const unsigned> lcores);
  void gather(unsigned lcore);

  Adapter& adapter_;
  unsigned holds_ = 0;
  std::optional<unsigned> only_lcore_;
  bool has_windows_ = false;
  std::vector<std::weak_ptr<void>> xrc_domains_;  ///< their identities
};

}  // namespace urnic::ctrl
