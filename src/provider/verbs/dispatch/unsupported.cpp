// The verbs of rdma-core 44 that urnic lacks, which fail here with an explanation. Later ones get
// EOPNOTSUPP from StockLibrary::empty_driver. The inline verbs need nothing: they find a null
// entry, or one beyond the context's size, and return EOPNOTSUPP themselves.

#include "provider/verbs/dispatch/api.h"

namespace {

int unsupported(const char* verb) {
  return urnic::provider::report(verb, urnic::abi::Error(EOPNOTSUPP, "it is not supported"));
}

}  // namespace

int ibv_query_ece(ibv_qp* qp, ibv_ece* ece) {
  URNIC_FORWARD(qp->context, ibv_query_ece, qp, ece);
  return unsupported("query_ece");
}

int ibv_set_ece(ibv_qp* qp, ibv_ece* ece) {
  URNIC_FORWARD(qp->context, ibv_set_ece, qp, ece);
  return unsupported("set_ece");
}
