// /dev/infiniband/umadN. Headers always have the longer form with a P_Key index, which libibumad
// asks for at once.

#include <rdma/ib_user_mad.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>

#include "provider/files/kernel_files.h"

namespace urnic::provider {
namespace {

uint32_t oui_in(const ib_user_mad_reg_req& request) {
  return request.oui[0] << 16 | request.oui[1] << 8 | request.oui[2];
}
uint32_t oui_in(const ib_user_mad_reg_req2& request) { return request.oui; }

class UmadFile final : public KernelFile {
 public:
  using KernelFile::KernelFile;

  size_t write(int /*fd*/, std::span<const uint8_t> bytes) override {
    abi::SendMad command{handle(), static_cast<uint32_t>(bytes.size())};
    abi::check_range("the MAD's length with its header", std::ssize(bytes), 0,
                     std::ssize(command.bytes));
    std::ranges::copy(bytes, command.bytes.begin());
    connection().call(command);
    return bytes.size();
  }

  /// A message that does not fit stays queued, and its header tells the length that it needs.
  size_t read(int fd, std::span<uint8_t> bytes) override {
    if (bytes.size() < sizeof(ib_user_mad_hdr))
      throw abi::Error(EINVAL, "the buffer cannot hold a header");
    for (;;) {
      if (peek(fd, bytes) > bytes.size())
        throw abi::Error(ENOSPC, "the buffer is too small for the message");
      // Another thread may have taken it meanwhile.
      const ssize_t size = unhooked::recv(fd, bytes, MSG_DONTWAIT);
      if (size > 0) return size;
    }
  }

  void control(unsigned long request, void* argument) override {
    switch (static_cast<uint32_t>(request)) {
      case IB_USER_MAD_ENABLE_PKEY: return;
      case IB_USER_MAD_REGISTER_AGENT:
        return register_agent(*static_cast<ib_user_mad_reg_req*>(argument));
      case IB_USER_MAD_REGISTER_AGENT2: {
        auto& wanted = *static_cast<ib_user_mad_reg_req2*>(argument);
        // As in the kernel, a refusal writes back the flags that are supported.
        if (std::exchange(wanted.flags, 0) != 0)
          throw abi::Error(EINVAL, "RMPP cannot be left to the program");
        return register_agent(wanted);
      }
      case IB_USER_MAD_UNREGISTER_AGENT:
        connection().call(abi::UnregisterAgent{handle(), *static_cast<uint32_t*>(argument)});
        return;
      default: return KernelFile::control(request, argument);
    }
  }

 private:
  template <typename Request>
  void register_agent(Request& request) {
    abi::RegisterAgent command{handle(), request.qpn, request.mgmt_class,
                               request.mgmt_class_version};
    std::memcpy(command.methods.data(), request.method_mask, sizeof(command.methods));
    command.oui = oui_in(request);
    request.id = connection().call(command).handle;
  }
};

}  // namespace

OpenedFile open_umad_file(const std::shared_ptr<Connection>& connection, uint32_t index) {
  return open_file<UmadFile>(connection, abi::OpenMadPort{index}, abi::umad_node(index));
}

}  // namespace urnic::provider
