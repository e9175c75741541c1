#include "control_program.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

namespace urnic::fuzz {
namespace {

abi::Fd make_sealed_file(size_t bytes) {
  abi::Fd file(abi::checked(::memfd_create("fuzz", MFD_ALLOW_SEALING), "memfd_create"));
  abi::checked(::ftruncate(file.get(), static_cast<off_t>(bytes)), "ftruncate");
  abi::checked(::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK), "F_ADD_SEALS");
  return file;
}

}  // namespace

void await_reply(const abi::Fd& socket) {
  constexpr int kPatienceMs = 30;
  pollfd reply{socket.get(), POLLIN};
  if (TEMP_FAILURE_RETRY(::poll(&reply, 1, kPatienceMs)) == 0) throw OutOfPatience();
}

Program::Shared::Shared(size_t bytes) : file(make_sealed_file(bytes)), mapping(file, bytes) {}

Program::Program(const std::string& socket_path, Input& input, unsigned device)
    : input_(input), device_(device), socket_(abi::connect_to(socket_path)) {}

Program::~Program() {
  command_fd_ = {};
  ::shutdown(socket_.get(), SHUT_WR);
  std::array<char, 4096> unread;
  while (TEMP_FAILURE_RETRY(::read(socket_.get(), unread.data(), unread.size())) > 0) {
  }
}

bool Program::exchange(abi::Op op, wire::Bytes command, std::span<const int> fds,
                       wire::MutableBytes reply) {
  const abi::CommandHeader header{.op = op, .size = static_cast<uint16_t>(command.size())};
  Data message(abi::bytes_of(header).begin(), abi::bytes_of(header).end());
  message.insert(message.end(), command.begin(), command.end());
  abi::send_all(socket_, message, fds);
  if (op == abi::Op::kModifyQp || op == abi::Op::kCreateAh) await_reply(socket_);

  abi::ReplyHeader answer{};
  std::vector<abi::Fd> passed;
  require(abi::receive_all(socket_, abi::writable_bytes_of(answer), passed),
          "every command gets a reply");
  Data reason(answer.size);
  require(answer.error == 0 ? answer.size == reply.size() : answer.size != 0,
          "a reply has its size, or a reason");
  abi::receive_all(socket_, answer.error == 0 ? reply : reason, passed);
  if (op == abi::Op::kOpen && answer.error == 0) wake_ = std::move(passed.at(0));
  if (op == abi::Op::kExportContext && answer.error == 0) command_fd_ = std::move(passed.at(0));
  return answer.error == 0;
}

abi::Created Program::any(abi::Op maker) {
  const std::vector<abi::Created>& objects = made_[maker];
  return objects.empty() ? abi::Created{} : objects.rbegin()[input_.below(objects.size())];
}

}  // namespace urnic::fuzz
