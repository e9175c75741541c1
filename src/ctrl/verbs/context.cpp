// A context's life, and its table of handles.

#include "ctrl/verbs/context.h"

#include <fcntl.h>
#include <fmt/format.h>

#include "dataplane/memory/mapped_pages.h"

namespace urnic::ctrl {
namespace {

using transport::QueuePair;

/// Maps a program's file only if no access to it can fault or wait on the program.
std::shared_ptr<abi::Mapping> map_shared(const abi::Fd& file) {
  constexpr uint64_t kMaxBytes = uint64_t{1} << 30;
  const uint64_t size = dataplane::dependable_size(file);
  if (size == 0 || size > kMaxBytes) {
    throw abi::Error(EINVAL, "queue memory must be a memfd of at most 1 GiB that cannot shrink");
  }
  return std::make_shared<abi::Mapping>(file, size);
}

}  // namespace

Context::Context(Adapter& adapter, dataplane::Loop& loop, const Client& client,
                 const transport::Audience& audience, const abi::Open& command, Descriptors& fds)
    : adapter_(adapter),
      loop_(loop),
      client_(client),
      audience_(audience),
      lcore_(loop.least_busy_lcore()),
      lease_(adapter.reserve(Resource::kContext)),
      memory_(dataplane::attach_memory(client.process, fds.take_if_received(1), command.probe)),
      doorbells_(map_shared(fds.take(0))),
      events_(std::make_shared<dataplane::EventPipe>()) {
  fds.to_send.emplace_back(abi::checked(::fcntl(doorbells_.wake_fd().get(), F_DUPFD_CLOEXEC, 0),
                                        "cannot pass the doorbell's eventfd"));
  fds.to_send.push_back(events_->take_read_end());
  draw_handle();
  loop_.lcores()[lcore_].watch(doorbells_);
  adapter_.device().listeners().push_back(events_);
}

Context::~Context() {
  stop_serving();
  for (auto& [handle, entry] : entries_) release(handle, entry);
  std::erase(*group_, this);
}

void Context::stop_serving() {
  if (!std::exchange(is_served_, false)) return;
  loop_.lcores()[lcore_].unwatch(doorbells_);
  std::erase(adapter_.device().listeners(), events_);
}

void Context::move_to_lcore(unsigned lcore) {
  if (lcore == lcore_) return;
  if (is_served_) {
    loop_.lcores()[lcore].watch(doorbells_);
    loop_.lcores()[lcore_].unwatch(doorbells_);
  }
  lcore_ = lcore;
  for (auto& [handle, entry] : entries_) {
    if (const auto* qp = std::get_if<std::shared_ptr<QueuePair>>(&entry.object))
      (*qp)->move_to(engine());
  }
}

Context::Entry& Context::entry(abi::Handle handle) {
  if (Context* owner = owner_of(handle)) return owner->entries_.at(handle);
  if (handle == 0) throw abi::Error(EINVAL, "an object that the call needs is missing");
  throw abi::Error(ENOENT, "an object is gone, or belongs to another context or process");
}

abi::Created Context::add(Entry entry, uint32_t number) {
  if (const auto* cq = std::get_if<std::shared_ptr<transport::CompletionQueue>>(&entry.object)) {
    entry.doorbell = doorbells_.assign(cq->get());
  } else if (const auto* qp = std::get_if<std::shared_ptr<QueuePair>>(&entry.object)) {
    entry.doorbell = doorbells_.assign(qp->get());
    if ((*qp)->listeners().empty()) (*qp)->set_audience(audience_);
    (*qp)->listeners().push_back(next_notifier());
    (*qp)->set_memory_hold(memory_hold_);
  } else if (const auto* srq =
                 std::get_if<std::shared_ptr<transport::ReceiveQueue>>(&entry.object)) {
    (*srq)->set_memory_hold(memory_hold_);
  }
  const uint32_t doorbell = entry.doorbell.value_or(0);
  const abi::Handle handle = next_handle_;
  entries_.emplace(handle, std::move(entry));
  draw_handle();
  return {handle, number, doorbell};
}

void Context::draw_handle() {
  const auto has_it = [&](const Context* member) {
    return member->entries_.contains(next_handle_);
  };
  do {
    next_handle_ = adapter_.next_handle();
  } while (next_handle_ == 0 || std::ranges::any_of(*group_, has_it));
}

/// Undoes what add() did beside storing the entry.
void Context::release(abi::Handle handle, Entry& entry) {
  if (entry.doorbell) doorbells_.release(*entry.doorbell);
  if (const auto* qp = std::get_if<std::shared_ptr<QueuePair>>(&entry.object)) {
    std::erase_if((*qp)->listeners(), [&](const transport::Notifier& listener) {
      return listener.sink == events_ && listener.handle == handle;
    });
  }
}

/// Names one of this context's objects that holds another. Empty if none does.
std::string Context::find_user(const void* wanted) const {
  const auto is_among = [&](std::initializer_list<const void*> held) {
    return std::ranges::find(held, wanted) != held.end();
  };
  for (const auto& [handle, entry] : entries_) {
    std::string user;
    if (const auto* qp = std::get_if<std::shared_ptr<QueuePair>>(&entry.object)) {
      const QueuePair::Setup& setup = (*qp)->setup();
      if (is_among({setup.pd.get(), setup.send_cq.get(), setup.receive_cq.get(),
                    setup.receives.get(), entry.also_holds.get()})) {
        user = fmt::format("QP {:#x}", value_of((*qp)->number()));
      }
    } else if (const auto* key =
                   std::get_if<std::shared_ptr<transport::MemoryKey>>(&entry.object)) {
      if (is_among({(*key)->grant().pd.get(), (*key)->bound_region(), entry.also_holds.get()})) {
        const bool is_window = (*key)->kind() >= transport::MemoryKey::Kind::kWindowType1;
        user = fmt::format("the {} with key {:#x}", is_window ? "window" : "region", (*key)->key());
      }
    } else if (const auto* srq =
                   std::get_if<std::shared_ptr<transport::ReceiveQueue>>(&entry.object)) {
      const transport::ReceiveQueue::Setup& setup = (*srq)->setup();
      if (is_among({setup.pd.get(), setup.cq.get(), setup.xrcd.get()})) user = "an SRQ";
    } else if (const auto* cq =
                   std::get_if<std::shared_ptr<transport::CompletionQueue>>(&entry.object)) {
      if (is_among({(*cq)->setup().channel.sink.get()})) user = "a CQ";
    } else if (is_among({entry.also_holds.get()})) {
      user = std::holds_alternative<std::shared_ptr<Flow>>(entry.object) ? "a flow"
                                                                         : "an address handle";
    }
    if (!user.empty()) return user;
  }
  return {};
}

std::string Context::describe_users(const Entry& used) const {
  const void* wanted =
      std::visit([](const auto& object) -> void* { return object.get(); }, used.object);
  for (const Context* member : *group_) {
    const std::string user = member->find_user(wanted);
    if (user.empty()) continue;
    return user + (member == this ? "" : " of a context that shares it") + "; destroy that first";
  }
  for (const auto& [key, attachment] : attachments_) {
    if (attachment.first.get() != wanted) continue;
    return "multicast group " + wire::IpAddress{key.second}.to_string() + "; detach it first";
  }
  return "another object; destroy that first";
}

abi::Done Context::handle(const abi::Destroy& command) {
  Entry& doomed = entry(command.handle);
  long users = std::visit([](const auto& object) { return object.use_count(); }, doomed.object) - 1;
  // The other openings of an XRC receive QP keep it alive, but do not stand in the way.
  if (const auto* qp = std::get_if<std::shared_ptr<QueuePair>>(&doomed.object)) {
    users -= static_cast<long>((*qp)->listeners().size()) - 1;
  }
  if (users != 0) {
    throw abi::Error(EBUSY, "it is still used by " + describe_users(doomed));
  }
  Context& owner = *owner_of(command.handle);
  owner.release(command.handle, doomed);
  owner.entries_.erase(command.handle);
  return {};
}

abi::Created Context::handle(const abi::AddSegment& /*command*/, Descriptors& fds) {
  return add({adapter_.reserve(Resource::kSegment), map_shared(fds.take(0))});
}

abi::Handle Context::create_ah(abi::Handle pd) {
  return add({adapter_.reserve(Resource::kAh), std::make_shared<AddressHandle>(),
              get<transport::ProtectionDomain>(pd)})
      .handle;
}

}  // namespace urnic::ctrl
