// The checked variants of both polling interfaces. Each ends the requests of the next completions,
// and then has the verb's own function hand those out.

#include "provider/check/hooks/hooks.h"
#include "provider/datapath/entry_points.h"
#include "provider/tools/marks.h"

namespace urnic::provider::check {
namespace {

struct PlainPolls {
  PlainPolls() {
    install_poll_verbs(verbs);
    // A CQ that needs no lock has disabled it.
    install_readers(readers, false);
  }

  verbs_context verbs{};
  ibv_cq_ex readers{};
};

const PlainPolls& plain_polls() {
  static const PlainPolls plain;
  return plain;
}

/// Returns how many completions to hand out, up to `wanted`. It needs the CQ's lock.
uint32_t accept_completions(Checker& checker, Cq& cq, uint32_t wanted) {
  if (!cq.ring.is_ready(cq.polled)) return 0;
  const Stack* stack = checker.stacks.capture();
  const std::scoped_lock lock(checker.mutex);
  const uint32_t count = checker.settings.timing_seed
                             ? checker.completion_orders.at(&cq).choose(cq, wanted)
                             : cq.count_ready(cq.polled, wanted);
  for (uint32_t i = 0; i < count; ++i)
    checker.ledgers.complete(cq, cq.ring.entry(cq.polled + i), stack);
  return count;
}

/// Calls `hand_out` with a count of completions, under the CQ's lock. Returns 0, or an errno if
/// there were none.
template <typename HandOut>
int poll_with(Cq& cq, uint32_t wanted, const HandOut& hand_out) {
  if (cq.is_inherited()) return EPERM;
  Checker& checker = *Checker::find();
  while (true) {
    std::unique_lock guard(cq.lock);
    const bool is_empty = !cq.ring.is_ready(cq.polled);
    if (const uint32_t count = is_empty ? 0 : accept_completions(checker, cq, wanted))
      return hand_out(count), 0;
    guard.unlock();
    if (checker.held_sends) checker.held_sends->hasten();
    if (const int error = is_empty ? after_empty_poll(cq) : ENOENT) return error;
  }
}

/// Only wr_id, status, vendor_err and qp_num are valid, and mlx5 leaves the rest as they were.
void spoil_failed_completion(ibv_wc& completion, bool fills) {
  const auto spoil = [&](size_t start, size_t end) {
    auto* const bytes = reinterpret_cast<uint8_t*>(&completion);
    if (fills) std::fill(bytes + start, bytes + end, Contents::kPattern);
    const auto address = reinterpret_cast<uintptr_t>(bytes);
    tools::mark_uninitialised({address + start, address + end});
  };
  spoil(offsetof(ibv_wc, opcode), offsetof(ibv_wc, vendor_err));
  spoil(offsetof(ibv_wc, byte_len), offsetof(ibv_wc, qp_num));
  spoil(offsetof(ibv_wc, src_qp), sizeof(ibv_wc));
}

int poll_checked(ibv_cq* verbs, int capacity, ibv_wc* completions) {
  const auto plain = plain_polls().verbs.context.ops.poll_cq;
  if (capacity <= 0) return plain(verbs, capacity, completions);
  int taken = 0;
  const int error = poll_with(Cq::of(verbs), capacity, [&](uint32_t count) {
    taken = plain(verbs, static_cast<int>(count), completions);
  });
  for (ibv_wc& completion : std::span(completions, taken)) {
    if (completion.status != IBV_WC_SUCCESS)
      spoil_failed_completion(completion, Checker::find()->settings.timing_seed.has_value());
  }
  return error == 0 || error == ENOENT ? taken : -error;
}

int start_poll_checked(ibv_cq_ex* verbs, ibv_poll_cq_attr* attributes) {
  if (attributes != nullptr && attributes->comp_mask != 0) return EINVAL;
  return poll_with(Cq::of(verbs), 1, [&](uint32_t /*count*/) {
    plain_polls().readers.start_poll(verbs, attributes);
  });
}

int next_poll_checked(ibv_cq_ex* verbs) {
  if (accept_completions(*Checker::find(), Cq::of(verbs), 1) == 0) return ENOENT;
  return plain_polls().readers.next_poll(verbs);
}

[[gnu::cold]] void report_failed_read(const Cq& cq, const char* field) {
  Checker& checker = *Checker::find();
  const Stack* stack = checker.stacks.capture();
  const std::scoped_lock lock(checker.mutex);
  checker.findings.report(
      {Kind::kFailedCompletionRead,
       {cq.context, cq.current->qp_number, cq.wr_id},
       {Place{"the field was read", stack}}},
      "%s was read from a completion with status %d, which has only wr_id, status, qp_num and "
      "vendor_err",
      field, cq.status);
}

template <size_t kSize>
struct FieldName {
  // NOLINTNEXTLINE(google-explicit-constructor): it is made from a template's argument.
  constexpr FieldName(const char (&name)[kSize]) { std::ranges::copy(name, text); }
  char text[kSize]{};
};

template <auto kReader, FieldName kName>
void replace_reader(ibv_cq_ex& cq) {
  cq.*kReader = [](ibv_cq_ex* verbs) {
    if (verbs->status != IBV_WC_SUCCESS) report_failed_read(Cq::of(verbs), kName.text);
    return (plain_polls().readers.*kReader)(verbs);
  };
}

}  // namespace

void install_checked_polls(verbs_context& verbs) { verbs.context.ops.poll_cq = poll_checked; }

void install_checked_readers(ibv_cq_ex& cq) {
  cq.start_poll = start_poll_checked;
  cq.next_poll = next_poll_checked;
  cq.end_poll = plain_polls().readers.end_poll;
  replace_reader<&ibv_cq_ex::read_opcode, "opcode">(cq);
  replace_reader<&ibv_cq_ex::read_wc_flags, "wc_flags">(cq);
  replace_reader<&ibv_cq_ex::read_byte_len, "byte_len">(cq);
  replace_reader<&ibv_cq_ex::read_imm_data, "imm_data">(cq);
  replace_reader<&ibv_cq_ex::read_src_qp, "src_qp">(cq);
  replace_reader<&ibv_cq_ex::read_slid, "slid">(cq);
  replace_reader<&ibv_cq_ex::read_sl, "sl">(cq);
  replace_reader<&ibv_cq_ex::read_dlid_path_bits, "dlid_path_bits">(cq);
  replace_reader<&ibv_cq_ex::read_completion_ts, "completion_ts">(cq);
  replace_reader<&ibv_cq_ex::read_completion_wallclock_ns, "completion_wallclock_ns">(cq);
  replace_reader<&ibv_cq_ex::read_cvlan, "cvlan">(cq);
  replace_reader<&ibv_cq_ex::read_flow_tag, "flow_tag">(cq);
}

}  // namespace urnic::provider::check
