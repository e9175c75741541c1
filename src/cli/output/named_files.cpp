#include "cli/output/named_files.h"

#include <fmt/format.h>

#include "abi/error.h"

namespace urnic::cli {

void NamedFiles::add(Use use, const std::string& path) {
  std::error_code unknown;
  if (std::filesystem::is_other(path, unknown)) return;
  const auto real =
      std::filesystem::weakly_canonical(std::filesystem::absolute(path, unknown), unknown);
  if (unknown) return;
  const auto [first, is_new] = uses_.emplace(real, use);
  if (is_new || (!use.writes && !first->second.writes)) return;
  throw abi::Error(EINVAL, fmt::format("{} and {} both name '{}'; give each a file of its own",
                                       first->second.option, use.option, path));
}

}  // namespace urnic::cli
