#include "cli/client/capture_stream.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/socket.h>

#include <cstring>
#include <nlohmann/json.hpp>

#include "cli/client/control_client.h"
#include "cli/output/run_log.h"
#include "wire/pcapng.h"

namespace urnic::cli {
namespace {

namespace pcapng = wire::pcapng;

/// False if nobody is reading any more.
bool write_whole(const abi::Fd& file, wire::Bytes bytes, const std::string& path) {
  while (!bytes.empty()) {
    const ssize_t written = TEMP_FAILURE_RETRY(::write(file.get(), bytes.data(), bytes.size()));
    if (written < 0 && errno == EPIPE) return false;
    if (written < 0) throw abi::system_error("cannot write the capture " + path);
    bytes = bytes.subspan(written);
  }
  return true;
}

/// Counts the whole blocks at the front of `bytes`, and returns them.
wire::Bytes tally_blocks(wire::Bytes bytes, CaptureStream::Totals& totals) {
  size_t used = 0;
  for (pcapng::BlockHeader header{}; bytes.size() - used >= sizeof(header); used += header.bytes) {
    std::memcpy(&header, &bytes[used], sizeof(header));
    if (header.bytes < sizeof(header)) throw abi::Error(EPROTO, "urnicd sent a damaged capture");
    if (header.bytes > bytes.size() - used) break;
    const wire::Bytes block = bytes.subspan(used, header.bytes);
    totals.frames += pcapng::is_frame(block) ? 1 : 0;
    totals.missed += pcapng::missed_in(block);
  }
  return bytes.first(used);
}

}  // namespace

CaptureStream::CaptureStream(const std::string& socket, const CaptureOptions& options)
    : path_(options.file) {
  Json request{{"command", "capture"}};
  if (options.device) request["device"] = *options.device;
  if (options.filter) request["filter"] = *options.filter;
  if (options.count) request["count"] = *options.count;
  if (options.snap_length) request["snap_length"] = *options.snap_length;
  connection_ = open_stream(socket, request);
  file_ =
      abi::Fd(path_ == "-" ? ::fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0)
                           : ::open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!file_) throw abi::system_error("cannot write the capture " + path_);
}

CaptureStream::Totals CaptureStream::copy() {
  Totals totals;
  std::vector<uint8_t> buffer(size_t{1} << 20);
  for (size_t filled = 0;;) {
    const ssize_t got =
        TEMP_FAILURE_RETRY(::recv(fd(), &buffer[filled], buffer.size() - filled, 0));
    if (got <= 0) return totals;
    filled += got;
    // Only whole blocks are written, so the file is sound however the daemon ends.
    const wire::Bytes whole = tally_blocks(std::span(buffer).first(filled), totals);
    if (!write_whole(file_, whole, path_)) return totals;
    filled -= whole.size();
    std::memmove(buffer.data(), buffer.data() + whole.size(), filled);
  }
}

void CaptureStream::stop() const { ::shutdown(fd(), SHUT_WR); }

void warn_of_missed(const CaptureStream::Totals& totals) {
  if (totals.missed == 0) return;
  remark(
      fmt::format("the capture missed {} frames, because they came faster than they could be "
                  "written; `urnic capture` can use --filter or --snaplen",
                  totals.missed));
}

}  // namespace urnic::cli
