// The commands that list, open and query devices, that fetch explanations, and that destroy
// objects.

#include <fcntl.h>
#include <spdlog/spdlog.h>

#include "abi/process_commands.h"
#include "ctrl/explain/explainer.h"
#include "ctrl/verbs/commands/commands.h"

namespace urnic::ctrl {
namespace {

abi::ListDevices::Reply list_device_names(Session& session, const abi::ListDevices& /*command*/) {
  abi::ListDevices::Reply list{};
  for (const auto& adapter : session.services.adapters) {
    ++adapter->listings();
    abi::ListDevices::Device& device = list.devices.at(list.count++);
    adapter->verbs_name().copy(device.name.data(), device.name.size() - 1);
    device.guid = adapter->guid();
  }
  return list;
}

abi::MatchAddress::Reply match_address(Session& session, const abi::MatchAddress& command) {
  const auto address = wire::IpAddress::from_gid(command.address.raw);
  return session.locked([&] {
    abi::MatchAddress::Reply match{};
    for (const auto& adapter : session.services.adapters) {
      if (adapter->device().port().has_address(address)) match.is_own = 1;
      if (adapter->qp1().closeness(address) > 0U) match.has_route = 1;
    }
    return match;
  });
}

abi::FindMemory::Reply find_memory(Session& session, const abi::FindMemory& /*command*/) {
  return {session.challenge.emplace(session.client.process.pid).guard_value()};
}

abi::Done grow_file(Session& session, const abi::GrowFile& command) {
  // Of the files that have seals, only a memfd can take more. No other file's limit is lifted.
  const abi::Fd file = session.fds.take(0);
  if (const int seals = ::fcntl(file.get(), F_GET_SEALS); seals < 0 || (seals & F_SEAL_SEAL) != 0) {
    throw abi::Error(EINVAL, "the file to grow must be a memfd that can be sealed");
  }
  abi::checked(::ftruncate(file.get(), static_cast<off_t>(command.size)),
               "neither the program nor urnicd may make a memfd of this size");
  return {};
}

abi::Fd copy_to_pass(const abi::Fd& fd, const char* failure) {
  return abi::Fd(abi::checked(::fcntl(fd.get(), F_DUPFD_CLOEXEC, 0), failure));
}

/// It touches the program's memory, which can take any time, so it runs outside the control lock.
dataplane::ClientMemory attach_program(Session& session, const abi::MemoryProbe& probe) {
  Descriptors& fds = session.fds;
  // The file stands in for the one that the program could not pass.
  if (session.challenge && fds.received.size() == 1)
    fds.received.push_back(session.challenge->take_file());
  try {
    return dataplane::attach_memory(session.client.process, fds.take_if_received(1), probe);
  } catch (const abi::Error& error) {
    // The program's memory is out of reach if the file that leads to it was lost.
    if (error.code() == EPERM) fds.check_none_lost();
    throw;
  }
}

abi::Open::Reply open_device(Session& session, const abi::Open& command) {
  if (session.open_context) throw abi::Error(EPROTO, "a device is already open");
  const Client& client = session.client;
  const std::string_view name = abi::text_in(command.device);
  Adapter& adapter = find_adapter_by_verbs_name(session.services.adapters, name);
  session.adapter = &adapter;
  Journal& journal = adapter.explainer().journal();
  session.reader = journal.new_reader(adapter.name());
  Context::Setup setup{.client = client,
                       .recipient = {session.reader.context, client.process.pid, client.is_operator,
                                     command.verbosity},
                       .memory = attach_program(session, command.probe),
                       .first_page = map_queue_memory(session.fds.take(0))};
  session.locked([&] {
    auto context = std::make_unique<Context>(adapter, std::move(setup));
    const dataplane::Doorbells& doorbells = context->set_with_page(0).doorbells;
    session.fds.to_send.push_back(
        copy_to_pass(doorbells.wake_fd(), "cannot pass the doorbell's eventfd"));
    session.fds.to_send.push_back(context->events().take_read_end());
    session.liveness.emplace(doorbells.page().liveness_word());
    session.open_context = std::move(context);
  });
  spdlog::debug("{}: opened by process {}", adapter.name(), client.process.pid);
  return {session.services.dma == config::DmaMode::kMapped ? 1U : 0U,
          journal.serves_one_run() ? 1U : 0U, adapter.keeps_fabric_time() ? 1U : 0U};
}

abi::Done pass_doorbell_page(Session& session, const abi::GetDoorbellPage& command) {
  session.locked([&] {
    if (command.index == 0)
      throw abi::Error(EINVAL, "the first page of doorbells is the program's own");
    const QueueSet& set = session.context().set_with_page(command.index);
    for (const abi::Fd* fd : {&set.page_file, &set.doorbells.wake_fd()}) {
      session.fds.to_send.push_back(copy_to_pass(*fd, "cannot pass a page of doorbells"));
    }
  });
  return {};
}

ibv_device_attr_ex query_device(Context& context, const abi::QueryDevice& /*command*/) {
  return context.adapter().describe_device();
}

abi::QueryPort::Reply query_port(Context& context, const abi::QueryPort& /*command*/) {
  return context.adapter().describe_port();
}

abi::QueryClock::Reply query_clock(Session& session, const abi::QueryClock& /*command*/) {
  const Adapter& adapter = session.context().adapter();
  const std::chrono::nanoseconds now = adapter.keeps_fabric_time()
                                           ? adapter.fabric()->nic_clock()
                                           : std::chrono::steady_clock::now().time_since_epoch();
  return {static_cast<uint64_t>(now.count())};
}

/// Cleaning up still works after a fatal error.
abi::Done destroy_object(Session& session, const abi::Destroy& command) {
  session.locked([&] { session.context().destroy(command.handle); });
  return {};
}

abi::Explain::Reply explain_next(Session& session, const abi::Explain& command) {
  Explainer& explainer = session.context().adapter().explainer();
  explainer.collect();
  const Journal::Line line = explainer.journal().next_for(session.reader);
  if (line.text.empty()) return {};
  abi::Explain::Reply result{
      .weight = line.weight,
      .ruling = explainer.journal().rule_on(
          line, {.pid = session.client.process.pid, .verbosity = command.verbosity})};
  line.text.copy(result.line.data(), result.line.size());
  return result;
}

abi::NoteRefusal::Reply note_shim_refusal(Session& session, const abi::NoteRefusal& command) {
  if (session.services.adapters.empty()) return {};
  const std::string line(abi::text_in(command.line));
  if (command.is_known == 0) {
    const std::string_view device = abi::text_in(command.device);
    session.note_refusal(
        device.empty() ? nullptr : &find_adapter_by_verbs_name(session.services.adapters, device),
        line, command.weight == abi::Weight::kMinor);
  }
  // The log of a cluster must say which host the program is on.
  const Adapter& first = *session.services.adapters.front();
  const bool lacks_host = first.name() != first.verbs_name() && !line.starts_with(first.name());
  return {first.explainer().journal().rule_on(
      {lacks_host ? first.name() + ": " + line : line, command.weight},
      {.pid = session.client.process.pid, .verbosity = command.verbosity})};
}

}  // namespace

std::span<const VerbCommand> device_verbs() {
  static constexpr VerbCommand kRows[] = {
      command_row<list_device_names>("a call"),  command_row<match_address>("a call"),
      command_row<find_memory>("a call"),        command_row<grow_file>("a call"),
      command_row<open_device>("open_device"),   command_row<pass_doorbell_page>("create_qp"),
      command_row<query_device>("query_device"), command_row<query_port>("query_port"),
      command_row<destroy_object>("destroy"),    command_row<explain_next>("a call"),
      command_row<note_shim_refusal>("a call"),  command_row<query_clock>("query_rt_values_ex"),
  };
  return kRows;
}

}  // namespace urnic::ctrl
