#include "report/units.h"

#include <fmt/format.h>

#include <cmath>

#include <initializer_list>

namespace urnic::report {
namespace {

/// `value` is in the first unit, and each unit is `factor` times the one before.
std::string in_best_unit(double value, double factor, std::initializer_list<const char*> units) {
  const auto* unit = units.begin();
  for (; value >= factor - 0.5 && unit + 1 != units.end(); ++unit) value /= factor;
  return fmt::format("{}\u00a0{}", format_number(value), *unit);
}

}  // namespace

std::string format_number(double value) {
  return value >= 999.5 ? format_count(std::llround(value)) : fmt::format("{:.3g}", value);
}

std::string format_time(double nanoseconds) {
  return in_best_unit(nanoseconds, 1000, {"ns", "µs", "ms", "s"});
}

std::string format_bytes(double bytes) {
  return in_best_unit(bytes, 1024, {"B", "KiB", "MiB", "GiB", "TiB"});
}

std::string format_rate(double gbps) {
  if (gbps == 0) return "0\u00a0Gb/s";
  return in_best_unit(gbps * 1e9, 1000, {"b/s", "kb/s", "Mb/s", "Gb/s"});
}

std::string format_share(double share) {
  return share > 0 && share < 0.01 ? "under 1%" : fmt::format("{:.0f}%", 100 * share);
}

std::string format_count(uint64_t count) {
  if (count < 1000) return std::to_string(count);
  return fmt::format("{},{:03}", format_count(count / 1000), count % 1000);
}

std::string counted(uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", format_count(count), noun, count == 1 ? "" : "s");
}

}  // namespace urnic::report
