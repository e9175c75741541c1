#include "ctrl/verbs/session.h"

#include <fcntl.h>
#include <poll.h>
#include <spdlog/spdlog.h>

#include <random>

#include "abi/explanation.h"
#include "abi/process_commands.h"
#include "abi/process_limits.h"
#include "abi/socket.h"
#include "ctrl/explain/explainer.h"
#include "ctrl/files/management_client.h"
#include "ctrl/files/sysfs_tree.h"
#include "ctrl/netlink/nldev.h"
#include "ctrl/verbs/context_groups.h"
#include "ctrl/verbs/lifeline.h"
#include "ctrl/verbs/regions.h"
#include "dataplane/memory/confinement.h"
#include "dataplane/memory/mapped_pages.h"
#include "transport/qp_transitions.h"

namespace urnic::ctrl {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMaxCommandBytes = 8192;

/// What a refusal of the command is filed under. Empty for those that programs make to find out
/// what there is, and for the shim's own.
std::string_view verb_of(abi::Op op) {
  using enum abi::Op;
  switch (op) {
    case kNetlinkRequest:
    case kHoldMemory:
    case kLookUpFile:
    case kCloseFile: return "";
    case kOpen:
    case kExportContext: return "open_device";
    case kQueryDevice: return "query_device";
    case kQueryPort: return "query_port";
    case kDestroy: return "destroy";
    case kAllocPd: return "alloc_pd";
    case kOpenXrcd: return "open_xrcd";
    case kRegisterRegion:
    case kRegisterExtents: return "reg_mr";
    case kSetExtents: return "registered memory";
    case kRegisterFile: return "reg_dmabuf_mr";
    case kFindContext:
    case kImportContext: return "import_device";
    case kImportPd: return "import_pd";
    case kQueryRegion: return "import_mr";
    case kImportDeviceMemory: return "import_dm";
    case kAllocWindow: return "alloc_mw";
    case kAllocDeviceMemory: return "alloc_dm";
    case kCreateChannel: return "create_comp_channel";
    case kCreateCq: return "create_cq";
    case kResizeCq: return "resize_cq";
    case kCreateSrq: return "create_srq";
    case kModifySrq: return "modify_srq";
    case kCreateQp:
    case kCreateRssQp: return "create_qp";
    case kOpenQp: return "open_qp";
    case kModifyQp: return "modify_qp";
    case kQueryQp: return "query_qp";
    case kCreateAh: return "create_ah";
    case kCreateFlow: return "create_flow";
    case kCreateCounters: return "create_counters";
    case kReadCounters: return "read_counters";
    case kCreateWq: return "create_wq";
    case kModifyWq: return "modify_wq";
    case kCreateIndirectionTable: return "create_rwq_ind_table";
    case kAttachGroup: return "multicast";
    case kOpenCmChannel:
    case kCmCommand: return "rdma_cm";
    case kOpenMadPort:
    case kRegisterAgent:
    case kUnregisterAgent:
    case kSendMad: return "umad";
    default: return "a call";
  }
}

/// Whether the command is part of cleaning up, which still works after a fatal error.
template <typename Command>
bool is_clean_up(const Command& command) {
  if constexpr (Command::kOp == abi::Op::kAttachGroup) return command.attach == 0;
  return Command::kOp == abi::Op::kDestroy;
}

void send_reply(const abi::Fd& socket, int error, std::span<const uint8_t> body,
                std::span<const int> fds = {}) {
  const abi::ReplyHeader header{error, static_cast<uint32_t>(body.size())};
  std::vector<uint8_t> message(sizeof(header) + body.size());
  std::ranges::copy(body, std::ranges::copy(abi::bytes_of(header), message.begin()).out);
  abi::send_all(socket, message, fds);
}

void send_refusal(const abi::Fd& socket, int error, std::string_view reason) {
  send_reply(socket, error, {reinterpret_cast<const uint8_t*>(reason.data()), reason.size()});
}

class Session {
 public:
  Session(const abi::Fd& socket, const Client& client, const Services& services)
      : socket_(socket), services_(services), loop_(services.loop), client_(client) {}
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() {
    if (!context_ && !management_) return;
    lifeline_.reset();
    loop_.call([&] {
      services_.groups.close(std::move(context_));
      // Only now, so that no kept frame lands in pages that the program may have left half moved.
      hold_.reset();
      management_.reset();
    });
    dataplane::MappedPages::unmap_released();
    if (adapter_ != nullptr) adapter_->explainer().dismiss(reader_);
  }

