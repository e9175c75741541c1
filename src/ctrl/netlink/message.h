// Reading a netlink request and writing the messages of its answer.
#pragma once

#include <linux/netlink.h>

#include <optional>
#include <string>
#include <vector>

#include "abi/netlink_commands.h"
#include "wire/bytes.h"

namespace urnic::ctrl::netlink {

/// A run of attributes. Each call appends one.
class Attributes {
 public:
  Attributes& bytes(uint16_t type, wire::Bytes value);
  Attributes& u8(uint16_t type, uint8_t value) { return bytes(type, abi::bytes_of(value)); }
  Attributes& u32(uint16_t type, uint32_t value) { return bytes(type, abi::bytes_of(value)); }
  Attributes& u64(uint16_t type, uint64_t value) { return bytes(type, abi::bytes_of(value)); }
  Attributes& text(uint16_t type, const std::string& value);
  Attributes& nest(uint16_t type, const Attributes& inner) { return bytes(type, inner.encoded_); }
  Attributes& append(const Attributes& more);

  [[nodiscard]] wire::Bytes encoded() const { return encoded_; }

 private:
  std::vector<uint8_t> encoded_;
};

/// One request, and the answer to it so far.
class Exchange {
 public:
  /// Throws EPROTO unless the command holds a whole message.
  explicit Exchange(const abi::NetlinkRequest& command);

  [[nodiscard]] const nlmsghdr& request() const { return request_; }
  [[nodiscard]] bool is_dump() const { return (request_.nlmsg_flags & NLM_F_DUMP) != 0; }
  /// These find an attribute of the request. Throws EINVAL if a number is too short.
  [[nodiscard]] std::optional<uint32_t> number(uint16_t type) const;
  [[nodiscard]] std::optional<std::string_view> text(uint16_t type) const;

  /// Adds a message of the request's own type, or of `type`.
  void reply(const Attributes& attributes, std::optional<uint16_t> type = std::nullopt);
  /// Ends a dump.
  void finish_dump();
  /// Acknowledges the request if it asked for that, or if `error` is not 0.
  void acknowledge(int error);

  [[nodiscard]] wire::Bytes answer() const { return answer_; }

 private:
  [[nodiscard]] std::optional<wire::Bytes> attribute(uint16_t type) const;
  void add_message(uint16_t type, uint16_t flags, wire::Bytes body);

  const abi::NetlinkRequest& command_;
  nlmsghdr request_{};
  std::vector<uint8_t> answer_;
};

}  // namespace urnic::ctrl::netlink
