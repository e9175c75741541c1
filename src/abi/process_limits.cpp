#include "abi/process_limits.h"

#include <sys/resource.h>

namespace urnic::abi {
namespace {

struct ProcessLimit {
  int code;
  int resource;
  const char* unit;
  const char* command;
};

constexpr ProcessLimit kProcessLimits[] = {
    {EMFILE, RLIMIT_NOFILE, "open files", "ulimit -n"},
    {ETOOMANYREFS, RLIMIT_NOFILE, "descriptors on their way through sockets", "ulimit -n"},
    {EFBIG, RLIMIT_FSIZE, "bytes in a file", "ulimit -f"},
};

}  // namespace

std::string text_with_limit(const std::exception& error) {
  std::string text = error.what();
  for (const ProcessLimit& limit : kProcessLimits) {
    // urnic's own quotas use the same codes, but only a system call's error ends in this text.
    if (!text.ends_with(std::generic_category().message(limit.code))) continue;
    rlimit value{};
    if (::getrlimit(limit.resource, &value) != 0 || value.rlim_cur == RLIM_INFINITY) break;
    return text + "; " + program_invocation_short_name + " is limited to " +
           std::to_string(value.rlim_cur) + " " + limit.unit + ", so raise `" + limit.command +
           "` where it is started";
  }
  return text;
}

Error limit_error(const std::string& what, int code) {
  return {code, text_with_limit(system_error(what, code))};
}

}  // namespace urnic::abi
