// The program's end of a queue pair.
#pragma once

#include <optional>

#include "provider/datapath/attached_queues.h"

namespace urnic::provider {

struct Qp : ibv_qp_ex, ForkGeneration {
  explicit Qp(Context& owner) : ibv_qp_ex{}, owner(owner) {}

  static Qp& of(ibv_qp_ex* qp) { return *static_cast<Qp*>(qp); }
  static Qp& of(ibv_qp* qp) { return of(reinterpret_cast<ibv_qp_ex*>(qp)); }

  /// 0, or the errno for every send that is posted now.
  [[nodiscard]] int send_error() {
    const bool is_open =
        !is_inherited() && sends && has_reached_rts.load(std::memory_order_relaxed);
    return is_open ? 0 : refuse_sends();
  }
  [[gnu::cold]] int refuse_sends();
  /// Publishes what was built, lets go of the send queue's lock, and tells the daemon.
  void finish_posting() {
    const bool must_ring = sends->publish();
    sends->lock.unlock();
    if (must_ring) owner.ring(doorbell);
  }

  Context& owner;
  std::optional<SendQueue> sends;
  std::optional<ReceiveQueue> receives;
  ibv_qp_cap cap{};
  ibv_qp_cap stated_cap{};  ///< what the program was told
  uint32_t doorbell = 0;
  std::atomic<bool> in_reset = true;
  std::atomic<bool> has_reached_rts = false;  ///< since the last reset
  bool signal_all = false;
  int batch_error = 0;  ///< the first since ibv_wr_start
  UseCount::Reference domain;
  UseCount::Reference srq;
  std::array<AttachedQueues::Link, 2> cq_links;  ///< on the send CQ and the receive CQ
  LiveObject live{"QP"};
  std::shared_ptr<tools::QpNotes> tool_notes;
};

/// Has the daemon make a QP that spreads frames over work queues.
abi::Created create_rss_qp(Context& context, const ibv_qp_init_attr_ex& attributes);

inline constexpr const char* kWrongWindowType =
    "a type 1 window is bound by ibv_bind_mw, and a type 2 window by a work request";

// The address segments, as both posting interfaces fill them.
int set_datagram(SendQueue& queue, const ibv_ah* ah, uint32_t qp_number, uint32_t qkey);
abi::BindSegment bind_segment(const ibv_mw& window, uint32_t key, const ibv_mw_bind_info& info);

/// Throws EOPNOTSUPP if that type of QP lacks one of the operations.
void install_wr_builders(ibv_qp_ex& qp, ibv_qp_type type, uint64_t send_ops_flags);

}  // namespace urnic::provider
