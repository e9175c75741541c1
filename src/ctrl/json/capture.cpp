// The capture command, after whose reply the connection carries a pcapng file.

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <poll.h>

#include "abi/socket.h"
#include "ctrl/json/commands.h"
#include "steering/language/language.h"
#include "wire/pcapng.h"

namespace urnic::ctrl {
namespace {

using dataplane::Recorder;
using transport::Counter;
namespace pcapng = wire::pcapng;

std::string comment_on(const Recorder::Note& note) {
  std::vector<std::string> parts;
  for (size_t index = 0; index < transport::kCounterNames.size(); ++index) {
    const auto counter = static_cast<Counter>(index);
    if ((note.impairments & info_of(counter).mark) != 0) parts.emplace_back(name_of(counter));
  }
  if (note.drop) parts.push_back(fmt::format("dropped: {}", name_of(*note.drop)));
  return fmt::to_string(fmt::join(parts, ", "));
}

Recorder::Setup read_capture_setup(const Request& request) {
  constexpr uint32_t kShortestSnap = 14;
  Recorder::Setup setup{.snap_length = UINT16_MAX, .skips_echoes = !request.has("device")};
  if (request.has("filter")) {
    setup.filter = steering::parse_rule(request.text("filter"), steering::ActionsAre::kOptional);
  }
  if (setup.filter.is_fault() || setup.filter.kind != steering::Kind::kNormal) {
    throw abi::Error(EINVAL, "a capture's filter takes only fields and `egress`");
  }
  if (request.has("snap_length")) setup.snap_length = request.number("snap_length");
  abi::check_range("snap_length", setup.snap_length, kShortestSnap, UINT16_MAX);
  return setup;
}

unsigned count_lcores(const Request& request) {
  return request.adapters.empty() ? 1 : request.adapters.front()->device().lcores().size();
}

/// It records from when it is made.
class Capture {
 public:
  explicit Capture(const Request& request)
      : control_(request.control),
        recorder_(read_capture_setup(request), count_lcores(request)),
        left_(request.has("count") ? request.number("count") : UINT64_MAX) {
    std::vector<dataplane::Device*> devices;
    for (const Adapter* adapter : request.chosen_adapters()) devices.push_back(&adapter->device());
    pcapng::add_section(file_, "urnic " URNIC_VERSION);
    for (const dataplane::Device* device : devices) {
      pcapng::add_interface(file_, device->settings().name, recorder_.setup().snap_length);
    }
    control_.call([&] { attach(devices); });
  }
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture() { detach(); }

  /// Until it has its count, or the client ends its half of the connection.
  void stream(const abi::Fd& socket) {
    constexpr int kRestMs = 2;
    pollfd hang_up{.fd = socket.get(), .events = POLLRDHUP};
    while (left_ != 0 && ::poll(&hang_up, 1, send_some(socket) ? 0 : kRestMs) <= 0) {
    }
    const std::vector<uint64_t> missed = detach();
    while (left_ != 0 && send_some(socket)) {
    }
    const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
    for (size_t index = 0; index < missed.size(); ++index) {
      pcapng::add_missed(file_, index, now.count(), missed[index]);
    }
    send_file(socket);
  }

 private:
  void attach(const std::vector<dataplane::Device*>& devices) {
    for (dataplane::Device* device : devices) {
      if (device->capture_count() < dataplane::Captures::kMaxAtOnce) continue;
      throw abi::Error(EBUSY,
                       fmt::format("{} already has {} captures; stop one", device->settings().name,
                                   dataplane::Captures::kMaxAtOnce));
    }
    devices_ = devices;
    for (size_t index = 0; index < devices.size(); ++index)
      devices[index]->attach_capture(recorder_, index);
  }

  std::vector<uint64_t> detach() {
    std::vector<uint64_t> missed;
    control_.call([&] {
      for (dataplane::Device* device : std::exchange(devices_, {})) {
        missed.push_back(device->detach_capture(recorder_));
      }
    });
    return missed;
  }

  bool send_some(const abi::Fd& socket) {
    const bool any =
        recorder_.take([&](const Recorder::Note& note, uint64_t nanoseconds, wire::Bytes frame) {
          if (left_ == 0) return;
          --left_;
          pcapng::add_frame(file_, {note.interface, nanoseconds, frame, note.length, note.is_sent,
                                    comment_on(note)});
        });
    send_file(socket);
    return any;
  }

  void send_file(const abi::Fd& socket) {
    abi::send_all(socket, {reinterpret_cast<const uint8_t*>(file_.data()), file_.size()});
    file_.clear();
  }

  dataplane::ControlThread& control_;
  Recorder recorder_;
  uint64_t left_;
  std::vector<dataplane::Device*> devices_;
  std::string file_;
};

Json start_capture(const Request& request) {
  *request.after_reply = [capture = std::make_shared<Capture>(request)](const abi::Fd& socket) {
    capture->stream(socket);
  };
  return Json::object();
}

}  // namespace

std::span<const JsonCommand> capture_commands() {
  static constexpr JsonCommand kRows[] = {
      {"capture", start_capture, Caller::kOperator},
  };
  return kRows;
}

}  // namespace urnic::ctrl
