// The ranges of one region that a checked program has freed, and the counting of peers' accesses to
// them. Marks are made inside the program's free(), so they change under a lock, and not in a call
// to each lcore. Only an access to a region that has marks takes that lock.
#pragma once

#include <map>

#include "transport/check/context_check.h"
#include "wire/psn.h"

namespace urnic::transport {

class FreedMarks {
 public:
  /// For all contexts together.
  static constexpr size_t kMaxInDaemon = size_t{1} << 20;
  /// One access is counted for no more than the first so many marks that it overlaps.
  static constexpr size_t kMaxForOneAccess = 16;

  struct Access {
    uint64_t address;  ///< as registered
    uint32_t length;
    wire::Qpn qp;
    uint32_t right;  ///< IBV_ACCESS_REMOTE_WRITE, _READ or _ATOMIC
  };

  explicit FreedMarks(std::shared_ptr<ContextCheck> check) : check_(std::move(check)) {}
  FreedMarks(const FreedMarks&) = delete;
  FreedMarks& operator=(const FreedMarks&) = delete;
  ~FreedMarks() { clear(); }

  [[nodiscard]] const std::shared_ptr<ContextCheck>& check() const { return check_; }

  /// As abi::MarkFreed. Throws abi::Error. If that is for lack of room, the range is left unmarked.
  void set(uint64_t address, uint64_t length, uint32_t finding);
  void clear();
  /// Counts the access once for each finding whose marks it overlaps. False if there is none.
  bool count(const Access& access) const;  // NOLINT(modernize-use-nodiscard)

 private:
  struct Mark {
    uint64_t start;
    uint32_t finding;
  };
  /// By the end of each mark, so that upper_bound() finds the first one that a range can overlap.
  using Marks = std::map<uint64_t, Mark>;

  // These require the lock.
  bool try_add(uint64_t end, Mark mark);
  Marks::iterator remove(Marks::iterator mark);
  void unmark(uint64_t start, uint64_t end);

  std::shared_ptr<ContextCheck> check_;
  Marks marks_;
  std::atomic<bool> is_empty_ = true;
};

}  // namespace urnic::transport
