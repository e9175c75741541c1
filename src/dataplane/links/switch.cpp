#include "dataplane/links/switch.h"

#include <rte_mbuf.h>

#include <algorithm>
#include <utility>

#include "dataplane/links/unfinished_frame.h"
#include "wire/packet.h"

namespace urnic::dataplane {

class Switch::Port final : public Link {
 public:
  Port(Switch& whole, size_t index) : whole_(whole), shares_(whole.shares_), index_(index) {
    traits_ = {.driver = "switch",
               .is_lossless = true,
               .is_in_memory = true,
               .takes_unfinished_frames = true};
    for (unsigned lcore = 0; lcore < whole.lcores_; ++lcore) {
      traits_.queues.push_back({.lcore = lcore, .frames = &shares_[lcore]->add_port()});
    }
  }

  void steer_by(const transport::DeviceTables& tables) override {
    whole_.tables_[index_] = &tables;
  }
  void set_reader(unsigned lcore, LinkReader& reader) override {
    shares_[lcore]->set_reader(index_, reader);
  }
  unsigned receive(unsigned lcore, std::span<rte_mbuf*> frames) override {
    return shares_[lcore]->receive(index_, frames);
  }
  unsigned send(unsigned lcore, std::span<rte_mbuf*> frames) override {
    return shares_[lcore]->send(index_, frames);
  }
  void deliver(unsigned lcore, Time now) override { shares_[lcore]->deliver(now); }
  void copy_lent_payloads(unsigned lcore) override { shares_[lcore]->copy_lent_payloads(); }
  bool is_up() override { return true; }

 private:
  Switch& whole_;
  std::span<const std::unique_ptr<Share>> shares_;
  size_t index_;
};

Switch::Switch(Lcores& lcores) : lcores_(lcores.size()), mesh_(lcores, kRingSize) {
  for (unsigned lcore = 0; lcore < lcores_; ++lcore) {
    shares_.push_back(std::make_unique<Share>(*this, lcore));
  }
}

std::unique_ptr<Link> Switch::add_port(const wire::MacAddress& mac) {
  macs_.push_back(mac);
  tables_.emplace_back();
  return std::make_unique<Port>(*this, macs_.size() - 1);
}

Switch::Share::Share(Switch& whole, unsigned lcore)
    : macs_(whole.macs_),
      tables_(whole.tables_),
      lcore_(lcore),
      lcores_(whole.lcores_),
      others_(whole.mesh_.end(lcore)) {}

const FrameQueue& Switch::Share::add_port() {
  ports_to_read_.reserve(ports_.size() + 1);
  return ports_.emplace_back(std::make_unique<PortShare>())->queue;
}

/// A device empties its queue in each pass, and there is room for a burst from every sender. So a
/// queue fills only behind a device that has paused, and no sender can crowd out another.
size_t Switch::Share::longest_queue() const { return (ports_.size() + lcores_) * kBurst; }

bool Switch::Share::has_full_queue() const {
  return std::ranges::any_of(
      ports_, [&](const auto& port) { return port->queue.size() >= longest_queue(); });
}

unsigned Switch::Share::lcore_for(size_t port, const rte_mbuf* frame) const {
  const wire::Packet packet = wire::parse(bytes_in(frame));
  if (!packet.outer.is_roce()) return lcore_;
  return tables_[port]->qps.owner_of(value_of(packet.outer.roce.destination_qp())).value_or(lcore_);
}

unsigned Switch::Share::send(size_t port, std::span<rte_mbuf*> frames) {
  unsigned sent = 0;
  while (sent != frames.size()) {
    const auto owner = std::ranges::find(macs_, destination_of(frames[sent]));
    const unsigned taken = owner != macs_.end()
                               ? forward(owner - macs_.begin(), frames.subspan(sent))
                               : unsigned{flood(port, frames[sent])};
    if (taken == 0) break;
    sent += taken;
  }
  return sent;
}

unsigned Switch::Share::forward(size_t port, std::span<rte_mbuf*> frames) {
  const wire::MacAddress mac = macs_[port];
  FrameQueue& queue = ports_[port]->queue;
  const size_t longest = longest_queue();
  if (!std::exchange(ports_[port]->is_to_be_read, true))
    ports_to_read_.push_back(ports_[port].get());
  unsigned sent = 0;
  for (; sent != frames.size() && destination_of(frames[sent]) == mac; ++sent) {
    rte_mbuf* frame = frames[sent];
    const unsigned lcore = lcores_ == 1 ? lcore_ : lcore_for(port, frame);
    if (lcore == lcore_) {
      if (queue.size() >= longest) break;
      queue.push(frame);
    } else {
      if (others_.queued(lcore) >= ports_.size() * kBurst) break;
      copy_lent_payload(frame);
      others_.send(lcore, {frame, static_cast<uint32_t>(port)});
    }
  }
  return sent;
}

/// Receivers never write to a frame, so they can share it.
bool Switch::Share::flood(size_t sender, rte_mbuf* frame) {
  if (has_full_queue()) return false;
  finish_frame(frame);
  for (size_t port = 0; port < ports_.size(); ++port) {
    if (port == sender) continue;
    rte_mbuf_refcnt_update(frame, 1);
    ports_[port]->queue.push(frame);
  }
  rte_pktmbuf_free(frame);
  return true;
}

/// A port stays listed while it is read, since a thread that takes over must find its frames. That
/// thread may also read it, and take it off the list.
void Switch::Share::deliver(Time now) {
  while (!ports_to_read_.empty()) {
    PortShare* port = ports_to_read_.back();
    port->reader->read_link(now);
    if (ports_to_read_.empty() || ports_to_read_.back() != port) continue;
    dataplane::copy_lent_payloads(port->queue.all());
    port->is_to_be_read = false;
    ports_to_read_.pop_back();
  }
}

void Switch::Share::copy_lent_payloads() {
  for (PortShare* port : ports_to_read_) dataplane::copy_lent_payloads(port->queue.all());
}

bool Switch::Share::poll(Time /*now*/) {
  if (has_full_queue()) return false;
  return others_.receive(
      [&](const Crossing& crossing) { ports_[crossing.port]->queue.push(crossing.frame); });
}

Time Switch::Share::next_deadline(Time now) const {
  if (!others_.has_arrivals()) return transport::kNever;
  return has_full_queue() ? now + kFullQueueRetry : now;
}

}  // namespace urnic::dataplane
