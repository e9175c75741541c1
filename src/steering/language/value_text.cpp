#include "steering/language/value_text.h"

#include <fmt/format.h>

#include <charconv>

namespace urnic::steering {
namespace {

bool is_address(Field field) {
  const Format format = field.info().format;
  return format == Format::kMac || format == Format::kIpv4 || format == Format::kIpv6;
}

Value prefix_mask(Field field, unsigned length) {
  if (length == field.info().bits) return field.full_mask();
  return field.full_mask() & ~(field.full_mask() >> length);
}

template <size_t Size>
std::array<uint8_t, Size> big_endian_bytes(Value value) {
  std::array<uint8_t, Size> bytes{};
  for (size_t i = Size; i-- > 0; value >>= 8) bytes[i] = static_cast<uint8_t>(value);
  return bytes;
}

std::optional<Value> parse_value(Field field, std::string_view text) {
  const Format format = field.info().format;
  if (format == Format::kMac) {
    const auto mac = wire::MacAddress::parse(text);
    if (!mac) return std::nullopt;
    return big_endian_value(mac->bytes);
  }
  if (is_address(field)) {
    const auto ip = wire::IpAddress::parse(text);
    const bool written_as_ipv6 = text.find(':') != std::string_view::npos;
    if (!ip || written_as_ipv6 != (format == Format::kIpv6)) return std::nullopt;
    return big_endian_value(ip->bytes) & field.full_mask();
  }
  const auto number = parse_number(text);
  if (!number || *number > field.full_mask()) return std::nullopt;
  return *number;
}

std::optional<Value> parse_mask(Field field, std::string_view text) {
  const auto length = parse_number(text);
  if (!is_address(field) || !length) return parse_value(field, text);
  if (*length > field.info().bits) return std::nullopt;
  return prefix_mask(field, *length);
}

std::string mask_text(Field field, Value mask) {
  if (!is_address(field)) return fmt::format("{:#x}", mask);
  if (field.info().format != Format::kMac) {
    for (unsigned length = 0; length < field.info().bits; ++length) {
      if (mask == prefix_mask(field, length)) return std::to_string(length);
    }
  }
  return value_text(field, mask);
}

}  // namespace

std::optional<uint64_t> parse_number(std::string_view text) {
  const bool hex = text.starts_with("0x");
  if (hex) text.remove_prefix(2);
  uint64_t number = 0;
  const char* end = text.data() + text.size();
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): `end` bounds the text.
  const auto result = std::from_chars(text.data(), end, number, hex ? 16 : 10);
  if (result.ec != std::errc{} || result.ptr != end) return std::nullopt;
  return number;
}

std::optional<Masked> parse_masked(Field field, std::string_view text) {
  const size_t slash = text.find('/');
  const auto value = parse_value(field, text.substr(0, slash));
  const auto mask = slash == std::string_view::npos ? field.full_mask()
                                                    : parse_mask(field, text.substr(slash + 1));
  if (!value || !mask) return std::nullopt;
  return Masked{*value, *mask};
}

std::string expected_text(Field field) {
  switch (field.info().format) {
    case Format::kFlag: return "0 or 1";
    case Format::kMac: return "a MAC address such as 02:00:00:00:00:01, with an optional /MASK";
    case Format::kIpv4: return "an IPv4 address, with an optional /LENGTH (0 to 32) or /MASK";
    case Format::kIpv6: return "an IPv6 address, with an optional /LENGTH (0 to 128) or /MASK";
    default:
      return fmt::format("a number from 0 to {}, with an optional /MASK",
                         value_text(field, field.full_mask()));
  }
}

std::string value_text(Field field, Value value) {
  switch (field.info().format) {
    case Format::kHex: return fmt::format("{:#x}", value);
    case Format::kMac: return wire::MacAddress{big_endian_bytes<6>(value)}.to_string();
    case Format::kIpv4: return wire::IpAddress::from_ipv4(big_endian_bytes<4>(value)).to_string();
    case Format::kIpv6: {
      const wire::IpAddress address{big_endian_bytes<16>(value)};
      return (address.is_ipv4() ? "::ffff:" : "") + address.to_string();
    }
    default: return fmt::format("{}", value);
  }
}

std::string term_text(Field field, Masked masked) {
  std::string text = field.name() + '=' + value_text(field, masked.value);
  if (masked.mask != field.full_mask()) text += '/' + mask_text(field, masked.mask);
  return text;
}

}  // namespace urnic::steering
