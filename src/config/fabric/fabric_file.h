// A fabric's file. keys.cpp reads each value alone, and wiring.cpp joins the switches and checks
// the whole. Errors are abi::Error, and give the line, the cause and the way out.
#pragma once

#include <string>
#include <string_view>

#include "fabric/topology.h"

namespace urnic::config {

fabric::Topology load_fabric(const std::string& path);

/// Reads TOML `text`. Errors call it `file_name`.
fabric::Topology parse_fabric(std::string_view text, const std::string& file_name);

/// A file that loads to the same topology.
std::string list_fabric(const fabric::Topology& topology);

}  // namespace urnic::config
