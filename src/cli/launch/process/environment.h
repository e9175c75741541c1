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

/// Takes any copy of the shim out of LD_PRELOAD, and leaves other libraries there.
void unload_shim();

/// Makes programs load `shim` and talk to the daemon at `socket`. Throws abi::Error if the dynamic
/// linker cannot be given that path.
void load_shim(const std::filesystem::path& shim, const std::filesystem::path& socket);

}  // namespace urnic::cli
