// A context's opening, and how it finds, adds and places objects.

#include "ctrl/verbs/context.h"

#include <fcntl.h>

#include "dataplane/memory/mapped_pages.h"

namespace urnic::ctrl {
namespace {

abi::DoorbellPage& doorbell_page_in(const abi::Mapping& memory) {
  if (memory.bytes().size() < sizeof(abi::DoorbellPage)) {
    throw abi::Error(EINVAL, "the doorbell memory is too small");
  }
  return *reinterpret_cast<abi::DoorbellPage*>(memory.bytes().data());
}

std::unique_ptr<QueueSet> make_set_with_new_page(uint32_t index, abi::DoorbellPage& first_page) {
  const char* const failure = "cannot make a page of doorbells";
  abi::Fd file(
      abi::checked(::memfd_create("urnic-doorbells", MFD_CLOEXEC | MFD_ALLOW_SEALING), failure));
  abi::checked(::ftruncate(file.get(), sizeof(abi::DoorbellPage)), failure);
  abi::checked(::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL),
               failure);
  auto set = std::make_unique<QueueSet>(
      index, std::make_shared<abi::Mapping>(file, sizeof(abi::DoorbellPage)), first_page);
  set->page_file = std::move(file);
  return set;
}

}  // namespace

std::shared_ptr<abi::Mapping> map_queue_memory(const abi::Fd& file) {
  constexpr uint64_t kMaxBytes = uint64_t{1} << 30;
  const uint64_t size = dataplane::dependable_size(file);
  if (size == 0 || size > kMaxBytes) {
    throw abi::Error(EINVAL, "queue memory must be a memfd of at most 1 GiB that cannot shrink");
  }
  return std::make_shared<abi::Mapping>(file, size);
}

Context::Context(Adapter& adapter, Setup setup) : adapter_(adapter), setup_(std::move(setup)) {
  objects_.sets.push_back(
      std::make_unique<QueueSet>(0, setup_.first_page, doorbell_page_in(*setup_.first_page)));
  group_->members.push_back(&objects_);
  draw_handle();
  device().listeners().push_back(events_);
}

Context::~Context() {
  std::erase(device().listeners(), events_);
  std::erase(group_->members, &objects_);
}

void Context::join(const std::shared_ptr<ContextGroup>& group) {
  if (!objects_.entries.empty() || objects_.sets.front()->lcore) {
    throw abi::Error(EPROTO, "only a new context can join another");
  }
  if (&group->adapter() != &adapter_) {
    throw abi::Error(EINVAL, "the command descriptor is of another device");
  }
  group->members.push_back(&objects_);
  std::erase(std::exchange(group_, group)->members, &objects_);
}

void Context::start_check(std::shared_ptr<transport::ContextCheck> check) {
  if (check_ || objects_.sets.front()->lcore) {
    throw abi::Error(EPROTO, "the checker starts once, before the context's first queue pair");
  }
  check_ = std::move(check);
}

const QueueSet& Context::set_with_page(uint32_t index) const {
  if (index >= objects_.sets.size()) throw abi::Error(EINVAL, "there is no such page of doorbells");
  return *objects_.sets[index];
}

HandleTable* Context::table_with(abi::Handle handle) {
  if (objects_.entries.contains(handle)) return &objects_.entries;
  for (ContextObjects* member : group_->members) {
    const auto found = member->entries.find(handle);
    if (found != member->entries.end() && found->second.is_shared()) return &member->entries;
  }
  return nullptr;
}

ObjectEntry* Context::find(abi::Handle handle) {
  HandleTable* table = table_with(handle);
  return table != nullptr ? &table->at(handle) : nullptr;
}

ObjectEntry& Context::entry(abi::Handle handle) {
  if (ObjectEntry* found = find(handle)) return *found;
  if (handle == 0) throw abi::Error(EINVAL, "an object that the call needs is missing");
  throw abi::Error(ENOENT, "an object is gone, or belongs to another context or process");
}

std::optional<unsigned> Context::lcore_of(const ObjectEntry& entry) const {
  if (entry.is_window()) return group_->only_lcore();
  return entry.set != nullptr ? entry.set->lcore : std::nullopt;
}

