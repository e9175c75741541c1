// Receives a daemon's capture, for `urnic capture` and `urnic run --capture`.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "abi/fd.h"

namespace urnic::cli {

struct CaptureOptions {
  std::optional<std::string> device;
  std::string file = "-";
  std::optional<std::string> filter;
  std::optional<uint32_t> count;
  std::optional<uint32_t> snap_length;
};

/// A capture that the daemon is recording, on its way to a file.
class CaptureStream {
 public:
  struct Totals {
    uint64_t frames = 0;
    uint64_t missed = 0;
  };

  /// The file is replaced only once the daemon has accepted the request.
  CaptureStream(const std::string& socket, const CaptureOptions& options);

  /// Writes the file until the daemon ends it.
  Totals copy();
  /// Asks the daemon to send its remaining frames and end the capture. Any thread may call this.
  void stop() const;
  [[nodiscard]] int fd() const { return connection_.get(); }

 private:
  std::string path_;
  abi::Fd connection_;
  abi::Fd file_;
};

/// Warns of the frames that a capture missed, if there were any.
void warn_of_missed(const CaptureStream::Totals& totals);

}  // namespace urnic::cli
