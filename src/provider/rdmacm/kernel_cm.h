// A channel of the kernel's own rdma_cm, for the ids that are on the kernel's devices.
#pragma once

#include <memory>

#include "provider/daemon/fork.h"
#include "provider/rdmacm/cm_request.h"

namespace urnic::provider {

/// Its calls never block, and throw abi::Error with the kernel's errno.
class KernelCm {
 public:
  /// Null if the kernel has no RDMA device, or this process may not use its rdma_cm.
  static std::unique_ptr<KernelCm> open();
  explicit KernelCm(abi::Fd file) : file_(std::move(file)) {}

  void execute(const CmRequest& request) const;
  [[nodiscard]] uint32_t create_id(uint64_t uid, uint16_t port_space, uint8_t qp_type) const;
  void destroy_id(uint32_t id) const noexcept;
  void bind(uint32_t id, const sockaddr_storage& address) const;
  /// Nothing if no event waits.
  [[nodiscard]] std::optional<rdma_ucm_event_resp> take_event() const;

  /// Whether one of the kernel's devices has the address.
  [[nodiscard]] bool has_address(sockaddr_storage address) const;
  /// Whether the kernel's route to the address starts at one of its devices.
  [[nodiscard]] bool reaches(const sockaddr_storage& destination) const;

  [[nodiscard]] const PrivateFd& file() const { return file_; }

 private:
  PrivateFd file_;
};

}  // namespace urnic::provider