  /// False once the connection has ended.
  bool serve_one() {
    fds_ = {};
    abi::CommandHeader header{};
    if (!receive(abi::writable_bytes_of(header))) return false;
    if (header.marker != abi::kCommandMarker || header.fingerprint != abi::short_fingerprint() ||
        header.size > kMaxCommandBytes) {
      constexpr std::string_view kReason =
          "the shim and the daemon are of different versions; restart urnicd if it was "
          "upgraded, or use the liburnic.so that was installed with urnicd " URNIC_VERSION;
      spdlog::warn("process {}: {}", client_.process.pid, kReason);
      send_refusal(socket_, EPROTO, kReason);
      return false;
    }
    body_.resize(header.size);
    if (!receive(body_)) return false;
    try {
      dispatch(header.op);
    } catch (const abi::MinorError& error) {
      refuse(header.op, error.code(), error.what(), /*is_minor=*/true);
    } catch (const abi::Error& error) {
      refuse(header.op, error.code(), abi::text_with_limit(error));
    } catch (const steering::RuleError& error) {
      refuse(header.op, error.code(), error.what());
    } catch (const std::bad_alloc&) {
      refuse(header.op, ENOMEM, "the daemon is out of memory");
    }
    return true;
  }

 private:
  bool receive(std::span<uint8_t> bytes) {
    return abi::receive_all(socket_, bytes, fds_.received, &fds_.some_were_lost);
  }

  template <typename... Commands>
  bool dispatch_among(abi::Op op) {
    return ((op == Commands::kOp && (serve<Commands>(), true)) || ...);
  }

  void dispatch(abi::Op op) {
    using namespace abi;
    if (!dispatch_among<
            ListDevices, NetlinkRequest, MatchAddress, FindMemory, GrowFile, Open, Explain,
            NoteRefusal, QueryDevice, QueryPort, Destroy, AddSegment, AllocPd, OpenXrcd,
            RegisterRegion, RegisterExtents, RegisterFile, SetExtents, HoldMemory, AllocWindow,
            AllocDeviceMemory, CreateChannel, CreateCq, ResizeCq, CreateSrq, ModifySrq, CreateQp,
            OpenQp, ModifyQp, QueryQp, CreateAh, CreateFlow, CreateCounters, ReadCounters, CreateWq,
            ModifyWq, CreateIndirectionTable, CreateRssQp, AttachGroup, ExportContext, FindContext,
            ImportContext, ImportPd, QueryRegion, ImportDeviceMemory, LookUpFile, OpenCmChannel,
            CmCommand, OpenMadPort, RegisterAgent, UnregisterAgent, SendMad, CloseFile>(op)) {
      throw Error(EOPNOTSUPP, "unknown command");
    }
  }

  template <typename Command>
  void serve() {
    Command command;
    if (body_.size() != sizeof(command)) throw abi::Error(EPROTO, "a command has the wrong size");
    std::memcpy(&command, body_.data(), sizeof(command));
    if (Command::kOp == abi::Op::kOpenMadPort) client_.require_operator("access to QP1");
    const typename Command::Reply result = execute(command);
    dataplane::MappedPages::unmap_released();
    std::vector<int> fds;
    std::ranges::transform(fds_.to_send, std::back_inserter(fds), &abi::Fd::get);
    send_reply(socket_, 0, abi::bytes_of(result), fds);
  }

