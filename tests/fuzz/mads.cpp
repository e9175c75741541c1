// Two ports with every service of QP1, and someone between them who loses, repeats, reorders and
// rewrites MADs. Once their programs have let go, no connection or timer may be left.
#include <deque>

#include "fuzzer.h"
#include "mad/cm/connection_manager.h"
#include "mad/performance.h"
#include "mad/sa/administrator.h"
#include "mad/sa/multicast.h"

namespace urnic::fuzz {
namespace {

constexpr uint8_t kVendorClass = 0x30;  // the first of those that have RMPP
constexpr std::array<const char*, 2> kPortAddresses{"192.0.2.1", "192.0.2.2"};

struct Subnet {
  mad::Clock clock;
  std::deque<mad::Received> flying;
};

class ManagedPort {
 public:
  ManagedPort(Subnet& subnet, unsigned index)
      : peer_{address(kPortAddresses[index]), address(kPortAddresses[1 - index])},
        agent_(
            subnet.clock,
            [&subnet](const mad::Peer& peer, wire::Bytes bytes) {
              require(bytes.size() == mad::kMadBytes, "a MAD has 256 bytes");
              subnet.flying.push_back({{peer.remote, peer.local}, mad::Message(bytes)});
            },
            index),
        manager_(agent_, {.guid = index + 1, .first_id = index + 1}),
        administrator_(agent_, {.known_addresses = [this] { return std::vector{peer_.remote}; },
                                .is_on_link = [](const auto& other) { return other.is_ipv4(); }}),
        performance_(agent_, [] { return mad::PortTotals{.sent_bytes = UINT64_MAX}; }),
        multicast_(agent_, peer_, {}),
        echo_(agent_
                  .serve({kVendorClass, 1, mad::Agent::Methods().set(),
                          [this](const mad::Received& request) {
                            agent_.respond(request, 0, request.message);
                          }})
                  .value()) {
    manager_.listen([this](const mad::ConnectionManager::Owned& request) {
      if (admission_ == Admission::kTaken) connections_[next_slot_++ % kSlots] = request;
      return admission_;
    });
  }

  [[nodiscard]] const wire::IpAddress& own_address() const { return peer_.local; }
  [[nodiscard]] size_t connection_count() const { return manager_.size(); }
  void receive(mad::Received received) { agent_.handle(std::move(received)); }

  void act(Input& input) {
    const size_t slot = input.below(kSlots);
    switch (input.below(7)) {
      case 0: connections_[slot] = connect(input); break;
      case 1:
        if (connections_[slot]) advance(input, *connections_[slot]);
        break;
      case 2: connections_[slot].reset(); break;
      case 3: holds_[slot] = join(input); break;
      case 4: holds_[slot] = ask(input); break;
      case 5: holds_[slot].reset(); break;
      default:
        admission_ = input.pick({Admission::kTaken, Admission::kNoListener, Admission::kBusy});
    }
  }

  void let_go() {
    connections_ = {};
    holds_ = {};
  }

 private:
  using Admission = mad::ConnectionManager::Admission;
  static constexpr size_t kSlots = 3;

  static mad::Offer make_offer(Input& input) {
    return {.qpn = wire::Qpn{0x11 + input.below(3)}, .private_data = Data(input.byte())};
  }
  static wire::IpAddress make_group(Input& input) {
    return address(input.pick({"239.1.1.1", "239.1.1.2", "ff0e::1"}));
  }

  mad::ConnectionManager::Owned connect(Input& input) {
    using enum mad::Transport;
    const mad::Transport transport = input.pick({kRc, kUc, kXrc, kUd});
    return manager_.connect(peer_, mad::PathRecord::between(peer_.local, peer_.remote, {}),
                            transport, make_offer(input), [](const mad::CmEvent&) {});
  }

