// The capture command, after whose reply the connection carries a pcapng file.

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <poll.h>

#include "abi/socket.h"
#include "ctrl/json/commands.h"
#include "ctrl/json/fabric_names.h"
#include "steering/language/language.h"
#include "wire/pcapng.h"

namespace urnic::ctrl {
namespace {

using dataplane::Recorder;
using transport::Counter;
namespace pcapng = wire::pcapng;

/// A note has only a device's counters, so for a port each stands for the port's nearest.
std::string_view name_of_drop(Counter drop, bool is_at_port) {
  if (is_at_port && drop == Counter::kDropTxOverflow) return "drop_buffer_full";
  if (is_at_port && drop == Counter::kDropPortDown) return "drop_link_down";
  if (is_at_port && drop == Counter::kDropNoNeighbour) return "drop_no_route";
  return name_of(drop);
}

std::string comment_on(const Recorder::Note& note, bool is_at_port) {
  std::vector<std::string> parts;
  for (size_t index = 0; index < transport::kCounterNames.size(); ++index) {
    const auto counter = static_cast<Counter>(index);
    if ((note.impairments & info_of(counter).mark) != 0) parts.emplace_back(name_of(counter));
  }
  if (note.drop) parts.push_back(fmt::format("dropped: {}", name_of_drop(*note.drop, is_at_port)));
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

/// A device or a port of the fabric. Its functions are for the holder of the control lock.
struct CaptureSource {
  std::string name;
  std::function<size_t()> captures;
  std::function<void(Recorder&, uint8_t interface)> attach;
  std::function<uint64_t(Recorder&)> detach;
};

std::vector<CaptureSource> choose_capture_sources(const Request& request) {
  using dataplane::Device;
  using dataplane::FabricControl;
  std::vector<CaptureSource> sources;
  if (const auto ports = ports_in_place_of_device(request)) {
    FabricControl* model = &request.fabric();
    for (const fabric::PortId port : *ports) {
      sources.push_back({model->layout().ports()[port].name,
                         std::bind_front(&FabricControl::capture_count, model, port),
                         std::bind_front(&FabricControl::attach_capture, model, port),
                         std::bind_front(&FabricControl::detach_capture, model, port)});
    }
    return sources;
  }
  for (const Adapter* adapter : request.chosen_adapters()) {
    Device* device = &adapter->device();
    sources.push_back({device->settings().name, std::bind_front(&Device::capture_count, device),
                       std::bind_front(&Device::attach_capture, device),
                       std::bind_front(&Device::detach_capture, device)});
  }
  return sources;
}

/// It records from when it is made.
class Capture {
 public:
  explicit Capture(const Request& request)
      : control_(request.control),
        recorder_(read_capture_setup(request), count_lcores(request)),
        left_(request.has("count") ? request.number("count") : UINT64_MAX),
        is_of_ports_(ports_in_place_of_device(request).has_value()) {
    const std::vector<CaptureSource> sources = choose_capture_sources(request);
    pcapng::add_section(file_, "urnic " URNIC_VERSION);
    for (const CaptureSource& source : sources) {
      pcapng::add_interface(file_, source.name, recorder_.setup().snap_length);
    }
    control_.call([&] { attach(sources); });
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
  void attach(const std::vector<CaptureSource>& sources) {
    for (const CaptureSource& source : sources) {
      if (source.captures() < dataplane::Captures::kMaxAtOnce) continue;
      throw abi::Error(EBUSY, fmt::format("{} already has {} captures; stop one", source.name,
                                          dataplane::Captures::kMaxAtOnce));
    }
    sources_ = sources;
    for (size_t index = 0; index < sources.size(); ++index) sources[index].attach(recorder_, index);
  }

  std::vector<uint64_t> detach() {
    std::vector<uint64_t> missed;
    control_.call([&] {
      for (const CaptureSource& source : std::exchange(sources_, {})) {
        missed.push_back(source.detach(recorder_));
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
                                    comment_on(note, is_of_ports_)});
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
  bool is_of_ports_;
  std::vector<CaptureSource> sources_;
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
