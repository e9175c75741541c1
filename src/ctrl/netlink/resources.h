// A device's objects, with the attributes by which `rdma resource` shows them.
#pragma once

#include <map>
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

  Resources(Adapter& adapter, dataplane::ControlThread& control, const Viewer& viewer);

  /// How many there are of each kind.
  Attributes summary();

  Entries contexts();
  Entries pds();
  Entries regions();
  Entries cqs();
  Entries srqs();
  Entries qps();
  Entries cm_ids();

 private:
  struct Owner {
    uint64_t context;
    pid_t pid;
    abi::Handle handle;
  };
  using Handles = std::map<const void*, abi::Handle>;

  /// Calls `visit(object, owner)` under the control lock for each object of that type.
  template <typename Object, typename Visit>
  void walk(Visit visit);
  template <typename Object>
  Handles handles();
  [[nodiscard]] Attributes owned_by(pid_t pid) const;

  Adapter& adapter_;
  dataplane::ControlThread& control_;
  Viewer viewer_;
  std::map<uint64_t, pid_t> contexts_;  ///< those that the viewer may see
};

struct ResourceKind {
  const char* name;
  unsigned operation;
  uint16_t table_attribute;
  uint16_t entry_attribute;
  uint16_t id_attribute;
  Resources::Entries (Resources::*describe)();
};

/// Null unless the nldev operation lists one kind of object.
const ResourceKind* resource_kind_of(unsigned operation);

}  // namespace urnic::ctrl::netlink