  static void advance(Input& input, mad::Connection& connection) {
    require(connection.ack_timeout() < 32, "a timeout code has five bits");
    switch (input.below(5)) {
      case 0: connection.accept(make_offer(input)); break;
      case 1: connection.confirm(); break;
      case 2: connection.disconnect(); break;
      case 3: connection.establish(); break;
      default: connection.reject(mad::cm::kByApplication, Data(input.byte()));
    }
  }

  mad::Hold join(Input& input) {
    return multicast_.join({.group = make_group(input),
                            .send_only = input.flag(),
                            .joined = [](const mad::McMemberRecord&) {},
                            .failed =
                                [](std::optional<uint16_t> status) {
                                  require(!mad::describe_status(status.value_or(0)).empty(),
                                          "every status has words");
                                }});
  }

  mad::Message make_request(Input& input) const {
    const uint8_t method =
        input.pick({mad::kMethodGet, mad::kMethodSet, mad::kMethodGetTable, mad::kMethodDelete});
    const auto member = mad::McMemberRecord::for_group(make_group(input), {});
    const auto mask = input.take<uint32_t>();
    mad::Message message =
        input.flag()
            ? mad::sa_request(method, mask, mad::PathRecord::between(peer_.local, peer_.remote, {}))
            : mad::sa_request(method, mask, member.with_member(peer_.local, 1));
    mad::Header& header = message.header();
    header.management_class = input.pick({mad::kClassSa, mad::kClassPerformance, kVendorClass});
    if (header.management_class != mad::kClassSa) header.class_version = 1;
    if (input.flag()) header.attribute.set(input.byte());
    if (header.management_class != mad::kClassPerformance && input.flag()) {
      message.write(sizeof(header), mad::RmppHeader{1, mad::RmppHeader::kData, 1});
      message.bytes.resize(sizeof(mad::SaHeader) + size_t{input.byte()} * 8);
    }
    return message;
  }

  mad::Hold ask(Input& input) {
    return agent_.request(peer_, make_request(input), {std::chrono::seconds(1), 2},
                          [](const mad::Received*) {});
  }

  mad::Peer peer_;
  mad::Agent agent_;
  mad::ConnectionManager manager_;
  mad::Administrator administrator_;
  mad::PerformanceAgent performance_;
  mad::MulticastClient multicast_;
  mad::Hold echo_;
  Admission admission_ = Admission::kTaken;
  size_t next_slot_ = 0;
  std::array<mad::ConnectionManager::Owned, kSlots> connections_;
  std::array<mad::Hold, kSlots> holds_;
};

}  // namespace

void fuzz_mads(Input input) {
  Subnet subnet;
  std::array<ManagedPort, 2> ports{{{subnet, 0}, {subnet, 1}}};
  const auto deliver = [&](mad::Received received) {
    ports[received.peer.local == ports[0].own_address() ? 0 : 1].receive(std::move(received));
  };
  const auto take_first = [&] {
    mad::Received first = std::move(subnet.flying.front());
    subnet.flying.pop_front();
    return first;
  };
  const auto run_next_timer = [&] {
    const mad::Time deadline = subnet.clock.next_deadline();
    return deadline != mad::Time::max() && subnet.clock.advance(deadline);
  };

  while (!input.empty()) {
    const unsigned step = input.below(8);
    if (step < 2) {
      ports[step].act(input);
    } else if (step == 2 || subnet.flying.empty()) {
      run_next_timer();
    } else if (step == 3) {
      for (int left = 32; left != 0 && !subnet.flying.empty(); --left) deliver(take_first());
    } else if (step == 4) {
      take_first();
    } else {
      mad::Received received = take_first();
      if (step == 5) subnet.flying.push_back(received);
      input.damage(received.message.bytes);
      if (input.below(16) == 1) received.peer.remote = address("2001:db8::3");
      deliver(std::move(received));
    }
  }

  for (ManagedPort& port : ports) port.let_go();
  for (int timers = 0; run_next_timer(); ++timers) require(timers < 100000, "the timers run out");
  for (const ManagedPort& port : ports) require(port.connection_count() == 0, "connections end");
}

}  // namespace urnic::fuzz
