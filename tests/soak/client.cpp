// One end of a pair that connects, moves checked data and disconnects, again and again.
//
//   soak_client rc|uc|ud|cm ask|answer DEVICE SEED
//
// Standard input is a socket to the other end, and both stop when the asker gets SIGTERM. After
// each batch it prints how many bytes it has checked. Its exit status is an Ending.

#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <unistd.h>

#include <csignal>
#include <map>
#include <optional>
#include <utility>

#include "soak/plan.h"
#include "verbs/fixture.h"

namespace urnic::soak {
namespace {

using namespace verbs;

enum class Ending : uint8_t { kDone, kUnexpected, kWrongData, kNoAnswer, kPeerGone };

/// 134 ms, so a QP gives up after about a second.
constexpr uint8_t kAckTimeout = 15;
constexpr ibv_qp_cap kCap{Plan::kMostTransfers, Plan::kMostTransfers, 1, 1, 64};

volatile std::sig_atomic_t is_told_to_stop = 0;

/// Leaves the cleaning up to the daemon.
[[noreturn]] void end(Ending ending, const std::string& what) {
  std::fprintf(stderr, "%s\n", what.c_str());
  std::_Exit(static_cast<int>(ending));
}

/// Nothing is unwound, since objects that are still in use would refuse to go.
[[noreturn]] void end_for_exception() {
  try {
    throw;
  } catch (const std::system_error& error) {
    end(error.code().value() == ETIMEDOUT ? Ending::kNoAnswer : Ending::kUnexpected, error.what());
  } catch (const std::exception& error) {
    end(Ending::kUnexpected, error.what());
  }
}

void require(bool holds, const char* what, uint64_t number) {
  if (!holds) end(Ending::kWrongData, std::string("wrong ") + what + ' ' + std::to_string(number));
}

template <typename Message>
Message swap_with_peer(Message message) {
  if (::send(STDIN_FILENO, &message, sizeof(message), MSG_NOSIGNAL) != sizeof(message) ||
      TEMP_FAILURE_RETRY(::recv(STDIN_FILENO, &message, sizeof(message), 0)) != sizeof(message)) {
    end(Ending::kPeerGone, "the other end has gone");
  }
  return message;
}

void meet() { swap_with_peer('.'); }

/// Whether `fd` became readable in time. A negative one never does.
bool await(int fd, int milliseconds) {
  std::array<pollfd, 2> watched{{{fd, POLLIN}, {STDIN_FILENO, POLLRDHUP}}};
  TEMP_FAILURE_RETRY(::poll(watched.data(), watched.size(), milliseconds));
  if (watched[1].revents != 0) end(Ending::kPeerGone, "the other end has gone");
  return watched[0].revents != 0;
}

/// What one end has for one connection, apart from the QP.
class Round {
 public:
  Round(ibv_context* context, ibv_qp_type type, bool asks, uint64_t seed)
      : type_(type),
        asks_(asks),
        random_(seed),
        pd_(own(ibv_alloc_pd(context))),
        channel_(random_() % 2 == 0 ? own(ibv_create_comp_channel(context)) : nullptr),
        cq_(own(ibv_create_cq(context, Plan::kMostTransfers, nullptr, channel_.get(), 0))),
        storage_(Plan::kBytes + (is_reliable() ? 0 : Plan::kMostTransfers * slot_bytes())),
        region_(own(ibv_reg_mr(pd_.get(), storage_.data(), storage_.size(), kFullAccess))) {}

  [[nodiscard]] ibv_pd* pd() const { return pd_.get(); }
  [[nodiscard]] ibv_qp_init_attr qp_attributes() const {
    return {.send_cq = cq_.get(), .recv_cq = cq_.get(), .cap = kCap, .qp_type = type_};
  }

