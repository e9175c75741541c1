#include "provider/explain/process_lines.h"

#include <sys/syscall.h>
#include <sys/utsname.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>

#include "abi/causes.h"
#include "abi/socket.h"
#include "provider/daemon/connection.h"
#include "provider/daemon/fork.h"
#include "provider/daemon/guards.h"

namespace urnic::provider {
namespace {

using abi::Ruling;
using abi::Verbosity;
using abi::Weight;

struct ProcessLines : ForkGeneration {
  std::mutex mutex;
  abi::CauseTally printed;
  abi::WithheldLines withheld;
};

/// A forked child gets a new object, since the mutex of its parent's may be locked.
ProcessLines& lines_of_process() {
  static constinit std::atomic<ProcessLines*> current = nullptr;
  ProcessLines* known = current;
  if (known != nullptr && !known->is_inherited()) return *known;
  auto fresh = std::make_unique<ProcessLines>();
  return current.compare_exchange_strong(known, fresh.get()) ? *fresh.release() : *known;
}

template <typename Body>
auto with_process_lines(const Body& body) {
  const SignalsHeld signals;
  ProcessLines& lines = lines_of_process();
  const std::scoped_lock lock(lines.mutex);
  return body(lines);
}

/// Such as "host1: " in a cluster, whose hosts share one standard error. It is empty if `text`
/// starts with the name of one of the host's devices.
std::string host_prefix(std::string_view text) {
  utsname machine{};
  if (::secure_getenv("URNIC_HOSTS") == nullptr || ::uname(&machine) != 0) return "";
  const std::string host = machine.nodename;
  return text.starts_with(host + ": ") || text.starts_with(host + '_') ? "" : host + ": ";
}

/// One write, so that the lines of several processes do not mix. It is no cancellation point.
void print_line(std::string_view text) {
  const std::string line = "urnic: " + host_prefix(text) + std::string(text) + '\n';
  ::syscall(SYS_write, STDERR_FILENO, line.data(), line.size());
}

/// Uses a new connection: not every verb has a context, and the program may have closed the
/// context's descriptor.
Ruling ask_for_ruling(const Explanation& explanation) {
  abi::NoteRefusal note{.verbosity = explanation.verbosity,
                        .weight = explanation.weight,
                        .is_known = static_cast<uint8_t>(explanation.is_known)};
  if (explanation.device != nullptr) {
    std::memcpy(note.device.data(), explanation.device->name, note.device.size());
  }
  explanation.line.copy(note.line.data(), note.line.size());
  try {
    return Connection(abi::socket_path_from_environment()).call(note).ruling;
  } catch (const abi::Error&) {
    return Ruling::kNone;
  }
}

void print_closing_lines(int status, void* /*unused*/) {
  if_possible([&] {
    const auto [counts, withheld] = with_process_lines([](const ProcessLines& lines) {
      return std::pair(lines.printed.counts(), lines.withheld.lines());
    });
    for (const std::string& line : counts) print_line(line);
    if (status == 0 || verbosity() != Verbosity::kEachCauseOnce) return;
    for (const std::string& line : withheld) {
      const Explanation again{.line = line, .weight = Weight::kRecalled, .is_known = true};
      if (ask_for_ruling(again) != Ruling::kWithhold) print_line(abi::recalled(line));
    }
  });
}

void watch_exit() {
  static constinit std::atomic_flag is_watched;
  if (!is_watched.test_and_set()) ::on_exit(print_closing_lines, nullptr);
}

bool is_withheld(const Explanation& explanation) {
  return explanation.weight == Weight::kMinor && explanation.verbosity != Verbosity::kEverything;
}

/// Returns whether the line's cause differs from those of the last few withheld lines.
bool withhold_line(std::string_view line) {
  watch_exit();
  return with_process_lines([&](ProcessLines& lines) { return lines.withheld.add(line); });
}

}  // namespace

abi::Verbosity verbosity() {
  const char* value = ::secure_getenv(abi::kExplainVariable);
  const std::string_view setting = value != nullptr ? value : "";
  if (setting == "0") return Verbosity::kNothing;
  if (setting == "1") return Verbosity::kEachCauseOnce;
  return setting == "all" ? Verbosity::kEverything : Verbosity::kUnset;
}

void publish_explanation(const Explanation& explanation) {
  if (explanation.is_known && explanation.verbosity == Verbosity::kNothing) return;
  if (!is_withheld(explanation)) return follow_ruling(explanation, ask_for_ruling(explanation));
  // A program may probe for every connection, which must not cost it a call to the daemon each
  // time.
  if (withhold_line(explanation.line)) ask_for_ruling(explanation);
}

void follow_ruling(const Explanation& explanation, Ruling ruling) {
  if (is_withheld(explanation)) {
    withhold_line(explanation.line);
    return;
  }
  bool prints = ruling == Ruling::kPrint;
  if (ruling == Ruling::kNone && explanation.verbosity == Verbosity::kEachCauseOnce) {
    watch_exit();
    prints = with_process_lines(
        [&](ProcessLines& lines) { return lines.printed.add(explanation.line); });
  } else if (ruling == Ruling::kNone) {
    prints = explanation.verbosity == Verbosity::kEverything;
  }
  if (prints) print_line(explanation.line);
}

}  // namespace urnic::provider
