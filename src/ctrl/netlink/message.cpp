#include "ctrl/netlink/message.h"

#include <netlink/attr.h>

#include "abi/error.h"

namespace urnic::ctrl::netlink {
namespace {

void append_padded(std::vector<uint8_t>& to, wire::Bytes bytes) {
  to.insert(to.end(), bytes.begin(), bytes.end());
  to.resize(NLMSG_ALIGN(to.size()));
}

}  // namespace

Attributes& Attributes::bytes(uint16_t type, wire::Bytes value) {
  const nlattr header{static_cast<uint16_t>(sizeof(nlattr) + value.size()), type};
  append_padded(encoded_, abi::bytes_of(header));
  append_padded(encoded_, value);
  return *this;
}

Attributes& Attributes::text(uint16_t type, const std::string& value) {
  return bytes(type, {reinterpret_cast<const uint8_t*>(value.c_str()), value.size() + 1});
}

Attributes& Attributes::append(const Attributes& more) {
  append_padded(encoded_, more.encoded_);
  return *this;
}

Exchange::Exchange(const abi::NetlinkRequest& command) : command_(command) {
  std::memcpy(&request_, command.message.data(), sizeof(request_));
  if (request_.nlmsg_len < sizeof(request_) || request_.nlmsg_len > command.message.size())
    throw abi::Error(EPROTO, "a netlink request has the wrong length");
}

std::optional<wire::Bytes> Exchange::attribute(uint16_t type) const {
  const auto* first = reinterpret_cast<const nlattr*>(command_.message.data() + sizeof(request_));
  const nlattr* found =
      ::nla_find(first, static_cast<int>(request_.nlmsg_len - sizeof(request_)), type);
  if (found == nullptr) return std::nullopt;
  return wire::Bytes(static_cast<const uint8_t*>(::nla_data(found)), ::nla_len(found));
}

std::optional<uint32_t> Exchange::number(uint16_t type) const {
  const std::optional<wire::Bytes> value = attribute(type);
  if (!value) return std::nullopt;
  uint32_t result = 0;
  if (value->size() < sizeof(result)) throw abi::Error(EINVAL, "an attribute is too short");
  std::memcpy(&result, value->data(), sizeof(result));
  return result;
}

std::optional<std::string_view> Exchange::text(uint16_t type) const {
  const std::optional<wire::Bytes> value = attribute(type);
  if (!value) return std::nullopt;
  const auto* start = reinterpret_cast<const char*>(value->data());
  return std::string_view(start, ::strnlen(start, value->size()));
}

void Exchange::add_message(uint16_t type, uint16_t flags, wire::Bytes body) {
  const nlmsghdr header{static_cast<uint32_t>(sizeof(nlmsghdr) + body.size()), type, flags,
                        request_.nlmsg_seq, command_.port_id};
  append_padded(answer_, abi::bytes_of(header));
  append_padded(answer_, body);
}

void Exchange::reply(const Attributes& attributes, std::optional<uint16_t> type) {
  add_message(type.value_or(request_.nlmsg_type), is_dump() ? NLM_F_MULTI : 0,
              attributes.encoded());
}

void Exchange::finish_dump() {
  const int status = 0;
  add_message(NLMSG_DONE, NLM_F_MULTI, abi::bytes_of(status));
}

void Exchange::acknowledge(int error) {
  if (error == 0 && (request_.nlmsg_flags & NLM_F_ACK) == 0) return;
  // The flag says that only the request's header comes back.
  const nlmsgerr body{-error, request_};
  add_message(NLMSG_ERROR, NLM_F_CAPPED, abi::bytes_of(body));
}

}  // namespace urnic::ctrl::netlink
