// The quantities of a fabric as text, in its file and in its faults. Each needs a unit that can be
// read in only one way, and prints in a form that parses to the same value.
#pragma once

#include <string>
#include <string_view>

#include "fabric/fault.h"

namespace urnic::config {

// The values that each takes, for errors and for the reference.
inline constexpr std::string_view kRateValues = R"(a rate from 1mbit to 1600gbit such as "25gbit")";
inline constexpr std::string_view kDelayValues = R"(a time from 0ns to 100ms such as "1us")";
inline constexpr std::string_view kSizeValues = R"(a size of up to 256MiB such as "200KiB")";
inline constexpr std::string_view kChanceValues = R"(a chance from 0% to 100% such as "1%")";

// These throw abi::Error, which says what was expected.
double parse_rate_gbps(std::string_view text);
fabric::Time parse_delay(std::string_view text);
uint64_t parse_size(std::string_view text);
/// The result is from 0 to 1.
double parse_chance(std::string_view text);

std::string rate_text(double gbps);
std::string delay_text(fabric::Time delay);
std::string size_text(uint64_t bytes);
std::string chance_text(double chance);
/// Such as "down, loss 1%". It is empty if there is no fault.
std::string fault_text(const fabric::Fault& fault);

/// Throws abi::Error if the link would hold more bytes in flight than the model keeps for one.
void check_bytes_in_flight(const fabric::LinkSettings& link);

}  // namespace urnic::config
