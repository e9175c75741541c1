// The failures that an operator can order of a device. It is for the holder of the control lock.
#pragma once

#include <array>
#include <functional>
#include <string_view>

#include "dataplane/device.h"

namespace urnic::ctrl {

class InjectedFailures {
 public:
  enum class Verb : uint8_t { kRegisterRegion, kCreateQp };
  static constexpr std::array<std::string_view, 2> kVerbNames{"reg_mr", "create_qp"};

  explicit InjectedFailures(dataplane::Device& device) : device_(device) {}

  /// Throws ENOENT if there is no such QP, EINVAL if it is in RESET or ERR, and Stalled.
  void force_error(wire::Qpn number);
  /// For the next successful completion of that QP, or of any. Throws ENOENT.
  void force_status(ibv_wc_status status, std::optional<wire::Qpn> number);
  /// The `nth` call from now on will fail, once.
  void fail_call(Verb verb, uint32_t nth) { orders_[static_cast<size_t>(verb)] = {nth, nth}; }
  /// Makes the contexts that are open refuse all but cleaning up, and tells their programs.
  void begin_fatal_error();
  /// Stops every QP of those contexts. Throws Stalled while some are left.
  void finish_fatal_error();
  /// The observer is called at the end of each fatal error.
  void observe_fatal(std::function<void()> observer) { fatal_observer_ = std::move(observer); }
  /// Withdraws the faults that have not yet struck.
  void clear();

  /// Throws ENOMEM if this is the call that must fail.
  void count_call(Verb verb);
  [[nodiscard]] uint64_t fatal_errors() const { return fatal_errors_; }
  /// Throws EIO if there has been a fatal error since fatal_errors() was `then`.
  void check_alive(uint64_t then) const;

 private:
  struct Order {
    uint32_t nth = 0;
    uint32_t calls_left = 0;
  };

  [[noreturn]] void refuse_unknown(wire::Qpn number) const;

  dataplane::Device& device_;
  std::array<Order, kVerbNames.size()> orders_{};
  uint64_t fatal_errors_ = 0;
  std::vector<wire::Qpn> qps_to_stop_;  ///< by the fatal error in progress
  std::function<void()> fatal_observer_;
};

}  // namespace urnic::ctrl
