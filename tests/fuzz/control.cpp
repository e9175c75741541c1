// Control messages, against a real daemon in this process. Its two devices are on the built-in
// switch, and its one file is a socket in a temporary folder. Once the connections have ended, it
// must hold nothing of theirs.
#include <sys/socket.h>

#include <csignal>
#include <filesystem>

#include "control_program.h"
#include "ctrl/daemon.h"

namespace urnic::fuzz {
namespace {

constexpr std::string_view kTwoDevices = R"(
dataplane = { poll = "never", huge_pages = "never", dma = "mapped" }
[[device]]
addresses = ["192.0.2.1/24", "2001:db8::1/64"]
administrator = "192.0.2.1"
[[device]]
addresses = ["192.0.2.2/24", "2001:db8::2/64"]
administrator = "192.0.2.1"
)";

/// A connection that speaks JSON.
class Script {
 public:
  explicit Script(const std::string& path) : socket_(abi::connect_to(path)) {}

  /// `line` is not blank.
  std::string ask(std::string line, bool is_patient = true) {
    // A connection's first byte chooses its protocol.
    line = ' ' + line + '\n';
    abi::send_all(socket_, {reinterpret_cast<const uint8_t*>(line.data()), line.size()});
    if (!is_patient) await_reply(socket_);
    std::string reply;
    while (reply.find('\n') == std::string::npos) {
      std::array<char, 4096> block;
      const ssize_t size = TEMP_FAILURE_RETRY(::read(socket_.get(), block.data(), block.size()));
      require(size > 0, "every request gets a reply");
      reply.append(block.data(), size);
    }
    require(reply.starts_with('{'), "a reply is an object");
    return reply;
  }

 private:
  abi::Fd socket_;
};

class LiveDaemon {
 public:
  LiveDaemon() : folder_(std::filesystem::temp_directory_path() / "urnic-fuzz-XXXXXX") {
    require(::mkdtemp(folder_.data()) != nullptr, "there is a temporary folder");
    std::signal(SIGPIPE, SIG_IGN);
    config::Config config = config::parse_config(kTwoDevices, "the fuzzer's configuration");
    config.socket = socket();
    daemon_.emplace(config);
    inspector_.emplace(socket());
  }

  [[nodiscard]] std::string socket() const { return folder_ + "/socket"; }
  void remove_folder() const { std::filesystem::remove_all(folder_); }

  /// Lists whatever odd objects the programs have made.
  void list(Input& input) {
    const std::string command = input.pick(
        {"qp.list", "cq.list", "mr.list", "connection.list", "flow.list", "mcast.list", "usage"});
    const std::string reply =
        inspector_->ask(R"({"device":"urnic0","command":")" + command + "\"}");
    require(reply.find(R"("ok":true)") != std::string::npos, "this is a listing: " + reply);
  }

  /// Undoes an operator's faults and rules.
  void restore() {
    for (const std::string device : {"urnic0", "urnic1"}) {
      inspector_->ask(R"({"command":"fault.clear","device":")" + device + R"("})");
      inspector_->ask(R"({"command":"flow.load","rules":[],"device":")" + device + R"("})");
    }
  }

  void check_idle() {
    const std::string devices = inspector_->ask(R"({"command":"device.list"})");
    for (const std::string member : {R"("clients":0)", R"("qps":0)"}) {
      require(devices.find(member) != devices.rfind(member), "nothing is left: " + devices);
    }
  }

 private:
  std::string folder_;
  std::optional<ctrl::Daemon> daemon_;
  std::optional<Script> inspector_;
};

/// Never destroyed, since what it uses may go first when the process exits.
LiveDaemon& the_daemon() {
  static LiveDaemon* const daemon = [] {
    auto* started = new LiveDaemon;
    std::atexit([] { the_daemon().remove_folder(); });
    return started;
  }();
  return *daemon;
}

/// Each line is a request, in which $ stands for the number of a UD QP on urnic0.
void send_json(std::string_view text) {
  Input plain({});
  Program program(the_daemon().socket(), plain, 0);
  program.open();
  const std::string qp = std::to_string(program.add_qp(IBV_QPT_UD));
  require(qp != "0", "sound commands succeed");
  std::string line;
  for (const char letter : std::string(text) + '\n') {
    if (letter != '\n') {
      line += letter == '$' ? qp : std::string(1, letter);
    } else if (line.find_first_not_of(" \t\r") != std::string::npos) {
      Script(the_daemon().socket()).ask(std::exchange(line, {}), false);
    }
  }
}

/// It passes no descriptor, so it cannot open a device and reach this process's memory.
void send_raw(wire::Bytes bytes) {
  const abi::Fd socket = abi::connect_to(the_daemon().socket());
  ::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  ::shutdown(socket.get(), SHUT_WR);
  std::array<char, 4096> unread;
  while (TEMP_FAILURE_RETRY(::read(socket.get(), unread.data(), unread.size())) > 0) {
  }
}

void run_programs(Input& input) {
  const std::string socket = the_daemon().socket();
  std::array<Program, 2> programs{{{socket, input, 0}, {socket, input, input.below(2)}}};
  programs[1].share_with(programs[0]);
  std::array<bool, 2> is_open{};
  while (!input.empty()) {
    const unsigned step = input.below(16);
    const unsigned index = step % 4 == 1 ? 1 : 0;
    if (step == 15) {
      the_daemon().list(input);
    } else if (step >= 8) {
      programs[index].call_management();
    } else {
      if (!std::exchange(is_open[index], true)) programs[index].open();
      programs[index].call_verb();
    }
  }
}

}  // namespace

void fuzz_control(Input input) {
  const bool is_json = input.text().starts_with('{');
  try {
    if (is_json) {
      send_json(input.text());
    } else if (input.text().starts_with(static_cast<char>(abi::kCommandMarker))) {
      send_raw(input.rest());
    } else {
      run_programs(input);
    }
  } catch (const OutOfPatience&) {
  }
  if (is_json) the_daemon().restore();
  the_daemon().check_idle();
}

}  // namespace urnic::fuzz
