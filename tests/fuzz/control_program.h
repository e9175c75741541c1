// A program that speaks the shim's protocol. Each of its commands is sound until the input damages
// it.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "abi/doorbell.h"
#include "abi/import_commands.h"
#include "abi/management_commands.h"
#include "abi/memory_commands.h"
#include "abi/socket.h"
#include "fuzzer.h"

namespace urnic::fuzz {

/// The address of the device that has this index.
inline wire::IpAddress device_address(unsigned index, bool ipv6) {
  return address((ipv6 ? "2001:db8::" : "192.0.2.") + std::to_string(index + 1));
}

/// Thrown when the daemon waits for a neighbour, which takes it seconds.
struct OutOfPatience {};

/// Throws OutOfPatience unless the socket becomes readable soon.
void await_reply(const abi::Fd& socket);

class Program {
 public:
  Program(const std::string& socket_path, Input& input, unsigned device);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  /// Waits until the daemon has ended the session.
  ~Program();

  /// Lets open() import the other's context. The other must outlive this.
  void share_with(Program& peer) { peer_ = &peer; }
  /// Opens the device, and makes what every queue needs.
  void open();
  /// Returns the QP's number.
  uint32_t add_qp(ibv_qp_type type);
  void call_verb();
  void call_management();

 private:
  static constexpr size_t kSegmentBytes = size_t{256} << 10;
  /// A place for each queue, until they run out and queues overlap.
  static constexpr size_t kQueueBytes = size_t{8} << 10;

  struct Shared {
    explicit Shared(size_t bytes);

    abi::Fd file;
    abi::Mapping mapping;
  };

  /// Most commands are left sound, since a deep state takes many.
  bool is_clumsy() { return input_.below(4) == 1; }
  /// Only the front of a long command is damaged.
  template <typename Command>
  std::optional<typename Command::Reply> call(Command command, std::span<const int> fds = {}) {
    auto* bytes = reinterpret_cast<uint8_t*>(&command);
    if (is_clumsy()) input_.damage({bytes, std::min<size_t>(sizeof(command), 256)});
    return call_as_is(command, fds);
  }
  template <typename Command>
  std::optional<typename Command::Reply> call_as_is(const Command& command,
                                                    std::span<const int> fds = {}) {
    typename Command::Reply reply;
    if (!exchange(Command::kOp, abi::bytes_of(command), fds, abi::writable_bytes_of(reply)))
      return std::nullopt;
    if constexpr (std::is_same_v<decltype(reply), abi::Created>)
      made_[Command::kOp].push_back(reply);
    return reply;
  }
  /// False if the command is refused.
  bool exchange(abi::Op op, wire::Bytes command, std::span<const int> fds,
                wire::MutableBytes reply);
  /// One of the objects that this command has made, by default the newest. Zeros if there is none.
  abi::Created any(abi::Op maker);
  abi::Handle handle(abi::Op maker) { return any(maker).handle; }

  // control_verbs.cpp
  abi::Placement place();
  ibv_ah_attr make_path();
  ibv_gid make_group();
  abi::ExtentList make_extents();
  void register_region(abi::Handle replaces);
  void set_extents();
  void connect_qp(abi::Handle qp, ibv_qp_type type);
  void call_steering_verb();
  void call_checker();
  void post_garbage();

  // control_management.cpp
  template <typename Command>
  std::optional<abi::CmCommand::Reply> call_cm(uint32_t code, Command command);
  uint32_t add_cm_id();
  uint32_t any_cm_id();
  void listen();
  void connect();
  void take_cm_event();
  void call_self();
  void advance_cm_id();
  void send_mad();
  void send_netlink_request();
  void match_address();

  Input& input_;
  unsigned device_;
  abi::Fd socket_;
  Shared doorbells_{sizeof(abi::DoorbellPage)};
  Shared segment_{kSegmentBytes};
  abi::Fd wake_;
  abi::Fd command_fd_;
  Program* peer_ = nullptr;
  size_t places_ = 0;
  std::map<abi::Op, std::vector<abi::Created>> made_;
  std::vector<uint32_t> cm_ids_;
};

}  // namespace urnic::fuzz
