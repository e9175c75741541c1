// /dev/infiniband/rdma_cm. The daemon carries out the commands; this follows their pointers.

// Before the kernel's headers, which otherwise define its types in their own way.
#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>

#include <algorithm>
#include <cstring>
#include <tuple>

#include "provider/libc/kernel_files.h"

namespace urnic::provider {
namespace {

template <typename Value>
Value value_at(std::span<const uint8_t> bytes, size_t offset) {
  Value value{};
  std::memcpy(&value, &bytes[offset], sizeof(value));
  return value;
}

class CmFile final : public KernelFile {
 public:
  using KernelFile::KernelFile;

  size_t write(int fd, std::span<const uint8_t> bytes) override {
    constexpr size_t kHeaderBytes = sizeof(rdma_ucm_cmd_hdr);
    if (bytes.size() < kHeaderBytes)
      throw abi::Error(EINVAL, "an rdma_cm command needs its header");
    const auto header = value_at<rdma_ucm_cmd_hdr>(bytes, 0);
    if (header.in > bytes.size() - kHeaderBytes)
      throw abi::Error(EINVAL, "an rdma_cm command is cut short");
    abi::CmCommand command{handle(), header.cmd};
    std::memcpy(command.bytes.data(), bytes.data() + kHeaderBytes,
                std::min<size_t>(header.in, command.bytes.size()));
    if (header.cmd == RDMA_USER_CM_CMD_SET_OPTION) {
      const auto option = value_at<rdma_ucm_set_option>(command.bytes, 0);
      std::memcpy(&command.option_value, reinterpret_cast<const void*>(option.optval),
                  std::min<size_t>(option.optlen, sizeof(command.option_value)));
    }

    const abi::CmCommand::Reply reply =
        header.cmd == RDMA_USER_CM_CMD_GET_EVENT ? take_event(fd, command) : call(command);
    // Every command that has a response starts with the pointer to it, but for this one.
    const size_t offset =
        header.cmd == RDMA_USER_CM_CMD_CREATE_ID ? offsetof(rdma_ucm_create_id, response) : 0;
    if (reply.size != 0) {
      std::memcpy(reinterpret_cast<void*>(value_at<uint64_t>(command.bytes, offset)),
                  reply.bytes.data(), std::min<size_t>(reply.size, header.out));
    }
    return bytes.size();
  }

 private:
  /// Asks only once the socket shows an event, so that reading an empty non-blocking channel never
  /// sleeps.
  abi::CmCommand::Reply take_event(int fd, const abi::CmCommand& command) {
    std::ignore = connection();  // refuses a forked child
    for (;;) {
      std::array<uint8_t, 1> signal{};
      peek(fd, signal);
      // Another thread may have taken it meanwhile.
      if (const abi::CmCommand::Reply reply = call(command); reply.size != 0) return reply;
    }
  }

  /// The error is the same whether the daemon went before a wait or during it.
  abi::CmCommand::Reply call(const abi::CmCommand& command) {
    try {
      return connection().call(command);
    } catch (const abi::Error& error) {
      if (error.code() != kDaemonGone) throw;
      throw abi::Error(ENODEV, error.what());
    }
  }
};

}  // namespace

OpenedFile open_cm_file(const std::shared_ptr<Connection>& connection) {
  return open_file<CmFile>(connection, abi::OpenCmChannel{}, abi::kCmNode);
}

}  // namespace urnic::provider
