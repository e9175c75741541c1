// `urnic capture`: records frames as pcapng.
#include <fmt/format.h>
#include <unistd.h>

#include <csignal>
#include <nlohmann/json.hpp>

#include "cli/client/capture_stream.h"
#include "cli/client/control_client.h"
#include "cli/commands/commands.h"

namespace urnic::cli {
namespace {

void record_capture(const QueryOptions& query, const CaptureOptions& options) {
  if (options.file == "-" && (query.json || ::isatty(STDOUT_FILENO) != 0)) {
    throw abi::Error(EINVAL,
                     "a capture is binary; name a file with -w, or pipe it to `wireshark -k -i -`");
  }
  std::signal(SIGPIPE, SIG_IGN);
  static CaptureStream stream(query.socket, options);
  // A second signal ends the program, in case the reader is stuck.
  struct sigaction action{};
  action.sa_handler = [](int /*signal*/) { stream.stop(); };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) ::sigaction(signal, &action, nullptr);
  fmt::print(stderr, "capturing on {}\n", options.device.value_or("every device"));

  const CaptureStream::Totals totals = stream.copy();
  if (query.json) {
    fmt::print("{}\n", Json{{"frames", totals.frames}, {"missed", totals.missed}}.dump(2));
  } else {
    fmt::print(stderr, "{} frames captured\n", totals.frames);
    warn_of_missed(totals);
  }
}

}  // namespace

void add_capture_commands(CommandLine& line) {
  auto& options = line.make_options<CaptureOptions>();
  CLI::App& app =
      line.add_query("capture", "Record frames as pcapng, with the reason for each drop",
                     [&options](const QueryOptions& query) { record_capture(query, options); });
  app.add_option("DEVICE", options.device,
                 "Only this device's, or a switch's or port's such as leaf0:spine0");
  app.add_option("-w,--write", options.file, "Where to write (default: standard output)")
      ->type_name("FILE");
  app.add_option("-f,--filter", options.filter,
                 "Only frames with these fields, such as 'bth.dqp=0x11'")
      ->type_name("RULE");
  app.add_option("-c,--count", options.count, "Stop after this many frames")->type_name("N");
  app.add_option("-s,--snaplen", options.snap_length, "Keep only the start of each frame")
      ->type_name("BYTES");
  app.footer("It runs until it is interrupted. To watch live: urnic capture | wireshark -k -i -");
}

}  // namespace urnic::cli
