// `urnic run --capture`.
#pragma once

#include <future>
#include <string>

#include "cli/client/capture_stream.h"

namespace urnic::cli {

/// Writes the capture on a thread of its own.
class RunCapture {
 public:
  RunCapture(const std::string& socket, const std::string& file)
      : stream_(socket, {.file = file}) {}
  ~RunCapture() { stream_.stop(); }

  /// Call this only after the command has been forked.
  void start();
  /// False if the file is incomplete.
  bool finish();

 private:
  CaptureStream stream_;
  std::future<CaptureStream::Totals> copying_;
};

}  // namespace urnic::cli
