#include "cli/check/checked_process.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <infiniband/verbs.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>

#include "cli/check/report_text.h"

namespace urnic::cli {
namespace {

using When = abi::Finding::When;

constexpr size_t kMaxModules = 4096;
/// One byte more than any message, so that a longer one has a wrong size.
constexpr size_t kMessageRoom = std::max(sizeof(abi::CheckModule), sizeof(abi::Finding)) + 1;

void require_valid(bool is_valid, const char* fault) {
  if (!is_valid) throw abi::Error(EPROTO, fmt::format("it sent {}", fault));
}

template <typename Message>
Message message_as(std::span<const uint8_t> bytes) {
  require_valid(bytes.size() == sizeof(Message), "a message of the wrong size");
  Message message{};
  std::memcpy(&message, bytes.data(), sizeof(message));
  return message;
}

template <size_t Size>
std::string padded_text(const std::array<char, Size>& text) {
  return {text.data(), ::strnlen(text.data(), Size)};
}

/// Like recv(), but never blocks. The first descriptor that came goes to `passed`.
ssize_t receive_packet(const abi::Fd& socket, std::span<uint8_t> bytes, abi::Fd& passed) {
  iovec range{bytes.data(), bytes.size()};
  // With room for exactly one descriptor, the kernel closes any others.
  alignas(cmsghdr) std::array<uint8_t, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &range,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = CMSG_LEN(sizeof(int))};
  const ssize_t size = ::recvmsg(socket.get(), &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  const cmsghdr* part = size >= 0 ? CMSG_FIRSTHDR(&header) : nullptr;
  if (part != nullptr && part->cmsg_type == SCM_RIGHTS && part->cmsg_len == CMSG_LEN(sizeof(int))) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(part), sizeof(number));
    passed = abi::Fd(number);
  }
  return size;
}

void send_answer(const abi::Fd& socket, std::string_view text) {
  ::send(socket.get(), text.data(), text.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
}

pid_t peer_pid(const abi::Fd& socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer.pid;
}

/// Reading a mapping beyond its file's end would raise SIGBUS.
bool can_hold_tally(const abi::Fd& file) {
  const int seals = ::fcntl(file.get(), F_GET_SEALS);
  return seals >= 0 && (seals & F_SEAL_SHRINK) != 0 &&
         std::cmp_greater_equal(FileVersion::of(file).size, abi::kTallyBytes);
}

const char* describe_peer_access(uint32_t access) {
  switch (access) {
    case IBV_ACCESS_REMOTE_WRITE: return ", for a WRITE";
    case IBV_ACCESS_REMOTE_READ: return ", for a READ";
    case IBV_ACCESS_REMOTE_ATOMIC: return ", for an atomic";
    default: return "";
  }
}

}  // namespace

void CheckedProcess::receive() {
  std::array<uint8_t, kMessageRoom> bytes{};
  while (!has_ended_) {
    abi::Fd passed;
    const ssize_t size = receive_packet(*socket_, bytes, passed);
    if (size < 0 && errno == EAGAIN) return;
    // A reset is reported once, ahead of the messages that the process had sent.
    if (size < 0 && (errno == EINTR || errno == ECONNRESET)) continue;
    has_ended_ = size <= 0;
    if (has_ended_) return;
    try {
      handle(std::span(bytes).first(size), passed);
    } catch (const abi::Error& error) {
      if (!is_checked()) send_answer(*socket_, error.what());
      sink_.add_gap(fmt::format("cannot check {}: {}", describe_process(name_), error.what()));
      has_ended_ = true;
    }
  }
}

void CheckedProcess::handle(std::span<const uint8_t> message, const abi::Fd& passed) {
  if (!is_checked()) {
    greet(message, passed);
    return;
  }
  const auto type = static_cast<abi::CheckMessage>(message.front());
  if (type == abi::CheckMessage::kModule) {
    add_module(message_as<abi::CheckModule>(message));
  } else if (type == abi::CheckMessage::kFinding) {
    add_finding(message_as<abi::Finding>(message));
  } else {
    require_valid(type == abi::CheckMessage::kTooManyFindings && !has_too_many_,
                  "an unexpected message");
    has_too_many_ = true;
    sink_.add_gap(fmt::format(
        "{} has more than {} different findings and places that make objects, and reports no "
        "more; fix those above, or check a smaller part of the program",
        describe_process(name_), abi::kMaxFindings));
  }
}

void CheckedProcess::greet(std::span<const uint8_t> message, const abi::Fd& tally) {
  name_.pid = peer_pid(*socket_);
  files_.emplace(name_.pid);
  require_valid(static_cast<abi::CheckMessage>(message.front()) == abi::CheckMessage::kHello,
                "no greeting");
  if (message.size() != sizeof(abi::CheckHello) ||
      message_as<abi::CheckHello>(message).fingerprint != abi::short_fingerprint()) {
    throw abi::Error(EPROTO,
                     "the shim and the `urnic` that checks it are of different versions; use the "
                     "liburnic.so that was installed with urnic " URNIC_VERSION);
  }
  const auto hello = message_as<abi::CheckHello>(message);
  name_.pid = hello.pid;
  name_.host = padded_text(hello.host);
  if (!tally) throw abi::Error(EMFILE, "its tally did not arrive; raise `ulimit -n` for urnic");
  require_valid(can_hold_tally(tally), "a tally that is too small, or is not sealed");
  tally_.emplace(tally, abi::kTallyBytes);
  send_answer(*socket_, std::string_view("\0", 1));
}

