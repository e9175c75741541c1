// Sends small VXLAN frames from urnic1 through 1,000 rules to a raw packet QP on urnic0, and checks
// each one's tag against its contents. One thread does both. Prints millions of frames a second.

#include "device.h"
#include "vxlan_flows.h"

namespace bench {
namespace {

constexpr uint32_t kDepth = 1024;
constexpr uint16_t kVxlanPort = 4789;
constexpr uint32_t kFirstTag = 0x1000;
constexpr double kDrainSeconds = 10;
static_assert(kFlows % kBatch == 0 && kDepth % kBatch == 0);

struct [[gnu::packed]] Frame {
  UdpHeaders outer;
  VxlanPayload payload;
};

ibv_qp* make_raw_qp(const Device& device, ibv_cq* cq, const ibv_qp_cap& capacity) {
  check(cq != nullptr, "create a completion queue");
  ibv_qp_init_attr init{
      .send_cq = cq, .recv_cq = cq, .cap = capacity, .qp_type = IBV_QPT_RAW_PACKET};
  ibv_qp* qp = ibv_create_qp(device.pd, &init);
  check(qp != nullptr, "create a raw packet QP");
  ibv_qp_attr attr{.qp_state = IBV_QPS_INIT, .port_num = kPort};
  check_status(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PORT), "move a QP to INIT");
  for (const ibv_qp_state state : {IBV_QPS_RTR, IBV_QPS_RTS}) {
    attr.qp_state = state;
    check_status(ibv_modify_qp(qp, &attr, IBV_QP_STATE), "move a QP to RTS");
  }
  return qp;
}

/// GID 0 ends in the MAC's modified EUI-64.
void copy_mac(uint8_t* mac, const Device& device) {
  const ibv_gid gid = device.gid(0);
  std::memcpy(mac, &gid.raw[8], 3);
  std::memcpy(mac + 3, &gid.raw[13], 3);
  mac[0] ^= 2;
}

class Sender {
 public:
  Sender(const Device& device, const Device& receiver)
      : cq_(ibv_create_cq(device.context, kDepth, nullptr, nullptr, 0)),
        qp_(make_raw_qp(
            device, cq_,
            {.max_send_wr = kDepth, .max_send_sge = 1, .max_inline_data = sizeof(Frame)})) {
    ether_header eth{.ether_type = htons(ETHERTYPE_IP)};
    copy_mac(eth.ether_shost, device);
    copy_mac(eth.ether_dhost, receiver);
    for (const VxlanPayload& payload : vxlan_flows()) {
      frames_.push_back(
          {udp_headers(ntohs(payload.inner.udp.source), kVxlanPort, sizeof(Frame)), payload});
      frames_.back().outer.eth = eth;
    }
    for (uint32_t i = 0; i < kBatch; ++i) {
      requests_[i] = {.next = requests_.data() + i + 1,
                      .sg_list = &pieces_[i],
                      .num_sge = 1,
                      .opcode = IBV_WR_SEND,
                      .send_flags = IBV_SEND_INLINE};
    }
    requests_.back().next = nullptr;
    requests_.back().send_flags |= IBV_SEND_SIGNALED;
  }

  /// Posts a batch, if the queue has room and that keeps the total within `limit`.
  void send_up_to(uint64_t limit) {
    if (sent_ + kBatch > limit || (sent_ - completed_ == kDepth && !reap())) return;
    for (ibv_sge& piece : pieces_) {
      piece = {reinterpret_cast<uintptr_t>(&frames_[sent_++ % kFlows]), sizeof(Frame)};
    }
    ibv_send_wr* bad = nullptr;
    check_status(ibv_post_send(qp_, requests_.data(), &bad), "post sends");
  }

  [[nodiscard]] uint64_t sent() const { return sent_; }

 private:
  bool reap() {
    std::array<ibv_wc, kDepth / kBatch> done;
    const int count = ibv_poll_cq(cq_, done.size(), done.data());
    check(count >= 0, "poll for sends");
    for (int i = 0; i < count; ++i) {
      if (done[i].status != IBV_WC_SUCCESS) fail("send", ibv_wc_status_str(done[i].status));
      completed_ += kBatch;
    }
    return count > 0;
  }

