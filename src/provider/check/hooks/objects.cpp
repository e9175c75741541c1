// Follows the verbs that make, change and destroy objects.

#include "abi/check_commands.h"
#include "provider/check/hooks/endings.h"
#include "provider/check/hooks/hooks.h"
#include "provider/check/hooks/with_checker.h"

namespace urnic::provider::check {
namespace {

void forget_region(const Mr& mr, bool reports_users) {
  with_device(mr.context, [&](Checker& checker, Device& device, const Stack* stack) {
    Region* region = checker.regions.find(device, mr.lkey);
    if (region == nullptr || &region->mr != &mr) return;
    const Range bytes = region->bytes;
    checker.buffers.lose(*region, reports_users ? stack : nullptr);
    checker.regions.remove(*region);
    checker.quarantine.release_unpinned(bytes);
  });
}

void free_released_blocks() {
  if (Checker* checker = Checker::find()) checker->free_released_blocks();
}

void verify_outstanding(const Qp& qp, const char* end) {
  with_checker([&](Checker& checker, const Stack* stack) {
    checker.ledgers.verify_outstanding(qp, {end, stack});
  });
}

/// Forgets the requests of a QP whose completions are about to be purged.
void clear_requests(Qp& qp) {
  std::unique_lock<QueueLock> cq_lock;
  if (qp.qp_base.recv_cq != nullptr) cq_lock = std::unique_lock(Cq::of(qp.qp_base.recv_cq).lock);
  with_checker([&](Checker& checker, const Stack* /*stack*/) { checker.ledgers.clear(qp); });
}

/// librdmacm keeps a context and a domain for each device, which no program can destroy.
bool is_kept_by_librdmacm(Checker& checker, const Stack& stack, std::string_view type) {
  const uint32_t caller = stack.frames[0].module;
  return (type == "device context" || type == "protection domain") &&
         caller != abi::CodeAddress::kNoModule &&
         checker.stacks.module_path(caller).find("/librdmacm.so") != std::string_view::npos;
}

class ObjectObserver final : public VerbsObserver {
 public:
  Settings settings;

  void attached(Context& context, Connection& connection) override {
    Checker& checker = Checker::start(settings);
    const PrivateFd& tally = checker.findings.tally_file();
    if (!tally.is_intact())
      throw abi::Error(EBADF, "the program has closed a descriptor that --check needs");
    connection.call(abi::StartCheck{settings.timing_seed ? 1U : 0U}, std::array{tally.get()});
    observe_heap();
    const std::scoped_lock lock(checker.mutex);
    checker.devices.try_emplace(&context.context, context.context, connection,
                                checker.heap.resource());
  }

  void opened(Context& context) override {
    install_checked_sends(context);
    install_checked_receives(context);
    install_checked_polls(context);
  }

  void closing(Context& context) override {
    const ibv_context* const verbs = &context.context;
    if (HeldSends* held = held_sends()) held->discard_all_of(context);
    close_events_of_context(context.context);
    with_device(verbs, [&](Checker& checker, Device& device, const Stack* stack) {
      checker.ledgers.verify_outstanding(verbs, {"the context was closed", stack}, {});
      checker.ledgers.remove_all_of(device);
      std::erase_if(checker.completion_orders,
                    [&](const auto& entry) { return entry.first->context == verbs; });
      checker.regions.remove_all_of(device);
      checker.quarantine.release_unpinned({0, UINT64_MAX});
      checker.devices.erase(verbs);
    });
  }

  void closed() override { free_released_blocks(); }

  void registered(const Mr& mr) override {
    bool is_known = false;
    with_device(mr.context, [&](Checker& checker, Device& device, const Stack* /*stack*/) {
      Region* region = checker.regions.find(device, mr.lkey);
      is_known = region != nullptr && (&region->mr != &mr || mr.registration.keeps_extents != 0) &&
                 region->is_on_demand() == ((mr.registration.access & IBV_ACCESS_ON_DEMAND) != 0);
      if (is_known && &region->mr == &mr) region->access = mr.registration.access;
    });
    if (is_known) return;
    forget_region(mr, true);
    with_device(mr.context, [&](Checker& checker, Device& device, const Stack* stack) {
      checker.regions.add(device, mr, stack);
    });
  }

  void will_change(const Mr& mr) override {
    with_device(mr.context, [&](Checker& checker, Device& device, const Stack* /*stack*/) {
      if (Region* region = checker.regions.find(device, mr.lkey))
        BufferTable::note_working_users(*region);
    });
  }

  void deregistered(const Mr& mr) override {
    forget_region(mr, true);
    free_released_blocks();
  }

  void unimported(const Mr& mr) override {
    forget_region(mr, false);
    free_released_blocks();
  }

  void created(Cq& cq, bool ignores_overrun) override {
    install_checked_readers(cq);
    with_checker([&](Checker& checker, const Stack* stack) {
      checker.ledgers.add_cq(cq, ignores_overrun, stack);
      if (settings.timing_seed) checker.completion_orders.emplace(&cq, checker.seeds_of_cqs());
    });
  }

  void destroyed(Cq& cq) override {
    with_checker([&](Checker& checker, const Stack* /*stack*/) {
      checker.ledgers.remove_cq(cq);
      checker.completion_orders.erase(&cq);
    });
  }

