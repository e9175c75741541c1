// The lines of a file that a user has written.
#pragma once

#include <algorithm>
#include <string_view>

namespace urnic::steering {

/// Calls `visit(line, number)` for each line, from 1. A line may end in LF, CR LF or CR, and the
/// text may begin with UTF-8's byte-order mark.
void for_each_line(std::string_view text, const auto& visit) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  for (unsigned number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(line.size());
    text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<size_t>(1, text.size()));
    visit(line, number);
  }
}

}  // namespace urnic::steering
