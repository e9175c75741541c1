#include "transport/qp_transitions.h"

#include <fmt/format.h>

#include <cstring>

#include "abi/error.h"

namespace urnic::transport {
namespace {

constexpr uint32_t bit(unsigned index) { return 1U << index; }

constexpr uint32_t kRc = bit(IBV_QPT_RC);
constexpr uint32_t kUc = bit(IBV_QPT_UC);
constexpr uint32_t kUd = bit(IBV_QPT_UD);
constexpr uint32_t kRaw = bit(IBV_QPT_RAW_PACKET);
constexpr uint32_t kXrcSend = bit(IBV_QPT_XRC_SEND);
constexpr uint32_t kXrcRecv = bit(IBV_QPT_XRC_RECV);
constexpr uint32_t kReliable = kRc | kXrcSend | kXrcRecv;
constexpr uint32_t kConnected = kReliable | kUc;
constexpr uint32_t kAnyType = kConnected | kUd | kRaw;

constexpr uint32_t kAnyState = bit(IBV_QPS_ERR + 1) - 1;
constexpr uint32_t kSending = bit(IBV_QPS_RTS) | bit(IBV_QPS_SQD);

constexpr uint32_t kPlace = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
constexpr uint32_t kPeer = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
constexpr uint32_t kAtRtr = IBV_QP_ALT_PATH | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX;
constexpr uint32_t kCommon = IBV_QP_ALT_PATH | IBV_QP_ACCESS_FLAGS | IBV_QP_PATH_MIG_STATE;
constexpr uint32_t kAtRts = IBV_QP_CUR_STATE | kCommon;
constexpr uint32_t kAtSqd = IBV_QP_AV | IBV_QP_PKEY_INDEX | kCommon;
// An XRC QP has only one half. As in Linux, the other half's attributes are ignored, not refused.
constexpr uint32_t kRequesterHalf = IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
constexpr uint32_t kResponderHalf = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;

struct Transition {
  uint32_t from;
  ibv_qp_state to;
  uint32_t types;
  uint32_t required;
  uint32_t optional;
};

// clang-format off
constexpr Transition kTransitions[] = {
  {kAnyState, IBV_QPS_RESET, kAnyType},
  {kAnyState & ~bit(IBV_QPS_RESET), IBV_QPS_ERR, kAnyType},
  {bit(IBV_QPS_RESET), IBV_QPS_INIT, kConnected, kPlace | IBV_QP_ACCESS_FLAGS},
  {bit(IBV_QPS_RESET), IBV_QPS_INIT, kUd, kPlace | IBV_QP_QKEY},
  {bit(IBV_QPS_RESET), IBV_QPS_INIT, kRaw, IBV_QP_PORT},
  {bit(IBV_QPS_INIT), IBV_QPS_INIT, kConnected, 0, kPlace | IBV_QP_ACCESS_FLAGS},
  {bit(IBV_QPS_INIT), IBV_QPS_INIT, kUd, 0, kPlace | IBV_QP_QKEY},
  {bit(IBV_QPS_INIT), IBV_QPS_INIT, kRaw},
  {bit(IBV_QPS_INIT), IBV_QPS_RTR, kReliable, kPeer | kResponderHalf, kAtRtr},
  {bit(IBV_QPS_INIT), IBV_QPS_RTR, kUc, kPeer, kAtRtr},
  {bit(IBV_QPS_INIT), IBV_QPS_RTR, kUd, 0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY},
  {bit(IBV_QPS_INIT), IBV_QPS_RTR, kRaw},
  {bit(IBV_QPS_RTR), IBV_QPS_RTS, kReliable, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | kRequesterHalf,
   kAtRts | IBV_QP_MIN_RNR_TIMER},
  {bit(IBV_QPS_RTR), IBV_QPS_RTS, kUc, IBV_QP_SQ_PSN, kAtRts},
  {bit(IBV_QPS_RTR), IBV_QPS_RTS, kUd, IBV_QP_SQ_PSN, IBV_QP_CUR_STATE | IBV_QP_QKEY},
  {bit(IBV_QPS_RTR) | bit(IBV_QPS_RTS), IBV_QPS_RTS, kRaw, 0, IBV_QP_RATE_LIMIT},
  {kSending, IBV_QPS_RTS, kReliable, 0, kAtRts | IBV_QP_MIN_RNR_TIMER},
  {kSending, IBV_QPS_RTS, kUc, 0, kAtRts},
  {kSending | bit(IBV_QPS_SQE), IBV_QPS_RTS, kUd, 0, IBV_QP_CUR_STATE | IBV_QP_QKEY},
  {bit(IBV_QPS_SQE), IBV_QPS_RTS, kUc, 0, IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS},
  {bit(IBV_QPS_RTS), IBV_QPS_SQD, kConnected | kUd, 0, IBV_QP_EN_SQD_ASYNC_NOTIFY},
  {bit(IBV_QPS_SQD), IBV_QPS_SQD, kReliable, 0,
   kAtSqd | IBV_QP_PORT | IBV_QP_TIMEOUT | kRequesterHalf | kResponderHalf},
  {bit(IBV_QPS_SQD), IBV_QPS_SQD, kUc, 0, kAtSqd},
  {bit(IBV_QPS_SQD), IBV_QPS_SQD, kUd, 0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY},
};
// clang-format on

/// One member of ibv_qp_attr, the mask bit that sets it, and the values that it may have.
struct Attribute {
  uint32_t mask;
  std::string_view mask_name;
  std::string_view member;
  size_t offset;
  size_t size;
  uint32_t lowest;
  uint32_t highest;
};

#define URNIC_ATTRIBUTE(mask, member, lowest, highest)                                  \
  {mask,   #mask,  #member, offsetof(ibv_qp_attr, member), sizeof(ibv_qp_attr::member), \
   lowest, highest}

constexpr Attribute kAttributes[] = {
    URNIC_ATTRIBUTE(IBV_QP_STATE, qp_state, 0, IBV_QPS_ERR),
    URNIC_ATTRIBUTE(IBV_QP_CUR_STATE, cur_qp_state, 0, IBV_QPS_ERR),
    URNIC_ATTRIBUTE(IBV_QP_EN_SQD_ASYNC_NOTIFY, en_sqd_async_notify, 0, UINT32_MAX),
    URNIC_ATTRIBUTE(IBV_QP_ACCESS_FLAGS, qp_access_flags, 0, UINT32_MAX),
    URNIC_ATTRIBUTE(IBV_QP_PKEY_INDEX, pkey_index, 0, 0),
    URNIC_ATTRIBUTE(IBV_QP_PORT, port_num, abi::kPortNumber, abi::kPortNumber),
    URNIC_ATTRIBUTE(IBV_QP_QKEY, qkey, 0, UINT32_MAX),
    URNIC_ATTRIBUTE(IBV_QP_AV, ah_attr, 0, UINT32_MAX),
    URNIC_ATTRIBUTE(IBV_QP_PATH_MTU, path_mtu, IBV_MTU_256, IBV_MTU_4096),
    URNIC_ATTRIBUTE(IBV_QP_TIMEOUT, timeout, 0, 31),
    URNIC_ATTRIBUTE(IBV_QP_RETRY_CNT, retry_cnt, 0, 7),
    URNIC_ATTRIBUTE(IBV_QP_RNR_RETRY, rnr_retry, 0, 7),
    URNIC_ATTRIBUTE(IBV_QP_RQ_PSN, rq_psn, 0, UINT32_MAX),
    URNIC_ATTRIBUTE(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic, 0, abi::kMaxReadsInFlight),
    URNIC_ATTRIBUTE(IBV_QP_ALT_PATH, alt_ah_attr, 0, UINT32_MAX),
    URNIC_ATTRIBUTE(IBV_QP_ALT_PATH, alt_pkey_index, 0, 0),
    URNIC_ATTRIBUTE(IBV_QP_ALT_PATH, alt_port_num, abi::kPortNumber, abi::kPortNumber),
    URNIC_ATTRIBUTE(IBV_QP_ALT_PATH, alt_timeout, 0, 31),
    URNIC_ATTRIBUTE(IBV_QP_MIN_RNR_TIMER, min_rnr_timer, 0, 31),
    URNIC_ATTRIBUTE(IBV_QP_SQ_PSN, sq_psn, 0, UINT32_MAX),
    URNIC_ATTRIBUTE(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic, 0, abi::kMaxReadsInFlight),
    URNIC_ATTRIBUTE(IBV_QP_PATH_MIG_STATE, path_mig_state, 0, IBV_MIG_ARMED),
    URNIC_ATTRIBUTE(IBV_QP_CAP, cap, 0, UINT32_MAX),
    URNIC_ATTRIBUTE(IBV_QP_DEST_QPN, dest_qp_num, 0, wire::kMask24),
    URNIC_ATTRIBUTE(IBV_QP_RATE_LIMIT, rate_limit, 0, 0),
};

#undef URNIC_ATTRIBUTE

std::string names_of(uint32_t mask) {
  std::string names;
  const auto add = [&](std::string_view name) { names.append(names.empty() ? "" : ", ") += name; };
  for (const Attribute& attribute : kAttributes) {
    if ((mask & attribute.mask) != 0) add(attribute.mask_name);
    mask &= ~attribute.mask;
  }
  if (mask != 0) add(fmt::format("{:#x}", mask));
  return names;
}

/// Reads the bytes, as an enum member from a program may hold any value. A structure reads as 0.
uint32_t value_at(const uint8_t* member, size_t size) {
  const auto read = [&](auto value) {
    std::memcpy(&value, member, sizeof(value));
    return value;
  };
  switch (size) {
    case sizeof(uint8_t): return *member;
    case sizeof(uint16_t): return read(uint16_t{});
    case sizeof(uint32_t): return read(uint32_t{});
    default: return 0;
  }
}

void copy_attributes(const ibv_qp_attr& wanted, uint32_t mask, ibv_qp_attr& result) {
  for (const Attribute& attribute : kAttributes) {
    if ((mask & attribute.mask) == 0) continue;
    const uint8_t* member = reinterpret_cast<const uint8_t*>(&wanted) + attribute.offset;
    const uint32_t value = value_at(member, attribute.size);
    if (value < attribute.lowest || value > attribute.highest) {
      throw abi::Error(EINVAL, fmt::format("{} is {}, and must be from {} to {}", attribute.member,
                                           value, attribute.lowest, attribute.highest));
    }
    std::memcpy(reinterpret_cast<uint8_t*>(&result) + attribute.offset, member, attribute.size);
  }
}

void check_transition(ibv_qp_type type, ibv_qp_state from, ibv_qp_state to, uint32_t mask,
                      uint32_t ignored) {
  const auto refuse = [](const std::string& reason) { throw abi::Error(EINVAL, reason); };
  const auto* row = std::ranges::find_if(kTransitions, [&](const Transition& candidate) {
    return (candidate.from & bit(from)) != 0 && candidate.to == to &&
           (candidate.types & bit(type)) != 0;
  });
  if (row == std::end(kTransitions))
    refuse("there is no such transition; a QP goes from RESET through INIT and RTR to RTS");
  if (const uint32_t missing = row->required & ~ignored & ~mask) {
    refuse("missing " + names_of(missing));
  }
  if (const uint32_t extra = mask & ~(row->required | row->optional | IBV_QP_STATE)) {
    refuse("this type of QP does not take " + names_of(extra));
  }
}

}  // namespace

std::string_view name_of(ibv_qp_state state) {
  constexpr std::string_view kNames[] = {"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"};
  return kNames[state];
}

std::string_view name_of(ibv_qp_type type) {
  switch (type) {
    case IBV_QPT_RC: return "RC";
    case IBV_QPT_UC: return "UC";
    case IBV_QPT_UD: return "UD";
    case IBV_QPT_XRC_SEND: return "XRC_SEND";
    case IBV_QPT_XRC_RECV: return "XRC_RECV";
    default: return "RAW_PACKET";
  }
}

std::string transition_name(ibv_qp_state from, const ibv_qp_attr& wanted, uint32_t mask) {
  const auto* state = reinterpret_cast<const uint8_t*>(&wanted.qp_state);
  const uint32_t to = (mask & IBV_QP_STATE) != 0 ? value_at(state, sizeof(wanted.qp_state))
                                                 : static_cast<uint32_t>(from);
  return fmt::format("{}->{}", name_of(from),
                     to <= IBV_QPS_ERR ? name_of(static_cast<ibv_qp_state>(to)) : "?");
}

ibv_qp_attr modified(ibv_qp_type type, const ibv_qp_attr& current, const ibv_qp_attr& wanted,
                     uint32_t mask, const Port& port) {
  const uint32_t ignored = (type == IBV_QPT_XRC_SEND ? kResponderHalf : 0) |
                           (type == IBV_QPT_XRC_RECV ? kRequesterHalf : 0);
  mask &= ~ignored;
  ibv_qp_attr result = current;
  copy_attributes(wanted, mask & IBV_QP_STATE, result);
  check_transition(type, current.qp_state, result.qp_state, mask, ignored);
  copy_attributes(wanted, mask, result);

  if ((mask & IBV_QP_CUR_STATE) != 0 && result.cur_qp_state != current.qp_state) {
    throw abi::Error(EINVAL, fmt::format("cur_qp_state is {}, but the QP is in {}",
                                         name_of(result.cur_qp_state), name_of(current.qp_state)));
  }
  if ((mask & IBV_QP_PATH_MTU) != 0 && result.path_mtu > port.active_mtu()) {
    throw abi::Error(EINVAL, fmt::format("path MTU {} does not fit the Ethernet MTU of {}, which "
                                         "allows at most {}",
                                         bytes_of(result.path_mtu), port.ethernet_mtu,
                                         bytes_of(port.active_mtu())));
  }
  if ((mask & IBV_QP_AV) != 0 &&
      wire::IpAddress{port.vector_for(result.ah_attr).gid}.is_multicast()) {
    throw abi::Error(EINVAL, "a connected QP cannot have a multicast destination");
  }
  result.rq_psn &= wire::kMask24;
  result.sq_psn &= wire::kMask24;
  return result;
}

}  // namespace urnic::transport