  void refuse(abi::Op op, int error, std::string_view reason, bool is_minor = false) {
    const std::string_view verb = verb_of(op);
    // One thread may deregister a region while another unmaps its memory.
    const bool is_routine =
        abi::is_routine(error) || (op == abi::Op::kSetExtents && error == ENOENT);
    if (!verb.empty() && !is_routine) {
      note_refusal(adapter_, abi::line_for(verb, reason), is_minor || abi::is_minor(verb, error));
    }
    dataplane::MappedPages::unmap_released();
    send_refusal(socket_, error, std::string(is_minor ? 1 : 0, abi::kMinorMark).append(reason));
  }

  void note_refusal(const Adapter* adapter, std::string line, bool is_minor) const {
    if (services_.adapters.empty()) return;
    const Adapter& any = adapter != nullptr ? *adapter : *services_.adapters.front();
    any.explainer().journal().add({.kind = Journal::Kind::kRefusal,
                                   .device = any.name(),
                                   .names_device = adapter != nullptr,
                                   .audience = {.pid = client_.process.pid},
                                   .text = std::move(line),
                                   .is_minor = is_minor});
  }

  Context& context() {
    if (!context_) throw abi::Error(EPROTO, "no device is open");
    return *context_;
  }

  template <typename Command>
  typename Command::Reply execute(const Command& command) {
    return loop_.call([&] {
      auto& server = server_of<Command>();
      if (Command::kOp < abi::Op::kLookUpFile && !is_clean_up(command)) context().check_alive();
      if constexpr (requires { server.handle(command); }) {
        return server.handle(command);
      } else {
        return server.handle(command, fds_);
      }
    });
  }

  template <typename Command>
  auto& server_of() {
    if constexpr (Command::kOp < abi::Op::kLookUpFile) {
      return context();
    } else {
      return management_ ? *management_ : management_.emplace(services_, client_.process);
    }
  }

  abi::LookUpFile::Reply execute(const abi::LookUpFile& command) {
    return services_.sysfs.look_up(command);
  }

  abi::ListDevices::Reply execute(const abi::ListDevices& /*command*/) {
    abi::ListDevices::Reply list{};
    for (const auto& adapter : services_.adapters) {
      ++adapter->listings();
      abi::ListDevices::Device& device = list.devices.at(list.count++);
      adapter->name().copy(device.name.data(), device.name.size() - 1);
      device.guid = adapter->guid();
    }
    return list;
  }

  abi::NetlinkRequest::Reply execute(const abi::NetlinkRequest& command) {
    netlink::Answer answer = netlink::answer_request(command, client_, services_);
    fds_.to_send.push_back(std::move(answer.messages));
    return {answer.answerer};
  }

  abi::MatchAddress::Reply execute(const abi::MatchAddress& command) {
    const auto address = wire::IpAddress::from_gid(command.address.raw);
    return loop_.call([&] {
      abi::MatchAddress::Reply match{};
      for (const auto& adapter : services_.adapters) {
        if (adapter->device().engine().port().has_address(address)) match.is_own = 1;
        if (adapter->management().closeness(address) > 0U) match.has_route = 1;
      }
      return match;
    });
  }

  abi::FindMemory::Reply execute(const abi::FindMemory& /*command*/) {
    return {challenge_.emplace(client_.process.pid).guard_value()};
  }

  abi::Done execute(const abi::GrowFile& command) {
    // Of the files that have seals, only a memfd can take more. No other file's limit is lifted.
    const abi::Fd file = fds_.take(0);
    if (const int seals = ::fcntl(file.get(), F_GET_SEALS);
        seals < 0 || (seals & F_SEAL_SEAL) != 0) {
      throw abi::Error(EINVAL, "the file to grow must be a memfd that can be sealed");
    }
    abi::checked(::ftruncate(file.get(), static_cast<off_t>(command.size)),
                 "neither the program nor urnicd may make a memfd of this size");
    return {};
  }

