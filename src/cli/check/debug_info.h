// Turns the addresses of one ELF file into functions, files and lines, with elfutils' libdw.
#pragma once

#include <elfutils/libdwfl.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "abi/fd.h"
#include "cli/check/frame.h"

namespace urnic::cli {

/// Keeps libdw from asking a debuginfod server. It edits the environment, so call it once the
/// command has been forked, and before any thread starts.
void forbid_debug_downloads();

class DebugInfo {
 public:
  /// `file` must outlive this. A separate debug file is found by build id, or from `path`.
  DebugInfo(const abi::Fd& file, size_t size, std::string path);
  DebugInfo(const DebugInfo&) = delete;
  DebugInfo& operator=(const DebugInfo&) = delete;

  /// The functions that hold the instruction at `address`, the innermost first. There is at least
  /// one, even if nothing is known. Leaves out the frames' modules and offsets.
  std::vector<Frame> functions_at(uint64_t address);

 private:
  static int open_elf(Dwfl_Module* module, void** self, const char* name, Dwarf_Addr base,
                      char** path, Elf** elf);
  [[nodiscard]] std::string symbol_at(Dwarf_Addr address) const;
  std::vector<Frame> source_frames_at(Dwarf_Addr address);
  /// The function that holds `address`, and then each one that is inlined there.
  std::vector<Dwarf_Die> scopes_at(Dwarf_Die& unit, Dwarf_Addr address);

  const abi::Fd& file_;
  size_t size_;
  std::string path_;
  std::unique_ptr<Dwfl, decltype(&dwfl_end)> session_;
  Dwfl_Module* module_ = nullptr;
  std::map<const Dwarf_CU*, std::vector<Dwarf_Die>> functions_by_unit_;
};

}  // namespace urnic::cli
