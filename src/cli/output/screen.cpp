#include "cli/output/screen.h"

#include <fmt/format.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "abi/error.h"

namespace urnic::cli {
namespace {

// The alternate screen with no cursor, and back.
constexpr std::string_view kEnterScreen = "\033[?1049h\033[?25l";
constexpr std::string_view kLeaveScreen = "\033[?25h\033[?1049l";

void write_to_screen(std::string_view text) {
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
}

}  // namespace

Screen::Screen() {
  sigset_t watched;
  sigemptyset(&watched);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGWINCH}) {
    sigaddset(&watched, signal);
  }
  signals_ = abi::Fd(abi::checked(::signalfd(-1, &watched, SFD_CLOEXEC), "cannot watch signals"));
  ::sigprocmask(SIG_BLOCK, &watched, &original_mask_);
  take_over();
}

Screen::~Screen() {
  give_back();
  ::sigprocmask(SIG_SETMASK, &original_mask_, nullptr);
}

void Screen::take_over() {
  if (termios modes{}; ::tcgetattr(STDIN_FILENO, &modes) == 0) {
    original_ = modes;
    modes.c_lflag &= ~(ICANON | ECHO);
    modes.c_cc[VMIN] = 1;
    modes.c_cc[VTIME] = 0;
    ::tcsetattr(STDIN_FILENO, TCSANOW, &modes);
  }
  write_to_screen(kEnterScreen);
}

void Screen::give_back() const {
  write_to_screen(kLeaveScreen);
  if (original_) ::tcsetattr(STDIN_FILENO, TCSANOW, &*original_);
}

Screen::Size Screen::size() {
  winsize window{};
  ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &window);
  // A serial line reports zeros.
  return {window.ws_row != 0 ? window.ws_row : 24U, window.ws_col != 0 ? window.ws_col : 80U};
}

void Screen::draw(std::span<const Line> lines) {
  const Size room = size();
  std::string text;
  for (size_t row = 0; row < room.rows; ++row) {
    text += fmt::format("\033[{};1H\033[K", row + 1);
    if (row >= lines.size()) continue;
    const std::string_view shown = std::string_view(lines[row].text).substr(0, room.columns);
    text += lines[row].is_heading ? fmt::format("\033[7m{:<{}}\033[m", shown, room.columns)
                                  : std::string(shown);
  }
  write_to_screen(text);
}

Screen::Event Screen::wait_until(std::chrono::steady_clock::time_point deadline) {
  using std::chrono::milliseconds, std::chrono::steady_clock;
  do {
    const auto left = std::chrono::ceil<milliseconds>(deadline - steady_clock::now());
    std::array<pollfd, 2> sources{
        {{signals_.get(), POLLIN}, {original_ ? STDIN_FILENO : -1, POLLIN}}};
    const int timeout = static_cast<int>(std::max(left, milliseconds(0)).count());
    abi::checked(TEMP_FAILURE_RETRY(::poll(sources.data(), sources.size(), timeout)),
                 "cannot wait for a key");
    if (sources[0].revents != 0) return handle_signal();
    if (sources[1].revents == 0) continue;
    std::array<char, 64> keys{};
    if (::read(STDIN_FILENO, keys.data(), keys.size()) <= 0 || std::ranges::count(keys, 'q') != 0) {
      return Event::kQuit;
    }
  } while (steady_clock::now() < deadline);
  return Event::kTimeout;
}

Screen::Event Screen::handle_signal() {
  signalfd_siginfo signal{};
  abi::checked(::read(signals_.get(), &signal, sizeof(signal)), "cannot read a signal");
  if (signal.ssi_signo == SIGTSTP) {
    give_back();
    std::raise(SIGSTOP);
    take_over();
  } else if (signal.ssi_signo != SIGWINCH) {
    return Event::kQuit;
  }
  return Event::kRedraw;
}

}  // namespace urnic::cli