  void created(Qp& qp) override {
    if (qp.wr_start != nullptr) install_checked_builders(qp);
    with_device(qp.qp_base.context, [&](Checker& checker, Device& device, const Stack* stack) {
      checker.ledgers.add_qp(device, qp, stack);
    });
  }

  void will_enter(Qp& qp, ibv_qp_state state) override {
    if (state == IBV_QPS_ERR) verify_outstanding(qp, "the QP was moved to the error state");
    if (state != IBV_QPS_RESET) return;
    verify_outstanding(qp, "the QP was reset");
    if (HeldSends* held = held_sends()) held->release(qp);
  }

  void will_destroy(Qp& qp) override { verify_outstanding(qp, "the QP was destroyed"); }

  void entered(Qp& qp, ibv_qp_state state) override {
    if (state == IBV_QPS_RESET) clear_requests(qp);
    if (state != IBV_QPS_ERR) return;
    with_checker([&](Checker& checker, const Stack* /*stack*/) { checker.ledgers.fail(qp); });
    if (HeldSends* held = held_sends()) {
      held->explain_loss(qp, "modify_qp");
      held->release(qp);
    }
  }

  void destroyed(Qp& qp) override {
    if (HeldSends* held = held_sends()) {
      held->explain_loss(qp, "destroy_qp");
      held->discard(qp);
    }
    clear_requests(qp);
    with_checker([&](Checker& checker, const Stack* /*stack*/) { checker.ledgers.remove_qp(qp); });
  }

  void created(ibv_srq& srq, ReceiveQueue& queue, const ibv_srq_attr& size, ibv_cq* cq) override {
    with_device(srq.context, [&](Checker& checker, Device& device, const Stack* stack) {
      checker.ledgers.add_receives(&srq, device,
                                   {.queue = queue,
                                    .owner = "the SRQ was created",
                                    .stack = stack,
                                    .max_wr = size.max_wr,
                                    .max_sge = size.max_sge},
                                   cq);
    });
  }

  void resized(ibv_srq& srq, uint32_t max_wr) override {
    with_receives(&srq, [&](ReceiveLedger& ledger) { ledger.setup.max_wr = max_wr; });
  }

  void destroyed(ibv_srq& srq) override { remove_receives(&srq); }

  void created(ibv_wq& wq, ReceiveQueue& queue, const ibv_wq_init_attr& size,
               uint32_t doorbell) override {
    install_checked_receives(wq);
    with_device(wq.context, [&](Checker& checker, Device& device, const Stack* stack) {
      checker.ledgers.add_receives(&wq, device,
                                   {queue, "the work queue was created", stack, wq.wq_num,
                                    IBV_QPT_RAW_PACKET, doorbell, size.max_wr, size.max_sge},
                                   wq.cq);
    });
  }

  void entered(ibv_wq& wq, ibv_wq_state state) override {
    if (state == IBV_WQS_ERR) with_receives(&wq, std::mem_fn(&ReceiveLedger::fail));
    if (state == IBV_WQS_RESET && wq.state != IBV_WQS_RESET)
      with_receives(&wq, std::mem_fn(&ReceiveLedger::clear));
  }

  void destroyed(ibv_wq& wq) override { remove_receives(&wq); }

  void delivered(ibv_context& context, const uint32_t& acknowledged, const char* what) override {
    with_checker([&](Checker& checker, const Stack* stack) {
      checker.acknowledgements.note_event(context, acknowledged, what, stack);
    });
  }

  void reached_last_request(ibv_qp& qp) override {
    if (qp.recv_cq == nullptr) return;
    with_checker([&](Checker& checker, const Stack* /*stack*/) {
      const auto found = checker.completion_orders.find(&Cq::of(qp.recv_cq));
      if (found != checker.completion_orders.end()) found->second.promise_completions();
    });
  }

  bool await_acknowledgements(const uint32_t& acknowledged) override {
    return close_events_of_object(acknowledged);
  }

  std::atomic<uint64_t>* count_of_objects(const char* type) override {
    Checker& checker = Checker::start(settings);
    const Stack* stack = checker.stacks.capture();
    if (is_kept_by_librdmacm(checker, *stack, type)) return nullptr;
    const std::scoped_lock lock(checker.mutex);
    const uint32_t index = checker.findings.describe({.kind = Kind::kObjectNotDestroyed,
                                                      .places = {Place{"it was created", stack}},
                                                      .when = abi::Finding::When::kAtEnd},
                                                     type);
    return index != abi::Finding::kNone ? &checker.findings.count_of(index) : nullptr;
  }

 private:
  template <typename Body>
  static void with_receives(const void* owner, const Body& body) {
    with_checker([&](Checker& checker, const Stack* /*stack*/) {
      if (ReceiveLedger* ledger = checker.ledgers.find_receives(owner)) body(*ledger);
    });
  }

  static void remove_receives(const void* owner) {
    with_checker(
        [&](Checker& checker, const Stack* /*stack*/) { checker.ledgers.remove_receives(owner); });
  }
};

constinit ObjectObserver object_observer;

}  // namespace

void observe_verbs(const Settings& settings) {
  object_observer.settings = settings;
  observer = &object_observer;
}

}  // namespace urnic::provider::check
