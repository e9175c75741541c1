// What each BTH opcode means and which headers follow it. The transport takes from these rows how
// long a request may be, what answers it, which right it needs and what to call it.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "wire/roce_headers.h"

namespace urnic::wire {

/// The top three bits of an opcode.
enum class Service : uint8_t { kRc = 0x00, kUc = 0x20, kUd = 0x60, kCnp = 0x80, kXrc = 0xa0 };

/// The low five bits of an opcode.
enum class Code : uint8_t {
  kSendFirst = 0x00,
  kSendMiddle = 0x01,
  kSendLast = 0x02,
  kSendLastImmediate = 0x03,
  kSendOnly = 0x04,
  kSendOnlyImmediate = 0x05,
  kWriteFirst = 0x06,
  kWriteMiddle = 0x07,
  kWriteLast = 0x08,
  kWriteLastImmediate = 0x09,
  kWriteOnly = 0x0a,
  kWriteOnlyImmediate = 0x0b,
  kReadRequest = 0x0c,
  kReadResponseFirst = 0x0d,
  kReadResponseMiddle = 0x0e,
  kReadResponseLast = 0x0f,
  kReadResponseOnly = 0x10,
  kAck = 0x11,
  kAtomicAck = 0x12,
  kCompareSwap = 0x13,
  kFetchAdd = 0x14,
  kSendLastInvalidate = 0x16,
  kSendOnlyInvalidate = 0x17,
  kFlush = 0x1c,
  kAtomicWrite = 0x1d,
};

inline constexpr uint8_t kCnpOpcode = 0x81;

constexpr uint8_t make_opcode(Service service, Code code) {
  return static_cast<uint8_t>(service) | static_cast<uint8_t>(code);
}

enum class Operation : uint8_t {
  kUnknown,
  kSend,
  kWrite,
  kRead,
  kCompareSwap,
  kFetchAdd,
  kFlush,
  kAtomicWrite,
  kReadResponse,
  kAck,
  kAtomicAck,
  kCongestionNotice,
};

/// What a request carries after its headers.
enum class Payload : uint8_t { kNone, kMessage, kWord };

/// What completes a reliable request.
enum class Answer : uint8_t {
  kNone,  ///< it is no request
  kAck,
  kData,      ///< READ responses, with as many bytes as the RETH asks for
  kOriginal,  ///< an atomic ACK, with the word as it was
  kEmpty,     ///< a READ response with no bytes
};

/// What a request does to the memory that its key names.
enum class Access : uint8_t { kNone, kRead, kWrite, kAtomic };

struct OperationInfo {
  Operation operation;
  std::string_view name;  ///< empty unless it is a request
  Payload payload;
  Answer answer;
  Access access;
};

inline constexpr OperationInfo kRequests[] = {
    {Operation::kSend, "SEND", Payload::kMessage, Answer::kAck, Access::kNone},
    {Operation::kWrite, "WRITE", Payload::kMessage, Answer::kAck, Access::kWrite},
    {Operation::kRead, "READ", Payload::kNone, Answer::kData, Access::kRead},
    {Operation::kCompareSwap, "CMP_AND_SWP", Payload::kNone, Answer::kOriginal, Access::kAtomic},
    {Operation::kFetchAdd, "FETCH_AND_ADD", Payload::kNone, Answer::kOriginal, Access::kAtomic},
    {Operation::kFlush, "FLUSH", Payload::kNone, Answer::kEmpty, Access::kWrite},
    {Operation::kAtomicWrite, "ATOMIC_WRITE", Payload::kWord, Answer::kEmpty, Access::kWrite},
};

/// This searches. The packet path finds the same columns in its OpcodeInfo.
constexpr OperationInfo operation_info(Operation operation) {
  for (const OperationInfo& row : kRequests) {
    if (row.operation == operation) return row;
  }
  return {operation};
}

struct OpcodeInfo {
  Operation operation;
  Payload payload;
  Answer answer;
  Service service;
  bool first;  ///< starts a message
  bool last;   ///< ends a message
  // Where each extension header starts, counted from the BTH. Zero means that it is absent.
  uint8_t deth, xrceth, feth, reth, atomic_eth, aeth, atomic_ack_eth, immediate, ieth;
  uint8_t header_bytes;  ///< the BTH and all its extensions

