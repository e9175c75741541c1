#include "cli/check/debug_info.h"

#include <cxxabi.h>
#include <dwarf.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <optional>

namespace urnic::cli {
namespace {

/// A mapped file that is overwritten meanwhile raises SIGBUS, so smaller ones are read instead.
constexpr size_t kSmallestMappedElf = size_t{128} << 20;

std::string demangled(const std::string& name) {
  if (!name.starts_with("_Z")) return name;
  const std::unique_ptr<char, decltype(&std::free)> text(
      __cxxabiv1::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr), std::free);
  return text ? text.get() : name;
}

const char* text_attribute(Dwarf_Die& entry, unsigned name) {
  Dwarf_Attribute attribute;
  return dwarf_formstring(dwarf_attr_integrate(&entry, name, &attribute));
}

std::optional<Dwarf_Word> number_attribute(Dwarf_Die& entry, unsigned name) {
  Dwarf_Attribute attribute;
  Dwarf_Word number = 0;
  if (dwarf_formudata(dwarf_attr(&entry, name, &attribute), &number) != 0) return std::nullopt;
  return number;
}

std::string function_name(Dwarf_Die& function) {
  for (const unsigned attribute : {DW_AT_linkage_name, DW_AT_MIPS_linkage_name, DW_AT_name}) {
    if (const char* name = text_attribute(function, attribute)) return demangled(name);
  }
  return {};
}

std::string source_path(Dwarf_Die& unit, const char* file) {
  if (file == nullptr) return {};
  const char* folder = text_attribute(unit, DW_AT_comp_dir);
  // libdw has already put a relative folder, as -fdebug-prefix-map makes, before the file.
  const std::filesystem::path base = folder != nullptr && *folder == '/' ? folder : "";
  return (base / file).lexically_normal();
}

/// The file from which an inlined function was called.
const char* calling_file(Dwarf_Die& unit, Dwarf_Die& inlined) {
  const std::optional<Dwarf_Word> index = number_attribute(inlined, DW_AT_call_file);
  Dwarf_Files* files = nullptr;
  if (!index || dwarf_getsrcfiles(&unit, &files, nullptr) != 0) return nullptr;
  return dwarf_filesrc(files, *index, nullptr, nullptr);
}

std::optional<Dwarf_Die> unit_at(Dwarf* dwarf, Dwarf_Addr address) {
  Dwarf_Die unit;
  if (dwarf_addrdie(dwarf, address, &unit) != nullptr) return unit;
  // Clang does not write the index of addresses that dwarf_addrdie() needs.
  for (Dwarf_CU* at = nullptr;
       dwarf_get_units(dwarf, at, &at, nullptr, nullptr, &unit, nullptr) == 0;) {
    if (dwarf_haspc(&unit, address) > 0) return unit;
  }
  return std::nullopt;
}

/// With -gsplit-dwarf, a unit's functions are in a file of their own.
Dwarf_Die unit_with_functions(const Dwarf_Die& unit) {
  uint8_t type = 0;
  Dwarf_Die split{};
  dwarf_cu_info(unit.cu, nullptr, &type, nullptr, &split, nullptr, nullptr, nullptr);
  return type == DW_UT_skeleton && split.addr != nullptr ? split : unit;
}

std::optional<Dwarf_Die> child_at(Dwarf_Die& parent, Dwarf_Addr address) {
  Dwarf_Die child;
  for (int end = dwarf_child(&parent, &child); end == 0; end = dwarf_siblingof(&child, &child)) {
    if (dwarf_haspc(&child, address) > 0) return child;
  }
  return std::nullopt;
}

int collect_function(Dwarf_Die* function, void* functions) {
  if (dwarf_hasattr(function, DW_AT_low_pc) != 0 || dwarf_hasattr(function, DW_AT_ranges) != 0) {
    static_cast<std::vector<Dwarf_Die>*>(functions)->push_back(*function);
  }
  return DWARF_CB_OK;
}

}  // namespace

void forbid_debug_downloads() { ::unsetenv("DEBUGINFOD_URLS"); }

