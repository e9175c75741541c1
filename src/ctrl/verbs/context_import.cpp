// What a context shares with the others of its group: domains, regions and device memory.

#include "ctrl/verbs/context.h"

namespace urnic::ctrl {

using transport::MemoryKey;

bool Context::Entry::is_shared() const {
  if (const auto* key = std::get_if<std::shared_ptr<MemoryKey>>(&object)) {
    return (*key)->kind() < MemoryKey::Kind::kWindowType1;
  }
  return std::holds_alternative<std::shared_ptr<transport::ProtectionDomain>>(object) ||
         std::holds_alternative<std::shared_ptr<DeviceMemory>>(object);
}

Context* Context::owner_of(abi::Handle handle) {
  if (entries_.contains(handle)) return this;
  for (Context* member : *group_) {
    const auto found = member->entries_.find(handle);
    if (found != member->entries_.end() && found->second.is_shared()) return member;
  }
  return nullptr;
}

void Context::join_group_of(Context& member) {
  if (!entries_.empty()) throw abi::Error(EPROTO, "only a new context can join another");
  if (&member.adapter_ != &adapter_) {
    throw abi::Error(EINVAL, "the command descriptor is of another device");
  }
  member.check_alive();
  // One member's QP may bind a window to another's region, so all are on one lcore.
  move_to_lcore(member.lcore_);
  member.group_->push_back(this);
  group_ = member.group_;
  memory_hold_ = member.memory_hold_;
}

void Context::keep_only_shared_objects() {
  stop_serving();
  attachments_.clear();
  for (auto next = entries_.begin(); next != entries_.end();) {
    auto& [handle, entry] = *next;
    if (!entry.is_shared()) {
      release(handle, entry);
      next = entries_.erase(next);
      continue;
    }
    // No shim watches over the pages any more, so the program may put anything in their place.
    const auto* key = std::get_if<std::shared_ptr<MemoryKey>>(&entry.object);
    if (key != nullptr && (*key)->kind() == MemoryKey::Kind::kRegion) {
      (*key)->lose_all_but_lasting();
    }
    ++next;
  }
}

void Context::take_objects_of(Context& member) { entries_.merge(member.entries_); }

abi::Done Context::handle(const abi::ImportPd& command) {
  get<transport::ProtectionDomain>(command.pd);
  return {};
}

abi::QueryRegion::Reply Context::handle(const abi::QueryRegion& command) {
  if (owner_of(command.region) == nullptr) return {};
  const MemoryKey& region = *get<MemoryKey>(command.region);
  if (!entry(command.region).is_shared()) {
    throw abi::Error(EINVAL, "a handle names a window where a region is needed");
  }
  const transport::Grant& grant = region.grant();
  return {1, region.key(), grant.access, grant.length, grant.iova};
}

abi::ImportDeviceMemory::Reply Context::handle(const abi::ImportDeviceMemory& command,
                                               Descriptors& fds) {
  const DeviceMemory& memory = *get<DeviceMemory>(command.device_memory);
  fds.to_send.push_back(memory.copy_of_file());
  return {memory.bytes().size()};
}

}  // namespace urnic::ctrl
