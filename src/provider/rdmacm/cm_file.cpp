// /dev/infiniband/rdma_cm. The daemon carries out the commands, and the shim copies the data that
// they point to. Once the daemon has gone, the shim reports the removal of each id's device, and
// lets ids be destroyed.

// Before the kernel's headers, which otherwise define its types in their own way.
#include <fcntl.h>
#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <tuple>

#include "provider/files/kernel_files.h"
#include "provider/rdmacm/cm_router.h"

namespace urnic::provider {
namespace {

using CmReply = abi::CmCommand::Reply;

template <typename Value>
Value value_at(std::span<const uint8_t> bytes, size_t offset = 0) {
  Value value{};
  std::memcpy(&value, &bytes[offset], sizeof(value));
  return value;
}

template <typename Response>
CmReply cm_reply_with(const Response& response, size_t room) {
  CmReply reply{static_cast<uint32_t>(std::min(sizeof(response), room))};
  std::memcpy(reply.bytes.data(), &response, reply.size);
  return reply;
}

/// The pointer to the command's response, or to its option's value. If the command has neither,
/// the result means nothing.
uint8_t* pointer_in(const abi::CmCommand& command) {
  const bool is_create = command.command == RDMA_USER_CM_CMD_CREATE_ID;
  const size_t offset = is_create ? offsetof(rdma_ucm_create_id, response) : 0;
  return reinterpret_cast<uint8_t*>(value_at<uint64_t>(command.bytes, offset));
}

void copy_option_value(abi::CmCommand& command) {
  const auto option = value_at<rdma_ucm_set_option>(command.bytes);
  if (command.has_null_pointer != 0 || option.optlen > abi::kLongestCmOption) return;
  std::span<const uint8_t> value(pointer_in(command), option.optlen);
  // Of a list of paths, only the primary one counts.
  while (option.level == RDMA_OPTION_IB && value.size() > sizeof(ib_path_rec_data) &&
         value_at<uint32_t>(value) != abi::kPrimaryPathFlags) {
    value = value.subspan(sizeof(ib_path_rec_data));
  }
  std::copy_n(value.begin(), std::min(value.size(), command.option_value.size()),
              command.option_value.begin());
}

class CmFile final : public KernelFile, private CmRouter::Channel {
 public:
  using KernelFile::KernelFile;
  ~CmFile() override { router_->forget(*this); }

  size_t write(int fd, std::span<const uint8_t> bytes) override {
    std::ignore = connection();  // refuses a forked child
    router_->write(*this, fd, bytes);
    return bytes.size();
  }

 private:
  [[nodiscard]] Connection& daemon() const override { return connection(); }

  void write_to_daemon(int fd, std::span<const uint8_t> bytes) override {
    abi::CmCommand command = command_in(bytes);
    const CmReply reply = carry_out(fd, command);
    std::copy_n(reply.bytes.begin(), reply.size, pointer_in(command));
  }

  /// The channel behind a descriptor that MIGRATE_ID names.
  static std::shared_ptr<CmFile> channel_of(int fd) {
    if (auto file = std::dynamic_pointer_cast<CmFile>(find_file(fd))) return file;
    if (::fcntl(fd, F_GETFD) < 0) throw abi::Error(ENOENT, "the id's old channel is not open");
    throw abi::Error(EINVAL, "the descriptor of the id's old channel is not an rdma_cm channel");
  }

  [[nodiscard]] abi::CmCommand command_in(std::span<const uint8_t> bytes) const {
    if (bytes.size() < sizeof(rdma_ucm_cmd_hdr))
      throw abi::Error(EINVAL, "an rdma_cm command needs its header");
    if (bytes.data() == nullptr) throw abi::Error(EFAULT, "the rdma_cm command is a null pointer");
    const auto header = value_at<rdma_ucm_cmd_hdr>(bytes);
    const std::span<const uint8_t> body = bytes.subspan(sizeof(header));
    if (header.in > body.size()) throw abi::Error(EINVAL, "an rdma_cm command is cut short");
    abi::CmCommand command{handle(), header.cmd, header.in, header.out};
    // As in Linux, the command may be longer than its header says.
    std::copy_n(body.begin(), std::min(body.size(), command.bytes.size()), command.bytes.begin());
    command.has_null_pointer = pointer_in(command) == nullptr ? 1 : 0;
    if (header.cmd == RDMA_USER_CM_CMD_SET_OPTION) copy_option_value(command);
    return command;
  }

