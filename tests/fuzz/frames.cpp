// Frames from a hostile network: into a whole device, or between two connected queue pairs.
#include "bench_device.h"
#include "live_pair.h"
#include "mad/sa/sa_records.h"
#include "steering/trace.h"

namespace urnic::fuzz {
namespace {

void append(Data& data, wire::Bytes more) { data.insert(data.end(), more.begin(), more.end()); }

/// Sound frames of each kind that a device understands.
class FrameMaker {
 public:
  FrameMaker(Input& input, const BenchDevice& bench, bool is_inner = false)
      : input_(input),
        bench_(bench),
        is_inner_(is_inner),
        is_ipv6_(input.flag()),
        route_{address(is_ipv6_ ? "2001:db8::2" : "192.0.2.2"),
               address(is_ipv6_ ? "2001:db8::1" : "192.0.2.1"), input.byte(), 255} {}

  Data make() {
    switch (input_.below(is_inner_ ? 6 : 8)) {
      case 0: return is_ipv6_ ? discovery() : arp();
      case 1: return icmp({static_cast<uint8_t>(is_ipv6_ ? 128 : 8)});
      case 2: return membership_query();
      case 3: return datagram();
      case 4: return management();
      case 5: return ip(input_.pick({wire::kProtocolTcp, wire::kProtocolUdp}), any_bytes());
      case 6: return udp(wire::kVxlanPort, tunnel({8, 0, 0, 0, 0, 0, BenchDevice::kVni, 0}));
      default: return ip(wire::kProtocolGre, tunnel({0x20, 0, 0x65, 0x58, 0, 0, 0, 1}));
    }
  }

 private:
  Data any_bytes() {
    const wire::Bytes bytes = input_.bytes(input_.below(64));
    return {bytes.begin(), bytes.end()};
  }

  Data ethernet(uint16_t type, wire::Bytes payload) {
    Data frame(sizeof(wire::EthernetHeader) + sizeof(wire::VlanTag));
    uint8_t* end = frame.data();
    const wire::LinkRoute link{{{2, 0, 0, 0, 0, 2}},
                               BenchDevice::kMac,
                               input_.below(8) == 1 ? std::optional<uint16_t>(0) : std::nullopt};
    wire::put_ethernet(end, link, type);
    frame.resize(end - frame.data());
    append(frame, payload);
    return frame;
  }

  Data ip(uint8_t protocol, Data payload) {
    if (is_ipv6_ && input_.below(8) == 1) {
      payload.insert(payload.begin(), {protocol, 0, 0, 0, 0, 0, 0, 0});
      protocol = input_.pick({0, 43, 44, 60});
    }
    Data packet(sizeof(wire::Ipv6Header));
    uint8_t* end = packet.data();
    wire::put_ip(end, route_, protocol, payload.size());
    packet.resize(end - packet.data());
    append(packet, payload);
    Data frame = ethernet(route_.ether_type(), packet);
    mend(frame);
    return frame;
  }

  Data udp(uint16_t port, wire::Bytes payload) {
    Data datagram;
    append(datagram, wire::bytes_of(wire::UdpHeader{wire::Be16(0xc000), wire::Be16(port)}));
    append(datagram, payload);
    return ip(wire::kProtocolUdp, datagram);
  }

  Data arp() {
    const auto operation = input_.pick<uint8_t>({1, 2});
    Data body{0, 1, 8, 0, 6, 4, 0, operation, 2, 0, 0, 0, 0, 2};
    append(body, route_.source.ipv4());
    append(body, BenchDevice::kMac.bytes);
    append(body, route_.destination.ipv4());
    return ethernet(wire::kEtherTypeArp, body);
  }

  Data icmp(Data message) {
    message.resize(std::max<size_t>(message.size(), 8));
    append(message, any_bytes());
    return ip(is_ipv6_ ? wire::kProtocolIcmpv6 : wire::kProtocolIcmp, message);
  }

