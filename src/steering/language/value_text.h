// Field values as text: numbers, MAC addresses and IP addresses, with masks and prefixes.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "steering/fields.h"

namespace urnic::steering {

struct Masked {
  Value value;
  Value mask;
};

/// Reads a decimal number, or a hexadecimal one after "0x". `text` is in lower case.
std::optional<uint64_t> parse_number(std::string_view text);
/// Reads VALUE, VALUE/MASK or, for an address, VALUE/PREFIX-LENGTH. Both parts fit the field.
std::optional<Masked> parse_masked(Field field, std::string_view text);
/// What `parse_masked` accepts, in words that can follow "expected".
std::string expected_text(Field field);

std::string value_text(Field field, Value value);
/// "NAME=VALUE", with a mask or prefix length unless the mask is full.
std::string term_text(Field field, Masked masked);

}  // namespace urnic::steering
