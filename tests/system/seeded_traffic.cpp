// Runs a seeded mix of operations from one device to another, or to itself, and checks every byte
// of its memory against a model. What it prints depends on the seed alone, but for the frames.
//
//   seeded_traffic FROM TO SEED [sniffer|rule DEVICE]
//
// With the last two words, a raw packet QP on DEVICE watches the traffic, by a sniffer rule or by
// an ordinary rule for RoCE's port. Each line starts with "completion", "memory" or "frame".

#include <arpa/inet.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <deque>
#include <optional>

#include "verbs/pages.h"

namespace urnic::verbs {
namespace {

constexpr uint32_t kMtu = 1024;
constexpr uint32_t kLongestList = 40;
constexpr ibv_qp_cap kCap{kLongestList + 1, kLongestList + 1, 4, 4, 256};
constexpr uint32_t kMulticastQp = 0xffffff;
/// The payload of the last packet.
constexpr std::string_view kFarewell = "That was the last of the traffic.";

/// Registered memory that is handed out once, with a model of what it should hold. Its keys know it
/// by a fixed address, so that the packets do not depend on where it is mapped.
struct Arena {
  static constexpr uint32_t kBytes = 2U << 20;
  static constexpr uint64_t kIova = 1ULL << 40;

  Arena(const Device& device, unsigned access, unsigned seed) : model(random_bytes(kBytes, seed)) {
    std::ranges::copy(model, pages.data());
    mr = own(ibv_reg_mr_iova2(device.pd.get(), pages.data(), kBytes, kIova, access));
  }

  Pages pages{kBytes};
  Bytes model;
  Owned<ibv_mr> mr;
  uint32_t used = 0;
};

struct Piece {
  [[nodiscard]] uint64_t iova() const { return Arena::kIova + offset; }
  [[nodiscard]] uint8_t* memory() const { return arena->pages.data() + offset; }
  [[nodiscard]] std::span<uint8_t> model() const { return {&arena->model[offset], length}; }

  Arena* arena;
  uint32_t offset;
  uint32_t length;
};
using Pieces = std::vector<Piece>;

std::vector<ibv_sge> list_of(const Pieces& pieces, bool is_inline = false) {
  std::vector<ibv_sge> list;
  for (const Piece& piece : pieces) {
    list.push_back({is_inline ? address_of(piece.memory()) : piece.iova(), piece.length,
                    piece.arena->mr->lkey});
  }
  return list;
}

void copy_in_model(const Pieces& from, const Pieces& to) {
  Bytes bytes;
  for (const Piece& piece : from) std::ranges::copy(piece.model(), std::back_inserter(bytes));
  const uint8_t* next = bytes.data();
  for (const Piece& piece : to) {
    std::copy_n(next, piece.length, piece.model().begin());
    next += piece.length;
  }
}

/// A device, with pages that the daemon shares and pages that it copies.
struct Side : Device {
  Side(const std::string& name, unsigned seed)
      : Device(name),
        shared(*this, kFullAccess, seed),
        copied(*this, kFullAccess | IBV_ACCESS_ON_DEMAND, seed + 1) {}

  Arena shared;
  Arena copied;
};

/// A QP that sends, and the QP that it reaches.
struct Path {
  Path(const Side& from, const Side& to, ibv_qp_type type, GidIndex gid, const char* group_text)
      : type(type),
        send_cq(from.cq()),
        receive_cq(to.cq()),
        sender(from.qp(type, send_cq.get(), kCap)) {
    receiver = type == IBV_QPT_XRC_SEND ? make_xrc_target(to) : to.qp(type, receive_cq.get(), kCap);
    // Without a flow label, the UDP source port would depend on the QP numbers, which can be
    // random.
    const auto route_to = [&](const Device& device) {
      ibv_ah_attr address = device.address(gid);
      address.grh.flow_label = type << 4 | gid;
      return address;
    };
    if (type != IBV_QPT_UD) {
      constexpr uint8_t kTimeout = 14;
      connect(sender.get(), route_to(to), receiver->qp_num, IBV_MTU_1024, kTimeout);
      connect(receiver.get(), route_to(from), sender->qp_num, IBV_MTU_1024, kTimeout);
      return;
    }
    activate(sender.get());
    activate(receiver.get());
    ibv_ah_attr address = route_to(to);
    if (group_text != nullptr) {
      ::inet_pton(AF_INET6, group_text, &address.grh.dgid);
      group = address.grh.dgid;
      must(ibv_attach_mcast(receiver.get(), &*group, 0));
    }
    ah = from.ah(address);
  }
  Path(const Path&) = delete;
  Path& operator=(const Path&) = delete;
  ~Path() {
    if (group) ibv_detach_mcast(receiver.get(), &*group, 0);
  }

