// The completions and events of one burst. A program may see them only after the burst's copies
// have been made, and a copy that fails turns the completions staged after it into errors.
#pragma once

#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "transport/device_tables.h"
#include "transport/memory/dma.h"
#include "transport/queues/completion_queue.h"
#include "transport/tx_batch.h"

namespace urnic::transport {

/// A completion that waits for the copies before it.
struct StagedCompletion {
  abi::Completion completion;
  CompletionQueue* cq;
  QueuePair* qp;
  bool is_receive;
  bool solicited;
  bool silent;  ///< unsignalled, so published only if it turns into an error
};

class CompletionStage {
 public:
  CompletionStage();

  /// A zeroed completion for the caller to fill in.
  StagedCompletion& add(QueuePair& qp, CompletionQueue& cq, Time now);
  /// Raises the event after the completions are published.
  void add_event(QueuePair& qp, ibv_event_type type) { events_.emplace_back(&qp, type); }
  [[nodiscard]] bool empty() const { return staged_.empty() && events_.empty(); }
  [[nodiscard]] uint32_t size() const { return staged_.size(); }

  /// Withdraws the frames and completions that depended on the copy, and fails its queue pair.
  void handle_failed_copy(const FailedCopy& copy, std::span<TxBatch::Frame> frames);
  /// Shows the programs all that is staged, and leaves the stage empty. It calls `before_errors`,
  /// if that is set, before it shows the first error.
  void publish(Counters& counters, DeviceTables& tables,
               const std::function<void()>& before_errors);

 private:
  bool revoke_completions(const Origin& origin);
  void apply_forced_status(DeviceTables& tables);

  std::vector<StagedCompletion> staged_;
  std::vector<std::pair<QueuePair*, ibv_event_type>> events_;
};

}  // namespace urnic::transport
