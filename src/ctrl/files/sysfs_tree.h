// The files that the kernel would have under /sys and /dev for the devices. None is on disk: a
// client asks for one each time that a program does, and its content is made then.
//
// They are laid out as a PCI adapter's are. /sys/devices/urnic/urnic.N stands for the adapter, and
// holds a directory for each class. /sys/class has links to those.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>

#include "abi/sysfs_commands.h"
#include "ctrl/adapter.h"
#include "dataplane/control/control_thread.h"

namespace urnic::ctrl {

class SysfsTree {
 public:
  SysfsTree(const Adapters& adapters, dataplane::ControlThread& control)
      : adapters_(adapters), control_(control) {}

  /// Thread-safe.
  abi::LookUpFile::Reply look_up(const abi::LookUpFile& command);

 private:
  /// Runs under the control lock. It gives the text without its last newline, or nothing if the
  /// file cannot be read just now.
  using Content = std::function<std::optional<std::string>()>;

  struct Entry {
    abi::FileKind kind = abi::FileKind::kDirectory;
    Content content;
    /// A link's target, or a directory's listing.
    std::string text;
    abi::NodeNumber node{};
  };

  void build();
  void add(const std::string& path, Entry entry);
  void add_file(const std::string& path, Content content);
  void add_link(const std::string& path, const std::string& target);
  /// Returns the new directory, with a slash.
  std::string add_to_class(const std::string& class_name, const std::string& parent,
                           const std::string& name);
  void add_node(const std::string& folder, const std::string& name, abi::NodeNumber node);
  void add_adapter(Adapter& adapter, uint32_t position);
  void add_interface(Adapter& adapter, const std::string& folder);
  void add_device(Adapter& adapter, const std::string& folder);
  void add_port(Adapter& adapter, const std::string& folder);
  void add_gid_table(Adapter& adapter, const std::string& folder);
  abi::LookUpFile::Reply describe(const std::string& path, bool reads);

  const Adapters& adapters_;
  dataplane::ControlThread& control_;
  std::once_flag built_;
  /// By path. That of the root is empty.
  std::map<std::string, Entry> entries_{{"", {}}};
};

}  // namespace urnic::ctrl