  Data discovery() {
    const bool asks = input_.flag();
    Data message{static_cast<uint8_t>(asks ? 135 : 136), 0, 0, 0, 0, 0, 0, 0};
    append(message, (asks ? route_.destination : route_.source).bytes);
    return icmp(message);
  }

  Data membership_query() {
    constexpr uint8_t kProtocolIgmp = 2;
    Data query(is_ipv6_ ? 28 : 12);
    query[0] = is_ipv6_ ? 130 : 0x11;
    return is_ipv6_ ? icmp(query) : ip(kProtocolIgmp, query);
  }

  Data ud_send(wire::Qpn qp, uint32_t qkey, Data payload) {
    Data packet;
    append(packet, wire::bytes_of(wire::Bth{
                       .opcode = wire::make_opcode(wire::Service::kUd, wire::Code::kSendOnly),
                       .pkey = wire::Be16(wire::kDefaultPkey),
                       .destination_qp = wire::Be24(value_of(qp))}));
    append(packet, wire::bytes_of(wire::Deth{wire::Be32(qkey), 0, wire::Be24(1)}));
    payload.resize(payload.size() / 4 * 4 + wire::kIcrcBytes);
    append(packet, payload);
    return udp(wire::kRocePort, packet);
  }

  Data datagram() {
    if (!input_.flag()) return ud_send(bench_.datagram_qp(), 0, any_bytes());
    route_.destination = address(BenchDevice::kGroups[is_ipv6_ ? 1 : 0]);
    return ud_send(wire::kMulticastQpn, 0, any_bytes());
  }

  Data management() {
    mad::Message message = mad::sa_request(input_.pick({mad::kMethodGet, mad::kMethodGetTable}),
                                           input_.byte(), mad::PathRecord{});
    input_.damage(message.bytes);
    return ud_send(mad::kQp1, mad::kQp1Qkey, message.bytes);
  }

  Data tunnel(Data header) {
    Data inner = FrameMaker(input_, bench_, true).make();
    mangle(input_, inner);
    append(header, inner);
    return header;
  }

  Input& input_;
  const BenchDevice& bench_;
  bool is_inner_;
  bool is_ipv6_;
  wire::IpRoute route_;
};

/// The fast classifier and the slow one that explains it must agree.
void check_steering(steering::FlowTable& table, const Data& frame) {
  const wire::Packet packet = wire::parse(frame);
  steering::Key().extract(packet, steering::kAllWords);
  const steering::Trace trace = steering::trace(table, packet);
  const steering::Verdict& verdict = table.reader().steer(packet);
  require(verdict.claimed == trace.claimed && verdict.dropped == trace.dropped,
          "a trace says what happens");
}

void attack_device(Input& input) {
  BenchDevice bench(input);
  while (!input.empty()) {
    if (input.below(4) == 1) {
      bench.run_for(std::chrono::microseconds(1 << input.below(26)));
      continue;
    }
    Data frame = FrameMaker(input, bench).make();
    mangle(input, frame);
    check_steering(bench.flows(), frame);
    bench.deliver(frame);
  }
  bench.run_for(std::chrono::milliseconds(1));
}

void attack_connection(Input& input) {
  LivePair pair(input);
  std::array<std::vector<Data>, 2> seen;
  while (!input.empty()) {
    const unsigned step = input.below(16);
    const bool second = step % 2 != 0;
    std::vector<Data>& history = seen[step % 2];
    if (step < 6) {
      pair.act();
    } else if (step < 8) {
      pair.exchange();
    } else if (step < 10 && !history.empty()) {
      Data frame = history[input.below(history.size())];
      mangle(input, frame);
      pair.receive(!second, {frame});
    } else {
      std::vector<Data> frames = pair.transmit(second, 1 + input.below(4));
      history.insert(history.end(), frames.begin(), frames.end());
      for (Data& frame : frames) mangle(input, frame);
      if (step >= 12) pair.receive(!second, frames);
    }
  }
  pair.exchange();
}

}  // namespace

void fuzz_frames(Input input) {
  if (input.flag()) {
    attack_device(input);
  } else {
    attack_connection(input);
  }
}

}  // namespace urnic::fuzz