  [[nodiscard]] constexpr bool is_response() const {
    return operation == Operation::kReadResponse || operation == Operation::kAck ||
           operation == Operation::kAtomicAck;
  }
};

namespace detail {

enum Trait : unsigned {
  kFirst = 1 << 0,
  kLast = 1 << 1,
  kOnly = kFirst | kLast,
  kFeth = 1 << 2,
  kReth = 1 << 3,
  kAtomicEth = 1 << 4,
  kAeth = 1 << 5,
  kAtomicAckEth = 1 << 6,
  kImmDt = 1 << 7,
  kIeth = 1 << 8,
  // RC and XRC have every opcode. These say which other services have it.
  kOnUc = 1 << 9,
  kOnUd = 1 << 10,
};

struct OpcodeRow {
  Code code;
  Operation operation;
  unsigned traits;
};

inline constexpr OpcodeRow kOpcodeRows[] = {
    {Code::kSendFirst, Operation::kSend, kFirst | kOnUc},
    {Code::kSendMiddle, Operation::kSend, kOnUc},
    {Code::kSendLast, Operation::kSend, kLast | kOnUc},
    {Code::kSendLastImmediate, Operation::kSend, kLast | kImmDt | kOnUc},
    {Code::kSendOnly, Operation::kSend, kOnly | kOnUc | kOnUd},
    {Code::kSendOnlyImmediate, Operation::kSend, kOnly | kImmDt | kOnUc | kOnUd},
    {Code::kWriteFirst, Operation::kWrite, kFirst | kReth | kOnUc},
    {Code::kWriteMiddle, Operation::kWrite, kOnUc},
    {Code::kWriteLast, Operation::kWrite, kLast | kOnUc},
    {Code::kWriteLastImmediate, Operation::kWrite, kLast | kImmDt | kOnUc},
    {Code::kWriteOnly, Operation::kWrite, kOnly | kReth | kOnUc},
    {Code::kWriteOnlyImmediate, Operation::kWrite, kOnly | kReth | kImmDt | kOnUc},
    {Code::kReadRequest, Operation::kRead, kOnly | kReth},
    {Code::kReadResponseFirst, Operation::kReadResponse, kFirst | kAeth},
    {Code::kReadResponseMiddle, Operation::kReadResponse, 0},
    {Code::kReadResponseLast, Operation::kReadResponse, kLast | kAeth},
    {Code::kReadResponseOnly, Operation::kReadResponse, kOnly | kAeth},
    {Code::kAck, Operation::kAck, kOnly | kAeth},
    {Code::kAtomicAck, Operation::kAtomicAck, kOnly | kAeth | kAtomicAckEth},
    {Code::kCompareSwap, Operation::kCompareSwap, kOnly | kAtomicEth},
    {Code::kFetchAdd, Operation::kFetchAdd, kOnly | kAtomicEth},
    {Code::kSendLastInvalidate, Operation::kSend, kLast | kIeth},
    {Code::kSendOnlyInvalidate, Operation::kSend, kOnly | kIeth},
    {Code::kFlush, Operation::kFlush, kOnly | kFeth | kReth},
    {Code::kAtomicWrite, Operation::kAtomicWrite, kOnly | kReth},
};

constexpr OpcodeInfo describe(Service service, const OpcodeRow& row) {
  const auto has = [&](Trait trait) { return (row.traits & trait) != 0; };
  OpcodeInfo info{.operation = row.operation,
                  .payload = operation_info(row.operation).payload,
                  .answer = operation_info(row.operation).answer,
                  .service = service,
                  .first = has(kFirst),
                  .last = has(kLast),
                  .header_bytes = sizeof(Bth)};
  const auto place = [&](uint8_t& offset, bool present, uint8_t size) {
    if (!present) return;
    offset = info.header_bytes;
    info.header_bytes += size;
  };
  place(info.deth, service == Service::kUd, sizeof(Deth));
  place(info.xrceth, service == Service::kXrc && !info.is_response(), sizeof(XrcEth));
  place(info.feth, has(kFeth), sizeof(Feth));
  place(info.reth, has(kReth), sizeof(Reth));
  place(info.atomic_eth, has(kAtomicEth), sizeof(AtomicEth));
  place(info.aeth, has(kAeth), sizeof(Aeth));
  place(info.atomic_ack_eth, has(kAtomicAckEth), sizeof(AtomicAckEth));
  place(info.immediate, has(kImmDt), sizeof(ImmDt));
  place(info.ieth, has(kIeth), sizeof(Ieth));
  return info;
}

constexpr std::array<OpcodeInfo, 256> make_opcode_table() {
  std::array<OpcodeInfo, 256> table{};
  for (const OpcodeRow& row : kOpcodeRows) {
    const auto add = [&](Service service) {
      table[make_opcode(service, row.code)] = describe(service, row);
    };
    add(Service::kRc);
    add(Service::kXrc);
    if ((row.traits & kOnUc) != 0) add(Service::kUc);
    if ((row.traits & kOnUd) != 0) add(Service::kUd);
  }
  table[kCnpOpcode] = describe(Service::kCnp, {Code{}, Operation::kCongestionNotice, kOnly});
  return table;
}

inline constexpr std::array<OpcodeInfo, 256> kOpcodeTable = make_opcode_table();

}  // namespace detail

constexpr const OpcodeInfo& opcode_info(uint8_t opcode) { return detail::kOpcodeTable[opcode]; }

}  // namespace urnic::wire