  /// `ah` and `peer_qp` are for UD.
  void run(ibv_qp* qp, ibv_ah* ah = nullptr, uint32_t peer_qp = 0) {
    const ibv_sge peer = swap_with_peer(ibv_sge{address_at(0), 0, region_->rkey});
    // On the others, a late message of one batch would land in the next.
    for (uint64_t left = is_reliable() ? 1 + random_() % 8 : 1; left != 0; --left) {
      const Plan plan(type_, random_());
      std::ranges::copy(asks_ ? plan.before.asker : plan.before.answerer, storage_.begin());
      const uint64_t bytes = asks_ ? ask(plan, qp, peer, ah, peer_qp) : answer(plan, qp);
      std::printf("%lu\n", bytes);
      std::fflush(stdout);
    }
    meet();
  }

 private:
  [[nodiscard]] bool is_reliable() const { return type_ == IBV_QPT_RC; }
  [[nodiscard]] uint32_t header_bytes() const { return type_ == IBV_QPT_UD ? kGrhBytes : 0; }
  [[nodiscard]] uint32_t slot_bytes() const { return header_bytes() + Plan::longest(type_); }
  [[nodiscard]] uint64_t address_at(uint32_t offset) const {
    return address_of(storage_.data()) + offset;
  }
  [[nodiscard]] ibv_sge sge(uint32_t offset, uint32_t length) const {
    return {address_at(offset), length, region_->lkey};
  }

  uint64_t ask(const Plan& plan, ibv_qp* qp, ibv_sge peer, ibv_ah* ah, uint32_t peer_qp) {
    meet();
    const uint32_t count = plan.transfers.size();
    const auto is_signalled = [&](uint32_t id) { return id % 3 == 0 || id + 1 == count; };
    uint64_t read = 0;
    for (uint32_t id = 0; id < count; ++id) {
      const Transfer& transfer = plan.transfers[id];
      Request request(transfer.opcode, {sge(transfer.offset, transfer.length)});
      request.id(id).operand(id).at(peer.addr + transfer.offset, peer.lkey);
      if (transfer.is_atomic()) {
        request.wr.wr.atomic = {peer.addr, transfer.compare_or_add, transfer.swap, peer.lkey};
      }
      if (transfer.is_atomic() || transfer.opcode == IBV_WR_RDMA_READ) {
        read += transfer.length;
      } else if (transfer.length <= kCap.max_inline_data && id % 2 == 0) {
        request.flag(IBV_SEND_INLINE);
      }
      if (ah != nullptr) request.to(ah, peer_qp);
      if (!is_signalled(id)) request.unsignalled();
      must(request.post(qp));
    }
    for (uint32_t id = 0; id < count; ++id) {
      if (is_signalled(id)) require(await_completion().wr_id == id, "completion in place of", id);
    }
    require_memory(plan.after.asker, plan.after.asker);
    meet();
    return read;
  }

  uint64_t answer(const Plan& plan, ibv_qp* qp) {
    std::vector<uint32_t> awaited;
    uint64_t written = 0;
    for (uint32_t id = 0; id < plan.transfers.size(); ++id) {
      const Transfer& transfer = plan.transfers[id];
      if (transfer.opcode == IBV_WR_RDMA_WRITE) written += transfer.length;
      if (!transfer.takes_receive()) continue;
      awaited.push_back(id);
      // After a loss a message takes an earlier one's receive, so those are all alike.
      const uint32_t offset = is_reliable() ? transfer.offset : Plan::kBytes + id * slot_bytes();
      post_receive(qp, {sge(offset, is_reliable() ? transfer.length : slot_bytes())}, offset);
    }
    meet();
    meet();
    if (!is_reliable()) return check_what_arrives(plan);
    for (const uint32_t id : awaited) {
      const ibv_wc completion = await_completion();
      require(completion.imm_data == id, "receive in place of", id);
      written += check_receive(plan, completion);
    }
    require_memory(plan.after.answerer, plan.after.answerer);
    return written;
  }

  /// Messages may be lost, repeated or late, but each that is reported must be right.
  uint64_t check_what_arrives(const Plan& plan) {
    uint64_t bytes = 0;
    await(-1, 5);
    while (const std::optional<ibv_wc> completion = poll_once()) {
      bytes += check_receive(plan, *completion);
    }
    require_memory(plan.before.answerer, plan.after.answerer);
    return bytes;
  }

