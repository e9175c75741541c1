// The report as one HTML page, which has no script and refers to no other file.
#pragma once

#include <string>

#include "cli/client/control_client.h"

namespace urnic::cli {

/// `data` is the result of `fabric.report`, with a "title".
std::string make_page(const Json& data);

}  // namespace urnic::cli