  Owned<ibv_qp> make_xrc_target(const Device& device) {
    ibv_xrcd_init_attr domain{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT};
    xrcd = own(ibv_open_xrcd(device.context.get(), &domain));
    ibv_srq_init_attr_ex queue{.attr = {kCap.max_recv_wr, kCap.max_recv_sge},
                               .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                                            IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
                               .srq_type = IBV_SRQT_XRC,
                               .pd = device.pd.get(),
                               .xrcd = xrcd.get(),
                               .cq = receive_cq.get()};
    srq = own(ibv_create_srq_ex(device.context.get(), &queue));
    must(ibv_get_srq_num(srq.get(), &srq_number));
    return device.qp(
        {.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd.get()});
  }

  ibv_qp_type type;
  Owned<ibv_cq> send_cq;
  Owned<ibv_cq> receive_cq;
  Owned<ibv_xrcd> xrcd;
  Owned<ibv_srq> srq;
  uint32_t srq_number = 0;
  Owned<ibv_qp> sender;
  Owned<ibv_qp> receiver;
  Owned<ibv_ah> ah;
  std::optional<ibv_gid> group;
};

/// What the requests of a run have in common.
struct Shape {
  ibv_wr_opcode opcode;
  uint32_t length;
  uint32_t entries = 1;
  bool is_inline = false;
  bool source_is_shared = true;
  bool target_is_shared = true;
};

/// One list of requests on a path, from its making to the check of its effects.
class Round {
 public:
  Round(Side& from, Side& to, Path& path, std::mt19937& random)
      : from_(from), to_(to), path_(path), random_(random) {}

  void add_mixed_requests() {
    constexpr std::array<uint32_t, 12> kLengths{
        0, 1, 3, 62, 256, 257, kMtu - 1, kMtu, kMtu + 1, 2 * kMtu + 2, 5000, 40001};
    const size_t choices = path_.type == IBV_QPT_UD ? 8 : kLengths.size();
    for (uint32_t left = 1 + pick(8); left != 0; --left)
      add(pick_shape(kLengths[pick(choices)], 4));
  }

  void add_like_requests() {
    const Shape shape = pick_shape(1 + pick(100), 1);
    for (uint32_t i = 0; i < kLongestList; ++i) add(shape);
  }

  /// Ends the list with a SEND, whose completions show that all before it is done.
  void run(std::string_view last_words = "") {
    add({.opcode = IBV_WR_SEND, .length = static_cast<uint32_t>(last_words.size())}, last_words);
    requests_.back().flag(IBV_SEND_SIGNALED);
    ibv_send_wr* next = nullptr;
    for (auto request = requests_.rbegin(); request != requests_.rend(); ++request) {
      request->wr.sg_list = request->list.data();
      request->wr.num_sge = static_cast<int>(request->list.size());
      request->wr.next = std::exchange(next, &request->wr);
    }
    must(requests_.front().post(path_.sender.get()));
    print_completions(path_.send_cq.get());
    // A payload that is read after its completion then shows.
    for (const Piece& piece : sent_) {
      std::fill_n(piece.memory(), piece.length, 0xee);
      std::ranges::fill(piece.model(), 0xee);
    }
    print_completions(path_.receive_cq.get());
    for (const Piece& grh : grhs_) std::copy_n(grh.memory(), grh.length, grh.model().begin());
  }

 private:
  uint32_t pick(size_t choices) { return random_() % choices; }

