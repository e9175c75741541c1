// The steps of posting and polling, for the checker's variants of those verbs.
#pragma once

#include "provider/verbs/cq.h"
#include "provider/verbs/qp.h"

namespace urnic::provider {

/// Builds an entry for each request, and returns an errno. After an error, `request` is the one
/// that was refused. It needs the send queue's lock.
int build_requests(Qp& qp, ibv_send_wr*& request, ibv_mw_type window_type);

/// As ibv_bind_mw, with `post` to post the request for a type 1 window.
int bind_by_posting(int (*post)(ibv_qp*, ibv_send_wr*, ibv_send_wr**), ibv_qp* qp, ibv_mw* window,
                    ibv_mw_bind* bind);

/// Ends a poll that found nothing, and has let go of the CQ's lock. Returns 0 if there is now
/// something, or else an errno.
int after_empty_poll(Cq& cq);

}  // namespace urnic::provider
