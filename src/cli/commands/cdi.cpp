// `urnic cdi`: tells container engines how to give a container a daemon's devices, in a spec of the
// Container Device Interface.
#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "abi/socket.h"
#include "cli/client/control_client.h"
#include "cli/commands/commands.h"
#include "cli/launch/process/installation.h"
#include "cli/output/whole_file.h"

namespace urnic::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCdiKind = "urnic/rdma";
/// The oldest version that allows a device's name to start with a digit.
constexpr const char* kCdiVersion = "0.5.0";
constexpr const char* kShimFolderInContainer = "/usr/lib/urnic";

struct CdiOptions {
  std::string spec_dir = "/etc/cdi";
  std::string name = "all";  ///< the CDI device is urnic/rdma=NAME
};

void check_cdi_name(const std::string& name) {
  const auto is_alphanumeric = [](unsigned char letter) { return std::isalnum(letter) != 0; };
  const auto is_allowed = [&](char letter) {
    return is_alphanumeric(letter) || letter == '-' || letter == '_';
  };
  if (name.empty() || !is_alphanumeric(name.front()) || !is_alphanumeric(name.back()) ||
      !std::ranges::all_of(name, is_allowed)) {
    throw abi::Error(EINVAL, fmt::format("--name: {:?} cannot name a CDI device; use letters and "
                                         "digits, with '-' or '_' between them",
                                         name));
  }
}

/// A container gets the socket's folder, since a restarted daemon makes a new socket. Anything else
/// in that folder, such as another tenant's socket, would go with it.
void check_socket_is_alone(const fs::path& socket) {
  std::error_code error;
  const fs::directory_iterator entries(socket.parent_path(), error);
  if (error) {
    throw abi::Error(error.value(),
                     fmt::format("cannot list the socket's folder, {}: {}; start the daemon first, "
                                 "or name its socket with --socket",
                                 socket.parent_path().string(), error.message()));
  }
  for (const fs::directory_entry& entry : entries) {
    if (entry.path().filename() == socket.filename()) continue;
    throw abi::Error(EEXIST, fmt::format("containers get the socket's whole folder, and would get "
                                         "{} too; give the socket a folder of its own",
                                         entry.path().string()));
  }
}

/// Engines watch the folder, so the file appears whole. Rootless engines must be able to read it.
void publish_file(const fs::path& path, const std::string& text) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (!error && !replace_file(path, text, 0644)) error.assign(errno, std::generic_category());
  if (error) {
    throw abi::Error(error.value(),
                     fmt::format("cannot write {}: {}; run as root, or choose another --spec-dir",
                                 path.string(), error.message()));
  }
}

Json read_only_mount(const fs::path& on_host, const fs::path& in_container) {
  return {{"hostPath", on_host.string()},
          {"containerPath", in_container.string()},
          {"options", {"bind", "ro", "nosuid", "nodev"}}};
}

/// Writes the spec for the daemon at `socket`, and prints the CDI device's full name.
void write_cdi_spec(const std::string& socket, const CdiOptions& options) {
  check_cdi_name(options.name);
  abi::socket_address(socket);
  const fs::path socket_on_host = fs::absolute(socket);
  check_socket_is_alone(socket_on_host);
  const fs::path socket_in_container =
      fs::path(abi::kDefaultSocketPath).replace_filename(socket_on_host.filename());
  const fs::path shim_in_container = fs::path(kShimFolderInContainer) / kShimName;
  const fs::path spec_dir = fs::absolute(options.spec_dir);

  // A spec can only replace a variable, so setting LD_PRELOAD would drop the image's own libraries.
  // It would also stop every program of a musl image, whose linker ignores /etc/ld.so.preload.
  const fs::path preload_list = spec_dir / "urnic.preload";
  const Json edits = {
      {"env", {fmt::format("{}={}", abi::kSocketVariable, socket_in_container.string())}},
      {"mounts",
       {read_only_mount(socket_on_host.parent_path(), socket_in_container.parent_path()),
        read_only_mount(find_shim(), shim_in_container),
        read_only_mount(preload_list, "/etc/ld.so.preload")}}};
  const Json device = {{"name", options.name}, {"containerEdits", edits}};
  const Json spec = {
      {"cdiVersion", kCdiVersion}, {"kind", kCdiKind}, {"devices", Json::array({device})}};

  publish_file(preload_list, shim_in_container.string() + '\n');
  publish_file(spec_dir / fmt::format("urnic-{}.json", options.name), spec.dump(2) + '\n');
  fmt::print("{}={}\n", kCdiKind, options.name);
}

}  // namespace

void add_cdi_commands(CommandLine& line) {
  auto& options = line.make_options<CdiOptions>();
  CLI::App& cdi = line.add_text_command(
      "cdi", "Let container engines hand out a daemon's devices",
      [&options](const QueryOptions& query) { write_cdi_spec(query.socket, options); });
  cdi.add_option("--name", options.name, "The CDI device is urnic/rdma=NAME (default: all)")
      ->type_name("NAME");
  cdi.add_option("--spec-dir", options.spec_dir, "Where to write the spec (default: /etc/cdi)")
      ->type_name("PATH");
  cdi.footer(
      "It writes a spec of the Container Device Interface, and prints the CDI device's name.\n"
      "To use it: podman run --device urnic/rdma=all IMAGE ibv_devinfo");
}

}  // namespace urnic::cli