  ibv_cq* cq_;
  ibv_qp* qp_;
  std::vector<Frame> frames_;
  std::array<ibv_sge, kBatch> pieces_{};
  std::array<ibv_send_wr, kBatch> requests_{};
  uint64_t sent_ = 0;
  uint64_t completed_ = 0;
};

class Receiver {
 public:
  explicit Receiver(const Device& device) {
    ibv_cq_init_attr_ex attr{.cqe = kDepth,
                             .wc_flags = IBV_WC_EX_WITH_FLOW_TAG | IBV_WC_EX_WITH_BYTE_LEN};
    cq_ = ibv_create_cq_ex(device.context, &attr);
    qp_ = make_raw_qp(device, ibv_cq_ex_to_cq(cq_), {.max_recv_wr = kDepth, .max_recv_sge = 1});
    const ibv_mr* region =
        ibv_reg_mr(device.pd, slots_.data(), kDepth * sizeof(Slot), IBV_ACCESS_LOCAL_WRITE);
    check(region != nullptr, "register memory");
    for (uint32_t i = 0; i < kDepth; ++i) {
      pieces_[i] = {reinterpret_cast<uintptr_t>(&slots_[i]), sizeof(Slot), region->lkey};
      requests_[i] = {.wr_id = i,
                      .next = (i + 1) % kBatch == 0 ? nullptr : &requests_[i + 1],
                      .sg_list = &pieces_[i],
                      .num_sge = 1};
    }
    for (uint32_t rule = 0; rule < kRules; ++rule) add_rule(rule);
    refill();
  }

  /// Takes up to a batch of frames, and says how many.
  size_t receive() {
    ibv_poll_cq_attr attr{};
    int status = ibv_start_poll(cq_, &attr);
    if (status == ENOENT) return 0;
    size_t count = 0;
    while (status == 0) {
      check_frame();
      status = ++count < kBatch ? ibv_next_poll(cq_) : ENOENT;
    }
    if (status != ENOENT) check_status(status, "poll for frames");
    ibv_end_poll(cq_);
    received_ += count;
    refill();
    return count;
  }

  [[nodiscard]] uint64_t posted() const { return posted_; }
  [[nodiscard]] uint64_t received() const { return received_; }

 private:
  struct alignas(64) Slot {
    Frame frame;
  };

  void add_rule(uint32_t rule) {
    struct {
      ibv_flow_attr attr;
      ibv_flow_spec_tunnel vxlan;
      ibv_flow_spec_tcp_udp inner_udp;
      ibv_flow_spec_action_tag tag;
    } flow{
        {.type = IBV_FLOW_ATTR_NORMAL, .size = sizeof(flow), .num_of_specs = 3, .port = kPort},
        {IBV_FLOW_SPEC_VXLAN_TUNNEL, sizeof(flow.vxlan), {htonl(vni_of(rule))}, {htonl(0xffffff)}},
        {static_cast<ibv_flow_spec_type>(IBV_FLOW_SPEC_UDP | IBV_FLOW_SPEC_INNER),
         sizeof(flow.inner_udp),
         {.dst_port = htons(port_of(rule))},
         {.dst_port = 0xffff}},
        {IBV_FLOW_SPEC_ACTION_TAG, sizeof(flow.tag), kFirstTag + rule}};
    check(ibv_create_flow(qp_, &flow.attr) != nullptr, "create a flow rule");
  }

  void check_frame() {
    if (cq_->status != IBV_WC_SUCCESS) fail("receive", ibv_wc_status_str(cq_->status));
    if (ibv_wc_read_byte_len(cq_) != sizeof(Frame) ||
        ibv_wc_read_flow_tag(cq_) != kFirstTag + slots_[cq_->wr_id].frame.payload.rule()) {
      fail("go on", "a frame has the wrong length or tag");
    }
  }

  void refill() {
    for (; posted_ + kBatch <= received_ + kDepth; posted_ += kBatch) {
      ibv_recv_wr* bad = nullptr;
      check_status(ibv_post_recv(qp_, &requests_[posted_ % kDepth], &bad), "post receives");
    }
  }

  ibv_cq_ex* cq_;
  ibv_qp* qp_;
  std::vector<Slot> slots_{kDepth};
  std::array<ibv_sge, kDepth> pieces_{};
  std::array<ibv_recv_wr, kDepth> requests_{};
  uint64_t posted_ = 0;
  uint64_t received_ = 0;
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using namespace bench;
  const double seconds = positive_argument(argc, argv, "SECONDS");
  const Device receiving("urnic0");
  Receiver receiver(receiving);
  Sender sender(Device("urnic1"), receiving);

  // A frame is sent only when a receive awaits it, so all must arrive.
  const double rate = rate_of(seconds, [&] {
    sender.send_up_to(receiver.posted());
    return receiver.receive();
  });
  for (const Stopwatch watch; receiver.received() != sender.sent(); receiver.receive()) {
    if (watch.seconds() > kDrainSeconds) fail("finish", "frames were lost or repeated");
  }
  std::printf("rate %f\n", rate / 1e6);
}
