// A kernel interface that stands in for a port which the kernel cannot see. It has the device's MAC
// and gets whatever is not RoCE, so that programs' TCP connections use the same addresses.
#pragma once

#include <optional>
#include <vector>

#include "abi/fd.h"
#include "config/settings.h"
#include "transport/timeouts.h"
#include "wire/packet.h"

namespace urnic::dataplane {

class Tap {
 public:
  using Time = transport::Time;

  /// Makes the interface, which goes when this does. Throws abi::Error.
  explicit Tap(const config::DeviceSettings& settings);

  [[nodiscard]] int fd() const { return file_.get(); }

  /// Gives the kernel a frame, without its VLAN tag. False if the kernel refuses it.
  bool write(const wire::Headers& headers) const;
  /// The kernel's next frame, valid until the next call. Asking is a system call, so for a short
  /// while after there was none, it does not ask again.
  std::optional<wire::Bytes> read(Time now);
  /// When read() must be called again even if the descriptor stays quiet.
  [[nodiscard]] Time next_deadline() const { return is_drained_ ? transport::kNever : next_read_; }

 private:
  abi::Fd file_;
  std::vector<uint8_t> frame_;
  Time next_read_{};
  bool is_drained_ = false;
};

}  // namespace urnic::dataplane
