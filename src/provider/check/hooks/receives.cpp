// The checked variants of the verbs that post receives.

#include "provider/check/hooks/hooks.h"

namespace urnic::provider::check {
namespace {

/// The verbs' own functions, for the posts that they will refuse. Each is the same for all objects.
struct PlainReceivePosts {
  std::atomic<decltype(ibv_context_ops::post_recv)> to_qp;
  std::atomic<decltype(ibv_context_ops::post_srq_recv)> to_srq;
  std::atomic<decltype(ibv_wq::post_recv)> to_wq;
};
constinit PlainReceivePosts plain_receive_posts{};

class ReceiveInspector final : public ReceiveQueue::Inspector {
 public:
  ReceiveInspector(Checker& checker, ReceiveLedger& ledger)
      : checker_(checker), ledger_(ledger), stack_(checker.stacks.capture()) {}

  void before_post(const ibv_recv_wr& request, uint32_t waiting) override {
    const std::scoped_lock lock(checker_.mutex);
    ledger_.check_room(request, waiting, stack_);
  }

  abi::ShadowPosition admit(const ibv_recv_wr& request, uint32_t index) override {
    const std::scoped_lock lock(checker_.mutex);
    return ledger_.admit(request, index, stack_);
  }

 private:
  Checker& checker_;
  ReceiveLedger& ledger_;
  const Stack* stack_;
};

template <auto kPlain, typename Owner>
int post_receives(Owner* owner, ibv_recv_wr* request, ibv_recv_wr** bad_request) {
  Checker* checker = Checker::find();
  ReceiveLedger* ledger = nullptr;
  if (checker != nullptr) {
    const std::scoped_lock lock(checker->mutex);
    ledger = checker->ledgers.find_receives(owner);
  }
  if constexpr (std::is_same_v<Owner, ibv_qp>) {
    if (Qp::of(owner).in_reset) ledger = nullptr;
  }
  if (ledger == nullptr) return (plain_receive_posts.*kPlain).load()(owner, request, bad_request);
  ReceiveInspector inspector(*checker, *ledger);
  return ledger->setup.queue.post(request, bad_request, ledger->setup.doorbell, inspector);
}

template <auto kPlain, typename Owner>
void replace_post(int (*&post)(Owner*, ibv_recv_wr*, ibv_recv_wr**)) {
  plain_receive_posts.*kPlain = std::exchange(post, post_receives<kPlain, Owner>);
}

}  // namespace

void install_checked_receives(verbs_context& verbs) {
  replace_post<&PlainReceivePosts::to_qp>(verbs.context.ops.post_recv);
  replace_post<&PlainReceivePosts::to_srq>(verbs.context.ops.post_srq_recv);
}

void install_checked_receives(ibv_wq& wq) { replace_post<&PlainReceivePosts::to_wq>(wq.post_recv); }

}  // namespace urnic::provider::check
