// Errors that come from a limit that `ulimit` sets. A program shows both its own errors and the
// daemon's, so each must say whose limit it was.
#pragma once

#include <string>

#include "abi/error.h"

namespace urnic::abi {

/// The text of `error`. If a system call ran into this process's limit on descriptors or on file
/// size, the text goes on to name the process, the limit and how to raise it.
std::string text_with_limit(const std::exception& error);

/// Like system_error(), with the text of text_with_limit().
Error limit_error(const std::string& what, int code = errno);

}  // namespace urnic::abi