void Context::inspect(const ObjectEntry& entry, const std::function<void()>& function) const {
  const std::optional<unsigned> lcore = lcore_of(entry);
  return lcore ? device().lcores()[*lcore].call(function) : function();
}

abi::Created Context::add(ObjectEntry entry, uint32_t number) {
  const uint32_t doorbell =
      entry.doorbell ? abi::doorbell_id(entry.set->page_index, *entry.doorbell) : 0;
  const abi::Handle handle = next_handle_;
  objects_.entries.emplace(handle, std::move(entry));
  draw_handle();
  return {handle, number, doorbell};
}

void Context::draw_handle() {
  const auto has_it = [&](const ContextObjects* member) {
    return member->entries.contains(next_handle_);
  };
  do {
    next_handle_ = adapter_.next_handle();
  } while (next_handle_ == 0 || std::ranges::any_of(group_->members, has_it));
}

QueueSet& Context::set_on(unsigned lcore) {
  std::vector<std::unique_ptr<QueueSet>>& sets = objects_.sets;
  for (const auto& set : sets) {
    if (set->lcore == lcore) return *set;
  }
  if (sets.back()->lcore) {
    // Another lcore would only be faster, so a context that cannot have one does without.
    if (sets.size() == abi::kMaxDoorbellPages) return *sets.front();
    try {
      sets.push_back(make_set_with_new_page(sets.size(), sets.front()->doorbells.page()));
    } catch (const abi::Error&) {
      return *sets.front();
    }
  }
  group_->place(*sets.back(), lcore);
  return *sets.back();
}

QueueSet& Context::set_for(std::span<ObjectEntry* const> used) {
  QueueSet* chosen = nullptr;
  for (const ObjectEntry* queue : used) {
    if (queue->set == nullptr) continue;
    if (chosen == nullptr) chosen = queue->set;
    if (queue->set->lcore != chosen->lcore) {
      group_->move(objects_, queue->set->lcore.value(), chosen->lcore.value());
    }
  }
  return chosen != nullptr ? *chosen : set_on(group_->choose_lcore());
}

/// Runs on the set's lcore, for a CQ or an SRQ that is getting its first user.
void Context::serve_used(ObjectEntry& used, QueueSet& set) {
  used.set = &set;
  if (auto* cq = used.find<transport::CompletionQueue>()) {
    used.doorbell = set.doorbells.assign(cq);
    cq->setup().memory.ring.record().doorbell = abi::doorbell_id(set.page_index, *used.doorbell);
    group_->count_cqs(set, +1);
  }
}

/// Runs on the set's lcore.
void Context::serve_new(ObjectEntry& entry, QueueSet& set) {
  entry.set = &set;
  if (auto* srq = entry.find<transport::ReceiveQueue>()) {
    srq->set_check(check_);
    return srq->set_memory_hold(set.hold);
  }
  transport::QueuePair& qp = *entry.as<transport::QueuePair>();
  qp.set_check(check_);
  entry.doorbell = set.doorbells.assign(&qp);
  if (qp.listeners().empty()) qp.set_recipient(setup_.recipient);
  qp.listeners().push_back(next_notifier());
  qp.set_memory_hold(set.hold);
}

abi::Created Context::add_served(
    ObjectEntry entry, std::initializer_list<abi::Handle> uses,
    const std::function<ObjectEntry::Object(transport::Engine&)>& make) {
  std::vector<ObjectEntry*> used;
  for (const abi::Handle handle : uses) {
    if (handle != 0) used.push_back(&this->entry(handle));
  }
  QueueSet& set = set_for(used);
  const unsigned lcore = set.lcore.value();
  // Nothing that a stalled copy uses is changed, so this need not wait for one.
  device().lcores()[lcore].call([&] {
    for (ObjectEntry* queue : used) {
      if (queue->set == nullptr) serve_used(*queue, set);
    }
    entry.object = make(device().lane(lcore).engine());
    serve_new(entry, set);
  });
  const auto* qp = entry.find<transport::QueuePair>();
  const uint32_t number =
      qp != nullptr ? value_of(qp->number()) : entry.as<transport::ReceiveQueue>()->number();
  return add(std::move(entry), number);
}

}  // namespace urnic::ctrl
