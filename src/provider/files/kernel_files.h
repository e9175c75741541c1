// Stand-ins for the kernel's rdma_cm and umad devices, so that the stock librdmacm and libibumad
// work unchanged.
#pragma once

#include <memory>
#include <optional>

#include "abi/device_numbers.h"
#include "abi/management_commands.h"
#include "provider/daemon/connection.h"
#include "provider/files/descriptor_table.h"

namespace urnic::provider {

/// An open character device whose state is in the daemon. Behind its descriptor is a socket from
/// the daemon.
class KernelFile : public EmulatedFile, public ForkGeneration {
 public:
  KernelFile(std::shared_ptr<Connection> connection, abi::Handle handle, abi::NodeNumber node)
      : connection_(std::move(connection)), handle_(handle), node_(node) {}
  ~KernelFile() override;

  void correct(struct stat& status) const override;

 protected:
  /// Waits for the socket to hold something, and returns its length. It is a cancellation point.
  static size_t peek(int fd, std::span<uint8_t> bytes);
  /// Throws EACCES in a forked child, as the kernel's rdma_cm does.
  [[nodiscard]] Connection& connection() const;
  [[nodiscard]] abi::Handle handle() const { return handle_; }

 private:
  std::shared_ptr<Connection> connection_;
  abi::Handle handle_;
  abi::NodeNumber node_;
};

template <typename File, typename Command>
OpenedFile open_file(const std::shared_ptr<Connection>& connection, const Command& command,
                     abi::NodeNumber node) {
  std::vector<abi::Fd> received;
  auto file =
      std::make_shared<File>(connection, connection->call(command, {}, &received).handle, node);
  return {std::move(file), take_fd(received, 0)};
}

OpenedFile open_cm_file(const std::shared_ptr<Connection>& connection);
/// `index` is the device's position.
OpenedFile open_umad_file(const std::shared_ptr<Connection>& connection, uint32_t index);

/// The descriptor, or -1 with errno set, if `path` is one of the devices. Otherwise nothing. Every
/// open() comes through here, so other paths are rejected quickly.
std::optional<int> open_device(const char* path, int flags);

}  // namespace urnic::provider
