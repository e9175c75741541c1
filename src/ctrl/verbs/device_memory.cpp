#include "ctrl/verbs/device_memory.h"

#include <fcntl.h>

namespace urnic::ctrl {

DeviceMemory::DeviceMemory(Adapter& adapter, uint64_t length)
    : mapping_lease_(adapter.reserve(Resource::kSegment)) {
  const char* what = "cannot create device memory";
  file_ = abi::Fd(
      abi::checked(::memfd_create("urnic-device-memory", MFD_CLOEXEC | MFD_ALLOW_SEALING), what));
  abi::checked(::ftruncate(file_.get(), static_cast<off_t>(length)), what);
  abi::checked(::fcntl(file_.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL), what);
  mapping_ = std::make_shared<abi::Mapping>(file_, length);
}

abi::Fd DeviceMemory::copy_of_file() const {
  return abi::Fd(
      abi::checked(::fcntl(file_.get(), F_DUPFD_CLOEXEC, 0), "cannot pass the device memory"));
}

transport::ExtentMap::Entry DeviceMemory::extent(uint64_t offset, uint64_t length) const {
  if (offset > bytes().size() || length > bytes().size() - offset) {
    throw abi::Error(EINVAL, "the range is not within the device memory");
  }
  return {.address = offset,
          .length = length,
          .source = reinterpret_cast<uint64_t>(bytes().data() + offset),
          .kind = transport::ExtentKind::kShared,
          .mapping = mapping_,
          .is_lasting = true};
}

}  // namespace urnic::ctrl
