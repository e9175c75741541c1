#include "wire/run_headers.h"

#include <gtest/gtest.h>

#include "support/frames.h"

namespace urnic::test {
namespace {

/// A RoCE frame with each length of headers that there can be.
std::vector<Frame> frames_of_every_layout() {
  std::vector<Frame> frames;
  for (const Payload& ip : {ipv4(ud_send(1, 2, 3, 4)), ipv6(ud_send(1, 2, 3, 4))}) {
    frames.push_back(ethernet(ip));
    frames.push_back(ethernet(vlan(5, ip)));
    frames.push_back(ethernet(vlan(6, vlan(5, ip))));
  }
  return frames;
}

TEST(RunHeaders, EveryBitUpToTheQpNumberCountsAndNoOther) {
  for (const Frame& first : frames_of_every_layout()) {
    const wire::Packet packet = wire::parse(first);
    ASSERT_TRUE(packet.outer.is_roce());
    const wire::RunHeaders headers(packet);
    // The BTH's last word, with the PSN, is followed by a DETH and the ICRC.
    const size_t compared = first.size() - wire::kIcrcBytes - sizeof(wire::Deth) - sizeof(uint32_t);
    EXPECT_TRUE(headers.match(first));
    for (size_t bit = 0; bit < 8 * first.size(); ++bit) {
      Frame other = first;
      other[bit / 8] ^= 1U << bit % 8;
      ASSERT_EQ(headers.match(other), bit / 8 >= compared)
          << "byte " << bit / 8 << " of " << first.size();
    }
  }
}

TEST(RunHeaders, AFrameOfAnotherLengthDoesNotMatch) {
  for (const Frame& first : frames_of_every_layout()) {
    const wire::RunHeaders headers(wire::parse(first));
    for (size_t length = 0; length < first.size() + 8; ++length) {
      Frame other = first;
      other.resize(length);
      EXPECT_EQ(headers.match(other), length == first.size()) << length;
    }
  }
}

}  // namespace
}  // namespace urnic::test
