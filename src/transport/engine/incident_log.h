// The incidents that an engine has recorded and that no one has yet taken to put into words.
#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "transport/diagnostics/incident.h"

namespace urnic::transport {

class IncidentLog {
 public:
  /// Beyond this many, incidents are only counted, so that recording one never allocates.
  static constexpr size_t kCapacity = 256;

  IncidentLog() { incidents_.reserve(kCapacity); }

  /// Has `alert` called for each incident that is kept.
  void watch(std::function<void()> alert) { alert_ = std::move(alert); }

  void record(const Incident& incident) {
    if (incidents_.size() == kCapacity) {
      ++lost_;
      return;
    }
    incidents_.push_back(incident);
    if (alert_) alert_();
  }

  /// Appends the incidents to `taken`, and returns how many more there was no room for.
  uint64_t take(std::vector<Incident>& taken) {
    taken.insert(taken.end(), incidents_.begin(), incidents_.end());
    incidents_.clear();
    return std::exchange(lost_, 0);
  }

 private:
  std::function<void()> alert_;
  std::vector<Incident> incidents_;
  uint64_t lost_ = 0;
};

}  // namespace urnic::transport