DebugInfo::DebugInfo(const abi::Fd& file, size_t size, std::string path)
    : file_(file), size_(size), path_(std::move(path)), session_(nullptr, dwfl_end) {
  static constexpr Dwfl_Callbacks kCallbacks{.find_elf = open_elf,
                                             .find_debuginfo = dwfl_standard_find_debuginfo};
  session_.reset(dwfl_begin(&kCallbacks));
  if (!session_) return;
  module_ = dwfl_report_module(session_.get(), path_.c_str(), 0, INT64_MAX);
  dwfl_report_end(session_.get(), nullptr, nullptr);
  if (module_ == nullptr) return;
  void** self = nullptr;
  dwfl_module_info(module_, &self, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr);
  *self = this;
}

int DebugInfo::open_elf(Dwfl_Module* /*module*/, void** self, const char* /*name*/,
                        Dwarf_Addr /*base*/, char** path, Elf** elf) {
  const auto& info = *static_cast<const DebugInfo*>(*self);
  const Elf_Cmd mode = info.size_ < kSmallestMappedElf ? ELF_C_READ : ELF_C_READ_MMAP_PRIVATE;
  *elf = elf_begin(info.file_.get(), mode, nullptr);
  if (*elf != nullptr) *path = ::strdup(info.path_.c_str());
  return -1;  // libdw has no descriptor to close
}

std::vector<Frame> DebugInfo::functions_at(uint64_t address) {
  Dwarf_Addr bias = 0;
  if (module_ == nullptr || dwfl_module_getelf(module_, &bias) == nullptr) return {Frame{}};
  std::vector<Frame> frames = source_frames_at(address + bias);
  if (frames.back().function.empty()) frames.back().function = symbol_at(address + bias);
  return frames;
}

std::string DebugInfo::symbol_at(Dwarf_Addr address) const {
  GElf_Off offset = 0;
  GElf_Sym symbol{};
  const char* name =
      dwfl_module_addrinfo(module_, address, &offset, &symbol, nullptr, nullptr, nullptr);
  // In a stripped file, the nearest symbol is often another function's.
  if (name == nullptr || offset >= symbol.st_size) return {};
  // A version follows '@', and the compiler's name for a part or a copy, such as "cold", a dot.
  return demangled(std::string(name, std::strcspn(name, "@.")));
}

std::vector<Frame> DebugInfo::source_frames_at(Dwarf_Addr address) {
  std::vector<Frame> frames(1);
  Dwarf_Addr bias = 0;
  Dwarf* dwarf = dwfl_module_getdwarf(module_, &bias);
  address -= bias;
  std::optional<Dwarf_Die> unit = dwarf != nullptr ? unit_at(dwarf, address) : std::nullopt;
  if (!unit) return frames;
  if (Dwarf_Line* line = dwarf_getsrc_die(&*unit, address)) {
    frames.back().file = source_path(*unit, dwarf_linesrc(line, nullptr, nullptr));
    dwarf_lineno(line, &frames.back().line);
  }
  Dwarf_Die full_unit = unit_with_functions(*unit);
  std::vector<Dwarf_Die> scopes = scopes_at(full_unit, address);
  std::ranges::reverse(scopes);
  for (Dwarf_Die& scope : scopes) {
    frames.back().function = function_name(scope);
    if (dwarf_tag(&scope) != DW_TAG_inlined_subroutine) break;
    frames.back().is_inlined = true;
    frames.push_back(
        {.file = source_path(*unit, calling_file(*unit, scope)),
         .line = static_cast<int>(number_attribute(scope, DW_AT_call_line).value_or(0))});
  }
  return frames;
}

// dwarf_getscopes() misses a function whose entry is in a namespace or in another function.
std::vector<Dwarf_Die> DebugInfo::scopes_at(Dwarf_Die& unit, Dwarf_Addr address) {
  const auto [known, is_new] = functions_by_unit_.try_emplace(unit.cu);
  std::vector<Dwarf_Die>& functions = known->second;
  if (is_new) dwarf_getfuncs(&unit, collect_function, &functions, 0);
  const auto function = std::ranges::find_if(
      functions, [&](Dwarf_Die& entry) { return dwarf_haspc(&entry, address) > 0; });
  if (function == functions.end()) return {};
  std::vector<Dwarf_Die> scopes{*function};
  for (auto scope = child_at(*function, address); scope; scope = child_at(*scope, address)) {
    if (dwarf_tag(&*scope) == DW_TAG_inlined_subroutine) scopes.push_back(*scope);
  }
  return scopes;
}

}  // namespace urnic::cli
