// One command for an rdma_cm device, as it is written to the file: a header and then its fields.
#pragma once

// Before the kernel's headers, which otherwise define its types in their own way.
#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>

#include <array>
#include <cstring>
#include <optional>
#include <span>

namespace urnic::provider {

class CmRequest {
 public:
  /// Nothing unless the bytes hold a whole command of a size that Linux knows.
  static std::optional<CmRequest> parse(std::span<const uint8_t> bytes);

  template <typename Fields>
  CmRequest(uint32_t command, const Fields& fields, uint16_t response_bytes = 0)
      : header_{command, sizeof(fields), response_bytes}, size_(sizeof(fields)) {
    as<Fields>() = fields;
  }

  [[nodiscard]] uint32_t command() const { return header_.cmd; }
  [[nodiscard]] size_t response_bytes() const { return header_.out; }
  [[nodiscard]] std::span<const uint8_t> bytes() const {
    return {reinterpret_cast<const uint8_t*>(this), sizeof(header_) + size_};
  }

  /// Fields that the command is too short for are zero.
  template <typename Fields>
  Fields& as() {
    static_assert(sizeof(Fields) <= sizeof(fields_));
    return *reinterpret_cast<Fields*>(fields_.data());
  }

  /// The id or group that the command acts on.
  uint32_t& subject();
  /// The source and the destination that the command gives. One that it does not give is zeros.
  std::pair<sockaddr_storage, sockaddr_storage> addresses();

  /// Where the device has written its response, for a command whose first field says that.
  template <typename Response>
  Response& response() {
    return *reinterpret_cast<Response*>(as<uint64_t>());
  }

 private:
  CmRequest() = default;

  rdma_ucm_cmd_hdr header_{};
  alignas(uint64_t) std::array<uint8_t, 504> fields_{};
  size_t size_ = 0;  ///< of the fields, which may be more than the header says
};

}  // namespace urnic::provider
