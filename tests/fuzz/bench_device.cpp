#include "bench_device.h"

#include <fmt/format.h>
#include <rte_mbuf.h>
#include <sanitizer/asan_interface.h>

#include "dataplane/dpdk/eal.h"
#include "steering/language/language.h"
#include "transport/harness.h"

namespace urnic::fuzz {
namespace {

constexpr uint16_t kBenchMtu = 1500;
constexpr unsigned kBenchBuffers = 4096;

/// DPDK starts once in a process.
struct Bench {
  dataplane::Eal eal{{}, dataplane::Mempool::Size{kBenchBuffers, kBenchMtu}.total_bytes()};
  dataplane::Mempool pool{{kBenchBuffers, kBenchMtu}};
};

Bench& the_bench() {
  static auto* const bench = new Bench;
  return *bench;
}

class LooseEnd final : public dataplane::Link {
 public:
  explicit LooseEnd(std::vector<rte_mbuf*>& waiting) : waiting_(waiting) {
    give_each_lcore_a_queue(1);
  }

  unsigned receive(unsigned /*lcore*/, std::span<rte_mbuf*> frames) override {
    const auto count = static_cast<ptrdiff_t>(std::min(frames.size(), waiting_.size()));
    std::copy_n(waiting_.begin(), count, frames.begin());
    waiting_.erase(waiting_.begin(), waiting_.begin() + count);
    return count;
  }
  unsigned send(unsigned /*lcore*/, std::span<rte_mbuf*> frames) override {
    for (const rte_mbuf* frame : frames) {
      require(frame->pkt_len <= kBenchMtu + sizeof(wire::EthernetHeader) + sizeof(wire::VlanTag),
              "a device keeps to its MTU");
    }
    rte_pktmbuf_free_bulk(frames.data(), frames.size());
    return frames.size();
  }
  bool is_up() override { return true; }