  abi::Open::Reply execute(const abi::Open& command) {
    if (context_) throw abi::Error(EPROTO, "a device is already open");
    const std::string_view name = abi::text_in(command.device);
    Adapter& adapter = find_adapter(services_.adapters, name);
    adapter_ = &adapter;
    reader_ = adapter.explainer().journal().new_reader(adapter.name());
    const transport::Audience audience{reader_.context, client_.process.pid, client_.is_operator,
                                       command.verbosity};
    // The file stands in for the one that the program could not pass.
    if (challenge_ && fds_.received.size() == 1) fds_.received.push_back(challenge_->take_file());
    try {
      loop_.call([&] {
        context_ = std::make_unique<Context>(adapter, loop_, client_, audience, command, fds_);
      });
    } catch (const abi::Error& error) {
      // The program's memory is out of reach if the file that leads to it was lost.
      if (error.code() == EPERM) fds_.check_none_lost();
      throw;
    }
    lifeline_.emplace(context_->page().lifeline());
    spdlog::debug("{}: opened by process {}", name, client_.process.pid);
    return {services_.dma == config::DmaMode::kMapped ? 1U : 0U,
            adapter.explainer().journal().serves_one_run() ? 1U : 0U};
  }

  abi::Created execute(const abi::RegisterRegion& command) {
    return register_region(services_, context(), command).created;
  }

  abi::RegisterExtents::Reply execute(const abi::RegisterExtents& command) {
    return register_region(services_, context(), command.region, extents_in(command.list),
                           fds_.take_if_received(0));
  }

  abi::RegisterFile::Reply execute(const abi::RegisterFile& command) {
    return register_file(services_, context(), command, fds_.take_if_received(0));
  }

  abi::SetExtents::Reply execute(const abi::SetExtents& command) {
    return set_extents(services_, context(), command, fds_.take_if_received(0));
  }

  abi::Done execute(const abi::ExportContext& /*command*/) {
    fds_.to_send.push_back(services_.groups.start(context()));
    return {};
  }

  abi::FindContext::Reply execute(const abi::FindContext& /*command*/) {
    abi::FindContext::Reply found{};
    services_.groups.adapter_of(fds_.take(0))
        .name()
        .copy(found.device.data(), found.device.size() - 1);
    return found;
  }

  abi::Done execute(const abi::ImportContext& /*command*/) {
    services_.groups.join(context(), fds_.take(0));
    return {};
  }

  abi::Done execute(const abi::HoldMemory& command) {
    loop_.call([&] {
      const Context& held = context();
      if (command.is_held == 0) {
        hold_.reset();
      } else if (!hold_) {
        hold_.emplace(held.memory_hold(), held.adapter().device().engine());
      }
    });
    return {};
  }

  abi::Explain::Reply execute(const abi::Explain& command) {
    Explainer& explainer = context().adapter().explainer();
    explainer.collect();
    const Journal::Line line = explainer.journal().next_for(reader_);
    if (line.text.empty()) return {};
    abi::Explain::Reply result{
        .weight = line.weight,
        .ruling = explainer.journal().rule_on(
            line, {.pid = client_.process.pid, .verbosity = command.verbosity})};
    line.text.copy(result.line.data(), result.line.size());
    return result;
  }

  abi::NoteRefusal::Reply execute(const abi::NoteRefusal& command) {
    if (services_.adapters.empty()) return {};
    const std::string line(abi::text_in(command.line));
    if (command.is_known == 0) {
      const std::string_view device = abi::text_in(command.device);
      note_refusal(device.empty() ? nullptr : &find_adapter(services_.adapters, device), line,
                   command.weight == abi::Weight::kMinor);
    }
    return {services_.adapters.front()->explainer().journal().rule_on(
        {line, command.weight}, {.pid = client_.process.pid, .verbosity = command.verbosity})};
  }

  abi::Done execute(const abi::ModifyQp& command) {
    const auto on_qp = [&](auto action) {
      loop_.call([&] {
        transport::QueuePair& qp = context().qp(command.qp);
        try {
          context().check_alive();
          action(qp);
        } catch (const abi::Error& error) {
          throw abi::Error(
              error.code(),
              fmt::format("modify_qp {:#x} {}: {}", value_of(qp.number()),
                          transport::transition_name(qp.state(), command.attributes, command.mask),
                          error.what()));
        }
      });
    };
    // With such a key, a UD QP could talk to QP1.
    if ((command.mask & IBV_QP_QKEY) != 0 && command.attributes.qkey >> 31 != 0) {
      client_.require_operator("a Q_Key with its top bit set");
    }
    wire::MacAddress mac{};
    if ((command.mask & IBV_QP_AV) != 0) {
      on_qp([&](auto& qp) { qp.check_modify(command.attributes, command.mask); });
      mac = {resolve(command.attributes.ah_attr).mac};
    }
    on_qp([&](auto& qp) { qp.modify(command.attributes, command.mask, mac); });
    return {};
  }

