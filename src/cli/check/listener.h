// The socket that checked processes connect to, and the thread that serves them. A process waits
// for that thread, so it neither reads symbols nor prints.
#pragma once

#include <filesystem>
#include <list>
#include <thread>

#include "cli/check/checked_process.h"
#include "cli/launch/process/process.h"

namespace urnic::cli {

class CheckListener {
 public:
  /// Processes can connect from now on. The socket's directory must keep others out.
  CheckListener(const std::filesystem::path& path, SightingSink sink);
  CheckListener(const CheckListener&) = delete;
  CheckListener& operator=(const CheckListener&) = delete;
  ~CheckListener() { stop(); }

  void start();
  /// Passes on all that the processes have sent, and the counts of those that are still running.
  void stop();
  /// How many processes were checked. Call stop() first.
  [[nodiscard]] size_t process_count() const { return process_count_; }

 private:
  void serve();
  /// Handles what comes within one interval. False once it is time to stop.
  bool serve_once();
  void accept_waiting();
  void finish(CheckedProcess& process);

  SightingSink sink_;
  abi::Fd socket_;
  Pipe stop_;
  ModuleTable modules_;
  std::list<CheckedProcess> processes_;
  size_t process_count_ = 0;
  std::chrono::steady_clock::time_point next_look_;
  std::thread thread_;
};

}  // namespace urnic::cli
