#include "cli/launch/run/run_capture.h"

#include "cli/output/run_log.h"

namespace urnic::cli {

void RunCapture::start() {
  copying_ = std::async(std::launch::async, [this] { return stream_.copy(); });
}

bool RunCapture::finish() {
  stream_.stop();
  try {
    warn_of_missed(copying_.get());
    return true;
  } catch (const abi::Error& error) {
    complain(error.what());
    return false;
  }
}

}  // namespace urnic::cli
