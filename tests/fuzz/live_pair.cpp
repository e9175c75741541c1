#include "live_pair.h"

#include "ctrl/explain/incident_text.h"
#include "transport/datagram.h"
#include "wire/icrc.h"
#include "wire/run_headers.h"

namespace urnic::fuzz {
namespace {

test::Options make_options(Input& input) {
  return {.type = input.pick({IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_XRC_SEND,
                              IBV_QPT_RAW_PACKET}),
          .psn = input.pick({test::kFirstPsn, wire::kMask24 - 2}),
          .access = input.pick({test::kRemoteAccess, test::kRemoteAccess, 0U}),
          .gid_index = input.flag(),
          .timeout = input.pick<uint8_t>({14, 0, 1}),
          .retry_cnt = input.pick<uint8_t>({7, 1}),
          .rnr_retry = input.pick<uint8_t>({7, 1}),
          .max_rd_atomic = input.pick<uint8_t>({16, 1, 0}),
          .max_dest_rd_atomic = input.pick<uint8_t>({16, 1, 0}),
          .cq_entries = input.pick({32U, 2U}),
          .queue_depth = 8,
          .uses_srq = input.flag()};
}

void explain_incidents(transport::Engine& engine) {
  std::vector<transport::Incident> incidents;
  engine.take_incidents(incidents);
  for (const transport::Incident& incident : incidents) {
    require(!ctrl::explain(incident, {}, ctrl::Reader::kOwner).empty(), "an incident has words");
  }
}

}  // namespace

LivePair::LivePair(Input& input)
    : input_(input),
      options_(make_options(input)),
      a_(first_, options_),
      b_(second_, test::second_end(options_)) {
  using Kind = transport::MemoryKey::Kind;
  for (test::Host* host : {&first_, &second_}) {
    host->add_region(1024, 2048, IBV_ACCESS_REMOTE_READ);
    host->add_key({host->pd, 0, UINT64_MAX, 0, IBV_ACCESS_LOCAL_WRITE}, Kind::kNullRegion);
    host->add_key({host->pd}, Kind::kWindowType1);
    host->add_key({host->pd}, Kind::kWindowType2);
  }
  for (const bool second : {false, true}) {
    const auto& hold = holds_.at(second ? 1 : 0).state;
    end(second).qp->set_memory_hold(hold);
    if (end(second).receives) end(second).receives->queue->set_memory_hold(hold);
  }
  a_.connect(b_);
  b_.connect(a_);
  for (int left = input.pick({4, 4, 0}); left != 0; --left) b_.post_receive(0, kMemoryBytes);
}

uint32_t LivePair::make_key(test::Host& host) {
  const size_t index = input_.below(4 * host.keys.size());
  if (index < host.keys.size()) return host.keys[index]->key();
  return index == host.keys.size() ? foreign_key : host.key;
}

uint64_t LivePair::make_address() { return uint64_t{input_.byte()} * 24; }

std::vector<ibv_sge> LivePair::make_list(test::Host& host) {
  std::vector<ibv_sge> list(input_.pick({1, 1, 2, 3, 0}));
  for (ibv_sge& sge : list) {
    sge = {make_address(), input_.pick({8U, 64U, 1024U, 3000U, 0U, 1U, 129U, 1U << 30}),
           make_key(host)};
  }
  return list;
}

wire::MutableBytes LivePair::post_send(test::Endpoint& end) {
  if (end.options.type == IBV_QPT_XRC_RECV) return {};
  test::Host& peer = &end == &a_ ? second_ : first_;
  test::Work work{
      .opcode = input_.pick({IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_SEND_WITH_INV,
                             IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ,
                             IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD,
                             IBV_WR_ATOMIC_WRITE, IBV_WR_BIND_MW, IBV_WR_LOCAL_INV}),
      .list = make_list(end.host),
      .remote = make_address(),
      .rkey = make_key(peer),
      .flags = input_.below(32) ^ IBV_SEND_SIGNALED};
  if ((work.flags & IBV_SEND_INLINE) != 0) work.list = {end.host.sge(0, input_.byte())};
  if (work.opcode == IBV_WR_SEND_WITH_INV) work.operand = make_key(peer);
  if (work.opcode == IBV_WR_LOCAL_INV) work.operand = make_key(end.host);
  if (work.opcode == IBV_WR_BIND_MW) {
    work.list = {};
    work.bind = {make_address(), input_.pick({4096U, 0U}), make_key(end.host), make_key(end.host),
                 test::kRemoteAccess};
  }
  abi::SendHeader& header = end.post(work);
  return {reinterpret_cast<uint8_t*>(&header), size_t{header.control.blocks} * abi::kBlockBytes};
}

wire::MutableBytes LivePair::post_receive(test::Endpoint& end) {
  if (!end.receives) return {};
  uint8_t* entry = end.receives->ring.entry(end.receives->posted);
  end.post_receive(make_list(end.host));
  return {entry, sizeof(abi::ReceiveHeader) + 3 * sizeof(ibv_sge)};
}

void LivePair::change_state(test::Endpoint& end) {
  const ibv_qp_state state = input_.pick({IBV_QPS_RTS, IBV_QPS_SQD, IBV_QPS_ERR, IBV_QPS_RESET});
  try {
    end.move_to(state);
    if (state == IBV_QPS_RESET) end.connect(&end == &a_ ? b_ : a_);
  } catch (const abi::Error& error) {
    require(state == IBV_QPS_RTS || state == IBV_QPS_SQD, "a QP can always be stopped");
  }
}

void LivePair::toggle_hold(bool second) {
  test::Host& host = end(second).host;
  Hold& hold = holds_.at(second ? 1 : 0);
  if (hold.state->is_held()) {
    require(host.memory->bytes == hold.memory_at_start, "held memory does not change");
    hold.state->end(host.engine);
    host.engine.deliver_kept_frames();
  } else {
    hold.state->begin(host.engine);
    hold.memory_at_start = host.memory->bytes;
  }
}

void LivePair::poll(test::Cq& cq) {
  for (; cq.ring.is_ready(cq.polled); ++cq.polled) {
    const abi::Completion& completion = cq.ring.entry(cq.polled);
    require(completion.status <= IBV_WC_GENERAL_ERR, "a completion has a known status");
  }
  cq.ring.record().polled = cq.polled;
  cq.arm(input_.pick({abi::Arming::kOff, abi::Arming::kSolicited, abi::Arming::kAny}));
}

void LivePair::act() {
  test::Endpoint& actor = end(input_.flag());
  switch (input_.below(9)) {
    case 0:
    case 1:
    case 2: post_send(actor); break;
    case 3:
    case 4: post_receive(actor); break;
    case 5: poll(input_.flag() ? actor.send_cq : actor.receive_cq); break;
    case 6: run_next_timer(); break;
    case 8: toggle_hold(&actor == &b_); break;
    default: change_state(actor);
  }
}

void LivePair::run_next_timer() {
  const transport::Time next =
      std::min(first_.engine.next_deadline(), second_.engine.next_deadline());
  for (test::Host* host : {&first_, &second_}) {
    if (next != transport::kNever) host->advance_to(std::max(next, host->engine.now()));
    host->engine.settle();
  }
}

std::vector<Data> LivePair::transmit(bool from_second, size_t limit) {
  transport::Engine& engine = end(from_second).host.engine;
  if (!engine.has_work()) return {};
  std::vector<Data> buffers(limit, Data(engine.port().max_frame_bytes()));
  std::vector<uint8_t*> starts(limit);
  std::ranges::transform(buffers, starts.begin(), [](Data& buffer) { return buffer.data(); });
  transport::TxBatch batch(starts);
  engine.poll_transmit(batch);

  std::vector<Data> frames;
  for (const transport::TxBatch::Frame& built : batch.frames()) {
    if (built.length == 0) continue;
    const Data& frame = frames.emplace_back(built.data, built.data + built.length);
    if (built.ip_offset == 0) continue;
    const wire::Headers headers = wire::parse(frame).outer;
    require(headers.is_roce() && wire::icrc_is_valid(headers.roce.datagram),
            "an engine sends sound RoCE");
  }
  explain_incidents(engine);
  return frames;
}

void LivePair::receive(bool at_second, const std::vector<Data>& frames) {
  test::Endpoint& receiver = end(at_second);
  transport::Engine& engine = receiver.host.engine;
  for (auto next = frames.begin(); next != frames.end();) {
    const Data& frame = *next++;
    const wire::Packet packet = wire::parse(frame);
    const wire::Headers& headers = packet.outer;
    const bool is_ours = headers.is_roce() && engine.port().has_address(headers.destination());
    transport::QueuePair* qp = is_ours ? engine.find_qp(headers.roce.destination_qp()) : nullptr;
    if (qp != nullptr) {
      while (!engine.join_burst(*qp)) engine.settle();
      transport::PacketRun run;
      run.start(headers.roce, frame.data());
      run.add({frame.data()});
      for (const wire::RunHeaders same(packet);
           next != frames.end() && run.size() < transport::PacketRun::kMaxPackets &&
           same.match(*next);
           ++next) {
        run.add({next->data()});
      }
      engine.handle_run(*qp, run);
    } else if (receiver.options.type == IBV_QPT_RAW_PACKET) {
      transport::receive_frame(*receiver.qp, {frame});
    }
  }
  engine.settle();
  explain_incidents(engine);
}

void LivePair::exchange() {
  for (const bool second : {false, true}) receive(!second, transmit(second, 8));
}

}  // namespace urnic::fuzz