  abi::CreateAh::Reply execute(const abi::CreateAh& command) {
    abi::CreateAh::Reply result{
        .vlan = context().adapter().device().settings().vlan.value_or(UINT16_MAX),
        .vector = resolve(command.attributes)};
    // Like mlx5, spread handles without a flow label over the paths of the network.
    if (result.vector.flow_label == 0)
      result.vector.udp_source_port = wire::udp_port_for(random_());
    if (command.pd != 0)
      result.handle = loop_.call([&] { return context().create_ah(command.pd); });
    return result;
  }

  /// Waits on this thread, so the loop and the other programs carry on meanwhile.
  abi::AddressVector resolve(const ibv_ah_attr& address) {
    dataplane::Device& device = context().adapter().device();
    abi::AddressVector vector{};
    wire::IpAddress hop{};
    bool is_down = false;
    const auto look_up = [&] {
      context().check_alive();
      const transport::Port& port = device.engine().port();
      vector = port.vector_for(address);
      is_down = !device.is_up();
      hop = device.host().next_hop({vector.gid});
      return device.host().resolve(port.gids[vector.source_gid_index], {vector.gid});
    };
    const auto deadline =
        std::chrono::steady_clock::now() + dataplane::NeighbourTable::kResolveTimeout;
    for (std::chrono::nanoseconds pause = 50us;;
         pause = std::min<decltype(pause)>(2 * pause, 10ms)) {
      if (const std::optional<wire::MacAddress> mac = loop_.call(look_up)) {
        vector.mac = mac->bytes;
        return vector;
      }
      if (std::chrono::steady_clock::now() >= deadline || hangs_up_within(pause)) break;
    }
    const wire::IpAddress destination{vector.gid};
    if (is_down) {
      throw abi::Error(ETIMEDOUT,
                       fmt::format("{} cannot be reached, because the port of {} is down",
                                   destination.to_string(), device.settings().name));
    }
    throw abi::Error(
        ETIMEDOUT,
        fmt::format(
            "{} did not answer {} within {} s; it must be up, and on the same link or behind "
            "a gateway",
            hop == destination
                ? hop.to_string()
                : fmt::format("{}, the gateway to {},", hop.to_string(), destination.to_string()),
            hop.is_ipv4() ? "ARP" : "NDP", dataplane::NeighbourTable::kResolveTimeout / 1s));
  }

  /// Requires less than a second.
  [[nodiscard]] bool hangs_up_within(std::chrono::nanoseconds pause) const {
    pollfd watched{.fd = socket_.get(), .events = POLLRDHUP};
    const timespec timeout{0, pause.count()};
    return ::ppoll(&watched, 1, &timeout, nullptr) > 0;
  }

  const abi::Fd& socket_;
  const Services& services_;
  dataplane::Loop& loop_;
  Client client_;
  const Adapter* adapter_ = nullptr;  ///< the one that was asked for
  Journal::Reader reader_;
  std::optional<dataplane::MemoryChallenge> challenge_;
  std::unique_ptr<Context> context_;
  std::optional<transport::MemoryHold::Guard> hold_;
  std::optional<Lifeline> lifeline_;
  std::optional<ManagementClient> management_;
  std::vector<uint8_t> body_;
  Descriptors fds_;
  std::minstd_rand random_{std::random_device()()};
};

}  // namespace

void refuse_verbs(const abi::Fd& socket, const abi::Error& error) {
  send_refusal(socket, error.code(), error.what());
}

void serve_verbs(const abi::Fd& socket, const Client& client, const Services& services) {
  Session session(socket, client, services);
  while (session.serve_one()) {
  }
}

}  // namespace urnic::ctrl
