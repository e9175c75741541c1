// Engines joined in memory, in virtual time. A Host is a device with one program on it, an Endpoint
// is that program's end of a queue pair, and a Network carries frames between two hosts. Every
// frame that a host sends is parsed and has its ICRC checked.
#pragma once

#include <gmock/gmock.h>

#include <functional>
#include <map>
#include <random>
#include <vector>

#include "transport/queue_pair.h"

namespace urnic::test {

using namespace std::chrono_literals;
using transport::Counter;
using transport::MemoryKey;
using transport::Time;
using wire::Code;
using Data = std::vector<uint8_t>;

inline constexpr auto kSuccess = IBV_WC_SUCCESS;
inline constexpr auto kFlushed = IBV_WC_WR_FLUSH_ERR;
inline constexpr uint32_t kMtu = 1024;
inline constexpr uint32_t kFirstPsn = 1000;
inline constexpr uint32_t kQkey = 0x11111111;
inline constexpr uint32_t kRemoteAccess =
    IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
inline constexpr uint32_t kAllAccess = kRemoteAccess | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND;

/// A program's memory. An address is an index, and the bytes start out as seeded noise.
struct Memory : transport::AddressSpace {
  Memory(size_t size, uint32_t seed);
  size_t copy(transport::Direction direction, std::span<const iovec> local,
              std::span<const iovec> program) override;

  [[nodiscard]] Data read(uint64_t address, size_t length) const;
  [[nodiscard]] uint64_t word(uint64_t address) const;
  void write(uint64_t address, wire::Bytes data);

  Data bytes;
  std::function<void()> before_next_copy;
};

/// Registered, like all of a host's addresses, but with no memory behind it.
inline constexpr uint64_t kUnmapped = 1U << 30;

/// Gives the ring zeroed memory of just its size.
template <typename Ring>
transport::Mapped<Ring> map(Ring& ring) {
  struct alignas(abi::kBlockBytes) Block {
    std::array<uint8_t, abi::kBlockBytes> bytes;
  };
  auto blocks = std::make_shared<std::vector<Block>>(abi::blocks_for(ring.bytes()));
  ring.place_at(reinterpret_cast<uint8_t*>(blocks->data()));
  return {ring, blocks};
}

struct EventLog : transport::EventSink {
  void post(abi::Event event) override { types.push_back(static_cast<ibv_event_type>(event.type)); }
  std::vector<ibv_event_type> types;
};

struct Frame {
  /// Points into `bytes`. Throws if the frame is not RoCE with the right ICRC.
  [[nodiscard]] wire::RocePacket packet() const;
  [[nodiscard]] Code code() const { return Code(packet().bth->opcode & 0x1f); }
  [[nodiscard]] uint32_t psn() const { return packet().psn().value(); }
  /// Lets `change` write to the packet's headers, and then mends the checksums.
  void patch(const std::function<void(const wire::RocePacket&)>& change);
  /// Sets CE, if the packet is ECN-capable.
  void mark_congestion();

  Data bytes;
  Time sent_at{};
};
using Frames = std::vector<Frame>;

/// For use within Frame::patch().
template <typename Header>
Header& writable(const Header& header) {
  return const_cast<Header&>(header);
}

struct Host {
  /// Host n has the addresses 192.0.2.n and 2001:db8::n, as GIDs 0 and 1.
  Host(uint8_t id, size_t memory_bytes, const transport::CongestionSettings& congestion = {},
       std::optional<wire::Trust> modelled_link = {});
  static wire::MacAddress mac_of(uint8_t id) { return {{2, 0, 192, 0, 2, id}}; }

  /// A key that lasts as long as the host.
  uint32_t add_key(transport::Grant grant, MemoryKey::Kind kind = MemoryKey::Kind::kRegion);
  uint32_t add_region(uint64_t address, uint64_t length, uint32_t access) {
    return add_key({pd, address, length, address, access});
  }
  /// Has `key` reach the memory by loads and stores. At first it reaches all of it by copies.
  void share_memory();
  [[nodiscard]] ibv_sge sge(uint64_t address, uint32_t length) const {
    return {address, length, key};
  }
  [[nodiscard]] uint64_t count(Counter counter) { return engine.counters()[counter]; }

  /// Takes the frames as one burst, or as one for each program.
  void receive(const Frames& frames);
  /// At most that many frames, which are not kept in `sent`.
  Frames transmit_burst(size_t limit);
  /// All that the engine has to send.
  Frames transmit();
  Frames answer(const Frames& frames) {
    receive(frames);
    return transmit();
  }
  void advance_to(Time time);

  transport::DeviceTables tables;
  transport::Engine engine;
  std::shared_ptr<Memory> memory;
  std::shared_ptr<transport::ProtectionDomain> pd;
  std::vector<std::shared_ptr<MemoryKey>> keys;
  uint32_t key;  ///< grants everything
  Frames sent;
  size_t incidents = 0;
  /// How many frames with the same headers receive() gives the engine at once.
  uint32_t longest_run = transport::PacketRun::kMaxPackets;
  /// For a test that keeps frames whose payloads the engine has lent.
  std::function<void()> copy_lent_payloads = [] {};
};

/// A program asks for the reason as soon as it reads an event that reports a failure. So any test
/// fails if such an event comes before the host's first incident.
struct ExplainedEventLog : EventLog {
  explicit ExplainedEventLog(const Host& host) : host(host) {}
  void post(abi::Event event) override;

  const Host& host;
};

using Completions = std::vector<abi::Completion>;
using Statuses = std::vector<ibv_wc_status>;

struct Cq {
  Cq(Host& host, uint32_t entries);
  Completions poll();
  /// Polls, and checks that the work requests complete in the order of their ids.
  Statuses statuses();
  void arm(abi::Arming arming);