  [[nodiscard]] uint32_t check_receive(const Plan& plan, const ibv_wc& completion) const {
    const uint32_t id = completion.imm_data;
    require((completion.wc_flags & IBV_WC_WITH_IMM) != 0 && id < plan.transfers.size(), "immediate",
            id);
    const Transfer& transfer = plan.transfers[id];
    require(completion.opcode == (transfer.is_send() ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM),
            "opcode of transfer", id);
    require(completion.byte_len == header_bytes() + transfer.length, "length of transfer", id);
    const uint64_t offset =
        transfer.is_send() ? completion.wr_id + header_bytes() : transfer.offset;
    require(std::memcmp(storage_.data() + offset, plan.after.answerer.data() + transfer.offset,
                        transfer.length) == 0,
            "data of transfer", id);
    return transfer.length;
  }

  /// Each byte must be as in one of the two.
  void require_memory(const Bytes& one, const Bytes& other) const {
    if (std::memcmp(storage_.data(), one.data(), one.size()) == 0) return;
    for (size_t at = 0; at < one.size(); ++at) {
      // A message may be landing, so the byte is read once.
      const uint8_t byte = *static_cast<const volatile uint8_t*>(&storage_[at]);
      if (byte != one[at] && byte != other[at]) require(false, "byte at offset", at);
    }
  }

  std::optional<ibv_wc> poll_once() {
    ibv_wc completion{};
    const int count = ibv_poll_cq(cq_.get(), 1, &completion);
    if (count < 0) must(-count);
    if (count == 0) return std::nullopt;
    if (completion.status == IBV_WC_SUCCESS) return completion;
    end(completion.status == IBV_WC_RETRY_EXC_ERR ? Ending::kNoAnswer : Ending::kUnexpected,
        ibv_wc_status_str(completion.status));
  }

  ibv_wc await_completion() {
    for (bool is_armed = false;;) {
      if (const std::optional<ibv_wc> completion = poll_once()) return *completion;
      if (!channel_) {
        await(-1, 1);
      } else if (!std::exchange(is_armed, !is_armed)) {
        must(ibv_req_notify_cq(cq_.get(), 0));
      } else {
        ibv_cq* cq = nullptr;
        void* unused = nullptr;
        await(channel_->fd, -1);
        if (ibv_get_cq_event(channel_.get(), &cq, &unused) != 0) must(errno);
        ibv_ack_cq_events(cq, 1);
      }
    }
  }

