// Quantities as people read them, rounded to three digits. A no-break space joins a number to its
// unit.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace urnic::report {

std::string format_number(double value);
std::string format_time(double nanoseconds);
std::string format_bytes(double bytes);
std::string format_rate(double gbps);
/// A whole percentage, which is 0% only for nothing at all.
std::string format_share(double share);
/// Exact, with commas between the thousands.
std::string format_count(uint64_t count);
/// Such as "1 flow" or "1,024 flows".
std::string counted(uint64_t count, std::string_view noun);

}  // namespace urnic::report
