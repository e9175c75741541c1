// The verbs of rdma-core 44 that urnic lacks, which fail here with an explanation. Later ones get
// EOPNOTSUPP from StockLibrary::empty_driver. The inline verbs need nothing: they find a null
// entry, or one beyond the context's size, and return EOPNOTSUPP themselves.

#include <sys/stat.h>

#include "provider/daemon/guards.h"
#include "provider/verbs/api.h"

namespace {

using urnic::provider::Probe;

template <typename Error = urnic::abi::Error>
int unsupported(const char* verb) {
  return urnic::provider::report(verb, Error(EOPNOTSUPP, "it is not supported"));
}

template <typename Error = urnic::abi::Error>
std::nullptr_t no_object(const char* verb) {
  unsupported<Error>(verb);
  return nullptr;
}

}  // namespace

int ibv_query_ece(ibv_qp* qp, ibv_ece* ece) {
  URNIC_FORWARD(qp->context, ibv_query_ece, qp, ece);
  return unsupported<Probe>("query_ece");
}

int ibv_set_ece(ibv_qp* qp, ibv_ece* ece) {
  URNIC_FORWARD(qp->context, ibv_set_ece, qp, ece);
  return unsupported<Probe>("set_ece");
}

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, uint64_t offset, size_t length, uint64_t iova, int fd,
                          int access) {
  URNIC_FORWARD(pd->context, ibv_reg_dmabuf_mr, pd, offset, length, iova, fd, access);
  return no_object<Probe>("reg_dmabuf_mr");
}

ibv_context* ibv_import_device(int cmd_fd) {
  // The command descriptor of one of our contexts is a socket, and the kernel's never is.
  struct stat status {};
  if (::fstat(cmd_fd, &status) == 0 && S_ISSOCK(status.st_mode)) return no_object("import_device");
  auto& library = urnic::provider::StockLibrary::of_caller(__builtin_return_address(0));
  const auto stock = URNIC_STOCK(library, ibv_import_device);
  if (stock == nullptr) return no_object("import_device");
  // The library looks for the descriptor's device in the list, and would take ours for its own.
  const urnic::provider::KernelView kernel_view;
  return stock(cmd_fd);
}

ibv_pd* ibv_import_pd(ibv_context* context, uint32_t pd_handle) {
  URNIC_FORWARD(context, ibv_import_pd, context, pd_handle);
  return no_object("import_pd");
}

ibv_mr* ibv_import_mr(ibv_pd* pd, uint32_t mr_handle) {
  URNIC_FORWARD(pd->context, ibv_import_mr, pd, mr_handle);
  return no_object("import_mr");
}

ibv_dm* ibv_import_dm(ibv_context* context, uint32_t dm_handle) {
  URNIC_FORWARD(context, ibv_import_dm, context, dm_handle);
  return no_object("import_dm");
}

// None of our objects was imported, so there is nothing to undo for them.

void ibv_unimport_pd(ibv_pd* pd) { URNIC_FORWARD(pd->context, ibv_unimport_pd, pd); }

void ibv_unimport_mr(ibv_mr* mr) { URNIC_FORWARD(mr->context, ibv_unimport_mr, mr); }

void ibv_unimport_dm(ibv_dm* dm) { URNIC_FORWARD(dm->context, ibv_unimport_dm, dm); }
