#include "cli/check/check.h"

#include <fmt/format.h>

#include "cli/check/debug_info.h"
#include "cli/check/results_json.h"
#include "cli/check/summary.h"
#include "cli/launch/process/environment.h"
#include "cli/output/run_log.h"

namespace urnic::cli {

Check::Check(const CheckOptions& options, uint32_t seed)
    : options_(options),
      suppressions_(options),
      reporter_(suppressions_, options.json.has_value(), results_) {
  if (options.json) json_.emplace("--check-json", *options.json);
  if (options.timing) results_.seed = seed;
}

void Check::listen(const PrivateDirectory& directory) {
  const auto add = [this](const Sighting& sighting, uint64_t count) {
    reporting_.post([this, sighting, count] { reporter_.add(sighting, count); });
  };
  const auto ask = [this](const Sighting& sighting, const std::function<void(bool)>& answer) {
    reporting_.post([this, sighting, answer] { answer(suppressions_.match(sighting) != nullptr); });
  };
  const auto add_gap = [this](const std::string& reason) {
    reporting_.post([this, reason] { reporter_.add_gap(reason); });
  };
  const std::filesystem::path socket = directory.path() / "check.sock";
  listener_.emplace(socket, SightingSink{add, ask, add_gap});

  unload_checker();
  set_variable(abi::kCheckVariable, directory.admits_others() ? directory.share(socket) : socket);
  if (results_.seed) set_variable(abi::kCheckSeedVariable, std::to_string(*results_.seed));
  if (options_.mark_send_buffers) set_variable(abi::kCheckMarkSendsVariable, "1");
}

void Check::start() {
  forbid_debug_downloads();
  reporting_.start();
  if (listener_) listener_->start();
}

int Check::finish(int command_status) {
  if (listener_) {
    listener_->stop();
    results_.process_count = listener_->process_count();
  }
  reporting_.finish();
  print_check_summary(results_, suppressions_);
  // A program that the timing has upset may fail by itself, with no report.
  if (results_.seed && results_.process_count != 0 &&
      (results_.has_failed() || command_status != 0)) {
    announce(fmt::format("the NIC's timing came from --check=timing --seed {}", *results_.seed));
  }
  try {
    if (json_) json_->write(results_as_json(results_, suppressions_, command_status));
  } catch (const abi::Error& error) {
    complain(error.what());
    return kLauncherFailedStatus;
  }
  return results_.has_failed() ? kCheckFailedStatus : 0;
}

}  // namespace urnic::cli
