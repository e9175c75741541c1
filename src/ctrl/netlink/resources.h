// A device's objects, with the attributes by which `rdma resource` shows them.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "ctrl/netlink/message.h"
#include "ctrl/verbs/context.h"

namespace urnic::ctrl::netlink {

/// Who asks. An operator sees every object and its keys, and anyone else their own objects.
struct Viewer {
  Client client;
  bool shares_pid_namespace;
};

/// For a connection's thread. It looks at the objects in slices, between which the lcores run.
class Resources {
 public:
  /// By the id that netlink gives each object.
  using Entries = std::map<uint32_t, Attributes>;

  /// With `wanted`, a list has at most the object with that id.
  Resources(Adapter& adapter, dataplane::ControlThread& control, const Viewer& viewer,
            std::optional<uint32_t> wanted = std::nullopt);

  /// How many there are of each kind.
  Attributes summary();

  Entries contexts();
  Entries pds();
  Entries regions();
  Entries cqs();
  Entries srqs();
  Entries qps();
  Entries cm_ids();

  // The lengths of those lists. Counting describes nothing, and calls no lcore.
  size_t count_contexts() { return contexts_.size(); }
  template <typename Object>
  size_t count_objects();
  size_t count_cm_ids();

 private:
  struct Owner {
    uint64_t context;
    pid_t pid;
    abi::Handle handle;
  };
  using Handles = std::map<const void*, abi::Handle>;

  /// Calls `take_slice(place)` under the control lock until it returns true.
  void in_slices(const auto& take_slice);
  /// Calls `visit(object, place)` for each object of that type. It calls no lcore, so `visit` may
  /// read only what was fixed when the object was made.
  template <typename Object>
  void scan(const auto& visit);
  /// Calls `visit(object, owner)` for each object of that type, where its state may be read.
  template <typename Object>
  void walk(const auto& visit);
  /// The same, but only for those that belong in the list.
  template <typename Object>
  void walk_listed(const auto& visit);
  /// Calls `visit(summary, id)` for each rdma_cm id that belongs in the list.
  void walk_listed_cm_ids(const auto& visit);
  template <typename Object>
  Handles handles();
  [[nodiscard]] Attributes owned_by(pid_t pid) const;

  Adapter& adapter_;
  dataplane::ControlThread& control_;
  Viewer viewer_;
  std::optional<uint32_t> wanted_;
  std::map<uint64_t, pid_t> contexts_;  ///< those that the viewer may see
};

struct ResourceKind {
  const char* name;
  unsigned operation;
  uint16_t table_attribute;
  uint16_t entry_attribute;
  uint16_t id_attribute;
  Resources::Entries (Resources::*describe)();
  size_t (Resources::*count)();
};

/// Null unless the nldev operation lists one kind of object.
const ResourceKind* resource_kind_of(unsigned operation);

}  // namespace urnic::ctrl::netlink