void CheckedProcess::add_module(const abi::CheckModule& module) {
  require_valid(modules_.size() < kMaxModules, "too many modules");
  require_valid(!modules_.contains(module.number), "one module's number twice");
  const std::string path = without_deleted_note(padded_text(module.path));
  modules_[module.number] = module_table_.add(path, files_ ? files_->open(path) : abi::Fd());
  if (module.number == 0) name_.program = path;
}

CallStack CheckedProcess::read_stack(const abi::FindingStack& stack) const {
  require_valid(stack.frame_count <= stack.frames.size(), "a stack with too many frames");
  CallStack result{.title = padded_text(stack.title)};
  for (const abi::CodeAddress& frame : std::span(stack.frames).first(stack.frame_count)) {
    const auto module = modules_.find(frame.module);
    const bool is_known = module != modules_.end();
    require_valid(is_known || frame.module == abi::CodeAddress::kNoModule,
                  "a frame in an unknown module");
    result.calls.push_back({is_known ? module->second : nullptr, frame.address});
  }
  result.drop_startup_calls();
  return result;
}

void CheckedProcess::add_finding(const abi::Finding& finding) {
  require_valid(
      finding.kind <= abi::FindingKind::kObjectNotDestroyed && finding.when <= When::kNever,
      "a finding of an unknown kind");
  require_valid(finding.when == When::kNever ||
                    (finding.index < abi::kMaxFindings && !findings_.contains(finding.index)),
                "a finding with a wrong index");
  require_valid(finding.stack_count <= finding.stacks.size() &&
                    finding.identifying_stacks <= finding.stack_count,
                "a finding with too many stacks");
  Sighting sighting{.details = {.kind = finding.kind,
                                .text = padded_text(finding.text),
                                .process = name_,
                                .device = padded_text(finding.device),
                                .qp_number = finding.qp_number,
                                .address = finding.address,
                                .length = finding.length}};
  for (const auto& [type, name] : kQpTypeNames) {
    if (type == finding.qp_type) sighting.details.qp_type = name;
  }
  if (finding.has_wr_id != 0) sighting.details.wr_id = finding.wr_id;
  for (const abi::FindingStack& stack : std::span(finding.stacks).first(finding.stack_count)) {
    sighting.stacks.push_back(read_stack(stack));
  }
  sighting.identifying_count =
      sighting.details.is_leak() ? finding.stack_count : finding.identifying_stacks;

  if (finding.when == When::kNever) {
    return sink_.ask_if_suppressed(sighting, [socket = socket_](bool is_suppressed) {
      send_answer(*socket, std::string(1, is_suppressed ? 1 : 0));
    });
  }
  // A finding that has been reported already stays.
  awaiting_peer_.erase(finding.replaces);
  if (finding.when == When::kNow) sink_.add(sighting, 0);
  if (finding.when == When::kOnPeerAccess) awaiting_peer_.insert(finding.index);
  findings_.emplace(finding.index, Described{std::move(sighting), finding.when});
}

const abi::FindingCount& CheckedProcess::count_of(uint32_t index) const {
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): findings come only after the tally.
  return reinterpret_cast<const abi::FindingCount*>(tally_->bytes().data())[index];
}

void CheckedProcess::look_for_peer_accesses() {
  std::vector<uint32_t> accessed;
  for (const uint32_t index : awaiting_peer_) {
    if (count_of(index).count.load(std::memory_order_acquire) != 0) accessed.push_back(index);
  }
  if (accessed.empty()) return;
  // A finding that replaces one of these may have been sent just before the access.
  receive();
  for (const uint32_t index : accessed) {
    if (awaiting_peer_.erase(index) == 0) continue;
    const abi::FindingCount& access = count_of(index);
    Described& finding = findings_.at(index);
    FindingDetails& details = finding.sighting.details;
    details.text += describe_peer_access(access.access);
    details.qp_number = access.qp_number;
    details.address = access.address;
    details.length = access.length;
    finding.when = When::kNow;
    sink_.add(finding.sighting, 0);
  }
}

void CheckedProcess::finish() {
  receive();
  look_for_peer_accesses();
  for (const auto& [index, finding] : findings_) {
    if (finding.when == When::kOnPeerAccess) continue;
    uint64_t count = count_of(index).count.load(std::memory_order_acquire);
    // The process may have been killed between describing a finding and counting it.
    if (finding.when == When::kNow) count = std::max<uint64_t>(count, 1);
    if (count != 0) sink_.add(finding.sighting, count);
  }
}

}  // namespace urnic::cli
