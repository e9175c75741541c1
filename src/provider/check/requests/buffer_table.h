// The buffers of the process's outstanding requests. It finds those that are given to the NIC
// twice, and those whose memory or key goes away.
#pragma once

#include "provider/check/requests/contents.h"

namespace urnic::provider::check {

class BufferTable {
 public:
  BufferTable(Findings& findings, RegionTable& regions, const Contents& contents)
      : findings_(findings), regions_(regions), contents_(contents) {}

  /// Gives the request its buffers, and watches their contents unless another request shares them.
  void add(Request& request, std::span<const ibv_sge> list, bool may_divert);
  /// Comes before bytes are copied inline, so that they are the program's own again.
  void prepare_inline(Range bytes);
  /// For a request that has been given those bytes inline.
  void check_inline(Request& request, Range bytes);
  /// For an earlier READ or atomic, once `fence` has been posted.
  void note_fence(Request& request, const Request& fence);

  /// The request has succeeded. `completion` is its own, if it has one.
  void complete(Request& request, const Stack* poll, const abi::Completion* completion);
  /// As in Contents. A buffer in `dead_frames` has been overwritten by the process's exit.
  void verify_outstanding(const Request& request, Place end, Range dead_frames) const;
  /// The NIC will not touch the request's buffers again, though it may be using its shadow.
  static void abandon(Request& request);
  /// The same, and the NIC has finished with the request.
  static void remove(Request& request);

  [[nodiscard]] bool has_buffer_in(Range bytes);
  /// Whether Valgrind has seen any of the bytes freed.
  [[nodiscard]] bool is_freed_for_valgrind(Range bytes);
  /// Stops watching the contents of the requests that have any of the bytes.
  void stop_watching(Range bytes);
  /// Reports and abandons the requests that use the bytes.
  void lose(const LostBytes& lost);
  /// Comes before the region is deregistered, since that can itself end its users' QPs.
  static void note_working_users(Region& region);
  /// As lose(), for a region that has been deregistered. Without a stack, it reports nothing.
  void lose(Region& region, const Stack* stack);

 private:
  /// Watched targets overlap no other target, so few are ever passed in a search.
  struct Buffers {
    RangeIndex<Buffer> watched;
    RangeIndex<Buffer> unwatched;
  };
  class WorkingQueues;

  Buffers& buffers_like(const Request& request) { return request.is_target ? targets_ : sources_; }
  void file(Request& request);
  void stop_watching(Buffers& buffers, Range bytes);
  void ask_valgrind_if_freed(const Request& request, Place noticed) const;
  bool check_memory(const Request& request, const Buffer& buffer);
  bool check_overlaps(Request& request, const Buffer& buffer);
  void report_overlap(Request& request, Range bytes, const Buffer& earlier, bool is_inline);

  Findings& findings_;
  RegionTable& regions_;
  const Contents& contents_;
  Buffers sources_;
  Buffers targets_;
};

}  // namespace urnic::provider::check
