// The checker's commands, sent past a shim that is not checking.
#include "abi/check_commands.h"

#include <fcntl.h>

#include "abi/findings.h"
#include "abi/memory_commands.h"
#include "abi/shadow.h"
#include "raw_commands.h"

namespace urnic::verbs {
namespace {

abi::Fd memfd_of_size(uint64_t bytes, int seals = F_SEAL_SHRINK) {
  abi::Fd file(::memfd_create("check", MFD_ALLOW_SEALING));
  if (::ftruncate(file.get(), static_cast<off_t>(bytes)) != 0 ||
      ::fcntl(file.get(), F_ADD_SEALS, seals) != 0) {
    must(errno);
  }
  return file;
}

/// `remote` is the one to be checked.
struct CheckCommands : TwoDevices {
  static constexpr uint32_t kBytes = 1 << 16;
  static constexpr unsigned kRelaxed = kFullAccess | IBV_ACCESS_RELAXED_ORDERING;

  [[nodiscard]] int start(const abi::Fd& file, uint32_t reorders_writes = 0) const {
    return ask(control, abi::StartCheck{reorders_writes}, std::array{file.get()});
  }
  [[nodiscard]] int add_segment(uint32_t segment, const abi::Fd& file) const {
    return ask(control, abi::AddShadowSegment{segment}, std::array{file.get()});
  }
  [[nodiscard]] const abi::FindingCount& count_of(uint32_t finding) const {
    return reinterpret_cast<const abi::FindingCount*>(tally.bytes().data())[finding];
  }
  static bool has_last_byte_of(const Buffer& target, const Buffer& source) {
    return __atomic_load_n(&target.bytes.back(), __ATOMIC_ACQUIRE) == source.bytes.back();
  }

