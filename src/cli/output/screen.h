// A full-screen view, which restores the terminal when it ends.
#pragma once

#include <termios.h>

#include <chrono>
#include <csignal>
#include <optional>
#include <span>
#include <string>

#include "abi/fd.h"

namespace urnic::cli {

class Screen {
 public:
  enum class Event : uint8_t { kTimeout, kRedraw, kQuit };

  struct Size {
    size_t rows;
    size_t columns;
  };

  struct Line {
    std::string text;  ///< printable ASCII
    bool is_heading = false;
  };

  /// Standard output must be a terminal. Throws abi::Error.
  Screen();
  Screen(const Screen&) = delete;
  Screen& operator=(const Screen&) = delete;
  ~Screen();

  [[nodiscard]] static Size size();
  /// Replaces what is shown with as much of `lines` as fits.
  static void draw(std::span<const Line> lines);
  /// Reads keys and signals, at least once even if the deadline has passed.
  Event wait_until(std::chrono::steady_clock::time_point deadline);

 private:
  void take_over();
  void give_back() const;
  Event handle_signal();

  std::optional<termios> original_;  ///< of standard input, if that is a terminal
  sigset_t original_mask_{};
  abi::Fd signals_;
};

}  // namespace urnic::cli
