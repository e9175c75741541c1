// The files that the kernel would have under /sys/class and /dev for the devices. None is on disk:
// the shim asks for one each time that a program does, and its content is made then.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>

#include "abi/management_commands.h"
#include "ctrl/adapter.h"
#include "dataplane/loop.h"

namespace urnic::ctrl {

class SysfsTree {
 public:
  SysfsTree(const Adapters& adapters, dataplane::Loop& loop) : adapters_(adapters), loop_(loop) {}

  /// Thread-safe.
  abi::LookUpFile::Reply look_up(const std::string& path);

 private:
  /// Runs on the loop. It gives one line, or nothing if the file cannot be read just now.
  using Content = std::function<std::optional<std::string>()>;

  void add_device(Adapter& adapter, size_t index);
  void add_port(Adapter& adapter, const std::string& folder);
  void add_gid_table(Adapter& adapter, const std::string& folder);
  [[nodiscard]] std::string names_in(const std::string& folder) const;

  const Adapters& adapters_;
  dataplane::Loop& loop_;
  std::once_flag built_;
  /// A device node has no content. A directory exists by having something in it.
  std::map<std::string, Content> files_;
};

}  // namespace urnic::ctrl
