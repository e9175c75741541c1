#include "config/fabric/quantities.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <cmath>

#include "abi/error.h"
#include "config/syntax/shell_value.h"
#include "steering/language/quantity_text.h"

namespace urnic::config {
namespace {

using steering::Unit;

constexpr uint64_t kGiga = 1'000'000'000;
constexpr uint64_t kMega = 1'000'000;
constexpr uint64_t kKiB = 1 << 10;
constexpr uint64_t kMiB = 1 << 20;
constexpr uint64_t kCertain = 100 * steering::kChanceUnits[0].scale;

// A unit that is in lower case here may be written in either case. In the others, the case tells
// bits from bytes. To tc, "gbps" is gigabytes a second, so that is no unit.
constexpr Unit kLinkRateUnits[] = {
    {"tbit", 1000 * kGiga}, {"gbit", kGiga}, {"mbit", kMega}, {"kbit", 1000},  {"gbit/s", kGiga},
    {"mbit/s", kMega},      {"Gb/s", kGiga}, {"Mb/s", kMega}, {"Gbps", kGiga}, {"Mbps", kMega}};
constexpr Unit kDelayUnits[] = {{"s", kGiga}, {"ms", kMega},     {"us", 1000},
                                {"ns", 1},    {"\u00b5s", 1000}, {"\u03bcs", 1000}};
constexpr size_t kPrintedDelayUnits = 4;
constexpr Unit kSizeUnits[] = {{"GiB", 1 << 30}, {"MiB", kMiB}, {"KiB", kKiB}, {"B", 1}};

struct QuantityKind {
  std::string_view values;
  std::span<const Unit> units;
  std::string_view about_units;
  uint64_t min;
  uint64_t max;
};

uint64_t parse_as(const QuantityKind& kind, std::string_view text) {
  text = trimmed(text);
  const size_t digits = std::min(text.find_first_not_of("-.,_0123456789"), text.size());
  const std::string number(text.substr(0, digits));
  std::string unit(trimmed(text.substr(digits)));
  const auto is_known = [&] { return std::ranges::count(kind.units, unit, &Unit::name) != 0; };
  if (!is_known()) {
    for (char& letter : unit)
      letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  }
  const std::optional<uint64_t> value = steering::parse_quantity(number + unit, kind.units);
  if (value && *value >= kind.min && *value <= kind.max) return *value;

  constexpr size_t kShownBytes = 40;
  std::string advice;
  if (!is_known()) {
    advice = fmt::format("; {}", kind.about_units);
  } else if (number.find_first_of(",_") != std::string::npos) {
    advice = "; write a fraction with a point, and no separator between thousands";
  }
  throw abi::Error(EINVAL, fmt::format("expected {}, found {:?}{}", kind.values,
                                       text.substr(0, kShownBytes), advice));
}

}  // namespace

double parse_rate_gbps(std::string_view text) {
  constexpr QuantityKind kRate{kRateValues, kLinkRateUnits, "the units are mbit and gbit", kMega,
                               1600 * kGiga};
  return static_cast<double>(parse_as(kRate, text)) / kGiga;
}

fabric::Time parse_delay(std::string_view text) {
  constexpr QuantityKind kDelay{kDelayValues, kDelayUnits, "the units are ns, us and ms", 0,
                                100 * kMega};
  return fabric::Time(parse_as(kDelay, text));
}

uint64_t parse_size(std::string_view text) {
  constexpr QuantityKind kSize{kSizeValues, kSizeUnits,
                               "the units are B, KiB and MiB, since KB and MB have two meanings", 0,
                               256 * kMiB};
  return parse_as(kSize, text);
}

double parse_chance(std::string_view text) {
  constexpr QuantityKind kChance{kChanceValues, steering::kChanceUnits, "the unit is %", 0,
                                 kCertain};
  return static_cast<double>(parse_as(kChance, text)) / kCertain;
}

std::string rate_text(double gbps) {
  return steering::quantity_text(std::llround(gbps * kGiga), steering::kRateUnits);
}

std::string delay_text(fabric::Time delay) {
  return steering::quantity_text(delay.count(), std::span(kDelayUnits).first(kPrintedDelayUnits));
}

std::string size_text(uint64_t bytes) {
  if (bytes == 0 || bytes % kKiB != 0) return fmt::format("{}B", bytes);
  return bytes % kMiB == 0 ? fmt::format("{}MiB", bytes / kMiB)
                           : fmt::format("{}KiB", bytes / kKiB);
}

std::string chance_text(double chance) {
  return steering::quantity_text(std::llround(chance * kCertain), steering::kChanceUnits);
}

std::string fault_text(const fabric::Fault& fault) {
  std::vector<std::string> parts;
  if (fault.is_down) parts.emplace_back("down");
  if (fault.rate_gbps) parts.push_back("rate " + rate_text(*fault.rate_gbps));
  if (fault.added_delay.count() != 0) parts.push_back("delay +" + delay_text(fault.added_delay));
  if (fault.loss != 0) parts.push_back("loss " + chance_text(fault.loss));
  return fmt::to_string(fmt::join(parts, ", "));
}

void check_bytes_in_flight(const fabric::LinkSettings& link) {
  constexpr uint64_t kMaxBytes = 64 * kMiB;
  const fabric::Time longest(static_cast<int64_t>(kMaxBytes * 8 / link.rate_gbps));
  if (link.delay <= longest) return;
  throw abi::Error(
      EINVAL, fmt::format("a link of {} with a delay of {} would have more than {} in flight; "
                          "lower the rate, or keep the delay within {}",
                          rate_text(link.rate_gbps), delay_text(link.delay), size_text(kMaxBytes),
                          delay_text(std::chrono::floor<std::chrono::microseconds>(longest))));
}

}  // namespace urnic::config
