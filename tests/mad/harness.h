// Ports joined by a queue, in virtual time. The queue can lose or repeat any one MAD.
#pragma once

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <string>

#include "mad/agent.h"

namespace urnic::mad::test {

using namespace std::chrono_literals;
using Octets = std::vector<uint8_t>;
using Events = std::vector<std::string>;

inline wire::IpAddress ip(std::string_view text) {
  const std::optional<wire::IpAddress> address = wire::IpAddress::parse(text);
  if (!address) throw std::invalid_argument(std::string(text));
  return *address;
}

/// A big-endian number at an offset in a MAD.
inline uint64_t get(const Octets& mad, size_t offset, size_t size = 1) {
  uint64_t value = 0;
  for (size_t i = 0; i < size; ++i) value = value << 8 | mad.at(offset + i);
  return value;
}

inline void put(Octets& mad, size_t offset, size_t size, uint64_t value) {
  for (size_t i = size; i-- > 0; value >>= 8) mad.at(offset + i) = value;
}

inline void put(Octets& mad, size_t offset, const wire::IpAddress& gid) {
  std::ranges::copy(gid.bytes, &mad.at(offset));
}

struct Field {
  size_t offset;
  size_t size;
  uint64_t value;
};

/// The offsets count from `base`.
inline void expect_fields(const Octets& mad, size_t base, std::initializer_list<Field> fields) {
  for (const Field& field : fields) {
    EXPECT_EQ(get(mad, base + field.offset, field.size), field.value)
        << "at offset " << base << " + " << field.offset;
  }
}

struct Fault {
  enum Kind : uint8_t { kNone, kLose, kRepeat, kRepeatLate };

  Kind kind = kNone;
  size_t index = 0;
};

class Network {
 public:
  void send(const Peer& peer, wire::Bytes mad) {
    EXPECT_EQ(mad.size(), 256U);
    if (!is_recording) return;
    const Fault::Kind kind = fault.index == sent.size() ? fault.kind : Fault::kNone;
    sent.emplace_back(mad.begin(), mad.end());
    if (is_down || kind == Fault::kLose) return;
    const Received received{{peer.remote, peer.local}, Message(mad)};
    queue_.push_back(received);
    if (kind == Fault::kRepeat) queue_.push_back(received);
    if (kind == Fault::kRepeatLate) late_.push_back(received);
  }

  /// Delivers until all is quiet, and lets no time pass.
  void deliver() {
    while (deliver_one()) {
    }
  }
  void run_until(const std::function<bool()>& done) {
    while (!done()) ASSERT_TRUE(step(Time::max())) << "nothing more will happen";
  }
  void wait(Time duration) {
    const Time end = clock.now() + duration;
    while (step(end)) {
    }
    clock.advance(end);
  }
  /// Runs until no MAD and no timer is left.
  void settle() {
    const Time limit = clock.now() + 1h;
    while (step(limit)) {
    }
    EXPECT_EQ(clock.next_deadline(), Time::max());
  }

  /// How many of the MADs sent have that value in that field.
  [[nodiscard]] size_t count(const Field& field) const {
    return std::ranges::count_if(
        sent, [&](const Octets& mad) { return get(mad, field.offset, field.size) == field.value; });
  }

  Clock clock;
  Fault fault;
  bool is_down = false;
  bool is_recording = true;  ///< if not, a MAD is neither counted nor delivered
  std::vector<Octets> sent;
  std::map<std::array<uint8_t, 16>, Agent*> agents;

 private:
  bool deliver_one() {
    std::deque<Received>& from = queue_.empty() ? late_ : queue_;
    if (from.empty()) return false;
    Received received = std::move(from.front());
    from.pop_front();
    const auto found = agents.find(received.peer.local.bytes);
    if (found != agents.end()) found->second->handle(std::move(received));
    return true;
  }
  bool step(Time limit) {
    if (deliver_one()) return true;
    return clock.next_deadline() < limit && clock.advance(clock.next_deadline());
  }

  std::deque<Received> queue_;
  std::deque<Received> late_;
};

struct Port {
  Port(Network& network, std::string_view text, uint32_t seed = 1)
      : network(network),
        address(ip(text)),
        agent(
            network.clock,
            [&network](const Peer& peer, wire::Bytes mad) { network.send(peer, mad); }, seed) {
    network.agents[address.bytes] = &agent;
  }
  Port(const Port&) = delete;
  Port& operator=(const Port&) = delete;
  ~Port() { network.agents.erase(address.bytes); }

  [[nodiscard]] Peer to(const Port& other) const { return {address, other.address}; }
  /// Hands the agent a MAD as if `sender` had sent it.
  void receive(const wire::IpAddress& sender, const Octets& mad) {
    agent.handle({{address, sender}, Message(mad)});
  }

  Network& network;
  wire::IpAddress address;
  Agent agent;
};

/// Runs a scenario on a perfect network, and then once for each fault that each of its MADs can
/// have.
inline void under_each_fault(size_t mads, const std::function<void(Network&)>& scenario) {
  Network perfect;
  scenario(perfect);
  ASSERT_EQ(perfect.sent.size(), mads);
  for (const auto& [kind, name] : {std::pair{Fault::kLose, "lost"},
                                   {Fault::kRepeat, "repeated"},
                                   {Fault::kRepeatLate, "repeated late"}}) {
    for (size_t index = 0; index < mads; ++index) {
      SCOPED_TRACE(fmt::format("MAD {} {}", index, name));
      Network network;
      network.fault = {kind, index};
      scenario(network);
    }
  }
}

}  // namespace urnic::mad::test
