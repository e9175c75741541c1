// The reasons that the checks of keys give for a refusal.
#include "transport/harness.h"

namespace urnic::test {
namespace {

using KeyProblem = transport::KeyFinding::Problem;
using Invalidator = transport::KeyTable::Invalidator;

struct KeyChecks : testing::Test {
  /// Also expects that the check itself refuses exactly when there is a reason.
  KeyProblem read_with(uint32_t key, uint64_t address, wire::Qpn qp = wire::Qpn{0x11}) {
    const transport::KeyTable::Claimant claimant{host.pd.get(), qp};
    const KeyProblem problem =
        keys.examine_remote(claimant, key, address, 8, IBV_ACCESS_REMOTE_READ).problem;
    EXPECT_EQ(keys.resolve_remote(claimant, key, address, 8, IBV_ACCESS_REMOTE_READ).has_value(),
              problem == KeyProblem::kNone);
    return problem;
  }
  uint32_t region_in_domain_of(std::shared_ptr<transport::AddressSpace> space) {
    return host.add_key({std::make_shared<transport::ProtectionDomain>(
                             transport::ProtectionDomain{std::move(space)}),
                         0, 64, 0, kAllAccess});
  }

  Host host{1, 4096};
  transport::KeyTable& keys = host.engine.keys();
};

TEST_F(KeyChecks, ARegionGivesTheReasonForEachRefusal) {
  const uint32_t key = host.add_region(64, 64, IBV_ACCESS_REMOTE_READ);
  EXPECT_EQ(read_with(key, 120), KeyProblem::kNone);
  EXPECT_EQ(read_with(key, 121), KeyProblem::kOutOfRange);
  EXPECT_EQ(read_with(key ^ 1, 64), KeyProblem::kNoSuchKey);
  EXPECT_EQ(read_with(host.add_region(64, 64, 0), 64), KeyProblem::kMissingRight);
  EXPECT_EQ(read_with(region_in_domain_of(host.memory), 0), KeyProblem::kOtherDomain);
  EXPECT_EQ(read_with(region_in_domain_of(std::make_shared<Memory>(64, 1)), 0),
            KeyProblem::kOtherContext);
}

TEST_F(KeyChecks, AWindowGivesTheReasonForEachRefusal) {
  const transport::KeyTable::Claimant owner{host.pd.get(), wire::Qpn{0x11}};
  const uint32_t old_key = host.add_key({host.pd}, MemoryKey::Kind::kWindowType2);
  const uint32_t key = old_key ^ 1;
  EXPECT_EQ(read_with(old_key, 0), KeyProblem::kUnbound);
  EXPECT_FALSE(keys.invalidate(owner, old_key, Invalidator::kPeer));
  EXPECT_EQ(keys.examine_invalidation(owner, old_key, Invalidator::kPeer).problem,
            KeyProblem::kUnbound);

  const abi::BindSegment request{0, 64, key, host.key, IBV_ACCESS_REMOTE_READ};
  ASSERT_TRUE(keys.bind(owner, request));
  EXPECT_FALSE(keys.bind(owner, request));
  EXPECT_EQ(keys.examine_bind(owner, request).problem, KeyProblem::kStillBound);
  EXPECT_EQ(read_with(key, 0), KeyProblem::kNone);
  EXPECT_EQ(read_with(old_key, 0), KeyProblem::kStaleTag);
  EXPECT_EQ(read_with(key, 0, wire::Qpn{0x12}), KeyProblem::kOtherQp);

  EXPECT_TRUE(keys.invalidate(owner, key, Invalidator::kPeer));
  EXPECT_EQ(read_with(key, 0), KeyProblem::kUnbound);
}

}  // namespace
}  // namespace urnic::test
