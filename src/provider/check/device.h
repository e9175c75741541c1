// What the checker keeps for an open context.
#pragma once

#include <optional>

#include "provider/check/memory/shadow_pool.h"

namespace urnic::provider::check {

struct Device {
  Device(ibv_context& context, Connection& connection, std::pmr::memory_resource* heap)
      : context(context), connection(connection), shadows(connection, heap) {}

  /// The daemon's reply, if it carried the command out. It neither allocates nor throws.
  template <typename Command>
  std::optional<typename Command::Reply> ask(const Command& command) {
    const int errno_before = errno;
    typename Command::Reply reply{};
    const int error = connection.try_call(command, reply).error;
    errno = errno_before;
    return error == 0 ? std::optional(reply) : std::nullopt;
  }

  /// Whether the QP carries out requests, or is on its way to. One that has been reset is not.
  bool is_qp_working(abi::Handle qp) {
    const std::optional<ibv_qp_attr> attributes = ask(abi::QueryQp{qp});
    return attributes && attributes->qp_state != IBV_QPS_ERR &&
           attributes->qp_state != IBV_QPS_RESET;
  }

  ibv_context& context;
  Connection& connection;
  ShadowPool shadows;
};

}  // namespace urnic::provider::check