  Host& host;
  abi::CompletionRing ring;
  std::shared_ptr<EventLog> channel = std::make_shared<EventLog>();
  std::shared_ptr<EventLog> events = std::make_shared<ExplainedEventLog>(host);
  std::shared_ptr<transport::CompletionQueue> queue;
  uint32_t polled = 0;
};

struct Receives {
  Receives(Host& host, transport::ReceiveQueue::Setup setup, uint32_t depth = 512);
  /// Ids count from 0.
  void post(const std::vector<ibv_sge>& list);

  abi::ReceiveRing ring;
  std::shared_ptr<EventLog> events = std::make_shared<EventLog>();
  std::shared_ptr<transport::ReceiveQueue> queue;
  uint32_t posted = 0;
};

/// A work request. An Endpoint fills in the remote key and the destination if they are left out.
struct Work {
  ibv_wr_opcode opcode = IBV_WR_SEND;
  std::vector<ibv_sge> list;
  uint64_t remote = 0;
  std::optional<uint32_t> rkey;
  unsigned flags = IBV_SEND_SIGNALED;
  uint32_t operand = 0;
  uint64_t swap_or_add = 0;
  uint64_t compare = 0;
  abi::BindSegment bind{};
  uint32_t qkey = kQkey;
  /// Runs on the finished entry.
  std::function<void(abi::SendHeader&)> tamper;
};

/// The same for both ends of a connection.
struct Options {
  ibv_qp_type type = IBV_QPT_RC;  ///< with XRC_SEND, the second end is an XRC_RECV
  ibv_qp_state state = IBV_QPS_RTS;
  uint32_t psn = kFirstPsn;
  uint32_t access = kRemoteAccess;
  uint8_t gid_index = 0;
  uint8_t traffic_class = 0;
  uint8_t timeout = 14;
  uint8_t retry_cnt = 7;
  uint8_t rnr_retry = 7;
  uint8_t min_rnr_timer = 1;
  uint8_t max_rd_atomic = 16;
  uint8_t max_dest_rd_atomic = 16;
  uint32_t cq_entries = 512;
  uint32_t queue_depth = 512;
  bool uses_srq = false;
  size_t memory_bytes = 1U << 18;
};

Options second_end(Options options);

class Endpoint {
 public:
  /// Draws on `srq` if it is given one.
  Endpoint(Host& host, const Options& options, std::shared_ptr<Receives> srq = nullptr);

  /// Goes from RESET to the state in the options.
  void connect(Endpoint& peer);
  void move_to(ibv_qp_state state, ibv_qp_attr attributes = {}, uint32_t mask = 0);
  /// Ids count from 0. Returns the entry, which is still in the ring.
  abi::SendHeader& post(const Work& work);
  void post_send(uint32_t length) { post({.list = {host.sge(0, length)}}); }
  void post_receive(const std::vector<ibv_sge>& list);
  void post_receive(uint64_t address, uint32_t length) {
    post_receive({host.sge(address, length)});
  }
  [[nodiscard]] ibv_qp_state state() const { return qp->state(); }
  [[nodiscard]] uint32_t number() const { return value_of(qp->number()); }
  [[nodiscard]] Memory& memory() const { return *host.memory; }

  /// A packet for the peer that this end's engine had no part in.
  struct Script {
    Code code;
    uint32_t psn = kFirstPsn;
    Data payload;
    uint64_t address = 0;
    uint32_t length = 0;  ///< in the RETH
    uint8_t syndrome = wire::Aeth::kAckWithoutCredits;
    uint64_t operand = 0;  ///< what an atomic adds or returns, or the bits of a FETH
  };
  [[nodiscard]] Frame craft(const Script& script) const;

  Host& host;
  Options options;
  Cq send_cq;
  Cq receive_cq;
  std::shared_ptr<Receives> receives;
  std::shared_ptr<EventLog> events = std::make_shared<ExplainedEventLog>(host);
  abi::SendRing ring;
  std::shared_ptr<transport::QueuePair> qp;

 private:
  [[nodiscard]] ibv_ah_attr peer_address() const;
  [[nodiscard]] abi::AddressVector peer_vector() const;

  Endpoint* peer_ = nullptr;
  uint32_t posted_ = 0;
  uint32_t next_block_ = 0;
};

/// The chance of each mishap, for every frame.
struct Faults {
  uint32_t seed = 0;
  double loss = 0;
  double duplication = 0;
  double reordering = 0;
};

class Network {
 public:
  Network(size_t memory_bytes, const Faults& faults);

  /// Jumps from deadline to deadline until that much time has passed.
  void run_for(Time duration);
  /// Long enough for every retry that has a limit.
  void run() { run_for(60s); }

  Host first;
  Host second;
  /// Says which frames to lose, apart from those lost by chance.
  std::function<bool(const Frame&)> drops;

 private:
  struct Flight {
    Host* to;
    Frame frame;
  };

  void launch(Host& from, Host& to);
  bool happens(double chance);

  Faults faults_;
  std::mt19937 random_;
  std::multimap<Time, Flight> flights_;
};

/// Two endpoints, one on each host. Tests mostly have `a` ask and `b` answer.
struct Connection : Network {
  explicit Connection(const Options& options = {}, const Faults& faults = {});

  Endpoint a;
  Endpoint b;
};

/// The PSN and syndrome of each ACK or NAK.
using Acks = std::vector<std::pair<uint32_t, int>>;
Acks acks_in(const Frames& frames);
/// The syndromes of the NAKs alone.
std::vector<int> naks_in(const Frames& frames);

/// Names the first byte that differs, where EXPECT_EQ would print them all.
testing::AssertionResult same_bytes(const Data& actual, const Data& expected);

}  // namespace urnic::test
