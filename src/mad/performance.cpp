#include "mad/performance.h"

#include <algorithm>
#include <span>

namespace urnic::mad {
namespace {

using Index = PerformanceAgent::Index;

constexpr uint8_t kVersion = 1;
constexpr size_t kDataOffset = 64;
constexpr uint16_t kPortCounters = 0x0012;
constexpr uint16_t kPortCountersExtended = 0x001d;

/// How both counter attributes start.
struct Selection {
  uint8_t reserved;
  uint8_t port;
  Be16 counters;
};

struct Field {
  Index index;
  uint8_t offset;
  uint8_t bytes;
  uint8_t select_bit;
};

constexpr Field kBasicFields[] = {
    {Index::kReceiveErrors, 8, 2, 3},    {Index::kSendDiscards, 14, 2, 6},
    {Index::kPartitionErrors, 17, 1, 8}, {Index::kSentWords, 24, 4, 12},
    {Index::kReceivedWords, 28, 4, 13},  {Index::kSentPackets, 32, 4, 14},
    {Index::kReceivedPackets, 36, 4, 15}};

constexpr auto kExtendedFields = [] {
  std::array<Field, Index::kReceiveErrors> fields{};
  for (size_t i = 0; i < fields.size(); ++i) {
    fields[i] = {static_cast<Index>(i), static_cast<uint8_t>(8 + 8 * i), 8,
                 static_cast<uint8_t>(i)};
  }
  return fields;
}();

/// A counter that has outgrown its field stays at the largest value.
void write_field(Message& message, const Field& field, uint64_t value) {
  const Be64 capped(std::min(value, UINT64_MAX >> (64 - 8 * field.bytes)));
  std::ranges::copy(wire::bytes_of(capped).last(field.bytes),
                    &message.bytes[kDataOffset + field.offset]);
}

}  // namespace

PerformanceAgent::PerformanceAgent(Agent& agent, std::function<PortTotals()> totals)
    : agent_(agent),
      totals_(std::move(totals)),
      service_(agent
                   .serve({kClassPerformance, kVersion, Agent::methods_of({kMethodGet, kMethodSet}),
                           [this](const Received& request) { handle(request); }})
                   .value()) {}

PerformanceAgent::Values PerformanceAgent::values() const {
  const PortTotals totals = totals_();
  Values values{totals.sent_bytes / 4,
                totals.received_bytes / 4,
                totals.sent_packets,
                totals.received_packets,
                totals.sent_packets - totals.sent_multicast,
                totals.received_packets - totals.received_multicast,
                totals.sent_multicast,
                totals.received_multicast,
                totals.receive_errors,
                totals.send_discards,
                totals.partition_errors};
  for (size_t i = 0; i < values.size(); ++i) values[i] -= cleared_at_[i];
  return values;
}

void PerformanceAgent::handle(const Received& request) {
  const Header& header = request.message.header();
  const uint16_t attribute = header.attribute.get();
  Message answer;
  if (attribute == kClassPortInfo && header.method == kMethodGet) {
    constexpr uint16_t kHasExtendedCounters = 1 << 9;
    answer.write(kDataOffset, ClassPortInfo{kBaseVersion, kVersion, Be16(kHasExtendedCounters)});
    return agent_.respond(request, 0, answer);
  }
  if (attribute != kPortCounters && attribute != kPortCountersExtended) {
    return agent_.respond(request, kStatusBadAttribute);
  }
  const auto selection = request.message.read<Selection>(kDataOffset);
  if (selection.port > 1) return agent_.respond(request, kStatusBadValue);

  answer.write(kDataOffset, selection);
  Values now = values();
  for (const Field& field :
       attribute == kPortCounters ? std::span<const Field>(kBasicFields) : kExtendedFields) {
    if (header.method == kMethodSet && (selection.counters.get() >> field.select_bit & 1) != 0) {
      cleared_at_[field.index] += std::exchange(now[field.index], 0);
    }
    write_field(answer, field, now[field.index]);
  }
  agent_.respond(request, 0, answer);
}

}  // namespace urnic::mad
