// One program's opening of a device: the objects that it has made there, and which lcores serve
// them.
//
// Queue pairs that share a CQ or an SRQ are served by one lcore, so that each queue has one writer.
// A queue pair whose CQs are not yet in use goes to the lcore with the least load. If one joins
// queues that are on two lcores, the context's queues on one of those move to the other. pairing.h
// may move them once more, as they are first connected.
//
// It is for the holder of the control lock. A call that fails throws abi::Error, or Stalled, and
// changes nothing that the program can see. The commands themselves are in commands/.
#pragma once

#include <sys/socket.h>

#include "ctrl/socket/access.h"
#include "ctrl/verbs/context_group.h"
#include "ctrl/verbs/descriptors.h"
#include "dataplane/memory/client_memory.h"

namespace urnic::ctrl {

/// Maps a program's file only if no access to it can fault or wait on the program.
std::shared_ptr<abi::Mapping> map_queue_memory(const abi::Fd& file);

class Context {
 public:
  struct Setup {
    Client client;
    transport::Recipient recipient;
    dataplane::ClientMemory memory;
    std::shared_ptr<abi::Mapping> first_page;  ///< of doorbells
  };

  Context(Adapter& adapter, Setup setup);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  /// Its objects must have been closed, or it must have none.
  ~Context();

  [[nodiscard]] Adapter& adapter() const { return adapter_; }
  [[nodiscard]] dataplane::Device& device() const { return adapter_.device(); }
  [[nodiscard]] const Client& client() const { return setup_.client; }
  [[nodiscard]] const dataplane::ClientMemory& memory() const { return setup_.memory; }
  [[nodiscard]] const std::shared_ptr<ContextGroup>& group() const { return group_; }
  ContextObjects& objects() { return objects_; }
  [[nodiscard]] dataplane::EventPipe& events() const { return *events_; }
  /// Throws EINVAL if there is no such page.
  [[nodiscard]] const QueueSet& set_with_page(uint32_t index) const;
  [[nodiscard]] uint64_t fatal_errors_at_opening() const { return fatal_errors_at_opening_; }
  /// Throws EIO if the device has had a fatal error since it was opened.
  void check_alive() const { adapter_.failures().check_alive(fatal_errors_at_opening_); }

  /// Whether the region is of this context's program, and was registered through this context.
  [[nodiscard]] bool has_registered(const transport::MemoryKey& region) const {
    return region.grant().space == memory().ordinary || region.grant().space == memory().on_demand;
  }

  /// Null unless the program runs under the checker.
  [[nodiscard]] const std::shared_ptr<transport::ContextCheck>& check() const { return check_; }
  /// Throws EPROTO if the context has a check, or a queue pair or XRC SRQ that would lack it.
  void start_check(std::shared_ptr<transport::ContextCheck> check);

  // Finding objects, its own or those that its group shares.

  /// Null if this context cannot name the object.
  [[nodiscard]] ObjectEntry* find(abi::Handle handle);
  ObjectEntry& entry(abi::Handle handle);
  template <typename Type>
  const std::shared_ptr<Type>& get(abi::Handle handle) {
    return entry(handle).as<Type>();
  }
  /// Null for handle 0.
  template <typename Type>
  std::shared_ptr<Type> get_if_any(abi::Handle handle) {
    return handle == 0 ? nullptr : get<Type>(handle);
  }
  /// Calls `change(queue)` where the queue may be changed, which is on its lcore if it has one.
  template <typename Queue>
  void change(abi::Handle handle, const std::function<void(Queue&)>& change) {
    const ObjectEntry& found = entry(handle);
    Queue& queue = *found.as<Queue>();
    if (found.set == nullptr) return change(queue);
    group_->call_on(found.set->lcore.value(), [&] { change(queue); });
  }
  /// Runs `function` where it may read the object, even while a copy of that object's is stalled.
  void inspect(const ObjectEntry& entry, const std::function<void()>& function) const;
  /// Looks at the objects after handle `last`, which it advances, and shows `visit` each of that
  /// type, as inspect() would. Every object uses one of `budget`. False if the budget ran out
  /// first.
  template <typename Type, typename Visit>
  bool survey(abi::Handle& last, size_t& budget, Visit visit) const;

  // Making objects.

