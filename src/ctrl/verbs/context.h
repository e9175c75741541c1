// One program's opening of a device, and every object that it has made there. Objects hold shared
// pointers to those they depend on, so one that is in use is simply one with another owner.
//
// It is made, used and destroyed on the loop's thread. A command that fails throws abi::Error and
// changes nothing.
#pragma once

#include <sys/socket.h>

#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <variant>

#include "abi/import_commands.h"
#include "abi/memory_commands.h"
#include "ctrl/adapter.h"
#include "ctrl/socket/access.h"
#include "ctrl/verbs/device_memory.h"
#include "dataplane/events/event_pipe.h"
#include "dataplane/lcore/loop.h"
#include "dataplane/memory/client_memory.h"

namespace urnic::ctrl {

/// The descriptors that came with a command, and those to go with its reply.
struct Descriptors {
  std::vector<abi::Fd> received;
  std::vector<abi::Fd> to_send;
  bool some_were_lost = false;  ///< the daemon had no room for all that the program passed

  /// An empty one if the program passed fewer. Throws EMFILE if the daemon had no room for it.
  abi::Fd take(size_t index) {
    if (index >= received.size()) check_none_lost();
    return take_if_received(index);
  }
  /// For a descriptor that the command can do without.
  abi::Fd take_if_received(size_t index) {
    return index < received.size() ? std::move(received[index]) : abi::Fd();
  }
  void check_none_lost() const {
    if (some_were_lost) throw abi::system_error("cannot receive the program's descriptor", EMFILE);
  }
};

class Context {
 public:
  /// The contexts that can name each other's domains, regions and device memory.
  using Group = std::vector<Context*>;

  Context(Adapter& adapter, dataplane::Loop& loop, const Client& client,
          const transport::Audience& audience, const abi::Open& command, Descriptors& fds);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  [[nodiscard]] Adapter& adapter() const { return adapter_; }
  [[nodiscard]] abi::DoorbellPage& page() const { return doorbells_.page(); }
  [[nodiscard]] const Client& client() const { return client_; }
  /// The whole group shares it, since any member's QPs may use any member's regions.
  [[nodiscard]] const std::shared_ptr<transport::MemoryHold>& memory_hold() const {
    return memory_hold_;
  }

  /// Looks at the objects after handle `last`, which it advances, and shows `visit` each of that
  /// type. Every object uses one of `budget`. False if the budget ran out first.
  template <typename Type, typename Visit>
  bool survey(abi::Handle& last, size_t& budget, Visit visit) const {
    for (auto next = entries_.upper_bound(last); next != entries_.end(); ++next, --budget) {
      if (budget == 0) return false;
      last = next->first;
      if (const auto* object = std::get_if<std::shared_ptr<Type>>(&next->second.object)) {
        visit(std::as_const(**object));
      }
    }
    return true;
  }

  /// Throws EIO if the device has had a fatal error since it was opened.
  void check_alive() const { adapter_.faults().check_alive(fatal_errors_at_opening_); }

  // context.cpp
  ibv_device_attr_ex handle(const abi::QueryDevice&) { return adapter_.describe_device(); }
  abi::QueryPort::Reply handle(const abi::QueryPort&) { return adapter_.describe_port(); }
  abi::Done handle(const abi::Destroy& command);
  abi::Created handle(const abi::AddSegment&, Descriptors& fds);
  /// Holds the domain. The address itself travels in each work request.
  abi::Handle create_ah(abi::Handle pd);

  // context_flows.cpp
  abi::Created handle(const abi::CreateFlow& command);
  abi::Created handle(const abi::CreateCounters&);
  abi::ReadCounters::Reply handle(const abi::ReadCounters& command);
  abi::Created handle(const abi::CreateWq& command);
  abi::Done handle(const abi::ModifyWq& command);
  abi::Created handle(const abi::CreateIndirectionTable& command);
  abi::Created handle(const abi::CreateRssQp& command);

  // context_memory.cpp
  abi::Created handle(const abi::AllocPd&);
  abi::Created handle(const abi::OpenXrcd& command, Descriptors& fds);
  /// `extents` are applied in order, over a region that is all copied at its own address.
  abi::Created handle(const abi::RegisterRegion& command,
                      std::span<const transport::ExtentMap::Entry> extents);
  /// For a region whose extents are all in the daemon's mappings, and so need no program.
  abi::Created handle(const abi::RegisterFile& command,
                      std::span<const transport::ExtentMap::Entry> extents);
  /// A region of the program's memory that was registered through this context.
  transport::MemoryKey& own_region(abi::Handle handle);
  abi::Created handle(const abi::AllocWindow& command);
  abi::Created handle(const abi::AllocDeviceMemory& command);

  // context_import.cpp
  [[nodiscard]] const std::shared_ptr<Group>& group() const { return group_; }
  void join_group_of(Context& member);
  /// For when the connection has ended. Regions lose all but their lasting extents.
  void keep_only_shared_objects();
  /// `member` must have kept only its shared objects.
  void take_objects_of(Context& member);
  abi::Done handle(const abi::ImportPd& command);
  abi::QueryRegion::Reply handle(const abi::QueryRegion& command);
  abi::ImportDeviceMemory::Reply handle(const abi::ImportDeviceMemory& command, Descriptors& fds);