  Shape pick_shape(uint32_t length, uint32_t most_entries) {
    constexpr std::array kOpcodes{IBV_WR_SEND,
                                  IBV_WR_SEND_WITH_IMM,
                                  IBV_WR_RDMA_WRITE,
                                  IBV_WR_RDMA_WRITE_WITH_IMM,
                                  IBV_WR_RDMA_WRITE,
                                  IBV_WR_RDMA_READ,
                                  IBV_WR_RDMA_READ,
                                  IBV_WR_ATOMIC_FETCH_AND_ADD,
                                  IBV_WR_ATOMIC_CMP_AND_SWP};
    const size_t choices = path_.type == IBV_QPT_UD ? 2 : path_.type == IBV_QPT_UC ? 5 : 9;
    const ibv_wr_opcode opcode = kOpcodes[pick(choices)];
    return {
        .opcode = opcode,
        .length = length,
        .entries = pick(2) == 0 ? 1 : 1 + pick(most_entries),
        .is_inline = opcode < IBV_WR_RDMA_READ && length <= kCap.max_inline_data && pick(3) == 0,
        .source_is_shared = pick(4) != 0,
        .target_is_shared = pick(4) != 0};
  }

  Pieces take(Side& side, bool is_shared, uint32_t length, uint32_t entries = 1) {
    Arena& arena = is_shared ? side.shared : side.copied;
    Pieces pieces;
    for (; entries != 0; --entries) {
      const uint32_t part = entries == 1 ? length : pick(length + 1);
      // Only an atomic's word is sure to be aligned.
      const uint32_t offset = (arena.used + 8) / 8 * 8 + (part == sizeof(uint64_t) ? 0 : pick(8));
      arena.used = offset + part;
      if (arena.used > Arena::kBytes) must(ENOMEM);
      pieces.push_back({&arena, offset, part});
      length -= part;
    }
    return pieces;
  }

  void add(const Shape& shape, std::string_view text = "") {
    const bool is_atomic = shape.opcode > IBV_WR_RDMA_READ;
    const Pieces own = is_atomic ? take(from_, shape.source_is_shared, sizeof(uint64_t))
                                 : take(from_, shape.source_is_shared, shape.length, shape.entries);
    std::ranges::copy(text, own.front().memory());
    std::ranges::copy(text, own.front().model().begin());
    Request& request = requests_.emplace_back(shape.opcode, list_of(own, shape.is_inline));
    request.id(requests_.size()).operand(random_()).flag(shape.is_inline ? IBV_SEND_INLINE : 0);
    request.wr.qp_type.xrc.remote_srqn = path_.srq_number;
    if (pick(3) == 0) request.unsignalled();
    if (shape.opcode < IBV_WR_RDMA_READ) sent_.insert(sent_.end(), own.begin(), own.end());

    if (is_atomic) return aim_atomic(request, own, shape);
    if (shape.opcode == IBV_WR_SEND || shape.opcode == IBV_WR_SEND_WITH_IMM) {
      return aim_send(request, own, shape);
    }
    const Pieces target = take(to_, shape.target_is_shared, shape.length);
    request.at(target.front().iova(), target.front().arena->mr->rkey);
    if (shape.opcode == IBV_WR_RDMA_READ) return copy_in_model(target, own);
    copy_in_model(own, target);
    if (shape.opcode == IBV_WR_RDMA_WRITE_WITH_IMM) expect({});
  }

  void aim_send(Request& request, const Pieces& own, const Shape& shape) {
    Pieces target = take(to_, shape.target_is_shared, shape.length, 1 + pick(shape.entries) / 2);
    copy_in_model(own, target);
    if (path_.type == IBV_QPT_UD) {
      request.to(path_.ah.get(), path_.group ? kMulticastQp : path_.receiver->qp_num);
      grhs_.push_back(take(to_, shape.target_is_shared, kGrhBytes).front());
      target.insert(target.begin(), grhs_.back());
    }
    expect(target);
  }

  void aim_atomic(Request& request, const Pieces& own, const Shape& shape) {
    const Piece target = take(to_, shape.target_is_shared, sizeof(uint64_t)).front();
    copy_in_model({target}, own);
    uint64_t word = 0;
    std::memcpy(&word, target.model().data(), sizeof(word));
    // A compare-and-swap finds its value, so both kinds double the word.
    request.wr.wr.atomic = {target.iova(), word, 2 * word, target.arena->mr->rkey};
    word *= 2;
    std::memcpy(target.model().data(), &word, sizeof(word));
  }

  void expect(const Pieces& target) const {
    if (path_.srq) return post_receive(path_.srq.get(), list_of(target), requests_.size());
    post_receive(path_.receiver.get(), list_of(target), requests_.size());
  }

