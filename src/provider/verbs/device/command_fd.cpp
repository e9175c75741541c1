#include "provider/verbs/device/command_fd.h"

#include "abi/import_commands.h"

namespace urnic::provider {

CommandFd::CommandFd(Connection& connection, int imported) {
  if (imported >= 0) {
    connection.call(abi::ImportContext{}, std::array{imported});
    fd_ = abi::Fd(imported);
  } else {
    std::vector<abi::Fd> received;
    connection.call(abi::ExportContext{}, {}, &received);
    fd_ = take_fd(received, 0);
  }
  identity_ = identity_of(fd_.get());
}

}  // namespace urnic::provider
