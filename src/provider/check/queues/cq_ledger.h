// How many completions the outstanding requests can bring to a CQ.
#pragma once

#include "provider/check/requests/request.h"
#include "provider/verbs/cq.h"

namespace urnic::provider::check {

struct CqLedger {
  /// Counts a request that will have a completion, and reports one too many.
  void expect(Findings& findings, const Request& request) {
    if (++expected <= static_cast<uint64_t>(cq.cqe) || ignores_overrun) return;
    findings.report({Kind::kCqTooSmall,
                     request.subject(),
                     {Place{"the CQ was created", stack}, request.place()}},
                    "%zu completions can come to a CQ that holds %d", expected, cq.cqe);
  }

  Cq& cq;
  const Stack* stack;
  bool ignores_overrun;
  size_t expected = 0;
};

}  // namespace urnic::provider::check
