#include "ctrl/verbs/context_group.h"

#include <algorithm>
#include <set>

namespace urnic::ctrl {

std::vector<QueueSet*> ContextObjects::sets_on(unsigned lcore) const {
  std::vector<QueueSet*> found;
  for (const auto& set : sets) {
    if (set->lcore == lcore) found.push_back(set.get());
  }
  return found;
}

std::vector<unsigned> ContextGroup::lcores() const {
  std::set<unsigned> used;
  for (const ContextObjects* member : members) {
    for (const auto& set : member->sets) {
      if (set->lcore) used.insert(*set->lcore);
    }
  }
  return {used.begin(), used.end()};
}

void ContextGroup::for_each_set_on(unsigned lcore,
                                   const std::function<void(QueueSet&)>& visit) const {
  for (const ContextObjects* member : members) {
    for (const auto& set : member->sets) {
      if (set->lcore == lcore) visit(*set);
    }
  }
}

bool ContextGroup::has_xrc_domain(const void* identity) const {
  return std::ranges::any_of(xrc_domains_, [&](const std::weak_ptr<void>& domain) {
    return domain.lock().get() == identity;
  });
}

bool ContextGroup::is_stalled_on(unsigned lcore) const {
  bool is_stalled = std::ranges::any_of(engine(lcore).stalled_xrc_domains(),
                                        [&](const void* domain) { return has_xrc_domain(domain); });
  for_each_set_on(lcore, [&](const QueueSet& set) { is_stalled |= set.hold->is_stalled(); });
  return is_stalled;
}

bool ContextGroup::has_stalled_copy() {
  bool is_stalled = false;
  for (const unsigned lcore : lcores())
    lcore_at(lcore).call([&] { is_stalled |= is_stalled_on(lcore); });
  return is_stalled;
}

void ContextGroup::land_late_writes(const transport::ContextCheck& check) {
  for (const unsigned lcore : lcores()) {
    bool has_any = false;
    lcore_at(lcore).call([&] { has_any = engine(lcore).hasten_late_writes(check); });
    // The next pass lands them, and a call comes at the end of a pass.
    if (has_any) lcore_at(lcore).call([] {});
  }
}

void ContextGroup::call_on(unsigned lcore, const std::function<void()>& function) {
  bool is_stalled = false;
  lcore_at(lcore).call([&] {
    is_stalled = is_stalled_on(lcore);
    if (!is_stalled) function();
  });
  if (is_stalled) throw Stalled{};
}

void ContextGroup::call_exclusively(const std::function<void()>& function) {
  const std::vector<unsigned> all = lcores();
  if (all.empty()) return function();
  const std::span others = std::span(all).subspan(1);
  begin_holds(others);
  try {
    call_on(all.front(), function);
  } catch (...) {
    end_holds(others);
    throw;
  }
  end_holds(others);
}

void ContextGroup::call_apart_from_binds(const std::function<void()>& function) {
  return has_windows_ ? call_exclusively(function) : function();
}

void ContextGroup::begin_holds(std::span<const unsigned> lcores) {
  size_t held = 0;
  try {
    for (const unsigned lcore : lcores) {
      call_on(lcore, [&] {
        for_each_set_on(lcore, [&](const QueueSet& set) { set.hold->begin(engine(lcore)); });
      });
      ++held;
    }
  } catch (const Stalled&) {
    end_holds(lcores.first(held));
    throw;
  }
}

void ContextGroup::end_holds(std::span<const unsigned> lcores) {
  for (const unsigned lcore : lcores) {
    bool has_kept_frames = false;
    lcore_at(lcore).call([&] {
      for_each_set_on(lcore, [&](const QueueSet& set) { set.hold->end(engine(lcore)); });
      has_kept_frames = engine(lcore).has_kept_frames();
    });
    // The next pass delivers them, and a call comes at the end of a pass.
    if (has_kept_frames) lcore_at(lcore).call([] {});
  }
}

void ContextGroup::hold() {
  if (holds_ == 0) begin_holds(lcores());
  ++holds_;
}

void ContextGroup::release() {
  if (--holds_ == 0) end_holds(lcores());
}

unsigned ContextGroup::choose_lcore() const {
  if (only_lcore_) return *only_lcore_;
  // A port with one queue is read by a low lcore, so those lose every tie.
  const std::vector<unsigned>& loads = adapter_.device().lcores().loads();
  return loads.rend() - std::min_element(loads.rbegin(), loads.rend()) - 1;
}

void ContextGroup::place(QueueSet& set, unsigned lcore) {
  lcore_at(lcore).call([&] {
    lcore_at(lcore).watch(set.doorbells);
    if (holds_ != 0) set.hold->begin(engine(lcore));
  });
  set.lcore = lcore;
}

void ContextGroup::withdraw(QueueSet& set) {
  const std::optional<unsigned> lcore = std::exchange(set.lcore, std::nullopt);
  if (!lcore) return;
  lcore_at(*lcore).call([&] {
    lcore_at(*lcore).unwatch(set.doorbells);
    if (holds_ != 0) set.hold->end(engine(*lcore));
  });
}

void ContextGroup::count_cqs(QueueSet& set, int change) {
  set.cqs += change;
  adapter_.device().lcores().loads()[set.lcore.value()] += change;
}

/// This is the one time that an lcore waits for another. The control lock keeps it to one pair.
void ContextGroup::move(ContextObjects& member, unsigned from, unsigned to) {
  const std::vector<QueueSet*> sets = member.sets_on(from);
  if (sets.empty()) return;
  std::vector<dataplane::Doorbells*> doorbells;
  doorbells.reserve(sets.size());
  for (QueueSet* set : sets) doorbells.push_back(&set->doorbells);
  std::vector<transport::QueuePair*> qps;
  for (const auto& [handle, entry] : member.entries) {
    auto* qp = entry.find<transport::QueuePair>();
    if (qp != nullptr && entry.set->lcore == from) qps.push_back(qp);
  }
  const auto move_all = [&] {
    // This is the only step that can fail, so it comes before any other.
    lcore_at(to).take_doorbells(doorbells, lcore_at(from));
    for (QueueSet* set : sets) set->hold->move(engine(from), engine(to));
    for (transport::QueuePair* qp : qps) qp->move_to(engine(to));
  };
  call_on(from, [&] { lcore_at(to).call(move_all); });

  for (QueueSet* set : sets) {
    const int cqs = static_cast<int>(set->cqs);
    count_cqs(*set, -cqs);
    set->lcore = to;
    count_cqs(*set, cqs);
  }
}

void ContextGroup::gather(unsigned lcore) {
  for (const unsigned other : lcores()) {
    if (other == lcore) continue;
    for (ContextObjects* member : members) move(*member, other, lcore);
  }
  only_lcore_ = lcore;
}

void ContextGroup::prepare_for_windows() {
  const std::vector<unsigned> used = lcores();
  gather(used.empty() ? choose_lcore() : used.front());
  has_windows_ = true;
}

void ContextGroup::prepare_for_xrc() { gather(0); }

void ContextGroup::note_xrc_domain(const transport::XrcDomain& domain) {
  std::erase_if(xrc_domains_, [](const std::weak_ptr<void>& known) { return known.expired(); });
  if (!has_xrc_domain(domain.identity.get())) xrc_domains_.push_back(domain.identity);
}

}  // namespace urnic::ctrl
