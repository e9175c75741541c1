// Every CRC method that this processor has, against zlib and against what Linux's rxe sent.

#include "wire/crc32.h"

#include <gtest/gtest.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <zlib.h>

#include <random>

#include "support/frames.h"
#include "support/pcap.h"
#include "wire/icrc.h"
#include "wire/packet.h"

namespace urnic::test {
namespace {

Frame noise(size_t size) {
  std::mt19937 random(size);
  Frame bytes(size);
  for (uint8_t& byte : bytes) byte = random();
  return bytes;
}

constexpr size_t kLongest = 4200;
#ifdef __x86_64__
constexpr size_t kAlignmentsInFull = 64;
#else
/// The suite runs under an emulator, which multiplies one bit at a time.
constexpr size_t kAlignmentsInFull = 2;
#endif

struct CrcMethods : testing::TestWithParam<wire::CrcMethod> {};

TEST_P(CrcMethods, AgreeAtEveryLengthAndAlignment) {
  const Frame source = noise(kLongest + 64);
  Frame copy(kLongest + 128);
  for (size_t offset = 0; offset < 64; ++offset) {
    const size_t longest = offset < kAlignmentsInFull ? kLongest : 200;
    const uint32_t start = offset * 0x01020304;
    const uint8_t* bytes = &source[offset];
    uint8_t* target = &copy[1 + (offset * 7) % 64];
    uint32_t expected = start;
    for (size_t length = 0; length <= longest; expected = ::crc32(expected, bytes + length++, 1)) {
      ASSERT_EQ(GetParam().run(start, bytes, length, {}, nullptr, nullptr), expected)
          << length << ' ' << offset;
      std::memset(target - 1, 0xa5, length + 2);
      ASSERT_EQ(GetParam().run(start, bytes, length, {}, target, nullptr), expected)
          << length << ' ' << offset;
      ASSERT_TRUE(std::memcmp(target, bytes, length) == 0 && target[-1] == 0xa5 &&
                  target[length] == 0xa5)
          << length << ' ' << offset;
    }
  }
}

TEST_P(CrcMethods, ReadTheMaskAsOnes) {
  for (size_t length = 40; length < 4200; length += length < 700 ? 1 : 13) {
    wire::CrcMask mask{};
    Frame masked = noise(length);
    for (size_t i = 0; i < std::min<size_t>(length, 64); i += 3)
      masked[i] |= mask.bytes[i] = 0x5a + i;
    ASSERT_EQ(GetParam().run(0, noise(length).data(), length, mask, nullptr, nullptr),
              ::crc32(0, masked.data(), length));
  }
}

TEST_P(CrcMethods, StayWithinTheirMemory) {
  const size_t page = ::getpagesize();
  auto* memory = static_cast<uint8_t*>(
      ::mmap(nullptr, 3 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  ASSERT_EQ(::mprotect(memory + page, page, PROT_READ), 0);
  for (size_t length = 0; length <= std::min(page, kLongest); ++length) {
    for (const uint8_t* bytes : {memory + page, memory + 2 * page - length}) {
      EXPECT_EQ(GetParam().run(0, bytes, length, {}, nullptr, memory), ::crc32(0, bytes, length));
    }
  }
  ::munmap(memory, 3 * page);
}

TEST_P(CrcMethods, GiveTheIcrcsThatRxeSent) {
  constexpr size_t kLocalRouteBytes = 8;
  // After that header: IPv4's type of service, TTL and checksum, UDP's checksum, and the BTH's ECN.
  wire::CrcMask mask{};
  std::fill_n(mask.bytes, kLocalRouteBytes, 0xff);
  for (const size_t offset : {1, 8, 10, 11, 26, 27, 32})
    mask.bytes[kLocalRouteBytes + offset] = 0xff;
  for (const char* name : {"rdma-write", "rdma-read", "edge-cases", "atomic-cmp-swap"}) {
    const std::vector<Frame> frames = read_capture(name);
    ASSERT_FALSE(frames.empty()) << name;
    for (const Frame& frame : frames) {
      const wire::Bytes datagram = wire::parse(frame).outer.roce.datagram;
      Frame covered(kLocalRouteBytes);
      covered.insert(covered.end(), datagram.begin(), datagram.end() - wire::kIcrcBytes);
      uint32_t sent = 0;
      std::memcpy(&sent, datagram.last(wire::kIcrcBytes).data(), sizeof(sent));
      EXPECT_EQ(GetParam().run(0, covered.data(), covered.size(), mask, nullptr, nullptr),
                le32toh(sent))
          << name;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Here, CrcMethods, testing::ValuesIn(wire::crc_methods()),
                         [](const auto& method) { return std::string(method.param.name); });

#ifdef __aarch64__
TEST(CrcChoice, FollowsTheProcessorsFeatures) {
  std::string expected;
  if ((::getauxval(AT_HWCAP) & HWCAP_PMULL) != 0) expected += "pmull ";
  if ((::getauxval(AT_HWCAP) & HWCAP_CRC32) != 0) expected += "crc32 ";
  std::string names;
  for (const wire::CrcMethod& method : wire::crc_methods()) names += std::string(method.name) + ' ';
  EXPECT_EQ(names, expected + "portable ");
}
#endif

TEST(Icrc, IsTheSameWhenFusedWithTheCopy) {
  for (const uint8_t first_byte : {0x45, 0x60}) {
    for (size_t length = 0; length < 300; ++length) {
      constexpr size_t kHeaders = 76;
      Frame whole = noise(kHeaders + length + -length % 4 + wire::kIcrcBytes);
      whole[0] = first_byte;
      Frame fused = whole;
      std::fill_n(&fused[kHeaders], length, 0);
      wire::write_icrc(whole);
      wire::copy_payload_and_write_icrc(fused, &fused[kHeaders], {&whole[kHeaders], length});
      ASSERT_EQ(fused, whole) << length;
    }
  }
}

}  // namespace
}  // namespace urnic::test
