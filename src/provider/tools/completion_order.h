// Tells ThreadSanitizer that what a thread did before a post happens before what another does after
// it polls the completion: the request's own, or that of the receive which the message consumed.
//
// Call each function before the request can reach the NIC, or after the completion was taken.
#pragma once

#include <infiniband/verbs.h>

namespace urnic::provider::tools {

/// `destination` is the number of the QP's peer, if it is connected.
void order_send(const ibv_qp& qp, uint32_t destination);
/// For a QP or a work queue.
void order_receive(const ibv_context* context, uint32_t queue_number);
void order_shared_receive(const ibv_context* context, uint64_t wr_id);
void order_completion(const ibv_context* context, const ibv_wc& completion);

}  // namespace urnic::provider::tools
