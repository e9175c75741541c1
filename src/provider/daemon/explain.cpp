#include "provider/daemon/explain.h"

#include <sys/syscall.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

#include "abi/explanation.h"
#include "abi/socket.h"
#include "provider/daemon/connection.h"
#include "provider/daemon/guards.h"

namespace urnic::provider {
namespace {

/// Programs walk tables with these until one fails, and the C library's calls fail all the time.
constexpr std::string_view kQuietVerbs[] = {
    "query_gid", "query_gid_type", "query_gid_ex", "query_pkey", "get_pkey_index", "open",
    "close",     "read",           "write",        "ioctl",      "getifaddrs"};

std::string_view explain_setting() {
  const char* value = ::secure_getenv(abi::kExplainVariable);
  return value != nullptr ? value : "";
}

bool shows_probes() { return explain_setting() == "all"; }
bool shows_explanations() { return explain_setting() == "1" || shows_probes(); }

/// One write, so that the lines of several processes do not mix. It is no cancellation point.
void print_line(std::string_view text, bool is_wanted = shows_explanations()) {
  if (!is_wanted) return;
  const std::string line = "urnic: " + std::string(text) + '\n';
  ::syscall(SYS_write, STDERR_FILENO, line.data(), line.size());
}

/// False if the process has had its share of lines for now.
bool admit_line() {
  // A flag and no mutex, which a child could inherit locked and wait on for ever.
  static std::atomic_flag is_busy;
  static constinit abi::LineLimit limit(32, std::chrono::seconds(1));
  for (int tries = 0; is_busy.test_and_set(); ++tries) {
    if (tries == 1000) return false;
    ::sched_yield();
  }
  const bool admitted = limit.admit();
  const uint64_t withheld = admitted ? 0 : limit.take_withheld();
  static bool has_warned = false;
  const bool warns = withheld != 0 && !std::exchange(has_warned, true);
  is_busy.clear();
  if (warns) print_line("explanations now come at most once a second; see `urnic events`");
  return admitted;
}

/// For a refusal that the daemon has not seen. Not every verb has a context to tell it through.
void publish_refusal(const ibv_device* device, const std::string& line) {
  if (!admit_line()) return;
  print_line(line);
  abi::NoteRefusal note{};
  if (device != nullptr) std::memcpy(note.device.data(), device->name, note.device.size());
  line.copy(note.line.data(), note.line.size());
  Connection(abi::socket_path_from_environment()).call(note);
}

void explain_refusal(std::string_view verb, const std::exception& error, int code) {
  const auto* refusal = dynamic_cast<const DaemonRefusal*>(&error);
  if (refusal != nullptr && refusal->op > abi::Op::kLookUpFile &&
      refusal->op != abi::Op::kCloseFile) {
    verb = refusal->op <= abi::Op::kCmCommand ? "rdma_cm" : "umad";
  }
  if (abi::is_routine(code)) return;
  const bool is_probe = dynamic_cast<const Probe*>(&error) != nullptr ||
                        std::ranges::find(kQuietVerbs, verb) != std::end(kQuietVerbs);
  if (is_probe && !shows_probes()) return;
  const std::string line = abi::line_for(verb, error.what());
  if (refusal == nullptr && code == kDaemonGone) {
    static std::atomic_flag is_known;
    if (!is_known.test_and_set()) print_line(line);
  } else if (refusal == nullptr && !is_probe) {
    publish_refusal(nullptr, line);
  } else if (admit_line()) {
    // A set-up that keeps the daemon from the program's memory is explained unasked.
    const bool is_set_up = refusal != nullptr && refusal->op == abi::Op::kOpen && code == EPERM;
    print_line(line, is_set_up ? !wants_silence() : shows_explanations());
  }
}

/// An explanation that cannot be given must not change what the verb does.
template <typename Body>
void if_possible(const Body& body) noexcept {
  const KeptErrno kept;
  const Uncancellable uncancellable;
  try {
    body();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace

bool wants_silence() { return explain_setting() == "0"; }

int report(const char* verb, const std::exception& error) noexcept {
  const auto* known = dynamic_cast<const abi::Error*>(&error);
  const int code = known != nullptr ? known->code() : ENOMEM;
  if_possible([&] { explain_refusal(verb, error, code); });
  return errno = code;
}

void fetch_explanations(Connection& connection) noexcept {
  if (!shows_explanations()) return;
  if_possible([&] {
    for (abi::Explain::Reply next = connection.call(abi::Explain{}); next.line[0] != '\0';
         next = connection.call(abi::Explain{})) {
      if (admit_line()) print_line(abi::text_in(next.line));
    }
  });
}

int PostRefuser::operator()(int error, const char* format, ...) noexcept {
  if (last_format_.exchange(format) == format) return error;
  std::array<char, 256> reason{};
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(reason.data(), reason.size(), format, arguments);
  va_end(arguments);
  std::array<char, 16> number{};
  if (number_ != 0) std::snprintf(number.data(), number.size(), " %#x", number_);
  if_possible(
      [&] { publish_refusal(device_, std::string(verb_) + number.data() + ": " + reason.data()); });
  return error;
}

}  // namespace urnic::provider
