// What a thread should do about its empty polls while the machine has more runnable threads than
// cores. It makes no system call, and its clock is an argument.
//
// A thread *spins* while it makes empty polls in quick succession, and does nothing else with its
// queues. A *lap* is a poll of each CQ that the spin has visited. After each lap the thread yields.
// Where yields lose time slices it *naps* instead: it sleeps until the daemon has news for one of
// those CQs, or for kLongestNap. A thread that does other work between its polls never naps.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <span>
#include <utility>

#include "abi/doorbell.h"
#include "abi/yield_ban.h"

namespace urnic::provider {

class Spin {
 public:
  using Time = std::chrono::nanoseconds;

  enum class Step : uint8_t {
    kGoOn,
    kYield,        ///< and then call note_yield()
    kAnnounceNap,  ///< on this CQ, which is the last of lap_size()
    kNap,          ///< on the lap_size() CQs on which it was announced
  };

  /// It bounds the delay for what the daemon cannot announce, such as a socket or its own death.
  static constexpr Time kLongestNap = std::chrono::milliseconds(1);
  static constexpr size_t kMostCqsInLap = 32;

  /// `cq` is only compared with others. The clock is not read for a CQ that is new to the lap, so a
  /// program that yields by itself after each lap pays for one reading.
  Step after_empty_poll(const void* cq, abi::Contention contention, const auto& read_clock) {
    if (starts_ != 0 && add_to_lap(cq)) {
      ++untimed_polls_;
      return is_announcing_nap_ ? Step::kAnnounceNap : Step::kGoOn;
    }
    const Time now = read_clock();
    const Time gap = now - std::exchange(last_poll_, now);
    if (gap > kLongestGap + std::exchange(untimed_polls_, 0) * kUntimedPoll || starts_ == 0) {
      start_ = now;
      begin_lap(/*announces_nap=*/false);
      add_to_lap(cq);
      starts_ = std::min(starts_ + 1, kSlowLapsForYield);
      return starts_ == kSlowLapsForYield && may_yield() ? Step::kYield : Step::kGoOn;
    }
    if (++repeated_polls_ < lap_size_) return Step::kGoOn;
    repeated_polls_ = 0;
    return end_lap(contention);
  }

  /// The thread has posted work, taken a completion or armed a CQ.
  void note_progress() { starts_ = 0; }
  /// `kept_flowing(end)` is asked only after a long yield. If work went on completing until its
  /// end, the yield has lost nothing, and it was probably the lcore that had the core.
  void note_yield(Time end, const auto& kept_flowing) {
    const Time length = end - last_poll_;
    if (length < abi::YieldBan::kLongYield || !kept_flowing(end)) yield_ban_.note_yield(length);
    last_poll_ = end;
    starts_ = 1;
  }
  /// The program may be waiting for something that only its own loop can see, or be working in very
  /// small steps. So naps that run out get only half of the thread's time.
  void note_nap_ran_out() {
    naps_resume_at_ = std::max(naps_resume_at_, last_poll_ - kVainNapAllowance) + 2 * kLongestNap;
  }
  /// For a kernel that cannot wait on several futexes.
  void nap_on_one_cq_only() { most_cqs_in_nap_ = 1; }

  [[nodiscard]] Time nap_deadline() const { return last_poll_ + kLongestNap; }
  [[nodiscard]] size_t lap_size() const { return lap_size_; }
  [[nodiscard]] bool is_announcing_nap() const { return is_announcing_nap_; }

 private:
  /// A thread that takes longer between two polls has done something else meanwhile.
  static constexpr Time kLongestGap = std::chrono::microseconds(2);
  /// What is allowed on top for each poll that did not read the clock.
  static constexpr Time kUntimedPoll = std::chrono::nanoseconds(200);
  /// A few polls in a row are not yet a wait. A longer spin would keep a peer from this core.
  static constexpr Time kSpinBeforeNap = std::chrono::microseconds(1);
  /// A thread whose own yields are short tries them first, even if the lcore's are long. A core
  /// that it left idle would be given a rival, which it must then wait for.
  static constexpr Time kYieldingBeforeNap = std::chrono::microseconds(200);
  static constexpr Time kVainNapAllowance = std::chrono::milliseconds(8);
  /// A thread that polls slowly may still be waiting, as under an emulator or in an interpreter.
  static constexpr int kSlowLapsForYield = 32;

  void begin_lap(bool announces_nap) {
    is_announcing_nap_ = announces_nap;
    lap_size_ = repeated_polls_ = 0;
  }

  /// False if the lap has the CQ already, or is full.
  bool add_to_lap(const void* cq) {
    const std::span known(lap_.data(), lap_size_);
    if (lap_size_ == lap_.size() || std::ranges::find(known, cq) != known.end()) return false;
    lap_[lap_size_++] = cq;
    return true;
  }

  Step end_lap(abi::Contention contention) {
    const bool may_nap = last_poll_ >= naps_resume_at_ && lap_size_ <= most_cqs_in_nap_;
    if (is_announcing_nap_) {
      starts_ = 0;
      return may_nap ? Step::kNap : Step::kGoOn;
    }
    const Time length = last_poll_ - start_;
    const bool prefers_yield = contention == abi::Contention::kYield || length < kYieldingBeforeNap;
    if ((prefers_yield || !may_nap) && may_yield()) return Step::kYield;
    // A nap is announced in one lap and begins after the next. The program's loop has then seen
    // whatever came before the announcement, even a WRITE to its memory.
    if (may_nap && length >= kSpinBeforeNap) begin_lap(/*announces_nap=*/true);
    return Step::kGoOn;
  }

  bool may_yield() { return !yield_ban_.is_in_force(last_poll_); }

  int starts_ = 0;             ///< of spins, since the last progress, yield or nap
  int untimed_polls_ = 0;      ///< since the clock was read
  size_t repeated_polls_ = 0;  ///< in this lap, of CQs that it had already
  size_t lap_size_ = 0;
  size_t most_cqs_in_nap_ = kMostCqsInLap - 1;  ///< a full lap may have left some out
  bool is_announcing_nap_ = false;
  Time start_{};
  Time last_poll_{};
  Time naps_resume_at_{};
  abi::YieldBan yield_ban_;
  std::array<const void*, kMostCqsInLap> lap_{};
};

}  // namespace urnic::provider
