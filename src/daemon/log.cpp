#include "daemon/log.h"

#include <spdlog/sinks/base_sink.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <atomic>
#include <mutex>

#include "abi/fd.h"

namespace urnic {
namespace {

std::atomic<int> log_write_error = 0;

/// spdlog's own sinks for open files do not notice a failed write.
class DescriptorSink final : public spdlog::sinks::base_sink<std::mutex> {
 public:
  explicit DescriptorSink(int fd) : fd_(fd) {}

 private:
  void sink_it_(const spdlog::details::log_msg& message) override {
    spdlog::memory_buf_t line;
    formatter_->format(message, line);
    if (!abi::write_text(fd_, {line.data(), line.size()})) log_write_error = errno;
  }
  void flush_() override {}

  int fd_;
};

}  // namespace

void start_logging(const std::string& level, int fd) {
  spdlog::set_default_logger(fd < 0 ? spdlog::stderr_color_mt("urnicd")
                                    : spdlog::create<DescriptorSink>("urnicd", fd));
  spdlog::set_pattern("%Y-%m-%d %T.%e %n %^%l%$: %v");
  spdlog::set_level(spdlog::level::from_str(level));
}

void check_log_is_whole() {
  if (log_write_error != 0) throw abi::system_error("the log has lost lines", log_write_error);
}

}  // namespace urnic
