#include "provider/check/findings/findings.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/utsname.h>

#include <cstdio>

#include "abi/process_limits.h"
#include "abi/socket.h"
#include "provider/daemon/arena.h"
#include "provider/daemon/guards.h"

namespace urnic::provider::check {
namespace {

abi::Fd connect_to_launcher(const char* path) {
  const sockaddr_un address = abi::socket_address(path);
  abi::Fd socket(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  if (!socket) throw abi::limit_error("cannot create a socket");
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  if (TEMP_FAILURE_RETRY(::connect(socket.get(), generic, sizeof(address))) == 0) return socket;
  const int code = errno;
  throw abi::Error(code,
                   abi::system_error(std::string("--check cannot report to ") + path, code).what() +
                       std::string("; keep the urnic that started this program running, or "
                                   "unset URNIC_CHECK"));
}

abi::Fd make_tally_file() {
  Connection connection(abi::socket_path_from_environment());
  return make_shared_file(connection, abi::kTallyBytes);
}

/// Zeroes the padding too, which Valgrind would otherwise find in a system call.
template <typename Message>
void clear_message(Message& message, abi::CheckMessage type) {
  std::ranges::fill(abi::writable_bytes_of(message), 0);
  message.type = type;
}

template <size_t kSize>
void copy_text(std::array<char, kSize>& destination, std::string_view text) {
  text.copy(destination.data(), kSize - 1);
}

}  // namespace

Findings::Findings(const char* socket_path, Stacks& stacks, std::pmr::memory_resource* heap)
    : stacks_(stacks),
      socket_(connect_to_launcher(socket_path)),
      tally_file_(make_tally_file()),
      tally_(tally_file_.fd(), abi::kTallyBytes),
      indices_(heap),
      suppressed_(heap) {
  const Uncancellable uncancellable;
  abi::CheckHello hello;
  clear_message(hello, abi::CheckMessage::kHello);
  hello.fingerprint = abi::short_fingerprint();
  hello.pid = ::getpid();
  if (utsname machine{};
      ::secure_getenv(abi::kClusterVariable) != nullptr && ::uname(&machine) == 0)
    copy_text(hello.host, machine.nodename);
  abi::send_all(socket_.fd(), abi::bytes_of(hello), std::array{tally_file_.get()});

  std::array<char, 512> answer{};
  if (TEMP_FAILURE_RETRY(::recv(socket_.get(), answer.data(), answer.size() - 1, 0)) <= 0)
    throw abi::Error(ECONNRESET,
                     "--check cannot report, since the urnic that started it has ended");
  if (answer[0] != '\0') throw abi::Error(EPROTO, answer.data());
  send_new_modules();
}

std::pair<uint32_t, bool> Findings::index_of(const Description& finding) {
  const Key key{finding.kind, finding.when, finding.subject.qp_type, finding.places[0].stack,
                finding.identifying_places > 1 ? finding.places[1].stack : nullptr};
  if (const auto known = indices_.find(key); known != indices_.end()) return {known->second, false};
  if (indices_.size() < abi::kMaxFindings)
    return {indices_.emplace(key, indices_.size()).first->second, true};
  if (!std::exchange(is_full_, true)) send(abi::bytes_of(abi::TooManyFindings{}));
  return {abi::Finding::kNone, false};
}

void Findings::report(const Description& finding, const char* format, ...) {
  const auto [index, is_new] = index_of(finding);
  if (index == abi::Finding::kNone) return;
  // Only the holder of the checker's lock changes this count.
  std::atomic<uint64_t>& count = count_of(index);
  count.store(count.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  if (!is_new) return;
  decltype(abi::Finding::text) text{};
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text.data(), text.size(), format, arguments);
  va_end(arguments);
  send_finding(finding, index, text.data());
}

uint32_t Findings::describe(const Description& finding, const char* text) {
  const auto [index, is_new] = index_of(finding);
  if (is_new) send_finding(finding, index, text);
  return index;
}

bool Findings::would_suppress(Kind kind, ibv_qp_type qp_type, const Stack* stack) {
  const auto [known, is_new] = suppressed_.try_emplace({kind, qp_type, stack}, false);
  if (!is_new) return known->second;
  const Description question{.kind = kind,
                             .subject = {.qp_type = qp_type},
                             .places = {Place{"", stack}},
                             .when = abi::Finding::When::kNever};
  uint8_t answer = 0;
  long result = send_finding(question, abi::Finding::kNone, "") ? -EINTR : 0;
  while (result == -EINTR) result = bare_call(SYS_read, socket_.get(), &answer, sizeof(answer));
  return known->second = answer != 0;
}

bool Findings::send_finding(const Description& finding, uint32_t index, const char* text) {
  abi::Finding message;
  clear_message(message, abi::CheckMessage::kFinding);
  message.kind = finding.kind;
  message.when = finding.when;
  message.index = index;
  message.replaces = finding.replaces;
  copy_text(message.text, text);
  const Subject& subject = finding.subject;
  if (subject.context != nullptr) copy_text(message.device, subject.context->device->name);
  message.qp_number = subject.qp_number;
  message.qp_type = subject.qp_type;
  message.has_wr_id = subject.wr_id ? 1 : 0;
  message.wr_id = subject.wr_id.value_or(0);
  message.address = subject.bytes.start;
  message.length = subject.bytes.length();
  for (const Place& place : finding.places) {
    if (place.stack == nullptr) continue;
    if (&place - finding.places.data() < finding.identifying_places) ++message.identifying_stacks;
    abi::FindingStack& stack = message.stacks.at(message.stack_count++);
    copy_text(stack.title, place.title);
    stack.frame_count = place.stack->count;
    for (uint32_t i = 0; i < stack.frame_count; ++i) {
      stack.frames[i].module = place.stack->frames[i].module;
      stack.frames[i].address = place.stack->frames[i].address;
    }
  }
  send_new_modules();
  return send(abi::bytes_of(message));
}

void Findings::send_new_modules() {
  for (; modules_sent_ < stacks_.module_count(); ++modules_sent_) {
    abi::CheckModule message;
    clear_message(message, abi::CheckMessage::kModule);
    message.number = modules_sent_;
    copy_text(message.path, stacks_.module_path(modules_sent_));
    send(abi::bytes_of(message));
  }
}

bool Findings::send(std::span<const uint8_t> message) {
  const KeptErrno kept;
  long result = socket_.is_intact() ? -EINTR : -EBADF;
  while (result == -EINTR)
    result =
        bare_call(SYS_sendto, socket_.get(), message.data(), message.size(), MSG_NOSIGNAL, 0, 0);
  if (result != -EBADF || std::exchange(has_lost_socket_, true)) return result >= 0;
  constexpr std::string_view kLost =
      "urnic: --check can report nothing more, since the program has closed its descriptor\n";
  bare_call(SYS_write, STDERR_FILENO, kLost.data(), kLost.size());
  return false;
}

}  // namespace urnic::provider::check
