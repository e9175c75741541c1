// One context's objects, by the handles that its program knows them by. Objects hold shared
// pointers to those they depend on, so one that is in use is simply one with another owner.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_set>
#include <variant>
#include <vector>

#include "ctrl/adapter.h"
#include "ctrl/verbs/device_memory.h"
#include "ctrl/verbs/queue_set.h"
#include "dataplane/events/event_pipe.h"
#include "transport/queue_pair.h"

namespace urnic::ctrl {

/// It only holds its domain. The address itself travels in each work request.
struct AddressHandle {};

struct FlowCounters {
  std::unordered_set<steering::RuleId> rules;
  steering::Hits of_removed_rules;
  bool ever_bound = false;
};

struct Flow {
  steering::RuleId rule;
  std::shared_ptr<FlowCounters> counters;  ///< may be null
};

using IndirectionTable = std::vector<std::shared_ptr<transport::QueuePair>>;

struct ObjectEntry {
  template <typename... Types>
  using AnyOf = std::variant<std::shared_ptr<Types>...>;
  using Object =
      AnyOf<abi::Mapping, dataplane::EventPipe, transport::ProtectionDomain, transport::XrcDomain,
            transport::MemoryKey, DeviceMemory, transport::CompletionQueue, transport::ReceiveQueue,
            transport::QueuePair, AddressHandle, Flow, FlowCounters, IndirectionTable>;

  /// Null if the object is of another type.
  template <typename Type>
  [[nodiscard]] Type* find() const {
    const auto* pointer = std::get_if<std::shared_ptr<Type>>(&object);
    return pointer != nullptr ? pointer->get() : nullptr;
  }
  /// Throws EINVAL if the object is of another type.
  template <typename Type>
  [[nodiscard]] const std::shared_ptr<Type>& as() const {
    const auto* pointer = std::get_if<std::shared_ptr<Type>>(&object);
    if (pointer == nullptr) throw abi::Error(EINVAL, "a handle names the wrong kind of object");
    return *pointer;
  }
  [[nodiscard]] bool is_window() const;
  /// Whether the other contexts of the group can name it.
  [[nodiscard]] bool is_shared() const;
  /// How many other objects stand in the way of its destruction.
  [[nodiscard]] long users() const;

  Adapter::Lease lease;
  Object object;
  std::shared_ptr<void> also_holds;
  /// Where a queue is served. A CQ or an SRQ has none until a queue pair uses it.
  QueueSet* set = nullptr;
  std::optional<uint32_t> doorbell;  ///< its slot in that set's page
  bool is_in_file = false;  ///< a region of device memory, or of a file that the daemon maps
};

/// In order, so that a walk can stop and resume.
using HandleTable = std::map<abi::Handle, ObjectEntry>;

/// Names an object of the table that holds the one in `used`. Empty if none does.
std::string describe_user(const HandleTable& table, const ObjectEntry& used);

}  // namespace urnic::ctrl
