// The sanitizer orders threads that release and acquire the same address. Each queue has an address
// of its own, so that threads which use unrelated queues stay unordered and their races are found.
// The addresses are hashed into a table, since a completion names its queues only by number. A
// collision can hide a race, but never makes a false report.

#include "provider/tools/completion_order.h"

#include <array>
#include <bit>

#include "provider/tools/sanitizer_interface.h"

namespace urnic::provider::tools {
namespace {

enum class Posts : uint8_t {
  kSendsOfQp,
  kReceivesOfQp,
  kSharedReceivesWithId,  ///< a completion does not name its SRQ
  // These three reach other contexts, and so belong to none.
  kMessagesToQp,
  kDatagramsFromQp,
  kRawFrames,
};

void* sync_address(Posts posts, uint64_t number = 0, const ibv_context* context = nullptr) {
  // Nothing reads or writes the table, so it takes no memory.
  constexpr size_t kAddresses = 1 << 16;
  static std::array<uint64_t, kAddresses> table;
  constexpr uint64_t kGoldenRatio = 0x9e37'79b9'7f4a'7c15;
  uint64_t hash = 0;
  for (const uint64_t part :
       {uint64_t{static_cast<uint8_t>(posts)}, reinterpret_cast<uintptr_t>(context), number}) {
    hash = (std::rotl(hash, 32) ^ part) * kGoldenRatio;
  }
  return &table[hash >> (64 - std::countr_zero(kAddresses))];
}

}  // namespace

void order_send(const ibv_qp& qp, uint32_t destination) {
  if (__tsan_release == nullptr) return;
  __tsan_release(sync_address(Posts::kSendsOfQp, qp.qp_num, qp.context));
  switch (qp.qp_type) {
    case IBV_QPT_UD: return __tsan_release(sync_address(Posts::kDatagramsFromQp, qp.qp_num));
    case IBV_QPT_RAW_PACKET: return __tsan_release(sync_address(Posts::kRawFrames));
    default: return __tsan_release(sync_address(Posts::kMessagesToQp, destination));
  }
}

void order_receive(const ibv_context* context, uint32_t queue_number) {
  if (__tsan_release != nullptr)
    __tsan_release(sync_address(Posts::kReceivesOfQp, queue_number, context));
}

void order_shared_receive(const ibv_context* context, uint64_t wr_id) {
  if (__tsan_release != nullptr)
    __tsan_release(sync_address(Posts::kSharedReceivesWithId, wr_id, context));
}

void order_completion(const ibv_context* context, const ibv_wc& completion) {
  if (__tsan_acquire == nullptr) return;
  // A failed completion does not say which queue it is from.
  const bool has_failed = completion.status != IBV_WC_SUCCESS;
  const bool is_receive = !has_failed && (completion.opcode & IBV_WC_RECV) != 0;
  if (!is_receive) __tsan_acquire(sync_address(Posts::kSendsOfQp, completion.qp_num, context));
  if (is_receive || has_failed) {
    __tsan_acquire(sync_address(Posts::kReceivesOfQp, completion.qp_num, context));
    __tsan_acquire(sync_address(Posts::kSharedReceivesWithId, completion.wr_id, context));
  }
  if (!is_receive) return;
  __tsan_acquire(sync_address(Posts::kMessagesToQp, completion.qp_num));
  // Every datagram of RoCE has a GRH.
  __tsan_acquire((completion.wc_flags & IBV_WC_GRH) != 0
                     ? sync_address(Posts::kDatagramsFromQp, completion.src_qp)
                     : sync_address(Posts::kRawFrames));
}

}  // namespace urnic::provider::tools
