#include "steering/language/quantity_text.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>

namespace urnic::steering {

std::optional<uint64_t> parse_quantity(std::string_view text, std::span<const Unit> units) {
  constexpr double kLargest = 1e15;
  double number = 0;
  const auto parsed = std::from_chars(text.begin(), text.end(), number, std::chars_format::fixed);
  const auto unit = std::ranges::find(units, std::string_view(parsed.ptr, text.end()), &Unit::name);
  if (parsed.ec != std::errc() || unit == units.end()) return std::nullopt;
  number *= static_cast<double>(unit->scale);
  if (!(number >= 0 && number <= kLargest)) return std::nullopt;
  return std::llround(number);
}

std::string quantity_text(uint64_t value, std::span<const Unit> units) {
  const auto unit = std::find_if(units.begin(), units.end() - 1,
                                 [&](const Unit& candidate) { return value >= candidate.scale; });
  // Adding the unit's scale keeps the fraction's leading zeros.
  std::string fraction = std::to_string(value % unit->scale + unit->scale).substr(1);
  fraction.erase(fraction.find_last_not_of('0') + 1);
  return fmt::format("{}{}{}{}", value / unit->scale, fraction.empty() ? "" : ".", fraction,
                     unit->name);
}

}  // namespace urnic::steering
