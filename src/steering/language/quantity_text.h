// Quantities as text: chances, times and rates. Each prints in a form that parses to the same
// value. The text is in lower case, and parsing gives nothing unless it has a unit.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace urnic::steering {

struct Unit {
  std::string_view name;
  uint64_t scale;  ///< a power of ten, in the smallest step that the quantity has
};

// Largest first.
inline constexpr Unit kChanceUnits[] = {{"%", 10'000'000}};
inline constexpr Unit kTimeUnits[] = {{"s", 1'000'000}, {"ms", 1000}, {"us", 1}};
inline constexpr Unit kRateUnits[] = {{"gbit", 1'000'000'000}, {"mbit", 1'000'000}, {"kbit", 1000}};

/// Reads a decimal number, perhaps with a fraction, and one of the units.
std::optional<uint64_t> parse_quantity(std::string_view text, std::span<const Unit> units);
std::string quantity_text(uint64_t value, std::span<const Unit> units);

}  // namespace urnic::steering
