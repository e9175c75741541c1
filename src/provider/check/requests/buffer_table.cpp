#include "provider/check/requests/buffer_table.h"

#include <cinttypes>

#include "provider/tools/marks.h"

namespace urnic::provider::check {
namespace {

/// A search for a wrong overlap gives up after so many right ones.
constexpr unsigned kMaxOrderedOverlaps = 256;

bool share_send_queue(const Request& first, const Request& second) {
  return &first.queue == &second.queue && first.queue.is_send_queue;
}

/// Whether the NIC finishes with the earlier request's buffers before it uses the later one's. A
/// READ's response can come only after the peer has had the requests before it.
bool is_ordered(const Request& earlier, const Request& later) {
  return share_send_queue(earlier, later) && (earlier.is_fenced || !earlier.is_target);
}

}  // namespace

/// Remembers the daemon's answer about the last queue, since many requests of one are lost
/// together.
class BufferTable::WorkingQueues {
 public:
  bool include(const Queue& queue) {
    if (std::exchange(last_, &queue) != &queue) is_working_ = queue.is_working();
    return is_working_;
  }

 private:
  const Queue* last_ = nullptr;
  bool is_working_ = false;
};

void BufferTable::add(Request& request, std::span<const ibv_sge> list, bool may_divert) {
  request.buffers.reserve(list.size());
  uint64_t length = 0;
  bool can_watch = true;
  for (const ibv_sge& entry : list) {
    if (entry.length == 0) continue;
    Region* region = regions_.find(request.queue.device, entry.lkey);
    if (region != nullptr) {
      Buffer& buffer = request.buffers.emplace_back(region->resolve(entry.addr, entry.length),
                                                    request, *region, length);
      region->users.push_back(buffer);
      const bool is_shared = check_overlaps(request, buffer);
      can_watch &= check_memory(request, buffer) && !is_shared;
      may_divert &= !region->is_on_demand() && !region->has_writes_into_receives;
    }
    can_watch &= region != nullptr;
    length += entry.length;
  }
  if (can_watch && length != 0 && length <= abi::kMaxMessageBytes)
    contents_.watch(request, length, may_divert && request.is_target);
  file(request);
}

/// Puts the request's buffers in the index where they now belong.
void BufferTable::file(Request& request) {
  Buffers& buffers = buffers_like(request);
  for (Buffer& buffer : request.buffers) {
    if (!buffer.bytes.is_empty())
      (request.is_watched ? buffers.watched : buffers.unwatched).add(buffer);
  }
}

/// Returns whether the checker may use the buffer as the NIC will.
bool BufferTable::check_memory(const Request& request, const Buffer& buffer) {
  if (buffer.bytes.is_empty()) return false;
  const Region& region = *buffer.region;
  const LostBytes* lost = region.find_lost(buffer.bytes);
  if (lost == nullptr && !is_freed_for_valgrind(buffer.bytes)) {
    return !region.has_changed &&
           (!request.is_target || (region.access & IBV_ACCESS_LOCAL_WRITE) != 0);
  }
  findings_.report(
      {Kind::kKeyUsedAfterFree,
       request.subject(lost != nullptr ? buffer.bytes.within(lost->bytes) : buffer.bytes),
       {request.place(), lost != nullptr ? lost->place() : Place{}, region.place()},
       2},
      "%s was posted with the key of memory that had been %s", request.name,
      lost != nullptr ? lost->verb() : "freed");
  return false;
}

bool BufferTable::is_freed_for_valgrind(Range bytes) {
  // The checker forbids watched buffers itself.
  return tools::is_forbidden_by_valgrind(bytes) && targets_.watched.find(bytes) == nullptr &&
         sources_.watched.find(bytes) == nullptr;
}

/// Returns whether the NIC may write the buffer for another request, or use it after this one has.
bool BufferTable::check_overlaps(Request& request, const Buffer& buffer) {
  const Range bytes = buffer.bytes;
  unsigned ordered = 0;
  const auto is_wrong = [&](const Buffer& other) {
    return !is_ordered(*other.request, request) || ++ordered > kMaxOrderedOverlaps;
  };
  const auto find_wrong = [&](Buffers& buffers) {
    const Buffer* found = buffers.watched.find_if(bytes, is_wrong);
    return found != nullptr ? found : buffers.unwatched.find_if(bytes, is_wrong);
  };
  const Buffer* wrong = find_wrong(targets_);
  if (wrong == nullptr && request.is_target) wrong = find_wrong(sources_);
  if (wrong != nullptr && is_ordered(*wrong->request, request)) wrong = nullptr;
  for (const Buffer* own = request.buffers.data(); request.is_target && own != &buffer; ++own) {
    if (own->bytes.overlaps(bytes)) wrong = own;
  }
  if (wrong == nullptr && ordered == 0) return false;

  if (wrong != nullptr) report_overlap(request, bytes, *wrong, false);
  if (wrong != nullptr || request.is_target) stop_watching(targets_, bytes);
  while (Buffer* source = request.is_target ? sources_.watched.find(bytes) : nullptr) {
    contents_.verify(*source->request, {"a later request was posted", request.stack}, nullptr);
    file(*source->request);
  }
  return true;
}

void BufferTable::report_overlap(Request& request, Range bytes, const Buffer& earlier,
                                 bool is_inline) {
  const Request& other = *earlier.request;
  const bool needs_order = share_send_queue(other, request) && !request.is_target;
  if (needs_order && std::exchange(request.lacks_fence, true)) return;
  const Description finding{needs_order ? Kind::kMissingFence : Kind::kBufferPostedTwice,
                            request.subject(bytes.within(earlier.bytes)),
                            {request.place(), &other != &request ? other.earlier_place() : Place{},
                             earlier.region->place()}};
  if (&other == &request) {
    findings_.report(finding, "two scatter entries of %s overlap", request.name);
  } else if (!needs_order) {
    findings_.report(finding,
                     "%s was given a buffer that the NIC still has for %s (wr_id %#" PRIx64 ")",
                     request.name, other.name, other.wr_id);
  } else {
    findings_.report(finding,
                     "%s takes its data from the buffer of %s (wr_id %#" PRIx64
                     ") that is outstanding, %s",
                     request.name, other.name, other.wr_id,
                     is_inline ? "and inline data is copied at the post, even with a fence"
                               : "and has no IBV_SEND_FENCE");
  }
}

void BufferTable::prepare_inline(Range bytes) {
  stop_watching(targets_, bytes);
  // The copy is the program's legal read of what it is sending.
  while (Buffer* source = sources_.watched.find_if(bytes, std::mem_fn(&Buffer::is_forbidden))) {
    source->is_forbidden = false;
    tools::allow_access(source->bytes);
  }
}

void BufferTable::check_inline(Request& request, Range bytes) {
  stop_watching(targets_, bytes);
  if (const Buffer* target = targets_.unwatched.find(bytes))
    report_overlap(request, bytes, *target, true);
}

void BufferTable::note_fence(Request& request, const Request& fence) {
  request.is_fenced = true;
  if (!request.is_diverted) return;
  contents_.stop_diverting(request, {"a request with a fence was posted", fence.stack});
  file(request);
}

/// Valgrind keeps free() to itself. A buffer that the checker has forbidden looks freed too.
void BufferTable::ask_valgrind_if_freed(const Request& request, Place noticed) const {
  if (!request.is_watched || request.is_target || contents_.marks_sources()) return;
  for (const Buffer& buffer : request.buffers) {
    if (!tools::is_forbidden_by_valgrind(buffer.bytes)) continue;
    findings_.report({Kind::kFreedInUse,
                      request.subject(buffer.bytes),
                      {request.place(), noticed, buffer.region->place()}},
                     "the buffer of %s was freed before its completion", request.name);
  }
}

void BufferTable::complete(Request& request, const Stack* poll, const abi::Completion* completion) {
  const Place polled{"its completion was polled", poll};
  ask_valgrind_if_freed(request, polled);
  contents_.verify(request, polled, completion);
  remove(request);
}

void BufferTable::verify_outstanding(const Request& request, Place end, Range dead_frames) const {
  const auto is_dead = [&](const Buffer& buffer) { return buffer.bytes.overlaps(dead_frames); };
  if (std::ranges::any_of(request.buffers, is_dead)) return;
  if (tools::is_under_valgrind() && request.is_watched && request.queue.is_working())
    ask_valgrind_if_freed(request, end);
  contents_.verify_outstanding(request, end);
}

void BufferTable::abandon(Request& request) {
  Contents::stop(request);
  request.buffers.clear();
}

void BufferTable::remove(Request& request) {
  abandon(request);
  if (request.shadow.header != nullptr)
    request.queue.device.shadows.give_back(std::exchange(request.shadow, {}));
}

bool BufferTable::has_buffer_in(Range bytes) {
  return std::ranges::any_of(std::array{&sources_, &targets_}, [&](Buffers* buffers) {
    return buffers->watched.find(bytes) != nullptr || buffers->unwatched.find(bytes) != nullptr;
  });
}

void BufferTable::stop_watching(Buffers& buffers, Range bytes) {
  while (const Buffer* buffer = buffers.watched.find(bytes)) {
    Contents::stop(*buffer->request);
    file(*buffer->request);
  }
}

void BufferTable::stop_watching(Range bytes) {
  stop_watching(sources_, bytes);
  stop_watching(targets_, bytes);
}

void BufferTable::lose(const LostBytes& lost) {
  stop_watching(lost.bytes);
  WorkingQueues working;
  for (Buffers* buffers : {&sources_, &targets_}) {
    while (const Buffer* buffer = buffers->unwatched.find(lost.bytes)) {
      Request& request = *buffer->request;
      if (working.include(request.queue)) {
        findings_.report({Kind::kFreedInUse,
                          request.subject(buffer->bytes.within(lost.bytes)),
                          {lost.place(), request.place(), buffer->region->place()},
                          2},
                         "the buffer of %s was %s before its completion", request.name,
                         lost.verb());
      }
      abandon(request);
    }
  }
}

void BufferTable::note_working_users(Region& region) {
  WorkingQueues working;
  for (RegionUser& user : region.users) {
    auto& buffer = static_cast<Buffer&>(user);
    buffer.was_working = working.include(buffer.request->queue);
  }
}

void BufferTable::lose(Region& region, const Stack* stack) {
  while (!region.users.empty()) {
    const auto& buffer = static_cast<const Buffer&>(region.users.front());
    Request& request = *buffer.request;
    if (stack != nullptr && buffer.was_working) {
      findings_.report(
          {Kind::kDeregisteredInUse,
           request.subject(buffer.bytes),
           {Place{"the region was deregistered", stack}, request.place(), region.place()},
           2},
          "the region of %s was deregistered before its completion", request.name);
    }
    abandon(request);
  }
}

}  // namespace urnic::provider::check
