// A device as the control plane sees it: what it reports, and what its programs share.
// All but the names, the GUID, the netdev and the speed is for the holder of the control lock.
#pragma once

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "abi/commands.h"
#include "abi/fd.h"
#include "ctrl/injected_failures.h"
#include "ctrl/link_speed.h"
#include "ctrl/stalled.h"
#include "dataplane/device.h"
#include "dataplane/fabric/fabric_control.h"
#include "transport/queues/receive_queue.h"

namespace urnic::ctrl {

class CmHost;
class Context;
class Explainer;

enum class Resource : uint8_t {
  kContext,
  kSegment,
  kChannel,
  kPd,
  kXrcd,
  kRegion,
  kWindow,
  kDeviceMemory,
  kCq,
  kSrq,
  kQp,
  kAh,
  kFlow,
  kCounters,
  kIndirectionTable,
  kCount,
};

class Adapter {
 public:
  /// A share of one of the device's limits, given back when it goes.
  using Lease = std::shared_ptr<void>;

  /// The operator's join of a group, with a QP or without.
  using JoinKey = std::pair<std::array<uint8_t, 16>, std::optional<wire::Qpn>>;
  struct Join {
    mad::Hold membership;
    bool send_only = false;
    std::optional<mad::McMemberRecord> record;  ///< once it has succeeded
  };

  Adapter(dataplane::Device& device, Explainer& explainer, dataplane::FabricControl* fabric)
      : device_(device), explainer_(explainer), fabric_(fabric) {}

  [[nodiscard]] dataplane::Device& device() const { return device_; }
  [[nodiscard]] dataplane::Qp1& qp1() const { return device_.qp1(); }
  /// For use outside the control lock.
  [[nodiscard]] Explainer& explainer() const { return explainer_; }
  /// The daemon's fabric, whether or not this device is on it. Null if there is none.
  [[nodiscard]] dataplane::FabricControl* fabric() const { return fabric_; }
  /// True for a NIC of the fabric, and for a device in a VXLAN segment over one.
  [[nodiscard]] bool keeps_fabric_time() const { return device_.link().modelled_trust.has_value(); }
  /// Nothing unless the device is a NIC of the fabric.
  [[nodiscard]] std::optional<fabric::NodeId> fabric_node() const;
  InjectedFailures& failures() { return failures_; }
  std::map<JoinKey, Join>& operator_joins() { return operator_joins_; }
  /// Where its rdma_cm ids are. Null while it has no socket.
  [[nodiscard]] const CmHost* cm_host() const { return cm_host_; }
  void set_cm_host(const CmHost* host) { cm_host_ = host; }
  /// Those that are open, by a number that is never used again.
  [[nodiscard]] const std::map<uint64_t, Context*>& contexts() const { return contexts_; }
  /// Lists the context for as long as the result is held.
  [[nodiscard]] Lease enlist(Context& context) {
    const auto place = contexts_.emplace(++last_context_, &context).first;
    return {nullptr, [this, place](void*) { contexts_.erase(place); }};
  }
  /// What operators, explanations and the log call it.
  [[nodiscard]] const std::string& name() const { return device_.settings().name; }
  /// What the programs on its socket call it.
  [[nodiscard]] const std::string& verbs_name() const {
    return device_.settings().name_for_programs();
  }
  /// In network order.
  [[nodiscard]] uint64_t guid() const;
  /// The kernel interface that sysfs and netlink name for its GIDs.
  [[nodiscard]] std::string netdev() const;

  [[nodiscard]] LinkSpeed link_speed() const;
  [[nodiscard]] ibv_device_attr_ex describe_device() const;
  [[nodiscard]] abi::QueryPort::Reply describe_port() const;

  /// Handles run on from one context to the next, so that one is not taken for another's.
  abi::Handle next_handle() { return ++last_handle_; }

  /// Throws ENOMEM at the limit.
  Lease reserve(Resource resource, uint64_t amount = 1);
  [[nodiscard]] uint64_t in_use(Resource resource) const {
    return in_use_[static_cast<size_t>(resource)];
  }
  /// How many have ever been reserved.
  [[nodiscard]] uint64_t ever_used(Resource resource) const {
    return ever_used_[static_cast<size_t>(resource)];
  }
  /// How often programs have had it from ibv_get_device_list. For any thread.
  std::atomic<uint64_t>& listings() { return listings_; }

  using FileId = std::pair<dev_t, ino_t>;
  /// The domain that `file` names, or a new private one if there is no file. A new domain takes the
  /// file.
  std::shared_ptr<transport::XrcDomain> open_xrc_domain(abi::Fd& file, FileId id, int open_flags);

  /// Calls `function(steering::FlowTable&)`. Throws Stalled while another thread has the rules.
  template <typename Function>
  auto with_flows(const Function& function) {
    const std::unique_lock lock(device_.flows_mutex(), std::try_to_lock);
    if (!lock) throw Stalled{};
    return function(device_.flows());
  }

 private:
  dataplane::Device& device_;
  Explainer& explainer_;
  dataplane::FabricControl* fabric_;
  InjectedFailures failures_{device_};
  abi::Handle last_handle_ = 0;
  const CmHost* cm_host_ = nullptr;
  uint64_t last_context_ = 0;
  std::map<uint64_t, Context*> contexts_;
  std::array<uint64_t, static_cast<size_t>(Resource::kCount)> in_use_{};
  std::array<uint64_t, static_cast<size_t>(Resource::kCount)> ever_used_{};
  std::atomic<uint64_t> listings_ = 0;
  std::map<FileId, std::weak_ptr<void>> xrc_domains_;
  std::map<JoinKey, Join> operator_joins_;
};

using Adapters = std::vector<std::shared_ptr<Adapter>>;

/// Throws ENODEV, naming the devices that there are.
Adapter& find_adapter(const Adapters& adapters, std::string_view name);
/// The same for a name that a program gives.
Adapter& find_adapter_by_verbs_name(const Adapters& adapters, std::string_view name);

}  // namespace urnic::ctrl