  /// For the object that is added next.
  [[nodiscard]] transport::Notifier next_notifier() const { return {events_, next_handle_}; }
  abi::Created add(ObjectEntry entry, uint32_t number = 0);
  /// Puts a ring in the program's memory.
  template <typename Ring>
  transport::Mapped<Ring> place(Ring ring, const abi::Placement& placement);
  /// Has `make` make a queue pair or an XRC SRQ on the lcore of the CQs and the SRQ that it `uses`,
  /// among which 0 stands for none, and adds it.
  abi::Created add_served(ObjectEntry entry, std::initializer_list<abi::Handle> uses,
                          const std::function<ObjectEntry::Object(transport::Engine&)>& make);

  /// The multicast groups of its QPs. Each holds its QP, which therefore cannot be destroyed.
  std::map<std::pair<abi::Handle, std::array<uint8_t, 16>>,
           std::pair<std::shared_ptr<transport::QueuePair>, mad::Hold>>
      attachments;

  // Ending objects, in context_closing.cpp.

  void destroy(abi::Handle handle);
  /// For when the connection has ended. Each call ends some of the objects that the group does not
  /// share, and the last returns true. Regions lose all but their lasting extents.
  bool close_some();
  /// For the last context of a group, once close_some() has finished.
  void close_shared_objects();
  /// What those three have left for reclaim().
  [[nodiscard]] transport::Retired take_retired();

  // Groups.

  void join(const std::shared_ptr<ContextGroup>& group);
  /// `member` must have only shared objects.
  void take_objects_of(Context& member) { objects_.entries.merge(member.objects_.entries); }

 private:
  [[nodiscard]] HandleTable* table_with(abi::Handle handle);
  [[nodiscard]] std::optional<unsigned> lcore_of(const ObjectEntry& entry) const;
  void draw_handle();
  QueueSet& set_on(unsigned lcore);
  QueueSet& set_for(std::span<ObjectEntry* const> used);
  void serve_used(ObjectEntry& used, QueueSet& set);
  void serve_new(ObjectEntry& entry, QueueSet& set);

  void check_unused(const ObjectEntry& entry) const;
  void end_objects(HandleTable& table, std::span<const HandleTable::iterator> places);
  void end_queue(abi::Handle handle, ObjectEntry& entry);
  void end_flows(std::span<const HandleTable::iterator> places);
  void lose_unwatched_pages(std::span<const HandleTable::iterator> places);

  Adapter& adapter_;
  Setup setup_;
  uint64_t fatal_errors_at_opening_ = adapter_.failures().fatal_errors();
  Adapter::Lease lease_ = adapter_.reserve(Resource::kContext);
  std::shared_ptr<dataplane::EventPipe> events_ = std::make_shared<dataplane::EventPipe>();
  std::shared_ptr<transport::ContextCheck> check_;
  ContextObjects objects_;
  std::shared_ptr<ContextGroup> group_ = std::make_shared<ContextGroup>(adapter_);
  abi::Handle next_handle_ = 0;
  transport::Retired retired_;
  // How far close_some() has come.
  size_t closing_step_ = 0;
  abi::Handle closed_up_to_ = 0;
  Adapter::Lease listing_ = adapter_.enlist(*this);
};

template <typename Type, typename Visit>
bool Context::survey(abi::Handle& last, size_t& budget, Visit visit) const {
  const auto end = objects_.entries.end();
  for (auto next = objects_.entries.upper_bound(last); next != end;) {
    if (budget == 0) return false;
    if (next->second.find<Type>() == nullptr) {
      last = next++->first;
      --budget;
      continue;
    }
    // One call to an lcore takes a run of its objects.
    const std::optional<unsigned> lcore = lcore_of(next->second);
    inspect(next->second, [&] {
      for (; next != end && budget != 0; ++next, --budget) {
        const Type* object = next->second.template find<Type>();
        if (object != nullptr && lcore_of(next->second) != lcore) return;
        last = next->first;
        if (object != nullptr) visit(*object);
      }
    });
  }
  return true;
}

template <typename Ring>
transport::Mapped<Ring> Context::place(Ring ring, const abi::Placement& placement) {
  const std::shared_ptr<abi::Mapping>& segment = get<abi::Mapping>(placement.segment);
  const std::span<uint8_t> bytes = segment->bytes();
  if (placement.offset % abi::kBlockBytes != 0 || placement.offset > bytes.size() ||
      ring.bytes() > bytes.size() - placement.offset) {
    throw abi::Error(EINVAL, "a queue does not lie within its segment");
  }
  ring.place_at(bytes.data() + placement.offset);
  return {ring, segment};
}

}  // namespace urnic::ctrl
