// Edits this process's environment, so that the programs it starts do or do not load the shim.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace urnic::cli {

void set_variable(const std::string& name, const std::string& value);

/// Sets URNIC0_ADDR, URNIC1_ADDR and so on, and removes any later ones.
void export_addresses(const std::vector<std::string>& addresses);

/// LD_PRELOAD has no quoting: it splits at spaces and colons, and expands '$'.
bool fits_in_preload(const std::filesystem::path& path);

/// Takes any copy of the shim out of LD_PRELOAD, and the checker with it. Other libraries stay.
void unload_shim();
/// Removes the variables of --check, and takes the heap's hooks out of LD_PRELOAD.
void unload_checker();

/// Makes programs load `shim` and talk to the daemon at `socket`. Throws abi::Error if the dynamic
/// linker cannot be given that path.
void load_shim(const std::filesystem::path& shim, const std::filesystem::path& socket);
/// Makes programs load `library` first, so that it sees each `free` before any allocator does.
/// Throws as load_shim() does.
void load_heap_hooks(const std::filesystem::path& library);

}  // namespace urnic::cli
