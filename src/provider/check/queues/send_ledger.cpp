#include "provider/check/queues/send_ledger.h"

#include <cinttypes>
#include <ranges>

#include "provider/tools/marks.h"

namespace urnic::provider::check {
namespace {

const char* name_of_request(uint8_t opcode) {
  switch (opcode) {
    case IBV_WR_SEND:
    case IBV_WR_SEND_WITH_IMM:
    case IBV_WR_SEND_WITH_INV: return "a SEND";
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM:
    case IBV_WR_ATOMIC_WRITE: return "a WRITE";
    case IBV_WR_RDMA_READ: return "a READ";
    case IBV_WR_ATOMIC_CMP_AND_SWP:
    case IBV_WR_ATOMIC_FETCH_AND_ADD: return "an atomic";
    default: return "a request";
  }
}

/// The peer's bytes that the request reads or writes, by the peer's name for them.
Range remote_bytes_of(const abi::SendHeader& header) {
  using Segment = abi::WorkOpcode::Segment;
  const Segment segment = abi::work_opcode(header.control.opcode).segment;
  if (segment != Segment::kRdma && segment != Segment::kAtomic) return {};
  // An atomic's segment starts as a READ's does.
  const uint64_t address = header.rdma.address;
  return {address,
          address + (segment == Segment::kRdma ? header.control.length : sizeof(uint64_t))};
}

}  // namespace

SendLedger::SendLedger(const Services& services, Device& device, Qp& qp, CqLedger& cq,
                       const Stack* stack)
    : Queue(device, qp.qp_base.qp_num, qp.qp_base.qp_type, true),
      services_(services),
      qp_(qp),
      cq_(cq),
      stack_(stack),
      entries_(services.heap),
      inline_bytes_(services.heap) {}

bool SendLedger::is_working() const { return device.is_qp_working(qp_.qp_base.handle); }

Description SendLedger::excess(uint64_t wr_id, const Stack* stack) const {
  return {Kind::kCapacityExceeded,
          subject(wr_id),
          {Place{"the request was posted", stack}, Place{"the QP was created", stack_}}};
}

void SendLedger::check_list(size_t count, uint64_t wr_id, const Stack* stack) {
  if (count <= qp_.stated_cap.max_send_sge) return;
  services_.findings.report(excess(wr_id, stack),
                            "a request has %zu scatter entries, and max_send_sge is %u", count,
                            qp_.stated_cap.max_send_sge);
}

void SendLedger::check_inline(size_t length, uint64_t wr_id, const Stack* stack) {
  if (length <= qp_.stated_cap.max_inline_data) return;
  services_.findings.report(excess(wr_id, stack),
                            "a request has %zu inline bytes, and max_inline_data is %u", length,
                            qp_.stated_cap.max_inline_data);
}

void SendLedger::report_full(uint64_t wr_id, const Stack* stack) {
  services_.findings.report(excess(wr_id, stack),
                            "a request was posted to a full send queue, whose max_send_wr is %u",
                            qp_.stated_cap.max_send_wr);
}

void SendLedger::note_inline(uint32_t index, Range bytes) {
  services_.buffers.prepare_inline(bytes);
  inline_bytes_.push_back({index, bytes});
}

void SendLedger::admit_unpublished(const Stack* stack) {
  auto next_inline = inline_bytes_.begin();
  qp_.sends->visit_unpublished(
      [&](uint32_t index, abi::SendHeader& header, std::span<const ibv_sge> list) {
        admit(index, header, list, stack);
        for (; next_inline != inline_bytes_.end() && next_inline->index == index; ++next_inline) {
          if (!has_failed_) services_.buffers.check_inline(entries_.back(), next_inline->bytes);
        }
      });
  inline_bytes_.clear();
}

void SendLedger::admit(uint32_t index, abi::SendHeader& header, std::span<const ibv_sge> list,
                       const Stack* stack) {
  abi::ControlSegment& control = header.control;
  const abi::WorkOpcode& row = abi::work_opcode(control.opcode);
  Entry& entry = entries_.emplace_back(*this, stack, control.wr_id, services_.heap);
  entry.index = index;
  entry.name = name_of_request(control.opcode);
  entry.is_target = row.buffers == abi::WorkOpcode::Buffers::kTarget;
  entry.is_signalled = qp_.signal_all || (control.flags & IBV_SEND_SIGNALED) != 0;
  if (entry.is_signalled) {
    ++signalled_;
    cq_.expect(services_.findings, entry);
  }
  check_room(entry);
  // An operation that this type of QP lacks fails without touching anything.
  if (!has_failed_ && (row.qp_types & 1U << qp_.qp_base.qp_type) != 0) {
    if ((control.flags & IBV_SEND_FENCE) != 0) fence_before(entry);
    const Range remote = remote_bytes_of(header);
    // A program may READ a buffer into itself, which the pattern would then replace.
    const bool is_own_source = std::ranges::any_of(list, [&](const ibv_sge& local) {
      return remote.overlaps({local.addr, local.addr + local.length});
    });
    services_.buffers.add(
        entry, list,
        services_.diverts && !(is_own_source && services_.regions.has_key(header.rdma.rkey)));
    if (!remote.is_empty()) check_remote_bytes(entry, header, remote);
  }
  if (entry.is_target) control.operand = entry.shadow.position;
}

void SendLedger::check_room(const Entry& entry) {
  const uint32_t depth = qp_.stated_cap.max_send_wr;
  if (entries_.size() > depth) return report_full(entry.wr_id, entry.stack);
  if (entries_.size() < depth || signalled_ != 0 || has_failed_) return;
  services_.findings.report(
      {Kind::kNoSignalledRequest,
       entry.subject(),
       {entry.place(), Place{"the QP was created", stack_}}},
      "the send queue is full with %u requests, of which none is signalled, so it can never empty",
      depth);
}

void SendLedger::fence_before(const Entry& entry) {
  for (Entry& earlier : entries_ | std::views::reverse | std::views::drop(1)) {
    if (earlier.is_fenced) break;
    earlier.remote.reset();
    services_.buffers.note_fence(earlier, entry);
  }
}

void SendLedger::check_remote_bytes(Entry& entry, const abi::SendHeader& header, Range bytes) {
  const uint32_t key = header.rdma.rkey;
  check_peer_memory(entry, key, bytes);
  if (header.control.opcode == IBV_WR_RDMA_READ)
    return unfenced_reads_.add(entry.remote.emplace(bytes, entry, key));
  // A responder may read a READ's bytes after it has carried out later requests.
  const RemoteBytes* read =
      unfenced_reads_.find_if(bytes, [&](const RemoteBytes& other) { return other.key == key; });
  if (read == nullptr || std::exchange(entry.lacks_fence, true)) return;
  services_.findings.report({Kind::kMissingFence,
                             entry.subject(bytes.within(read->bytes)),
                             {entry.place(), read->request.earlier_place()}},
                            "%s changes bytes of the peer that a READ (wr_id %#" PRIx64
                            ") has yet to read, and has no IBV_SEND_FENCE",
                            entry.name, read->request.wr_id);
}

/// The daemon sees any peer's use of freed memory. For a peer in this process, this adds the post.
void SendLedger::check_peer_memory(const Entry& entry, uint32_t key, Range bytes) {
  RegionTable& regions = services_.regions;
  if (!regions.has_lost_bytes() && !tools::is_under_valgrind()) return;
  const LostBytes* lost = nullptr;
  Range target{};
  const Region* region = regions.find_peer(device, qp_.qp_base.handle, key, [&](const Region& own) {
    target = own.resolve(bytes.start, bytes.length());
    lost = own.find_lost(target);
    return lost != nullptr ||
           (!target.is_empty() && services_.buffers.is_freed_for_valgrind(target));
  });
  if (region == nullptr) return;
  services_.findings.report(
      {.kind = Kind::kKeyUsedAfterFree,
       .subject = entry.subject(lost != nullptr ? target.within(lost->bytes) : target),
       .places = {entry.place(), lost != nullptr ? lost->place() : Place{}, region->place()},
       .identifying_places = 2,
       .replaces = lost != nullptr ? lost->peer_finding : abi::Finding::kNone},
      "%s was posted with the remote key of memory that had been %s", entry.name,
      lost != nullptr ? lost->verb() : "freed");
}

void SendLedger::complete(const abi::Completion& completion, const Stack* poll) {
  if (entries_.empty()) return;
  const auto earlier = static_cast<uint16_t>(completion.entry_index - entries_.front().index);
  if (earlier >= entries_.size()) return;
  for (uint16_t done = 0; done < earlier; ++done) {
    services_.buffers.complete(entries_.front(), poll, nullptr);
    drop_oldest();
  }
  if (completion.status == IBV_WC_SUCCESS)
    services_.buffers.complete(entries_.front(), poll, &completion);
  drop_oldest();
}

void SendLedger::drop_oldest() {
  BufferTable::remove(entries_.front());
  if (entries_.front().is_signalled) {
    --signalled_;
    --cq_.expected;
  }
  entries_.pop_front();
}

void SendLedger::verify_outstanding(Place end, Range dead_frames) const {
  for (const Request& request : entries_)
    services_.buffers.verify_outstanding(request, end, dead_frames);
}

void SendLedger::fail() {
  if (std::exchange(has_failed_, true)) return;
  for (Entry& entry : entries_) {
    entry.remote.reset();
    BufferTable::abandon(entry);
  }
}

void SendLedger::clear() {
  while (!entries_.empty()) drop_oldest();
  has_failed_ = false;
}

}  // namespace urnic::provider::check
