// What the lcores do. The first owns the ports, the rules and QP1, and each owns the queue pairs of
// some device contexts, so nothing on the packet path takes a lock. Other threads reach any of it
// by handing the loop a function, which runs while every lcore is between passes.
#pragma once

#include <future>
#include <memory>
#include <span>
#include <vector>

#include "dataplane/device.h"
#include "dataplane/lcore/lcore.h"
#include "dataplane/links/switch.h"

namespace urnic::dataplane {

class Loop {
 public:
  /// Starts the lcores. All three must outlive it.
  Loop(Lcores& lcores, std::span<const std::unique_ptr<Device>> devices, Switch& built_in_switch);
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;
  ~Loop();

  /// Runs `function` on the first lcore and waits for what it returns or throws.
  template <typename Function>
  auto call(Function&& function) {
    std::packaged_task<std::invoke_result_t<Function>()> task(std::forward<Function>(function));
    auto result = task.get_future();
    submit(std::make_unique<Command>(std::move(task)));
    return result.get();
  }

  // These two are for use within a call.
  Lcores& lcores() { return lcores_; }
  /// The lcore for a new device context.
  unsigned least_busy_lcore();

 private:
  using Time = transport::Time;
  using Command = std::packaged_task<void()>;

  void submit(std::unique_ptr<Command> command);
  bool run_first_pass(Time now);
  [[nodiscard]] Time first_deadline(Time now) const;
  bool run_command(Time now);
  Lcore::Work work_of_other(unsigned index);

  Lcores& lcores_;
  std::span<const std::unique_ptr<Device>> devices_;
  Switch& switch_;
  Ring commands_;
};

}  // namespace urnic::dataplane
