// The order of copies when some memory is mapped and some is not.

#include "transport/memory/dma.h"

#include <gtest/gtest.h>

#include <cstring>

namespace urnic::transport {
namespace {

/// Sixty-four bytes at address 0, of which the second half is mapped.
struct HalfMapped : testing::Test, AddressSpace {
  HalfMapped() { map.set({32, 32, reinterpret_cast<uint64_t>(&memory[32]), ExtentKind::kShared}); }

  size_t copy(Direction direction, std::span<const iovec> local,
              std::span<const iovec> program) override {
    if (broken) return 0;
    size_t total = 0;
    for (const iovec& range : program) {
      range_lengths.push_back(range.iov_len);
      uint8_t* at = &memory.at(reinterpret_cast<uintptr_t>(range.iov_base));
      for (const uint8_t* end = at + range.iov_len; at != end; local = local.subspan(1)) {
        const auto [base, length] = local.front();
        const bool writes = direction == Direction::kToProgram;
        std::memcpy(writes ? at : base, writes ? base : at, length);
        at += length;
        total += length;
      }
    }
    return total;
  }

  Extent extent(uint64_t address, uint32_t length) {
    return {this, address, length, map.find_direct(address, length), &map};
  }
  void write(uint64_t address, std::string_view text) {
    queue.write(extent(address, text.size()), reinterpret_cast<const uint8_t*>(text.data()), {},
                true);
  }
  std::string text_at(size_t address, size_t length) {
    return {&memory[address], &memory[address + length]};
  }

  std::array<uint8_t, 64> memory{};
  ExtentMap map{0, 64, abi::CopyReason::kPartialPage};
  bool broken = false;
  std::vector<size_t> range_lengths;
  Counters counters;
  DmaQueue queue{counters};
};

TEST_F(HalfMapped, MappedBytesAreCopiedAtOnce) {
  write(32, "0123456789");
  uint8_t byte = 0;
  queue.read(extent(41, 1), &byte, {});
  EXPECT_EQ(byte, '9');
  EXPECT_TRUE(queue.is_settled());
}

TEST_F(HalfMapped, NothingOvertakesAQueuedWrite) {
  write(30, "aaaa");
  uint8_t byte = 0;
  queue.read(extent(33, 1), &byte, {});
  write(33, "bb");
  EXPECT_EQ(memory[34], 0);
  queue.flush();
  EXPECT_EQ(byte, 'a');
  EXPECT_EQ(text_at(30, 5), "aaabb");
}

TEST_F(HalfMapped, AWriteDoesNotOvertakeAQueuedRead) {
  std::array<uint8_t, 2> bytes{1, 1};
  queue.read(extent(31, 2), bytes.data(), {});
  write(32, "b");
  queue.flush();
  EXPECT_EQ(bytes[1], 0);
  EXPECT_EQ(memory[32], 'b');
}

TEST_F(HalfMapped, AMappedWriteAfterAFailedOneIsSkipped) {
  broken = true;
  write(0, "a");
  write(32, "b");
  queue.flush();
  write(33, "c");
  queue.flush();
  EXPECT_EQ(queue.failures().size(), 1);
  EXPECT_EQ(memory, decltype(memory){});
}

TEST_F(HalfMapped, TheLastWordsAreRangesOfTheirOwnWhereCopiesMayLandOutOfOrder) {
  write(0, "0123456789abcdef");
  write(16, "ghijklmnopq");
  queue.flush();
  EXPECT_EQ(text_at(0, 27), "0123456789abcdefghijklmnopq");
  // The second message's body joins the first one's tail. Its own tail starts at byte 19.
  const std::vector<size_t> apart{8, 8 + 3, 1, 4, 2, 1};
  EXPECT_EQ(range_lengths, kCopiesLandInOrder ? std::vector<size_t>{27} : apart);
}

TEST(StoreInOrder, WritesJustItsBytesAtEveryLengthAndAlignment) {
  constexpr std::string_view kText = "0123456789";
  for (size_t offset = 0; offset < 8; ++offset) {
    for (size_t length = 0; length <= kText.size(); ++length) {
      std::string memory(32, '.');
      const std::string expected = std::string(memory).replace(offset, length, kText, 0, length);
      store_in_order(reinterpret_cast<uint8_t*>(&memory[offset]),
                     reinterpret_cast<const uint8_t*>(kText.data()), length);
      EXPECT_EQ(memory, expected);
    }
  }
}

TEST_F(HalfMapped, ShorteningFindsTheMappedStart) {
  map.set({63, 1, 63, ExtentKind::kCopied});
  Extent rest = extent(59, 5);
  EXPECT_EQ(rest.direct, nullptr);
  rest = rest.part(0, 4);
  EXPECT_EQ(rest.direct, &memory[59]);
}

}  // namespace
}  // namespace urnic::transport
