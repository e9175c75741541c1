#include "cli/launch/namespaces/sysfs_server.h"

#define FUSE_USE_VERSION 31
#include <fcntl.h>
#include <fmt/format.h>
#include <fuse.h>
#include <sys/mount.h>

#include "abi/socket.h"
#include "abi/sysfs_commands.h"

namespace urnic::cli {
namespace {

using FileReply = abi::LookUpFile::Reply;

/// Only the content of the entries ever changes, so the kernel may cache their names and
/// attributes.
constexpr double kCacheSeconds = 24 * 60 * 60;

/// Throws abi::Error with the errno for the program.
FileReply ask_for_file(const char* path, uint32_t options = 0) {
  const abi::Fd& daemon = *static_cast<const abi::Fd*>(::fuse_get_context()->private_data);
  abi::LookUpFile command{.options = options};
  if (std::strlen(path) >= command.path.size()) throw abi::Error(ENOENT, path);
  std::memcpy(command.path.data(), path, std::strlen(path));
  const abi::CommandHeader header{.op = abi::LookUpFile::kOp, .size = sizeof(command)};
  abi::ReplyHeader answer{};
  FileReply reply{};
  std::vector<abi::Fd> none;
  try {
    abi::send_all(daemon, abi::bytes_of(header));
    abi::send_all(daemon, abi::bytes_of(command));
  } catch (const abi::Error&) {
    throw abi::Error(ENODEV, "urnicd has stopped");
  }
  if (!abi::receive_all(daemon, abi::writable_bytes_of(answer), none) || answer.error != 0 ||
      !abi::receive_all(daemon, abi::writable_bytes_of(reply), none)) {
    throw abi::Error(ENODEV, "urnicd has stopped");
  }
  if (reply.kind == abi::FileKind::kMissing) throw abi::Error(ENOENT, path);
  if (reply.kind == abi::FileKind::kUnreadable) throw abi::Error(EINVAL, path);
  return reply;
}

std::string_view text_of(const FileReply& reply) {
  return {reply.text.data(), std::min<size_t>(reply.size, reply.text.size())};
}

/// An open file's content.
std::string* content_of(const fuse_file_info* file) {
  return reinterpret_cast<std::string*>(file->fh);  // NOLINT(performance-no-int-to-ptr)
}

int serve_getattr(const char* path, struct stat* status, fuse_file_info* /*file*/) {
  const FileReply reply = ask_for_file(path);
  *status = abi::status_of(reply.kind, reply.node);
  return 0;
}

int serve_readlink(const char* path, char* target, size_t room) {
  const FileReply reply = ask_for_file(path);
  target[text_of(reply).copy(target, room - 1)] = '\0';
  return 0;
}

int serve_readdir(const char* path, void* listing, fuse_fill_dir_t add, off_t /*offset*/,
                  fuse_file_info* /*file*/, fuse_readdir_flags /*flags*/) {
  std::vector<abi::ListedFile> files = abi::listed_in(text_of(ask_for_file(path)));
  files.insert(files.begin(),
               {{abi::FileKind::kDirectory, "."}, {abi::FileKind::kDirectory, ".."}});
  for (const abi::ListedFile& file : files) {
    const struct stat status = abi::status_of(file.kind, {});
    add(listing, file.name.c_str(), &status, 0, {});
  }
  return 0;
}

int serve_open(const char* /*path*/, fuse_file_info* file) {
  file->fh = reinterpret_cast<uintptr_t>(new std::string);
  return 0;
}

/// As in sysfs, a read from the start makes the content anew, and later ones continue it.
int serve_read(const char* path, char* bytes, size_t size, off_t offset, fuse_file_info* file) {
  std::string& content = *content_of(file);
  if (offset == 0 || content.empty()) content = text_of(ask_for_file(path, abi::LookUpFile::kRead));
  return offset < std::ssize(content) ? static_cast<int>(content.copy(bytes, size, offset)) : 0;
}

int serve_release(const char* /*path*/, fuse_file_info* file) {
  delete content_of(file);
  return 0;
}

void* serve_init(fuse_conn_info* /*connection*/, fuse_config* config) {
  config->direct_io = 1;
  config->entry_timeout = config->attr_timeout = kCacheSeconds;
  return ::fuse_get_context()->private_data;
}

/// Turns an exception into the negative errno that libfuse expects.
template <auto kOperation, typename... Arguments>
int or_errno(Arguments... arguments) {
  try {
    return kOperation(arguments...);
  } catch (const abi::Error& error) {
    return -error.code();
  }
}

void serve_files(const abi::Fd& device, abi::Fd daemon) {
  fuse_operations operations{};
  operations.init = serve_init;
  operations.getattr = or_errno<serve_getattr>;
  operations.readlink = or_errno<serve_readlink>;
  operations.readdir = or_errno<serve_readdir>;
  operations.open = serve_open;
  operations.read = or_errno<serve_read>;
  operations.release = serve_release;
  std::string name = "urnic";
  std::array<char*, 2> words{name.data()};
  fuse_args arguments{.argc = 1, .argv = words.data()};
  fuse* server = ::fuse_new(&arguments, &operations, sizeof(operations), &daemon);
  // With this name, libfuse takes a descriptor that is mounted already.
  const std::string mounted = fmt::format("/dev/fd/{}", device.get());
  if (server == nullptr || ::fuse_mount(server, mounted.c_str()) != 0) {
    throw abi::Error(EIO, "libfuse cannot serve the devices' files");
  }
  ::fuse_loop(server);
}

}  // namespace

std::unique_ptr<Child> mount_daemon_files(const std::filesystem::path& socket,
                                          const std::filesystem::path& directory) {
  const abi::Fd device(
      abi::checked(::open("/dev/fuse", O_RDWR | O_CLOEXEC), "cannot open /dev/fuse"));
  abi::Fd daemon = abi::connect_to(socket);
  const std::string options =
      fmt::format("fd={},rootmode={:o},user_id=0,group_id=0,allow_other", device.get(), S_IFDIR);
  abi::checked(::mount("urnic", directory.c_str(), "fuse", MS_RDONLY | MS_NOSUID | MS_NODEV,
                       options.c_str()),
               "cannot mount a FUSE file system");
  return std::make_unique<Child>([&] {
    // Ctrl-Z must not stop the server, since a command that waits for a stopped server cannot stop.
    ::setpgid(0, 0);
    serve_files(device, std::move(daemon));
  });
}

}  // namespace urnic::cli
