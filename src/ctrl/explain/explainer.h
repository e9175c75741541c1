// Carries incidents from the engines to the journal, on a thread that is no lcore. On the way it
// looks at the other end of each connection, if that is on a device of this daemon.
#pragma once

#include <atomic>
#include <deque>
#include <thread>

#include "config/config.h"
#include "ctrl/explain/incident_text.h"
#include "ctrl/explain/journal.h"
#include "dataplane/dataplane.h"

namespace urnic::ctrl {

class Explainer {
 public:
  Explainer(dataplane::Dataplane& dataplane, const config::Config& config);
  Explainer(const Explainer&) = delete;
  Explainer& operator=(const Explainer&) = delete;
  ~Explainer();

  Journal& journal() { return journal_; }
  /// Whether it explains no more than that many devices.
  [[nodiscard]] bool is_only_for(size_t devices) const { return sockets_.size() <= devices; }
  /// Returns once the journal has every incident so far. Not for the holder of the control lock.
  void collect();
  /// For a context that has closed, and will ask no more.
  void dismiss(const Journal::Reader& reader);

 private:
  struct Case {
    dataplane::Device* device;
    transport::Incident incident;
    Surroundings around;
    const dataplane::Device* peer_device = nullptr;
  };

  void run(const std::stop_token& stop);
  void watch_incidents(const std::function<void()>& alert);
  // These two run under the control lock.
  std::vector<Case> take_cases(std::map<std::string, uint64_t>& lost);
  void look_around(Case& item) const;
  static void look_at_fabric(dataplane::FabricControl& model, std::vector<Case>& cases);
  void find_peer_incident(Case& item) const;
  void file(const Case& item);

  dataplane::Dataplane& dataplane_;
  std::map<const dataplane::Device*, std::string> sockets_;
  Journal journal_;
  abi::Fd wake_;
  std::atomic<bool> has_incidents_ = false;
  std::mutex collecting_;
  std::deque<std::pair<const dataplane::Device*, transport::Incident>> recent_;
  std::jthread thread_;
};

}  // namespace urnic::ctrl
