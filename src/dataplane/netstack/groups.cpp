#include "dataplane/netstack/groups.h"

#include <fmt/format.h>

#include "abi/capacity.h"
#include "wire/checksum.h"

namespace urnic::dataplane {
namespace {

using namespace std::chrono_literals;
using wire::Be16;
using wire::IpAddress;

constexpr uint8_t kProtocolIgmp = 2;
constexpr uint8_t kIgmpReport = 0x22;
constexpr uint8_t kMldReport = 143;

/// A change is reported twice, in case one report is lost.
constexpr unsigned kRobustness = 2;
constexpr auto kRepeatInterval = 500ms;
/// As many as fit the smallest MTU.
constexpr unsigned kRecordsPerReport = 24;

// Both protocols lay a report out alike, apart from the length of the addresses.
struct ReportHeader {
  uint8_t type;
  uint8_t reserved;
  Be16 checksum;
  Be16 more_reserved;
  Be16 records;
};

/// Listening to every source is "excluding" none, and leaving is "including" none.
enum RecordType : uint8_t { kIsExcluding = 2, kToIncluding = 3, kToExcluding = 4 };

void add_record(std::vector<uint8_t>& records, RecordType type, const IpAddress& group) {
  records.insert(records.end(), {type, 0, 0, 0});
  records.insert(records.end(), group.bytes.end() - (group.is_ipv4() ? 4 : 16), group.bytes.end());
}

/// An IP header with the router alert that both protocols require.
void put_alerting_ip(uint8_t*& cursor, const wire::IpRoute& route, size_t payload_bytes) {
  constexpr std::array<uint8_t, 4> kIpv4Option{0x94, 4, 0, 0};
  constexpr std::array<uint8_t, 8> kHopByHop{wire::kProtocolIcmpv6, 0, 5, 2, 0, 0, 1, 0};
  if (!route.source.is_ipv4()) {
    wire::put_ip(cursor, route, 0, sizeof(kHopByHop) + payload_bytes);
    return wire::put(cursor, kHopByHop);
  }
  uint8_t* start = cursor;
  wire::put_ip(cursor, route, kProtocolIgmp, sizeof(kIpv4Option) + payload_bytes);
  wire::put(cursor, kIpv4Option);
  auto* ip = reinterpret_cast<wire::Ipv4Header*>(start);
  ++ip->version_and_length;
  ip->checksum.set(0);
  ip->checksum.set(wire::Checksum().add({start, cursor}).finish());
}

}  // namespace

Groups::Groups(HostSide& device, Observer observer)
    : device_(device), observer_(std::move(observer)), timer_(device.clock) {}

mad::Hold Groups::subscribe(const IpAddress& address, std::optional<wire::Qpn> qp) {
  if (!address.is_multicast())
    throw abi::Error(EINVAL, address.to_string() + " is not a multicast group");
  if (has(address) ? qp && groups_[address.bytes].qps.size() >= abi::kMaxQpsInGroup
                   : groups_.size() >= abi::kMaxGroups) {
    throw abi::Error(ENOMEM, fmt::format("a device has at most {} groups, of {} QPs each",
                                         abi::kMaxGroups, abi::kMaxQpsInGroup));
  }
  Group& group = groups_[address.bytes];
  if (group.subscribers++ == 0) announce(address, kRobustness, true);
  if (qp) ++group.qps[*qp];
  observer_(address, &group);
  return mad::hold_until([this, &group, address, qp] {
    if (qp && --group.qps[*qp] == 0) group.qps.erase(*qp);
    if (--group.subscribers != 0) return observer_(address, &group);
    groups_.erase(address.bytes);
    observer_(address, nullptr);
    announce(address, kRobustness, true);
  });
}

void Groups::handle_query(const wire::Headers& headers) {
  const bool ipv4 = headers.ipv4 != nullptr;
  const size_t group_offset = ipv4 ? 4 : 8;
  const size_t group_bytes = ipv4 ? 4 : 16;
  const wire::Bytes query = headers.ip_payload;
  IpAddress asked = ipv4 ? IpAddress::from_ipv4({}) : IpAddress{};
  std::ranges::copy(query.subspan(group_offset, group_bytes), asked.bytes.end() - group_bytes);
  for (const auto& [bytes, group] : groups_) {
    const IpAddress address{bytes};
    const bool is_asked = asked.is_unspecified() ? address.is_ipv4() == ipv4 : address == asked;
    if (is_asked && !reports_.contains(bytes)) announce(address, 1, false);
  }
}

void Groups::announce(const IpAddress& group, unsigned times, bool is_change) {
  reports_[group.bytes] = {times, is_change, device_.clock.now()};
  timer_.start({}, [this] { send_reports(); });
}

/// Sends at most one report of each family, so that a query for many groups does not flood the
/// port.
void Groups::send_reports() {
  mad::Time next = mad::Time::max();
  for (const bool ipv4 : {true, false}) {
    std::vector<uint8_t> records;
    unsigned count = 0;
    for (auto& [bytes, report] : reports_) {
      const IpAddress group{bytes};
      if (group.is_ipv4() != ipv4) continue;
      if (report.due <= device_.clock.now() && count < kRecordsPerReport) {
        add_record(records,
                   !has(group)        ? kToIncluding
                   : report.is_change ? kToExcluding
                                      : kIsExcluding,
                   group);
        ++count;
        --report.times;
        report.due = device_.clock.now() + kRepeatInterval;
      }
      if (report.times != 0) next = std::min(next, report.due);
    }
    if (count != 0) send_report(ipv4, count, records);
  }
  std::erase_if(reports_, [](const auto& item) { return item.second.times == 0; });
  if (!reports_.empty())
    timer_.start(std::max<mad::Time>(next - device_.clock.now(), 1ms), [this] { send_reports(); });
}

void Groups::send_report(bool ipv4, unsigned count, wire::Bytes records) {
  const transport::Port& port = device_.port;
  wire::IpRoute route{
      port.gids.front(), {{0xff, 0x02, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x16}}, 0, 1};
  if (ipv4) {
    const auto own = std::ranges::find_if(port.gids, &IpAddress::is_ipv4);
    route.source = own != port.gids.end() ? *own : IpAddress::from_ipv4({});
    route.destination = IpAddress::from_ipv4({224, 0, 0, 22});
  }
  std::vector<uint8_t> frame(port.max_frame_bytes());
  uint8_t* cursor = frame.data();
  const size_t length = sizeof(ReportHeader) + records.size();
  wire::put_ethernet(cursor, port.link_to(route.destination.multicast_mac()), route.ether_type());
  put_alerting_ip(cursor, route, length);
  uint8_t* report = cursor;
  wire::put(cursor, ReportHeader{.type = ipv4 ? kIgmpReport : kMldReport, .records = Be16(count)});
  wire::put_bytes(cursor, records);
  reinterpret_cast<ReportHeader*>(report)->checksum.set(
      wire::icmp_checksum(route.source, route.destination, {report, cursor}));
  device_.send({frame.data(), cursor});
}

}  // namespace urnic::dataplane
