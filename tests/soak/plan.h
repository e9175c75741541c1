// A random batch of transfers, and what both ends' memory must hold afterwards. The ends work out
// the same plan from a seed.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <bit>
#include <cstring>
#include <random>
#include <vector>

namespace urnic::soak {

/// One work request. It has the same offset in both memories, with untouched bytes around it.
struct Transfer {
  ibv_wr_opcode opcode;
  uint32_t offset;
  uint32_t length;
  uint64_t compare_or_add = 0;
  uint64_t swap = 0;

  [[nodiscard]] bool is_send() const { return opcode == IBV_WR_SEND_WITH_IMM; }
  [[nodiscard]] bool takes_receive() const {
    return is_send() || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  }
  [[nodiscard]] bool is_atomic() const {
    return opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP;
  }
};

struct Memories {
  std::vector<uint8_t> asker;
  std::vector<uint8_t> answerer;
};

class Plan {
 public:
  static constexpr uint32_t kMostTransfers = 64;
  static constexpr uint32_t kBytes = 512U << 10;

  /// The most that one message holds.
  static constexpr uint32_t longest(ibv_qp_type type) {
    if (type == IBV_QPT_RC) return 1U << 18;
    return type == IBV_QPT_UC ? 1U << 14 : 1U << 12;
  }

  Plan(ibv_qp_type type, uint64_t seed) : random_(seed) {
    after = before = {noise(), noise()};
    constexpr std::array kOpcodes{IBV_WR_SEND_WITH_IMM,      IBV_WR_RDMA_WRITE_WITH_IMM,
                                  IBV_WR_RDMA_WRITE,         IBV_WR_RDMA_READ,
                                  IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD};
    size_t choices = type == IBV_QPT_UC ? 2 : 1;
    if (type == IBV_QPT_RC) choices = kOpcodes.size();
    for (uint32_t end = sizeof(uint64_t); transfers.size() < kMostTransfers;) {
      Transfer next{kOpcodes.at(random_() % choices), end + 16 + below(16),
                    below((longest(type) >> below(std::bit_width(longest(type)))) + 1)};
      if (next.is_atomic()) next = {next.opcode, next.offset & ~7U, sizeof(uint64_t)};
      end = next.offset + next.length;
      if (end > kBytes) break;
      next.is_atomic() ? apply_atomic(next) : apply_copy(next);
      transfers.push_back(next);
    }
  }

  std::vector<Transfer> transfers;
  Memories before;
  Memories after;

 private:
  uint32_t below(uint32_t bound) { return random_() % bound; }

  std::vector<uint8_t> noise() {
    std::vector<uint8_t> memory(kBytes);
    uint64_t state = random_();
    for (uint8_t *at = memory.data(), *end = at + kBytes; at != end; at += sizeof(state)) {
      state = state * 6364136223846793005U + 1442695040888963407U;
      const uint64_t word = state ^ state >> 32;
      std::memcpy(at, &word, sizeof(word));
    }
    return memory;
  }

  void apply_copy(const Transfer& transfer) {
    const bool reads = transfer.opcode == IBV_WR_RDMA_READ;
    std::memcpy((reads ? after.asker : after.answerer).data() + transfer.offset,
                (reads ? after.answerer : after.asker).data() + transfer.offset, transfer.length);
  }

  /// All act on the answerer's first word, so one that runs twice or out of order shows.
  void apply_atomic(Transfer& transfer) {
    uint64_t word = 0;
    std::memcpy(&word, after.answerer.data(), sizeof(word));
    std::memcpy(&after.asker[transfer.offset], &word, sizeof(word));
    if (transfer.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
      word += transfer.compare_or_add = random_();
    } else {
      transfer.compare_or_add = word + below(2);
      transfer.swap = random_();
      if (transfer.compare_or_add == word) word = transfer.swap;
    }
    std::memcpy(after.answerer.data(), &word, sizeof(word));
  }

  std::mt19937_64 random_;
};

}  // namespace urnic::soak
