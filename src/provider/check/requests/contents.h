// Sees whether a request's buffers change while they are the NIC's, by comparing them with a shadow
// (abi/shadow.h). Under --check=timing, a target instead holds a pattern until its completion.
#pragma once

#include "abi/completion_queue.h"
#include "provider/check/requests/request.h"

namespace urnic::provider::check {

class Contents {
 public:
  static constexpr uint8_t kPattern = 0xdb;

  Contents(Findings& findings, bool marks_sources);

  /// The request's buffers must hold its `length` bytes, and be there to read. If `diverts`, they
  /// must be there to write too. Does nothing if there is no memory for a shadow.
  void watch(Request& request, uint32_t length, bool diverts) const;
  /// Reports a change to a watched request's buffers, and stops watching them. For a target, the
  /// request must have succeeded. `completion` is its own, if it has one.
  void verify(Request& request, Place noticed, const abi::Completion* completion) const;
  /// Reports a change to the buffers of a request that will never be polled, if its queue works.
  void verify_outstanding(const Request& request, Place noticed) const;
  /// Stops watching, and leaves the buffers as they would be without the checker.
  static void stop(Request& request);
  /// Ends the pattern early, for a request whose bytes a later request needs.
  void stop_diverting(Request& request, Place noticed) const;

  [[nodiscard]] bool marks_sources() const { return marks_sources_; }

 private:
  struct Change;

  static Change find_change(const Request& request);
  void report(const Request& request, const Change& change, Place noticed) const;

  Findings& findings_;
  bool marks_sources_;
  bool has_memory_tool_;
};

}  // namespace urnic::provider::check
