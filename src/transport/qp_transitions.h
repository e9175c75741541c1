// The rules of ibv_modify_qp: which transitions exist, and the attributes that each one takes.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "transport/port.h"

namespace urnic::transport {

std::string_view name_of(ibv_qp_state state);
std::string_view name_of(ibv_qp_type type);

/// Such as "INIT->RTR".
std::string transition_name(ibv_qp_state from, const ibv_qp_attr& wanted, uint32_t mask);

/// Returns `current` with the masked attributes of `wanted`. Throws abi::Error with the reason if
/// the change is not allowed.
ibv_qp_attr modified(ibv_qp_type type, const ibv_qp_attr& current, const ibv_qp_attr& wanted,
                     uint32_t mask, const Port& port);

}  // namespace urnic::transport