  ibv_qp_type type_;
  bool asks_;
  std::mt19937_64 random_;
  Owned<ibv_pd> pd_;
  Owned<ibv_comp_channel> channel_;
  Owned<ibv_cq> cq_;
  Bytes storage_;
  Owned<ibv_mr> region_;
};

void run_by_hand(const std::string& name, ibv_qp_type type, bool asks, uint64_t seed) {
  const Device device(name);
  Round round(device.context.get(), type, asks, seed);
  ibv_qp_init_attr attributes = round.qp_attributes();
  const Owned<ibv_qp> qp = own(ibv_create_qp(round.pd(), &attributes));
  ibv_ah_attr peer = swap_with_peer(device.address(static_cast<GidIndex>(seed % 3)));
  const uint32_t peer_qp = swap_with_peer(qp->qp_num);
  if (type != IBV_QPT_UD) {
    connect(qp.get(), peer, peer_qp, static_cast<ibv_mtu>(IBV_MTU_256 + seed % 5), kAckTimeout);
    return round.run(qp.get());
  }
  activate(qp.get());
  round.run(qp.get(), own(ibv_create_ah(round.pd(), &peer)).get(), peer_qp);
}

void must_cm(int result, int line = __builtin_LINE()) {
  if (result != 0) must(errno, "rdma_cm", line);
}

/// Returns the id that the event is for.
rdma_cm_id* await_event(rdma_event_channel* channel, rdma_cm_event_type wanted) {
  rdma_cm_event* event = nullptr;
  await(channel->fd, -1);
  must_cm(rdma_get_cm_event(channel, &event));
  if (event->event != wanted) {
    end(event->status == -ETIMEDOUT ? Ending::kNoAnswer : Ending::kUnexpected,
        std::string(rdma_event_str(event->event)) + ", status " + std::to_string(event->status));
  }
  rdma_cm_id* id = event->id;
  must_cm(rdma_ack_cm_event(event));
  return id;
}

void run_by_cm(const std::string& name, bool asks, uint64_t seed) {
  sockaddr_in address{.sin_family = AF_INET};
  const ibv_gid gid = Device(name).gid(kIpv4);
  std::memcpy(&address.sin_addr, &gid.raw[12], sizeof(address.sin_addr));
  rdma_event_channel* channel = rdma_create_event_channel();
  if (channel == nullptr) must(errno);
  rdma_cm_id* first = nullptr;
  must_cm(rdma_create_id(channel, &first, nullptr, RDMA_PS_TCP));
  must_cm(rdma_bind_addr(first, reinterpret_cast<sockaddr*>(&address)));
  if (!asks) must_cm(rdma_listen(first, 1));
  address.sin_port = rdma_get_src_port(first);
  address = swap_with_peer(address);
  constexpr int kResolveMs = 2000;
  if (asks) {
    must_cm(rdma_resolve_addr(first, nullptr, reinterpret_cast<sockaddr*>(&address), kResolveMs));
    await_event(channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    must_cm(rdma_resolve_route(first, kResolveMs));
  }
  rdma_cm_id* id =
      await_event(channel, asks ? RDMA_CM_EVENT_ROUTE_RESOLVED : RDMA_CM_EVENT_CONNECT_REQUEST);
  uint8_t timeout = kAckTimeout;
  must_cm(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));

  Round round(id->verbs, IBV_QPT_RC, asks, seed);
  ibv_qp_init_attr attributes = round.qp_attributes();
  must_cm(rdma_create_qp(id, round.pd(), &attributes));
  rdma_conn_param parameters{
      .responder_resources = 8, .initiator_depth = 8, .retry_count = 7, .rnr_retry_count = 7};
  must_cm(asks ? rdma_connect(id, &parameters) : rdma_accept(id, &parameters));
  await_event(channel, RDMA_CM_EVENT_ESTABLISHED);
  round.run(id->qp);
  if (asks) must_cm(rdma_disconnect(id));
  await_event(channel, RDMA_CM_EVENT_DISCONNECTED);
  rdma_destroy_qp(id);
  if (id != first) must_cm(rdma_destroy_id(id));
  must_cm(rdma_destroy_id(first));
  rdma_destroy_event_channel(channel);
}

void run(const std::string& kind, bool asks, const std::string& device, uint64_t seed) {
  const std::map<std::string, ibv_qp_type> types{
      {"rc", IBV_QPT_RC}, {"uc", IBV_QPT_UC}, {"ud", IBV_QPT_UD}};
  for (std::mt19937_64 seeds(seed);;) {
    const bool stops = is_told_to_stop != 0;
    if (swap_with_peer(stops) || stops) return;
    kind == "cm" ? run_by_cm(device, asks, seeds())
                 : run_by_hand(device, types.at(kind), asks, seeds());
  }
}

}  // namespace
}  // namespace urnic::soak

// NOLINTNEXTLINE(bugprone-exception-escape): end_for_exception() takes them
int main(int argc, char** argv) {
  using namespace urnic::soak;
  if (argc != 5) end(Ending::kUnexpected, "give rc|uc|ud|cm ask|answer DEVICE SEED");
  std::signal(SIGTERM, [](int /*signal*/) { is_told_to_stop = 1; });
  GTEST_FLAG_SET(throw_on_failure, true);
  std::set_terminate(end_for_exception);
  run(argv[1], std::string(argv[2]) == "ask", argv[3], std::stoull(argv[4]));
}
