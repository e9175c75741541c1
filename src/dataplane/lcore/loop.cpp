#include "dataplane/lcore/loop.h"

#include <rte_ring.h>

#include <thread>

#include "dataplane/dpdk/race_notes.h"

namespace urnic::dataplane {
namespace {

constexpr unsigned kCommandSlots = 1024;

}  // namespace

Loop::Loop(Lcores& lcores, std::span<const std::unique_ptr<Device>> devices,
           Switch& built_in_switch)
    : lcores_(lcores),
      devices_(devices),
      switch_(built_in_switch),
      commands_(make_ring(kCommandSlots, RING_F_SC_DEQ)) {
  for (unsigned index = 1; index < lcores_.size(); ++index) {
    lcores_[index].start(work_of_other(index));
  }
  lcores_[0].start({[this](Time now) { return run_first_pass(now); },
                    [this](Time now) { return first_deadline(now); }});
}

Loop::~Loop() {
  for (unsigned index = 0; index < lcores_.size(); ++index) lcores_[index].stop();
}

void Loop::submit(std::unique_ptr<Command> command) {
  Command* handed_over = command.release();
  // With several producers, the ring's last store does not vouch for the earlier ones.
  note_given(handed_over);
  while (rte_ring_mp_enqueue(commands_.get(), handed_over) != 0) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  lcores_[0].wake();
}

unsigned Loop::least_busy_lcore() {
  // The first has the ports to drive, so it loses every tie.
  unsigned best = 0;
  for (unsigned index = 1; index < lcores_.size(); ++index) {
    if (lcores_[index].watched() <= lcores_[best].watched()) best = index;
  }
  return best;
}

bool Loop::run_first_pass(Time now) {
  bool busy = false;
  for (const auto& device : devices_) {
    // Forwarding at once lets the next device answer in this same pass.
    if (device->poll(now)) {
      switch_.forward();
      busy = true;
    }
  }
  busy |= switch_.forward();
  return run_command(now) || busy;
}

Loop::Time Loop::first_deadline(Time now) const {
  Time deadline = rte_ring_empty(commands_.get()) != 0 ? transport::kNever : now;
  for (const auto& device : devices_) deadline = std::min(deadline, device->next_deadline());
  return deadline;
}

bool Loop::run_command(Time now) {
  void* command = nullptr;
  if (rte_ring_sc_dequeue(commands_.get(), &command) != 0) return false;
  note_taken(command);
  const Lcores::Pause pause(lcores_);
  for (const auto& device : devices_) device->wind_clocks(now);
  (*std::unique_ptr<Command>(static_cast<Command*>(command)))();
  return true;
}

Lcore::Work Loop::work_of_other(unsigned index) {
  std::vector<Lane*> lanes;
  for (const auto& device : devices_) lanes.push_back(&device->lane(index));
  return {[lanes](Time now) {
            bool busy = false;
            for (Lane* lane : lanes) busy |= lane->poll(now);
            return busy;
          },
          [lanes](Time /*now*/) {
            Time deadline = transport::kNever;
            for (const Lane* lane : lanes) deadline = std::min(deadline, lane->next_deadline());
            return deadline;
          }};
}

}  // namespace urnic::dataplane
