#include "provider/rdmacm/kernel_cm.h"

#include <fcntl.h>
#include <linux/major.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "provider/netlink/kernel_netlink.h"

namespace urnic::provider {
namespace {

uint16_t size_of(const sockaddr_storage& address) {
  constexpr uint16_t kIbAddressBytes = 48;
  if (address.ss_family == AF_INET) return sizeof(sockaddr_in);
  return address.ss_family == AF_INET6 ? sizeof(sockaddr_in6) : kIbAddressBytes;
}

}  // namespace

// The calls on the file are bare system calls, since the C library's lead to the daemon's rdma_cm.

std::unique_ptr<KernelCm> KernelCm::open() {
  if (!kernel_has_rdma_devices()) return nullptr;
  abi::Fd file(static_cast<int>(
      ::syscall(SYS_openat, AT_FDCWD, "/dev/infiniband/rdma_cm", O_RDWR | O_CLOEXEC | O_NONBLOCK)));
  struct statx status{};
  ::syscall(SYS_statx, file.get(), "", AT_EMPTY_PATH, STATX_TYPE, &status);
  // Under `urnic run --netns` the name may belong to a file that only marks the place.
  if (status.stx_rdev_major != MISC_MAJOR) return nullptr;
  return std::make_unique<KernelCm>(std::move(file));
}

void KernelCm::execute(const CmRequest& request) const {
  if (!file_.is_intact())
    throw abi::Error(EBADF, "the program has closed the shim's channel to the kernel's rdma_cm");
  abi::checked(::syscall(SYS_write, file_.get(), request.bytes().data(), request.bytes().size()),
               "the kernel's rdma_cm refused a command");
}

uint32_t KernelCm::create_id(uint64_t uid, uint16_t port_space, uint8_t qp_type) const {
  uint32_t id = 0;
  execute({RDMA_USER_CM_CMD_CREATE_ID,
           rdma_ucm_create_id{uid, reinterpret_cast<uintptr_t>(&id), port_space, qp_type},
           sizeof(id)});
  return id;
}

void KernelCm::destroy_id(uint32_t id) const noexcept {
  uint32_t events = 0;
  try {
    execute({RDMA_USER_CM_CMD_DESTROY_ID,
             rdma_ucm_destroy_id{reinterpret_cast<uintptr_t>(&events), id}, sizeof(events)});
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The kernel then frees the id when the process ends.
  }
}

void KernelCm::bind(uint32_t id, const sockaddr_storage& address) const {
  execute({RDMA_USER_CM_CMD_BIND,
           rdma_ucm_bind{.id = id,
                         .addr_size = size_of(address),
                         .addr = std::bit_cast<__kernel_sockaddr_storage>(address)}});
}

std::optional<rdma_ucm_event_resp> KernelCm::take_event() const {
  rdma_ucm_event_resp event{};
  try {
    execute({RDMA_USER_CM_CMD_GET_EVENT, rdma_ucm_get_event{reinterpret_cast<uintptr_t>(&event)},
             sizeof(event)});
  } catch (const abi::Error& error) {
    if (error.code() == EAGAIN) return std::nullopt;
    throw;
  }
  return event;
}

bool KernelCm::has_address(sockaddr_storage address) const {
  // The port is at the same place in IPv4's address and in IPv6's.
  if (address.ss_family != AF_IB) reinterpret_cast<sockaddr_in&>(address).sin_port = 0;
  const uint32_t probe = create_id(0, RDMA_PS_TCP, 0);
  int error = 0;
  try {
    bind(probe, address);
  } catch (const abi::Error& refusal) {
    error = refusal.code();
  }
  destroy_id(probe);
  return error != ENODEV && error != EADDRNOTAVAIL;
}

bool KernelCm::reaches(const sockaddr_storage& destination) const {
  // Connecting a UDP socket looks up the route and sends nothing.
  const abi::Fd probe(
      static_cast<int>(::syscall(SYS_socket, destination.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0)));
  sockaddr_storage source{};
  socklen_t size = sizeof(source);
  return ::syscall(SYS_connect, probe.get(), &destination, size_of(destination)) == 0 &&
         ::syscall(SYS_getsockname, probe.get(), &source, &size) == 0 && has_address(source);
}

}  // namespace urnic::provider