  CmReply carry_out(int fd, abi::CmCommand& command) {
    try {
      if (command.command == RDMA_USER_CM_CMD_GET_EVENT) return take_event(fd, command);
      if (command.command == RDMA_USER_CM_CMD_MIGRATE_ID) return migrate(command);
      return call(command);
    } catch (const DaemonRefusal&) {
      throw;
    } catch (const abi::Error& error) {
      // kDaemonGone means that the daemon went before a call, and ENODEV that it went during a
      // wait.
      if (error.code() != kDaemonGone && error.code() != ENODEV) throw;
      return answer_without_daemon(command);
    }
  }

  /// Asks only once the socket shows an event, so that reading an empty non-blocking channel never
  /// sleeps.
  CmReply take_event(int fd, const abi::CmCommand& command) {
    if (command.out < abi::kShortestCmEvent)
      throw abi::Error(ENOSPC, "the rdma_cm command has no room for an event");
    for (;;) {
      std::array<uint8_t, 1> signal{};
      peek(fd, signal);
      // Another thread may have taken it meanwhile.
      if (const CmReply reply = call(command); reply.size != 0) return reply;
    }
  }

  CmReply migrate(abi::CmCommand& command) {
    const auto ask = value_at<rdma_ucm_migrate_id>(command.bytes);
    const std::shared_ptr<CmFile> old = channel_of(static_cast<int>(ask.fd));
    if (&old->connection() != &connection())
      throw abi::Error(EINVAL, "the id's old channel is of a daemon that has stopped");
    command.old_channel = old->handle();
    if (old.get() == this) return call(command);
    const std::scoped_lock lock(old->mutex_, mutex_);
    const CmReply reply = connection().call(command);
    old->ids_.erase(ask.id);
    ids_[ask.id] = reply.status;
    return reply;
  }

  CmReply call(const abi::CmCommand& command) {
    const std::scoped_lock lock(mutex_);
    const CmReply reply = connection().call(command);
    if (reply.status.kind != abi::CmIdStatus::kNone) ids_[reply.status.id] = reply.status;
    if (command.command == RDMA_USER_CM_CMD_DESTROY_ID)
      ids_.erase(value_at<rdma_ucm_destroy_id>(command.bytes).id);
    return reply;
  }

  CmReply answer_without_daemon(const abi::CmCommand& command) {
    const std::scoped_lock lock(mutex_);
    const bool can_respond = command.has_null_pointer == 0;
    if (can_respond && command.command == RDMA_USER_CM_CMD_DESTROY_ID) {
      // An id that is not in `ids_` is a connection request that no command has used yet.
      const auto id = ids_.extract(value_at<rdma_ucm_destroy_id>(command.bytes).id);
      return cm_reply_with(id ? id.mapped().events_reported : 0, command.out);
    }
    if (can_respond && command.command == RDMA_USER_CM_CMD_GET_EVENT) {
      for (auto next = ids_.lower_bound(next_to_remove_); next != ids_.end(); ++next) {
        abi::CmIdStatus& id = next->second;
        next_to_remove_ = id.id + 1;
        if (id.kind != abi::CmIdStatus::kOnDevice || id.uid == 0) continue;
        ++id.events_reported;
        const auto removal = static_cast<uint32_t>(abi::CmEventType::kDeviceRemoval);
        return cm_reply_with(rdma_ucm_event_resp{id.uid, id.id, removal}, command.out);
      }
    }
    throw abi::Error(ENODEV, "urnicd has stopped");
  }

  std::shared_ptr<CmRouter> router_ = CmRouter::of_process();
  /// Held across each call, so that `ids_` changes in the daemon's order.
  std::mutex mutex_;
  std::map<uint32_t, abi::CmIdStatus> ids_;
  uint32_t next_to_remove_ = 0;
};

}  // namespace

OpenedFile open_cm_file(const std::shared_ptr<Connection>& connection) {
  return open_file<CmFile>(connection, abi::OpenCmChannel{}, abi::kCmNode);
}

}  // namespace urnic::provider
