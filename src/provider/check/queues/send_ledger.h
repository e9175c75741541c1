// The outstanding requests of a send queue, in order.
#pragma once

#include <list>

#include "provider/check/queues/cq_ledger.h"
#include "provider/check/queues/services.h"
#include "provider/verbs/qp.h"

namespace urnic::provider::check {

class SendLedger final : public Queue {
 public:
  SendLedger(const Services& services, Device& device, Qp& qp, CqLedger& cq, const Stack* stack);
  ~SendLedger() { clear(); }

  // These come before the entry with that index is given its data, which may be refused.
  void check_list(size_t count, uint64_t wr_id, const Stack* stack);
  void note_inline(uint32_t index, Range bytes);
  void check_inline(size_t length, uint64_t wr_id, const Stack* stack);
  /// For a request that the queue had no room for.
  void report_full(uint64_t wr_id, const Stack* stack);

  /// Enters the queue's unpublished entries, and gives them their shadows.
  void admit_unpublished(const Stack* stack);
  /// Ends the request that has this completion, and the unsignalled ones before it.
  void complete(const abi::Completion& completion, const Stack* poll);
  /// As in BufferTable, for each request.
  void verify_outstanding(Place end, Range dead_frames) const;
  /// The QP has failed, and will only flush its requests.
  void fail();
  /// The QP has been reset.
  void clear();

  [[nodiscard]] bool is_working() const override;

 private:
  /// What a READ reads, until a fence or its completion.
  struct RemoteBytes : IndexedRange {
    RemoteBytes(Range bytes, const Request& request, uint32_t key)
        : IndexedRange(bytes), request(request), key(key) {}

    const Request& request;
    uint32_t key;
  };
  struct Entry : Request {
    using Request::Request;

    uint32_t index = 0;
    bool is_signalled = false;
    std::optional<RemoteBytes> remote;
  };
  struct InlineBytes {
    uint32_t index;
    Range bytes;
  };

  void admit(uint32_t index, abi::SendHeader& header, std::span<const ibv_sge> list,
             const Stack* stack);
  void fence_before(const Entry& entry);
  void check_remote_bytes(Entry& entry, const abi::SendHeader& header, Range bytes);
  void check_peer_memory(const Entry& entry, uint32_t key, Range bytes);
  void check_room(const Entry& entry);
  void drop_oldest();
  [[nodiscard]] Description excess(uint64_t wr_id, const Stack* stack) const;

  const Services& services_;
  Qp& qp_;
  CqLedger& cq_;
  const Stack* stack_;
  RangeIndex<RemoteBytes> unfenced_reads_;
  std::pmr::list<Entry> entries_;
  size_t signalled_ = 0;
  std::pmr::vector<InlineBytes> inline_bytes_;  ///< of the unpublished entries, in order
  bool has_failed_ = false;
};

}  // namespace urnic::provider::check