  // context_queues.cpp
  abi::Created handle(const abi::CreateChannel&, Descriptors& fds);
  abi::Created handle(const abi::CreateCq& command);
  abi::Done handle(const abi::ResizeCq& command);
  abi::Created handle(const abi::CreateSrq& command);
  ibv_srq_attr handle(const abi::ModifySrq& command);
  abi::Created handle(const abi::CreateQp& command);
  abi::Created handle(const abi::OpenQp& command);
  abi::Done handle(const abi::AttachGroup& command);
  ibv_qp_attr handle(const abi::QueryQp& command) { return qp(command.qp).query(); }
  transport::QueuePair& qp(abi::Handle handle) { return *get<transport::QueuePair>(handle); }

 private:
  struct AddressHandle {};
  class Flow;
  struct FlowCounters;
  using IndirectionTable = std::vector<std::shared_ptr<transport::QueuePair>>;

  template <typename... Types>
  using AnyOf = std::variant<std::shared_ptr<Types>...>;
  using Object =
      AnyOf<abi::Mapping, dataplane::EventPipe, transport::ProtectionDomain, transport::XrcDomain,
            transport::MemoryKey, DeviceMemory, transport::CompletionQueue, transport::ReceiveQueue,
            transport::QueuePair, AddressHandle, Flow, FlowCounters, IndirectionTable>;

  struct Entry {
    /// Whether the other contexts of the group can name it.
    [[nodiscard]] bool is_shared() const;

    Adapter::Lease lease;
    Object object;
    std::shared_ptr<void> also_holds;
    std::optional<uint32_t> doorbell;
    bool is_in_file = false;  ///< a region of device memory, or of a file that the daemon maps
  };

  template <typename Type>
  const std::shared_ptr<Type>& get(abi::Handle handle) {
    const auto* object = std::get_if<std::shared_ptr<Type>>(&entry(handle).object);
    if (object == nullptr) throw abi::Error(EINVAL, "a handle names the wrong kind of object");
    return *object;
  }
  /// Null for handle 0.
  template <typename Type>
  std::shared_ptr<Type> get_if_any(abi::Handle handle) {
    return handle == 0 ? nullptr : get<Type>(handle);
  }
  Entry& entry(abi::Handle handle);
  /// The context whose table has the object. Null if this context cannot name it.
  Context* owner_of(abi::Handle handle);
  /// The handle that add() will give next.
  [[nodiscard]] abi::Handle next_handle() const { return next_handle_; }
  [[nodiscard]] transport::Notifier next_notifier() const { return {events_, next_handle()}; }
  abi::Created add(Entry entry, uint32_t number = 0);
  void draw_handle();
  [[nodiscard]] std::string describe_users(const Entry& used) const;
  [[nodiscard]] std::string find_user(const void* wanted) const;
  void stop_serving();
  void release(abi::Handle handle, Entry& entry);

  template <typename Ring>
  transport::Mapped<Ring> place(Ring ring, const abi::Placement& placement);
  transport::Mapped<abi::CompletionRing> place_cq(uint32_t entries,
                                                  const abi::Placement& placement);
  transport::Mapped<abi::ReceiveRing> place_receives(uint32_t max_wr, uint32_t max_sge,
                                                     const abi::Placement& placement);
  const std::shared_ptr<transport::QueuePair>& work_queue(abi::Handle handle);
  void add_send_half(const abi::CreateQp& command, transport::QueuePair::Setup& setup);
  void add_receive_half(const abi::CreateQp& command, transport::QueuePair::Setup& setup);
  void move_to_lcore(unsigned lcore);
  [[nodiscard]] transport::Engine& engine() const {
    return adapter_.device().lane(lcore_).engine();
  }

  Adapter& adapter_;
  dataplane::Loop& loop_;
  Client client_;
  transport::Audience audience_;
  uint64_t fatal_errors_at_opening_ = adapter_.faults().fatal_errors();
  unsigned lcore_;
  Adapter::Lease lease_;
  dataplane::ClientMemory memory_;
  std::shared_ptr<transport::MemoryHold> memory_hold_ = std::make_shared<transport::MemoryHold>();
  dataplane::Doorbells doorbells_;
  std::shared_ptr<dataplane::EventPipe> events_;
  std::map<abi::Handle, Entry> entries_;  ///< in order, so that a survey can stop and resume
  /// Each holds its QP, which therefore cannot be destroyed.
  std::map<std::pair<abi::Handle, std::array<uint8_t, 16>>,
           std::pair<std::shared_ptr<transport::QueuePair>, mad::Hold>>
      attachments_;
  abi::Handle next_handle_ = 0;
  std::shared_ptr<Group> group_ = std::make_shared<Group>(1, this);
  bool is_served_ = true;  ///< its connection has not ended
  Adapter::Lease listing_ = adapter_.enlist(*this);
};

}  // namespace urnic::ctrl