 private:
  std::vector<rte_mbuf*>& waiting_;
};

wire::MutableBytes spare_room_of(const rte_mbuf* frame) {
  return {dataplane::bytes_in(frame).data() + frame->data_len, rte_pktmbuf_tailroom(frame)};
}

}  // namespace

BenchDevice::BenchDevice(Input& input) {
  Bench& bench = the_bench();
  config::DeviceSettings settings{
      .name = "underlay",
      .mac = kMac,
      .mtu = kBenchMtu,
      .addresses = {{address("192.0.2.1"), 24}, {address("2001:db8::1"), 64}},
      .administrator = address("192.0.2.1")};
  threads_.emplace(config::Settings{});
  const auto add_device = [&](std::unique_ptr<dataplane::Link> link) {
    devices_.push_back(std::make_unique<dataplane::Device>(settings, devices_.size(),
                                                           std::move(link), bench.pool, *threads_));
  };
  add_device(std::make_unique<LooseEnd>(waiting_));
  device_ = devices_.front().get();
  settings.overlay = {"underlay", kVni, {address(input.pick({"192.0.2.2", "2001:db8::2"}))}};
  settings.mtu -= settings.overlay->overhead();
  add_device(device_->add_overlay(*settings.overlay, bench.pool));

  constexpr size_t kBytes = 1024;
  pd_ = std::make_shared<transport::ProtectionDomain>(
      transport::ProtectionDomain{std::make_shared<test::Memory>(kBytes, 0)});
  region_ = std::make_shared<transport::MemoryKey>(
      device_->tables().keys, transport::MemoryKey::Kind::kRegion,
      transport::Grant{pd_, 0, kBytes, 0, IBV_ACCESS_LOCAL_WRITE, pd_->space});
  datagram_qp_ = add_qp(IBV_QPT_UD, 0);
  raw_qp_ = add_qp(IBV_QPT_RAW_PACKET, input.flag() ? IBV_QP_CREATE_CVLAN_STRIPPING : 0);
  for (const char* group : kGroups) {
    subscriptions_.push_back(device_->groups().subscribe(address(group), datagram_qp()));
  }
  add_rules(input.take<uint16_t>());
}

BenchDevice::~BenchDevice() {
  subscriptions_.clear();
  raw_qp_.reset();
  datagram_qp_.reset();
  region_.reset();
  while (!devices_.empty()) devices_.pop_back();
  rte_pktmbuf_free_bulk(waiting_.data(), waiting_.size());
  for (rte_mbuf* frame : delivered_) {
    ASAN_UNPOISON_MEMORY_REGION(frame->buf_addr, frame->buf_len);
    rte_pktmbuf_free(frame);
  }
  require(rte_mempool_avail_count(the_bench().pool.get()) == kBenchBuffers, "no buffer is lost");
}

std::shared_ptr<transport::QueuePair> BenchDevice::add_qp(ibv_qp_type type, uint32_t flags) {
  constexpr uint32_t kDepth = 16;
  abi::CompletionRing completions(2 * kDepth);
  abi::SendRing sends(ibv_qp_cap{.max_send_wr = 1});
  abi::ReceiveRing receives(kDepth, 1);
  const auto cq = std::make_shared<transport::CompletionQueue>(
      transport::CompletionQueue::Setup{test::map(completions)});
  auto qp = std::make_shared<transport::QueuePair>(
      device_->lane(0).engine(),
      transport::QueuePair::Setup{
          .type = type,
          .flags = flags,
          .pd = pd_,
          .send_cq = cq,
          .receive_cq = cq,
          .receives = std::make_shared<transport::ReceiveQueue>(
              device_->lane(0).engine(),
              transport::ReceiveQueue::Setup{.memory = test::map(receives), .pd = pd_}),
          .send_memory = test::map(sends)});
  qp->modify(
      {.qp_state = IBV_QPS_INIT, .port_num = 1},
      IBV_QP_STATE | IBV_QP_PORT | (type == IBV_QPT_UD ? IBV_QP_PKEY_INDEX | IBV_QP_QKEY : 0));
  qp->modify({.qp_state = IBV_QPS_RTR}, IBV_QP_STATE);
  for (uint32_t index = 0; index < kDepth; ++index) {
    uint8_t* entry = receives.entry(index);
    *reinterpret_cast<abi::ReceiveHeader*>(entry) = {index, 1};
    *reinterpret_cast<ibv_sge*>(entry + sizeof(abi::ReceiveHeader)) = {
        0, static_cast<uint32_t>(region_->grant().length), region_->key()};
  }
  receives.record().posted = kDepth;
  return qp;
}

void BenchDevice::add_rules(uint16_t chosen) {
  for (const char* rule :
       {"priority=1 vxlan.vni=42 inner.udp actions=tag:7,decap,qp:{}",
        "priority=2 gre.key=1 inner.ipv6.dst=2001:db8::/64 actions=qp:{}",
        "priority=2 tcp.dport=0/0xf actions=drop", "priority=3 deth.qkey=0 actions=tag:9,roce",
        "dont_trap vlan actions=qp:{}", "type=sniffer actions=qp:{}",
        "type=all_default actions=qp:{}", "egress ip.version=6 actions=drop",
        "chance=50% actions=corrupt", "nth=1-3 actions=duplicate,ecn",
        "udp actions=delay:2ms,jitter:1ms", "chance=30% actions=reorder:2",
        "egress actions=rate:1mbit", "egress chance=50% actions=corrupt,duplicate",
        "qp.psn=0-9 qp.round=1 actions=drop"}) {
    if ((chosen & 1) != 0) {
      flows().add(
          steering::parse_rule(fmt::format(fmt::runtime(rule), value_of(raw_qp_->number()))));
    }
    chosen >>= 1;
  }
}

/// It keeps a reference, so that the bytes after the frame can stay poisoned.
void BenchDevice::deliver(wire::Bytes frame) {
  if (frame.size() < sizeof(wire::EthernetHeader) || delivered_.size() == kBenchBuffers / 16)
    return;
  rte_mbuf* buffer = the_bench().pool.make_frame({frame});
  if (buffer == nullptr) return;
  buffer->pkt_len = buffer->data_len = frame.size();
  ASAN_POISON_MEMORY_REGION(spare_room_of(buffer).data(), spare_room_of(buffer).size());
  rte_mbuf_refcnt_update(buffer, 1);
  waiting_.push_back(buffer);
  delivered_.push_back(buffer);
}

void BenchDevice::run_for(transport::Time duration) {
  for (const transport::Time time : {now_, now_ + duration}) {
    now_ = time;
    for (int passes = 0;; ++passes) {
      require(passes < 10000, "a device comes to rest");
      std::vector<pollfd> unused;
      threads_->control.clock().advance(now_);
      bool is_busy = run_control_round(*threads_, devices_, now_, unused) != transport::kNever;
      for (const auto& device : devices_) is_busy |= device->lane(0).poll(now_);
      if (!is_busy) break;
    }
  }
}

}  // namespace urnic::fuzz
