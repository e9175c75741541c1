#include "transport/congestion/congestion.h"

#include <limits>
#include <utility>

#include "transport/queue_pair.h"

namespace urnic::transport {
namespace {

using namespace std::chrono_literals;

constexpr uint32_t kCnpReservedBytes = 16;
constexpr Time kTallyPeriod = 500us;
/// After a pause this long, what was sent before it says nothing about the rate.
constexpr Time kTallyLifetime = 4ms;
/// How much lateness a paced QP may make up for in a burst. A sleeping loop wakes about this late.
constexpr Time kPacingCredit = 100us;
/// On a modelled link no timer is late, and a QP waits only for a few frames of its rivals.
constexpr Time kModelledPacingCredit = 2us;

Dcqcn::Line line_of(const Engine& engine) {
  return {engine.congestion(), engine.modelled_link().has_value()};
}

}  // namespace

bool CongestionControl::is_on() const {
  return qp_.engine().congestion().algorithm != CongestionSettings::Algorithm::kOff;
}

void CongestionControl::connect(abi::AddressVector& vector) {
  if (!is_on()) return;
  const Port& port = qp_.engine().port();
  vector.traffic_class = (vector.traffic_class & ~wire::kEcnMask) | wire::kEcnCapable;
  const uint8_t dscp = qp_.engine().congestion().cnp_dscp;
  abi::AddressVector urgent = vector;
  urgent.traffic_class = dscp << 2 | wire::kEcnCapable;
  urgent.service_level = dscp >> 3;
  cnp_route_ = port.route_for(urgent).value();
}

void CongestionControl::handle_mark() {
  Engine& engine = qp_.engine();
  if (!is_on() || engine.now() < state_.next_cnp) return;
  state_.owes_cnp = true;
  engine.scheduler().schedule_acknowledgement(qp_);
}

void CongestionControl::transmit_cnp(TxBatch& batch) {
  if (!std::exchange(state_.owes_cnp, false)) return;
  const OpenPacket packet =
      batch.add_roce(qp_, cnp_route_, {wire::kCnpOpcode, path_.peer_number}, kCnpReservedBytes);
  packet.bth[offsetof(wire::Bth, flags)] = 0;
  packet.bth[offsetof(wire::Bth, congestion)] = wire::Bth::kBecn;
  std::memset(packet.payload(), 0, kCnpReservedBytes);
  state_.next_cnp = qp_.engine().now() + 1us * qp_.engine().congestion().cnp_interval_us;
  qp_.count(Counter::kCnpSent);
}

void CongestionControl::handle_cnp() {
  if (!is_on()) return qp_.count(Counter::kCnpIgnored);
  qp_.count(Counter::kCnpHandled);
  const Engine& engine = qp_.engine();
  if (!state_.dcqcn.is_limiting()) state_.release = engine.now();
  state_.dcqcn.handle_cnp(line_of(engine), engine.now(), measured_rate());
}

double CongestionControl::measured_rate() const {
  const Time now = qp_.engine().now();
  const uint64_t bytes = state_.earlier.bytes + state_.recent.bytes;
  if (bytes == 0 || now == state_.earlier.since || now - state_.recent.since > kTallyLifetime) {
    return std::numeric_limits<double>::infinity();
  }
  return 8.0 * static_cast<double>(bytes) /
         static_cast<double>((now - state_.earlier.since).count());
}

uint32_t CongestionControl::pace(uint32_t budget) {
  const Time now = qp_.engine().now();
  state_.dcqcn.advance(line_of(qp_.engine()), now);
  if (!state_.dcqcn.is_limiting()) return budget;
  if (now < state_.release) return 0;
  const Time credit = qp_.engine().modelled_link() ? kModelledPacingCredit : kPacingCredit;
  state_.release = std::max(state_.release, now - credit);
  const double bytes =
      static_cast<double>((now - state_.release).count()) * state_.dcqcn.rate() / 8;
  return static_cast<uint32_t>(std::min<double>(budget, 1 + bytes / path_.mtu_bytes));
}

void CongestionControl::note_sent(uint32_t bytes) {
  if (bytes == 0) return;
  const Time now = qp_.engine().now();
  if (const Time age = now - state_.recent.since; age >= kTallyPeriod) {
    state_.earlier = age > kTallyLifetime ? Tally{now} : state_.recent;
    state_.recent = {now};
  }
  state_.recent.bytes += bytes;
  if (state_.dcqcn.is_limiting()) {
    state_.release += Time(static_cast<int64_t>(8.0 * bytes / state_.dcqcn.rate()));
  }
}

bool CongestionControl::await_release() {
  state_.postponed = state_.release > qp_.engine().now();
  if (state_.postponed) qp_.engine().wake_by(qp_, state_.release);
  return state_.postponed;
}

void CongestionControl::handle_timeout() {
  if (state_.postponed && !await_release()) qp_.engine().scheduler().schedule(qp_);
}

}  // namespace urnic::transport
