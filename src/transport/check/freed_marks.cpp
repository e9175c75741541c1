#include "transport/check/freed_marks.h"

#include <fmt/format.h>

#include <algorithm>

#include "abi/check_commands.h"
#include "abi/error.h"

namespace urnic::transport {
namespace {

std::atomic<size_t> marks_in_daemon = 0;

}  // namespace

bool FreedMarks::try_add(uint64_t end, Mark mark) {
  if (check_->mark_count_ == abi::MarkFreed::kMaxMarks || marks_in_daemon >= kMaxInDaemon) {
    return false;
  }
  marks_.emplace(end, mark);
  ++check_->mark_count_;
  ++marks_in_daemon;
  is_empty_ = false;
  return true;
}

FreedMarks::Marks::iterator FreedMarks::remove(Marks::iterator mark) {
  --check_->mark_count_;
  --marks_in_daemon;
  return marks_.erase(mark);
}

/// A mark that would be split when there is no room for another loses its lower part too.
void FreedMarks::unmark(uint64_t start, uint64_t end) {
  auto next = marks_.upper_bound(start);
  if (next == marks_.end()) return;
  const Mark first = next->second;
  while (next != marks_.end() && next->first <= end) next = remove(next);
  if (next != marks_.end()) next->second.start = std::max(next->second.start, end);
  if (first.start < start) try_add(start, first);
}

void FreedMarks::set(uint64_t address, uint64_t length, uint32_t finding) {
  if (finding >= abi::kMaxFindings && finding != abi::Finding::kNone) {
    throw abi::Error(EINVAL, fmt::format("finding {} is not in the tally", finding));
  }
  if (length > UINT64_MAX - address) {
    throw abi::Error(EINVAL, "a freed range runs past the end of the address space");
  }
  if (length == 0) return;
  const std::scoped_lock lock(check_->marks_mutex_);
  unmark(address, address + length);
  const bool fits = finding == abi::Finding::kNone || try_add(address + length, {address, finding});
  is_empty_ = marks_.empty();
  if (fits) return;
  throw abi::Error(ENOSPC, fmt::format("a context can have {} freed ranges, and the daemon {}",
                                       abi::MarkFreed::kMaxMarks, kMaxInDaemon));
}

void FreedMarks::clear() {
  // They are freed after the lock is given up.
  Marks removed;
  const std::scoped_lock lock(check_->marks_mutex_);
  check_->mark_count_ -= marks_.size();
  marks_in_daemon -= marks_.size();
  removed.swap(marks_);
  is_empty_ = true;
}

bool FreedMarks::count(const Access& access) const {
  if (is_empty_) return false;
  const std::scoped_lock lock(check_->marks_mutex_);
  const uint64_t end = access.address + access.length;
  const auto first = marks_.upper_bound(access.address);
  size_t seen = 0;
  for (auto next = first; next != marks_.end() && next->second.start < end; ++next) {
    if (seen++ == kMaxForOneAccess) break;
    const uint32_t finding = next->second.finding;
    if (std::any_of(first, next,
                    [&](const auto& mark) { return mark.second.finding == finding; })) {
      continue;
    }
    abi::FindingCount& tally = reinterpret_cast<abi::FindingCount*>(check_->tally_.start)[finding];
    if (tally.count.load(std::memory_order_relaxed) == 0) {
      const uint64_t start = std::max(next->second.start, access.address);
      tally.address = start;
      tally.length = std::min(next->first, end) - start;
      tally.qp_number = value_of(access.qp);
      tally.access = access.right;
    }
    // Release: whoever sees the count also sees the first access.
    tally.count.fetch_add(1, std::memory_order_release);
  }
  return seen != 0;
}

}  // namespace urnic::transport
