// What the tests of the configuration share: a machine with made-up interfaces and accounts.
#pragma once

#include <filesystem>

#include "config/config.h"

namespace urnic::config {

HostInterface fake_interface(const std::string& name);

/// Reads `text` as a.toml, with these arguments of --set on top.
Config parse(std::string_view text, const std::vector<std::string>& assignments = {});
Config parse_file(const std::filesystem::path& path);

std::string contents_of(const std::filesystem::path& path);
std::string error_from(const std::function<void()>& action);

}  // namespace urnic::config
