// A lane's sending side.
//
//   the engine, an overlay or the control thread -> faults -> egress rules -> link | the device
//   itself
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "dataplane/pipeline/dispatcher.h"
#include "dataplane/pipeline/fault_stage.h"

namespace urnic::dataplane {

class Egress {
 public:
  /// The empty buffers in which the engine builds its frames.
  struct Spares {
    Spares() = default;
    Spares(const Spares&) = delete;
    Spares& operator=(const Spares&) = delete;
    ~Spares() { free_frames(std::span(buffers).subspan(spent)); }

    /// False if the pool has too few.
    bool refill(const Mempool& pool);

    std::array<rte_mbuf*, kBurst> buffers{};
    std::array<uint8_t*, kBurst> starts{};
    uint32_t spent = kBurst;  ///< so many at the front have been sent, and await replacement
    bool is_in_use = false;
  };

  Egress(LaneState& lane, Dispatcher& dispatcher) : lane_(lane), dispatcher_(dispatcher) {}

  /// Sends up to a burst. False if there was nothing to do, or no room for it.
  bool poll() {
    if (!is_idle()) return send();
    // Now is a better time for this than when a request waits.
    if (spares_->spent != 0) spares_->refill(lane_.wiring.pool);
    return false;
  }
  [[nodiscard]] Time next_deadline(Time now) const;

  /// Whether the link, and the device itself, are keeping up.
  [[nodiscard]] bool has_room() const {
    return outgoing_.size() < kBurst && lane_.looped.size() < kBurst;
  }
  /// Sends a frame that no queue pair made.
  void send_frame(std::initializer_list<wire::Bytes> parts, bool wants_checksums = false);
  /// Of the frames that the link has yet to take.
  void copy_lent_payloads();

  [[nodiscard]] unsigned spare_buffers() const { return kBurst - spares_->spent; }
  /// Takes away the buffers in which the engine is building frames. Null if it is not.
  [[nodiscard]] std::unique_ptr<Spares> suspend() {
    return spares_->is_in_use ? std::exchange(spares_, std::make_unique<Spares>()) : nullptr;
  }
  void resume(std::unique_ptr<Spares> spares) {
    if (spares) spares_ = std::move(spares);
  }

 private:
  [[nodiscard]] bool can_build() const { return outgoing_.empty() && lane_.looped.size() < kBurst; }
  [[nodiscard]] bool has_host_frames() const {
    return lane_.wiring.from_control != nullptr && lane_.wiring.from_control->front() != nullptr;
  }
  [[nodiscard]] bool is_idle() const {
    return !lane_.engine.has_work() && outgoing_.empty() && !faults_.holds_frames() &&
           !has_host_frames();
  }
  bool send();
  bool send_host_frames();
  bool build_burst();
  [[nodiscard]] transport::TxBatch::Unfinished frames_to_leave_unfinished() const;
  void build_for_one_program(uint32_t most);
  [[gnu::noinline]] void emit(steering::RuleReader& rules, const Frame& frame);
  [[gnu::noinline]] void depart_passed(steering::RuleReader& rules);
  void depart(steering::RuleReader& rules, const Frame& frame);
  [[nodiscard]] bool passes_egress_rules(steering::RuleReader& rules, rte_mbuf* buffer);
  bool flush();

  LaneState& lane_;
  Dispatcher& dispatcher_;
  FaultStage faults_{lane_, true};
  std::unique_ptr<Spares> spares_ = std::make_unique<Spares>();
  std::vector<Frame> passed_;  ///< by the fault stage
  FrameQueue outgoing_;
  Time refused_since_ = transport::kNever;  ///< when the link began to take nothing
};

}  // namespace urnic::dataplane