  const abi::Fd control = connection_of(remote);
  const abi::Fd tally_file = memfd_of_size(abi::kTallyBytes);
  const abi::Mapping tally{tally_file, abi::kTallyBytes};
  const Buffer source = local.buffer(random_bytes(kBytes));
};

TEST_F(CheckCommands, TheTallyMustBeSealedWholeAndWritable) {
  EXPECT_EQ(ask(control, abi::StartCheck{}), EINVAL);
  EXPECT_EQ(start(memfd_of_size(abi::kTallyBytes, 0)), EINVAL);
  EXPECT_EQ(start(memfd_of_size(abi::kTallyBytes - 1)), EINVAL);
  EXPECT_EQ(start(memfd_of_size(abi::kTallyBytes, F_SEAL_SHRINK | F_SEAL_WRITE)), EINVAL);
  EXPECT_EQ(start(abi::Fd(::open("/dev/zero", O_RDWR))), EINVAL);
  EXPECT_EQ(start(tally_file), 0);
  EXPECT_EQ(start(tally_file), EPROTO);
}

TEST_F(CheckCommands, TheCheckStartsBeforeTheFirstQp) {
  const Connection connection(local, remote);
  EXPECT_EQ(start(tally_file), EPROTO);
  EXPECT_EQ(add_segment(0, memfd_of_size(abi::shadow_segment_bytes(0))), EPROTO);
  EXPECT_EQ(ask(control, abi::MarkFreed{}), EPROTO);
}

TEST_F(CheckCommands, ASegmentIsAddedOnceWithItsOwnSize) {
  must(start(tally_file));
  const abi::Fd first = memfd_of_size(abi::shadow_segment_bytes(0));
  EXPECT_EQ(ask(control, abi::AddShadowSegment{0}), EINVAL);
  EXPECT_EQ(add_segment(1, first), EINVAL);
  EXPECT_EQ(add_segment(abi::kShadowSegments, first), EINVAL);
  EXPECT_EQ(add_segment(0, memfd_of_size(abi::shadow_segment_bytes(0), 0)), EINVAL);
  EXPECT_EQ(add_segment(0, first), 0);
  EXPECT_EQ(add_segment(0, first), EEXIST);
}

TEST_F(CheckCommands, AReadIsMirroredInASegmentThatCameAfterItsQp) {
  must(start(tally_file));
  const Connection connection(remote, local);
  const abi::Fd file = memfd_of_size(abi::shadow_segment_bytes(1));
  const abi::Mapping segment(file, abi::shadow_segment_bytes(1));
  must(add_segment(1, file));
  Buffer target = remote.buffer(Bytes(kBytes));
  target.bytes[50000] = 1;

  must(connection.run(read(target.sge()).at(source).operand(abi::first_position_of(1))));
  const auto& header = *reinterpret_cast<const abi::ShadowHeader*>(segment.bytes().data());
  EXPECT_EQ(header.changed_bytes, 1);
  EXPECT_EQ(header.first_changed, 50000);
  EXPECT_EQ(target.bytes, source.bytes);
  EXPECT_TRUE(std::ranges::equal(segment.bytes().subspan(sizeof(header), kBytes), source.bytes));
}

TEST_F(CheckCommands, AMarkIsMadeDuringAHoldAndGoesWithTheRegionsMemory) {
  must(start(tally_file));
  const Connection connection(local, remote);
  Bytes other(kBytes);
  Buffer target = remote.buffer(Bytes(kBytes));
  must(ask(control, abi::HoldMemory{1}));
  EXPECT_EQ(ask(control, abi::MarkFreed{target.mr->handle, 5, target.address(100), 10}), 0);
  must(ask(control, abi::HoldMemory{0}));
  must(connection.run(write(source.sge()).at(target)));
  EXPECT_EQ(count_of(5).count, 1);
  EXPECT_EQ(count_of(5).address, target.address(100));

  for (Bytes* memory : {&other, &target.bytes}) {
    must(ibv_rereg_mr(target.mr.get(), IBV_REREG_MR_CHANGE_TRANSLATION, nullptr, memory->data(),
                      kBytes, 0));
  }
  must(connection.run(write(source.sge()).at(target)));
  EXPECT_EQ(count_of(5).count, 1);
}

TEST_F(CheckCommands, ABadMarkIsRefusedInSilence) {
  must(start(tally_file));
  const Buffer target = remote.buffer(Bytes(kBytes));
  const abi::Handle gone = remote.buffer(Bytes(1)).mr->handle;
  const Owned<ibv_mr> null_region = own(ibv_alloc_null_mr(remote.pd.get()));
  const nlohmann::json journal = ask_json({{"command", "events"}});

  EXPECT_EQ(ask(control, abi::MarkFreed{gone, 0, 0, 1}), ENOENT);
  EXPECT_EQ(ask(control, abi::MarkFreed{remote.pd->handle, 0, 0, 1}), EINVAL);
  EXPECT_EQ(ask(control, abi::MarkFreed{null_region->handle, 0, 0, 1}), EINVAL);
  EXPECT_EQ(ask(control, abi::MarkFreed{target.mr->handle, abi::kMaxFindings, 0, 1}), EINVAL);
  EXPECT_EQ(ask(control, abi::MarkFreed{target.mr->handle, 0, 2, UINT64_MAX}), EINVAL);
  EXPECT_EQ(ask_json({{"command", "events"}}), journal);
}

// A thread can lose its core for longer than the delay, so one stale message among several will do.
TEST_F(CheckCommands, TheLastByteOfARelaxedWriteComesBeforeTheFirst) {
  must(start(tally_file, 1));
  const Connection connection(local, remote);
  Buffer target = remote.buffer(Bytes(kBytes), kRelaxed);
  int stale = 0;
  for (int i = 0; i < 20; ++i) {
    std::ranges::fill(target.bytes, 0);
    must(write(source.sge()).at(target).post(connection.requester.get()));
    ASSERT_TRUE(eventually([&] { return has_last_byte_of(target, source); }));
    if (target.slice(0, 8) == Bytes(8)) ++stale;
    next_success(connection.requester_cq.get());
    EXPECT_EQ(target.bytes, source.bytes);
  }
  RecordProperty("stale", stale);
  EXPECT_GT(stale, 0);
}

TEST_F(CheckCommands, ARelaxedWriteIsWholeOnceItsQpOrItsRegionHasGone) {
  must(start(tally_file, 1));
  const std::function<void(Connection&, Buffer&)> endings[] = {
      [](Connection& connection, Buffer&) { connection.responder.reset(); },
      [](Connection& connection, Buffer&) { move_to(connection.responder.get(), IBV_QPS_RESET); },
      [](Connection& connection, Buffer&) { move_to(connection.responder.get(), IBV_QPS_ERR); },
      [](Connection&, Buffer& target) { target.mr.reset(); },
  };
  for (const auto& end : endings) {
    Connection connection(local, remote);
    Buffer target = remote.buffer(Bytes(kBytes), kRelaxed);
    must(write(source.sge()).at(target).post(connection.requester.get()));
    ASSERT_TRUE(eventually([&] { return has_last_byte_of(target, source); }));
    end(connection, target);
    EXPECT_EQ(target.bytes, source.bytes);
    next_success(connection.requester_cq.get());
  }
}

}  // namespace
}  // namespace urnic::verbs
