#include "harness.h"

#include <fmt/format.h>

#include <stdexcept>

#include "wire/checksum.h"
#include "wire/icrc.h"
#include "wire/run_headers.h"

namespace urnic::test {
namespace {

using transport::TxBatch;

constexpr size_t kFrameBytes = 1600;
constexpr Time kLatency = 5us;

ibv_qp_cap cap_for(const Options& options) {
  return {.max_send_wr = options.queue_depth, .max_send_sge = 30, .max_inline_data = 512};
}

transport::Engine::Setup engine_setup(uint8_t id, const transport::CongestionSettings& congestion,
                                      std::optional<wire::Trust> modelled_link, Host& host) {
  return {.port = {.mac = Host::mac_of(id),
                   .gids = {wire::IpAddress::from_ipv4({192, 0, 2, id}),
                            wire::IpAddress::parse(fmt::format("2001:db8::{}", id)).value()}},
          .congestion = congestion,
          .copy_lent_payloads = [&host] { host.copy_lent_payloads(); },
          .modelled_link = modelled_link};
}

}  // namespace

Options second_end(Options options) {
  if (options.type == IBV_QPT_XRC_SEND) options.type = IBV_QPT_XRC_RECV;
  return options;
}

Memory::Memory(size_t size, uint32_t seed) : bytes(size) {
  std::mt19937_64 random(seed);
  for (size_t i = 0; i < size; i += sizeof(uint64_t)) {
    const uint64_t noise = random();
    std::memcpy(&bytes[i], &noise, sizeof(noise));
  }
}

size_t Memory::copy(transport::Direction direction, std::span<const iovec> local,
                    std::span<const iovec> program) {
  if (before_next_copy) std::exchange(before_next_copy, {})();
  size_t copied = 0;
  size_t used = 0;
  for (const iovec& range : program) {
    auto address = reinterpret_cast<uint64_t>(range.iov_base);
    for (const uint64_t end = address + range.iov_len; address != end;) {
      if (address >= bytes.size()) return copied;
      const size_t part =
          std::min({end - address, local[0].iov_len - used, bytes.size() - address});
      uint8_t* outside = static_cast<uint8_t*>(local[0].iov_base) + used;
      if (direction == transport::Direction::kToProgram) {
        std::memcpy(&bytes[address], outside, part);
      } else {
        std::memcpy(outside, &bytes[address], part);
      }
      address += part;
      copied += part;
      used += part;
      if (used == local[0].iov_len) {
        local = local.subspan(1);
        used = 0;
      }
    }
  }
  return copied;
}

Data Memory::read(uint64_t address, size_t length) const {
  if (address + length > bytes.size()) throw std::out_of_range("the test needs more memory");
  return {bytes.data() + address, bytes.data() + address + length};
}

uint64_t Memory::word(uint64_t address) const {
  uint64_t value = 0;
  std::memcpy(&value, &bytes[address], sizeof(value));
  return value;
}

void Memory::write(uint64_t address, wire::Bytes data) {
  if (address + data.size() > bytes.size()) throw std::out_of_range("the test needs more memory");
  std::ranges::copy(data, bytes.data() + address);
}

wire::RocePacket Frame::packet() const {
  const wire::Headers headers = wire::parse(bytes).outer;
  if (!headers.is_roce()) throw std::runtime_error("the frame is not RoCE");
  if (!wire::icrc_is_valid(headers.roce.datagram)) throw std::runtime_error("the ICRC is wrong");
  return headers.roce;
}

void Frame::patch(const std::function<void(const wire::RocePacket&)>& change) {
  const wire::RocePacket roce = packet();
  change(roce);
  if (!roce.is_ipv6()) {
    wire::Ipv4Header& ip = writable(roce.ipv4());
    ip.checksum.set(0);
    ip.checksum.set(wire::Checksum().add(wire::bytes_of(ip)).finish());
  }
  wire::write_icrc({&writable(roce.datagram[0]), roce.datagram.size()});
}

void Frame::mark_congestion() {
  patch([](const wire::RocePacket& roce) {
    if ((roce.traffic_class() & wire::kEcnMask) == 0) return;
    writable(roce.datagram[1]) |= roce.is_ipv6() ? 0x30 : 0x03;
  });
}

Host::Host(uint8_t id, size_t memory_bytes, const transport::CongestionSettings& congestion,
           std::optional<wire::Trust> modelled_link)
    : tables({.first_qp_number = id * 0x100U, .random_key = std::mt19937(id)}),
      engine(engine_setup(id, congestion, modelled_link, *this), tables),
      memory(std::make_shared<Memory>(memory_bytes, id)),
      pd(std::make_shared<transport::ProtectionDomain>(transport::ProtectionDomain{memory})),
      key(add_region(0, 2 * kUnmapped, kAllAccess)) {
  engine.watch_incidents([this] { ++incidents; });
}

uint32_t Host::add_key(transport::Grant grant, MemoryKey::Kind kind) {
  if (!grant.space) grant.space = grant.pd->space;
  return keys.emplace_back(std::make_shared<MemoryKey>(engine.keys(), kind, std::move(grant)))
      ->key();
}

void Host::share_memory() {
  keys.front()->set_extents(std::array{
      transport::ExtentMap::Entry{.length = memory->bytes.size(),
                                  .source = reinterpret_cast<uint64_t>(memory->bytes.data()),
                                  .kind = transport::ExtentKind::kShared}});
}

void Host::receive(const Frames& frames) {
  engine.deliver_kept_frames();
  for (auto next = frames.begin(); next != frames.end();) {
    const wire::Packet parsed = wire::parse(next->bytes);
    if (!parsed.outer.is_roce()) throw std::runtime_error("the frame is not RoCE");
    const wire::RocePacket& first = parsed.outer.roce;
    transport::PacketRun run;
    run.start(first, next->bytes.data());
    for (const wire::RunHeaders headers(parsed);
         next != frames.end() && run.size() < longest_run && headers.match(next->bytes); ++next) {
      run.add({next->bytes.data()});
    }
    transport::QueuePair* qp = engine.find_qp(first.destination_qp());
    if (qp == nullptr) {
      engine.counters().add(Counter::kDropUnknownQp, run.size());
      continue;
    }
    while (!engine.join_burst(*qp)) engine.settle();
    engine.handle_run(*qp, run);
  }
  engine.settle();
}

Frames Host::transmit_burst(size_t limit) {
  // NOLINTNEXTLINE(*-member-init): the buffers are large, and the engine fills those that it uses.
  std::array<std::array<uint8_t, kFrameBytes>, TxBatch::kMaxFrames> storage;
  std::array<uint8_t*, TxBatch::kMaxFrames> buffers{};
  std::ranges::transform(storage, buffers.begin(), [](auto& buffer) { return buffer.data(); });

  TxBatch batch({buffers.data(), limit});
  engine.poll_transmit(batch);
  Frames frames;
  for (const TxBatch::Frame& built : batch.frames()) {
    if (built.length == 0) continue;
    frames.push_back({{built.data, built.data + built.length}, engine.now()});
    std::ignore = frames.back().packet();
  }
  return frames;
}

Frames Host::transmit() {
  engine.deliver_kept_frames();
  Frames frames;
  for (int polls = 0; engine.has_work(); ++polls) {
    if (polls == 1000) throw std::runtime_error("the engine never runs out of work");
    std::ranges::move(transmit_burst(TxBatch::kMaxFrames), std::back_inserter(frames));
  }
  sent.insert(sent.end(), frames.begin(), frames.end());
  return frames;
}

void Host::advance_to(Time time) {
  engine.set_time(time);
  engine.handle_timeouts();
}

void ExplainedEventLog::post(abi::Event event) {
  EventLog::post(event);
  if (host.incidents != 0) return;
  EXPECT_THAT(types.back(), testing::AnyOf(IBV_EVENT_COMM_EST, IBV_EVENT_SQ_DRAINED,
                                           IBV_EVENT_QP_LAST_WQE_REACHED))
      << "the event came before its reason";
}

Cq::Cq(Host& host, uint32_t entries)
    : host(host),
      ring(entries),
      queue(std::make_shared<transport::CompletionQueue>(
          transport::CompletionQueue::Setup{map(ring), {channel}, {events}})) {}

Completions Cq::poll() {
  Completions completions;
  for (; ring.is_ready(polled); ++polled) completions.push_back(ring.entry(polled));
  ring.record().polled = polled;
  return completions;
}

Statuses Cq::statuses() {
  Statuses result;
  uint64_t lowest_id = 0;
  for (const abi::Completion& completion : poll()) {
    EXPECT_GE(completion.wr_id, lowest_id);
    lowest_id = completion.wr_id + 1;
    result.push_back(static_cast<ibv_wc_status>(completion.status));
  }
  return result;
}

void Cq::arm(abi::Arming arming) {
  ring.record().arming = arming;
  queue->notify_if_armed();
}

Receives::Receives(Host& host, transport::ReceiveQueue::Setup setup, uint32_t depth)
    : ring(depth, abi::kMaxSge) {
  setup.memory = map(ring);
  setup.pd = host.pd;
  setup.events = {events};
  queue = std::make_shared<transport::ReceiveQueue>(host.engine, std::move(setup));
}

void Receives::post(const std::vector<ibv_sge>& list) {
  auto* header = reinterpret_cast<abi::ReceiveHeader*>(ring.entry(posted));
  *header = {posted, static_cast<uint32_t>(list.size())};
  std::ranges::copy(list, reinterpret_cast<ibv_sge*>(header + 1));
  ring.record().posted = ++posted;
}

Endpoint::Endpoint(Host& host, const Options& options, std::shared_ptr<Receives> srq)
    : host(host),
      options(options),
      send_cq(host, options.cq_entries),
      receive_cq(host, options.cq_entries),
      receives(std::move(srq)),
      ring(cap_for(options)) {
  transport::QueuePair::Setup setup;
  setup.type = options.type;
  if (options.type == IBV_QPT_XRC_RECV) {
    setup.xrcd =
        std::make_shared<transport::XrcDomain>(transport::XrcDomain{std::make_shared<int>()});
    receives = std::make_shared<Receives>(
        host,
        transport::ReceiveQueue::Setup{.shared = true, .xrcd = setup.xrcd, .cq = receive_cq.queue},
        options.queue_depth);
  } else {
    setup.cap = cap_for(options);
    setup.pd = host.pd;
    setup.send_cq = send_cq.queue;
    setup.send_memory = map(ring);
  }
  if (options.type != IBV_QPT_XRC_RECV && options.type != IBV_QPT_XRC_SEND) {
    if (!receives) {
      receives = std::make_shared<Receives>(
          host, transport::ReceiveQueue::Setup{.shared = options.uses_srq}, options.queue_depth);
    }
    setup.receive_cq = receive_cq.queue;
    setup.receives = receives->queue;
  }
  qp = std::make_shared<transport::QueuePair>(host.engine, std::move(setup));
  qp->listeners().push_back({events});
}

ibv_ah_attr Endpoint::peer_address() const {
  ibv_ah_attr address{
      .grh = {.sgid_index = options.gid_index, .traffic_class = options.traffic_class},
      .is_global = 1,
      .port_num = 1};
  std::ranges::copy(peer_->host.engine.port().gids[options.gid_index].bytes, address.grh.dgid.raw);
  return address;
}

abi::AddressVector Endpoint::peer_vector() const {
  abi::AddressVector vector = host.engine.port().vector_for(peer_address());
  vector.mac = peer_->host.engine.port().mac.bytes;
  return vector;
}

void Endpoint::connect(Endpoint& peer) {
  peer_ = &peer;
  const ibv_qp_attr attributes{.path_mtu = IBV_MTU_1024,
                               .qkey = kQkey,
                               .rq_psn = options.psn,
                               .sq_psn = options.psn,
                               .dest_qp_num = peer.number(),
                               .qp_access_flags = options.access,
                               .ah_attr = peer_address(),
                               .max_rd_atomic = options.max_rd_atomic,
                               .max_dest_rd_atomic = options.max_dest_rd_atomic,
                               .min_rnr_timer = options.min_rnr_timer,
                               .port_num = 1,
                               .timeout = options.timeout,
                               .retry_cnt = options.retry_cnt,
                               .rnr_retry = options.rnr_retry};
  const bool is_ud = options.type == IBV_QPT_UD;
  uint32_t to_rtr = is_ud ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
  uint32_t to_rts = IBV_QP_SQ_PSN;
  if (qp->is_reliable()) {
    to_rtr |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    to_rts |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
  }
  uint32_t to_init = IBV_QP_PKEY_INDEX | (is_ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
  if (options.type == IBV_QPT_RAW_PACKET) to_init = to_rtr = to_rts = 0;
  move_to(IBV_QPS_INIT, attributes, to_init | IBV_QP_PORT);
  if (options.state >= IBV_QPS_RTR) move_to(IBV_QPS_RTR, attributes, to_rtr);
  if (options.state >= IBV_QPS_RTS) move_to(IBV_QPS_RTS, attributes, to_rts);
}

void Endpoint::move_to(ibv_qp_state state, ibv_qp_attr attributes, uint32_t mask) {
  attributes.qp_state = state;
  qp->modify(attributes, mask | IBV_QP_STATE, peer_->host.engine.port().mac);
  if (state != IBV_QPS_RESET) return;
  posted_ = next_block_ = 0;
  if (receives && !receives->queue->setup().shared) receives->posted = 0;
}

abi::SendHeader& Endpoint::post(const Work& work) {
  uint8_t* const entry = ring.block(next_block_);
  auto& header = *reinterpret_cast<abi::SendHeader*>(entry);
  header.control = {.opcode = static_cast<uint8_t>(work.opcode),
                    .flags = static_cast<uint8_t>(work.flags),
                    .operand = work.operand,
                    .srq_number = peer_->receives ? peer_->receives->queue->number() : 0,
                    .wr_id = posted_};
  if (options.type == IBV_QPT_UD) {
    header.datagram = {peer_vector(), peer_->number(), work.qkey};
  } else if (work.opcode == IBV_WR_BIND_MW) {
    header.bind = work.bind;
  } else {
    header.atomic = {
        {work.remote, work.rkey.value_or(peer_->host.key)}, work.swap_or_add, work.compare};
  }

  uint8_t* end = entry + abi::data_offset(options.type, work.opcode);
  for (const ibv_sge& sge : work.list) {
    header.control.length += sge.length;
    if ((work.flags & IBV_SEND_INLINE) != 0) {
      end = std::ranges::copy(memory().read(sge.addr, sge.length), end).out;
    } else {
      end = std::ranges::copy(abi::bytes_of(sge), end).out;
      ++header.control.sge_count;
    }
  }
  header.control.blocks = abi::blocks_for(end - entry);
  next_block_ += header.control.blocks;
  if (work.tamper) work.tamper(header);
  ring.record().posted = ++posted_;
  if (ring.record().wants_doorbell != 0) qp->ring_doorbell();
  return header;
}

void Endpoint::post_receive(const std::vector<ibv_sge>& list) {
  receives->post(list);
  if (receives->ring.record().wants_doorbell != 0) qp->ring_doorbell();
}

Frame Endpoint::craft(const Script& script) const {
  using wire::Be24, wire::Be32, wire::Be64;
  Data buffer(kFrameBytes);
  uint8_t* const start = buffer.data();
  TxBatch batch({&start, 1});
  const transport::OpenPacket packet = batch.add_roce(
      *qp, host.engine.port().route_for(peer_vector()).value(),
      {.opcode = wire::make_opcode(
           qp->connected() != nullptr ? qp->connected()->path().service : wire::Service::kUd,
           script.code),
       .destination = peer_->qp->number(),
       .psn = wire::Psn(script.psn),
       .ack_request = true},
      script.payload.size());
  const wire::OpcodeInfo& info = packet.info;
  const Be32 rkey(peer_->host.key);
  packet.set(info.deth, wire::Deth{Be32(kQkey), 0, Be24(number())});
  packet.set(info.feth, Be32(script.operand));
  packet.set(info.reth, wire::Reth{Be64(script.address), rkey, Be32(script.length)});
  packet.set(info.atomic_eth, wire::AtomicEth{Be64(script.address), rkey, Be64(script.operand)});
  packet.set(info.aeth, wire::Aeth{script.syndrome, Be24(0)});
  packet.set(info.atomic_ack_eth, Be64(script.operand));
  std::ranges::copy(script.payload, packet.payload());
  buffer.resize(batch.frames()[0].length);
  wire::write_icrc(std::span(buffer).subspan(batch.frames()[0].ip_offset));
  return {buffer};
}

Network::Network(size_t memory_bytes, const Faults& faults)
    : first(1, memory_bytes), second(2, memory_bytes), faults_(faults), random_(faults.seed) {}

bool Network::happens(double chance) { return random_() < chance * std::mt19937::max(); }

void Network::launch(Host& from, Host& to) {
  for (const Frame& frame : from.transmit()) {
    if ((drops && drops(frame)) || happens(faults_.loss)) continue;
    for (int copies = happens(faults_.duplication) ? 2 : 1; copies != 0; --copies) {
      const Time delay = kLatency * (happens(faults_.reordering) ? 1 + random_() % 8 : 0);
      flights_.emplace(frame.sent_at + kLatency + delay, Flight{&to, frame});
    }
  }
}

void Network::run_for(Time duration) {
  const Time end = first.engine.now() + duration;
  for (;;) {
    launch(first, second);
    launch(second, first);
    if (first.engine.now() == end) return;
    const Time now = std::min({end, first.engine.next_deadline(), second.engine.next_deadline(),
                               flights_.empty() ? end : flights_.begin()->first});
    Frames to_first;
    Frames to_second;
    while (!flights_.empty() && flights_.begin()->first == now) {
      Flight flight = std::move(flights_.extract(flights_.begin()).mapped());
      (flight.to == &first ? to_first : to_second).push_back(std::move(flight.frame));
    }
    first.advance_to(now);
    second.advance_to(now);
    first.receive(to_first);
    second.receive(to_second);
  }
}

Connection::Connection(const Options& options, const Faults& faults)
    : Network(options.memory_bytes, faults), a(first, options), b(second, second_end(options)) {
  a.connect(b);
  b.connect(a);
}

Acks acks_in(const Frames& frames) {
  Acks acks;
  for (const Frame& frame : frames) {
    if (frame.code() == Code::kAck) acks.emplace_back(frame.psn(), frame.packet().aeth().syndrome);
  }
  return acks;
}

std::vector<int> naks_in(const Frames& frames) {
  std::vector<int> naks;
  for (const auto& [psn, syndrome] : acks_in(frames)) {
    if (syndrome >= wire::Aeth::kRnrNak) naks.push_back(syndrome);
  }
  return naks;
}

testing::AssertionResult same_bytes(const Data& actual, const Data& expected) {
  if (actual == expected) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "the first difference is at byte "
         << std::ranges::mismatch(actual, expected).in1 - actual.begin();
}

}  // namespace urnic::test
