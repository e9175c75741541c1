// Importing a context, and its domains and regions. abi/import_commands.h explains the design.

#include <sys/stat.h>

#include "abi/import_commands.h"
#include "provider/daemon/guards.h"
#include "provider/verbs/device/devices.h"
#include "provider/verbs/memory/regions.h"

using namespace urnic;
using namespace urnic::provider;

ibv_context* ibv_import_device(int cmd_fd) {
  auto& library = StockLibrary::of_caller(__builtin_return_address(0));
  struct stat status{};
  const mode_t mode = ::fstat(cmd_fd, &status) == 0 ? status.st_mode : 0;
  if (const auto stock = S_ISCHR(mode) ? URNIC_STOCK(library, ibv_import_device) : nullptr) {
    // The library looks for the descriptor's device in the list, and would take ours for its own.
    const KernelView kernel_view;
    return stock(cmd_fd);
  }
  return object_or_null("import_device", [&] {
    if (!S_ISSOCK(mode)) {
      throw abi::Error(
          EINVAL, "descriptor " + std::to_string(cmd_fd) + " is not a copy of a context's cmd_fd");
    }
    return import_context(library, cmd_fd);
  });
}

ibv_pd* ibv_import_pd(ibv_context* context, uint32_t pd_handle) {
  URNIC_FORWARD(context, ibv_import_pd, context, pd_handle);
  return object_or_null("import_pd", [&] {
    Context::of(context).connection().call(abi::ImportPd{pd_handle});
    return new Pd{{context, pd_handle}, {}};
  });
}

void ibv_unimport_pd(ibv_pd* pd) {
  URNIC_FORWARD(pd->context, ibv_unimport_pd, pd);
  delete &Pd::of(pd);
}

ibv_mr* ibv_import_mr(ibv_pd* pd, uint32_t mr_handle) {
  URNIC_FORWARD(pd->context, ibv_import_mr, pd, mr_handle);
  return object_or_null("import_mr", [&] {
    const auto found = Context::of(pd->context).connection().call(abi::QueryRegion{mr_handle});
    if (found.exists == 0) {
      throw abi::Error(ENOENT,
                       "the context has no region with handle " + std::to_string(mr_handle));
    }
    return adopt_region(
        pd, Mr::Source::kImport,
        {.pd = pd->handle, .access = found.access, .length = found.length, .iova = found.iova},
        {mr_handle, found.key});
  });
}

void ibv_unimport_mr(ibv_mr* mr) {
  URNIC_FORWARD(mr->context, ibv_unimport_mr, mr);
  Mr* own = static_cast<Mr*>(mr);
  // The program that registered a region may unimport it too. If nobody has deregistered it, others
  // may still use it, so its pages are kept until the context is closed.
  bool is_gone = false;
  if (own->source != Mr::Source::kImport) {
    errno_of("unimport_mr", [&] {
      is_gone =
          Context::of(mr->context).connection().call(abi::QueryRegion{mr->handle}).exists == 0;
    });
  }
  if (observer != nullptr) observer->unimported(*own);
  if (is_gone) release_pages(*own);
  delete_region(own);
}
