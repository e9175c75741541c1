// Stand-ins for the kernel's rdma_cm and umad devices, so that the stock librdmacm and libibumad
// work unchanged. descriptor_hooks.cpp sends the program's calls here.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "abi/management_commands.h"
#include "provider/daemon/connection.h"

namespace urnic::provider {

/// An open device. Its descriptor is a socket from the daemon, so poll() and fcntl() need no help.
/// Its calls throw abi::Error, and block as the descriptor's flags say.
class KernelFile : public ForkGeneration {
 public:
  KernelFile(std::shared_ptr<Connection> connection, abi::Handle handle, abi::Fd fd);
  virtual ~KernelFile();

  virtual size_t write(std::span<const uint8_t> bytes) = 0;
  virtual size_t read(std::span<uint8_t> bytes);
  virtual void control(unsigned long request, void* argument);

  [[nodiscard]] int fd() const { return fd_.get(); }
  /// False once the program has replaced the descriptor without calling close().
  [[nodiscard]] bool still_has_descriptor() const { return fd_.is_intact(); }
  /// False in a child of vfork(), which shares our memory but not our descriptors.
  [[nodiscard]] bool is_of_this_process() const;

 protected:
  /// Waits for the socket to hold something, and returns its length. It is a cancellation point.
  size_t peek(std::span<uint8_t> bytes) const;
  [[nodiscard]] Connection& connection() const;
  [[nodiscard]] abi::Handle handle() const { return handle_; }

 private:
  std::shared_ptr<Connection> connection_;
  abi::Handle handle_;
  PrivateFd fd_;
  pid_t pid_;
};

template <typename File, typename Command>
std::shared_ptr<KernelFile> open_file(const std::shared_ptr<Connection>& connection,
                                      const Command& command) {
  std::vector<abi::Fd> received;
  const abi::Handle handle = connection->call(command, {}, &received).handle;
  if (received.empty()) connection->call(abi::CloseFile{handle});
  return std::make_shared<File>(connection, handle, take_fd(received, 0));
}

std::shared_ptr<KernelFile> open_cm_file(const std::shared_ptr<Connection>& connection);
std::shared_ptr<KernelFile> open_umad_file(const std::shared_ptr<Connection>& connection,
                                           uint32_t index);

// Every program's every call comes through these, so they are quick to say no.

/// The descriptor, or -1 with errno set, if `path` is one of the devices. Otherwise nothing.
std::optional<int> open_device(const char* path, int flags);
/// Null unless `fd` is one of those.
std::shared_ptr<KernelFile> find_file(int fd);
/// False if the descriptor is not ours to close.
bool close_file(int fd);

}  // namespace urnic::provider