  void print_completions(ibv_cq* cq) const {
    for (ibv_wc done{}; done.wr_id != requests_.size();) {
      done = next_success(cq);
      fmt::print("completion {} {} {} {} {}\n", done.wr_id, static_cast<int>(done.opcode),
                 done.byte_len, done.wc_flags,
                 (done.wc_flags & IBV_WC_WITH_IMM) != 0 ? done.imm_data : 0);
    }
  }

  Side& from_;
  Side& to_;
  Path& path_;
  std::mt19937& random_;
  std::deque<Request> requests_;
  Pieces sent_;
  Pieces grhs_;
};

/// A raw packet QP that has room for all of the traffic.
class Watcher {
 public:
  Watcher(std::string_view kind, const std::string& name) : device_(name) {
    activate(qp_.get());
    for (uint32_t slot = 0; slot < kSlots; ++slot) {
      post_receive(qp_.get(), {room_.sge(slot * kSlotBytes, kSlotBytes)}, slot);
    }
    struct {
      ibv_flow_attr rule{.port = kPort};
      ibv_flow_spec_tcp_udp udp{IBV_FLOW_SPEC_UDP, sizeof(udp), {htons(4791)}, {0xffff}};
    } flow;
    if (kind == "sniffer") {
      flow.rule.type = IBV_FLOW_ATTR_SNIFFER;
    } else {
      flow.rule.flags = IBV_FLOW_ATTR_FLAGS_DONT_TRAP;
      flow.rule.num_of_specs = 1;
    }
    flow_ = own(ibv_create_flow(qp_.get(), &flow.rule));
  }

  void print_frames() const {
    for (bool has_seen_last = false; !has_seen_last;) {
      const ibv_wc done = next_success(cq_.get());
      const Bytes frame = room_.slice(done.wr_id * kSlotBytes, done.byte_len);
      fmt::print("frame {:02x}\n", fmt::join(frame, ""));
      has_seen_last = !std::ranges::search(frame, kFarewell).empty();
    }
  }

 private:
  static constexpr uint32_t kSlots = 8192;
  static constexpr uint32_t kSlotBytes = kMtu + 128;

  Device device_;
  Buffer room_ = device_.buffer(Bytes(size_t{kSlots} * kSlotBytes));
  Owned<ibv_cq> cq_ = device_.cq(kSlots);
  Owned<ibv_qp> qp_ = device_.qp(IBV_QPT_RAW_PACKET, cq_.get(), {1, kSlots, 1, 1, 0});
  Owned<ibv_flow> flow_;
};

void run_traffic(const std::vector<std::string>& words) {
  const unsigned seed = std::stoul(words.at(2));
  Side from(words.at(0), 4 * seed + 1);
  Side to(words.at(1), 4 * seed + 3);
  std::deque<Path> paths;
  for (const ibv_qp_type type : {IBV_QPT_UD, IBV_QPT_UC, IBV_QPT_RC, IBV_QPT_XRC_SEND}) {
    for (const GidIndex gid : {kIpv4, kIpv6}) paths.emplace_back(from, to, type, gid, nullptr);
  }
  paths.emplace_back(from, to, IBV_QPT_UD, kIpv4, "::ffff:239.1.2.3");
  paths.emplace_back(from, to, IBV_QPT_UD, kIpv6, "ff15::1:2");
  std::optional<Watcher> watcher;
  if (words.size() > 3) watcher.emplace(words.at(3), words.at(4));

  std::mt19937 random(seed);
  for (int lap = 0; lap < 8; ++lap) {
    for (Path& path : paths) {
      Round round(from, to, path, random);
      lap % 4 == 3 ? round.add_like_requests() : round.add_mixed_requests();
      round.run();
    }
  }
  Round(from, to, paths.front(), random).run(kFarewell);

  for (const Arena* arena : {&from.shared, &from.copied, &to.shared, &to.copied}) {
    if (arena->pages.bytes() != arena->model) throw std::runtime_error("the memory is wrong");
    const std::string_view text(reinterpret_cast<char*>(arena->pages.data()), Arena::kBytes);
    fmt::print("memory {:x}\n", std::hash<std::string_view>()(text));
  }
  if (watcher) watcher->print_frames();
}

}  // namespace
}  // namespace urnic::verbs

int main(int argc, char** argv) {
  try {
    urnic::verbs::run_traffic({argv + 1, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "seeded_traffic: {}\n", error.what());
    return 1;
  }
}
