// The checker's ways in, for the file that turns it on.
#pragma once

#include "provider/check/checker.h"

namespace urnic::provider::check {

// Each replaces the functions of the verbs with checked ones.
void install_checked_sends(verbs_context& verbs);
void install_checked_builders(ibv_qp_ex& qp);
void install_checked_receives(verbs_context& verbs);
void install_checked_receives(ibv_wq& wq);
void install_checked_polls(verbs_context& verbs);
void install_checked_readers(ibv_cq_ex& cq);

/// Has the checker told of the verbs' objects.
void observe_verbs(const Settings& settings);
/// Has the checker told of what the program unmaps.
void observe_pages();
/// Has the checker told of what the program frees. It does nothing the second time.
void observe_heap();

}  // namespace urnic::provider::check
