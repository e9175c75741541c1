// The daemon's commands for extents, sent past the shim: files of each kind, files that shrink
// under traffic, and lists that are wrong.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/mman.h>

#include "abi/memory_commands.h"
#include "raw_commands.h"

namespace urnic::verbs {
namespace {

using Kind = abi::RegionExtent::Kind;
using nlohmann::json;
using testing::HasSubstr;

constexpr uint32_t kRegionBytes = 1 << 16;

abi::ExtentList list_of(std::initializer_list<abi::RegionExtent> extents) {
  abi::ExtentList list{static_cast<uint32_t>(extents.size())};
  std::ranges::copy(extents, list.extents.begin());
  return list;
}

abi::Fd filled(abi::Fd file, const Bytes& bytes) {
  if (::pwrite(file.get(), bytes.data(), bytes.size(), 0) < 0) must(errno);
  return file;
}

abi::Fd memfd_with(const Bytes& bytes, int seals = F_SEAL_SHRINK) {
  abi::Fd file = filled(abi::Fd(::memfd_create("extents", MFD_ALLOW_SEALING)), bytes);
  if (::fcntl(file.get(), F_ADD_SEALS, seals) != 0) must(errno);
  return file;
}

abi::Fd shm_file_with(const Bytes& bytes) {
  return filled(abi::Fd(::open("/dev/shm", O_TMPFILE | O_RDWR, 0600)), bytes);
}

abi::Fd read_only(const abi::Fd& file) {
  return abi::Fd(::open(("/proc/self/fd/" + std::to_string(file.get())).c_str(), O_RDONLY));
}

json memory_json(uint64_t shared, const json& reasons = json::object(), uint64_t lost = 0) {
  uint64_t copied = 0;
  for (const json& bytes : reasons) copied += bytes.get<uint64_t>();
  return {{"shared_bytes", shared},
          {"copied_bytes", copied},
          {"lost_bytes", lost},
          {"copied_because", reasons}};
}

/// One region on the remote device, which the shim does not know of.
struct RegionCommands : TwoDevices {
  void TearDown() override {
    if (region.handle != 0) must(ask(control, abi::Destroy{region.handle}));
    EXPECT_EQ(remote_stats().at("memory"), memory_json(0));
  }

  [[nodiscard]] abi::RegisterExtents registration(const abi::ExtentList& list,
                                                  unsigned access = kFullAccess) const {
    const uint64_t address = address_of(own_bytes.data());
    return {{region.handle, remote.pd->handle, 0, access, 0, address, kRegionBytes, address}, list};
  }
  /// Both return whether the file was mapped.
  bool register_with(const abi::Fd& file, const abi::ExtentList& list,
                     unsigned access = kFullAccess) {
    abi::RegisterExtents::Reply reply{};
    must(ask(control, registration(list, access), std::vector(file ? 1 : 0, file.get()), &reply));
    region = reply.created;
    return reply.is_mapped != 0;
  }
  bool set_with(const abi::Fd& file, const abi::ExtentList& list) {
    abi::SetExtents::Reply reply{};
    must(ask(control, abi::SetExtents{region.handle, list}, std::vector(file ? 1 : 0, file.get()),
             &reply));
    return reply.is_mapped != 0;
  }

  Request whole(ibv_wr_opcode opcode) {
    return Request(opcode, {buffer.sge()}).at(address_of(own_bytes.data()), region.number);
  }
  Bytes fetch() {
    must(Connection(local, remote).run(whole(IBV_WR_RDMA_READ)));
    return buffer.bytes;
  }
  static json remote_stats() {
    return ask_json({{"command", "stats"}, {"device", "urnic1"}}).at(0);
  }
  static json listed_memory() {
    return ask_json({{"command", "mr.list"}, {"device", "urnic1"}}).at("items").at(0).at("memory");
  }
  static std::string journal() { return ask_json({{"command", "events"}}).dump(); }

  const abi::Fd control = connection_of(remote);
  const abi::ExtentList all_shared = list_of({{0, kRegionBytes, 0, Kind::kShared}});
  Bytes own_bytes = random_bytes(kRegionBytes, 1);
  const Bytes file_bytes = random_bytes(kRegionBytes, 2);
  Buffer buffer = local.buffer(Bytes(kRegionBytes));
  abi::Created region{};
};

TEST_F(RegionCommands, EachExtentIsReachedInItsOwnWay) {
  const Bytes kept = random_bytes(100, 3);
  const abi::Fd file = memfd_with(file_bytes);
  ASSERT_TRUE(register_with(file, list_of({{10, 60000, 5, Kind::kShared},
                                           {61000, 100, address_of(kept.data()), Kind::kCopied,
                                            abi::CopyReason::kUnmapped}})));
  Bytes expected = own_bytes;
  std::copy_n(&file_bytes[5], 60000, &expected[10]);
  std::ranges::copy(kept, &expected[61000]);
  const uint64_t before = remote_stats().at("counters").at("dma_read_shared_bytes");
  EXPECT_EQ(fetch(), expected);

  const json memory =
      memory_json(60000, {{"partial_page", kRegionBytes - 60100}, {"unmapped", 100}});
  EXPECT_EQ(listed_memory(), memory);
  EXPECT_EQ(remote_stats().at("memory"), memory);
  EXPECT_GE(remote_stats().at("counters").at("dma_read_shared_bytes"), before + 60000);
}

TEST_F(RegionCommands, AnyMemoryFileIsMapped) {
  for (const abi::Fd& file :
       {memfd_with(file_bytes), memfd_with(file_bytes, 0), shm_file_with(file_bytes)}) {
    ASSERT_TRUE(register_with(file, all_shared));
    EXPECT_EQ(fetch(), file_bytes);
    const Bytes written = random_bytes(kRegionBytes, 4);
    std::ranges::copy(written, buffer.bytes.begin());
    must(Connection(local, remote).run(whole(IBV_WR_RDMA_WRITE)));
    EXPECT_TRUE(std::ranges::equal(abi::Mapping(file, kRegionBytes).bytes(), written));
  }
  EXPECT_EQ(own_bytes, random_bytes(kRegionBytes, 1));
}

TEST_F(RegionCommands, AnUnsuitableFileIsLeftToCopying) {
  for (const abi::Fd& file :
       {abi::Fd(::open("/dev/zero", O_RDWR)), abi::Fd(::open("/proc/self/maps", O_RDONLY)),
        memfd_with(Bytes(100)), memfd_with(file_bytes, F_SEAL_SHRINK | F_SEAL_WRITE),
        read_only(memfd_with(file_bytes)), abi::Fd()}) {
    const json memory = memory_json(0, {{file ? "shared_mapping" : "limit", kRegionBytes}});
    EXPECT_FALSE(register_with(file, all_shared));
    EXPECT_EQ(listed_memory(), memory);
    EXPECT_FALSE(set_with(file, all_shared));
    EXPECT_EQ(listed_memory(), memory);
    EXPECT_EQ(fetch(), own_bytes);
  }
}

TEST_F(RegionCommands, ARegionThatIsOnlyReadTakesAReadOnlyFile) {
  ASSERT_TRUE(register_with(read_only(memfd_with(file_bytes)), all_shared, IBV_ACCESS_REMOTE_READ));
  EXPECT_EQ(fetch(), file_bytes);
}

TEST_F(RegionCommands, AFileThatIsNotMappedDoesNotHoldUpTheOtherExtents) {
  ASSERT_TRUE(register_with(memfd_with(file_bytes), all_shared));
  EXPECT_FALSE(set_with({}, list_of({{0, 10, 0, Kind::kShared}, {10, 20, 0, Kind::kLost}})));
  EXPECT_EQ(listed_memory(), memory_json(kRegionBytes - 20, json::object(), 20));
  EXPECT_EQ(Connection(local, remote).run(whole(IBV_WR_RDMA_READ)), IBV_WC_REM_ACCESS_ERR);
  EXPECT_THAT(journal(), HasSubstr("their pages were unmapped and could not be kept"));
}

TEST_F(RegionCommands, AFileThatShrinksUnderTrafficFailsOnlyItsOwnWork) {
  for (int round = 0; round < 20; ++round) {
    const abi::Fd file = round % 4 < 2 ? memfd_with(file_bytes, 0) : shm_file_with(file_bytes);
    ASSERT_TRUE(register_with(file, all_shared));
    std::ranges::copy(file_bytes, buffer.bytes.begin());
    const Connection connection(local, remote);
    const ibv_wr_opcode opcode = round % 2 == 0 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
    constexpr int kInFlight = 32;
    for (int i = 0; i < kInFlight; ++i) must(whole(opcode).post(connection.requester.get()));
    next_success(connection.requester_cq.get());
    must(::ftruncate(file.get(), round * 1000L / 4096 * 4096));
    must(whole(opcode).post(connection.requester.get()));

    ibv_wc_status status = IBV_WC_SUCCESS;
    for (int i = 0; i < kInFlight && status == IBV_WC_SUCCESS; ++i) {
      status = next_completion(connection.requester_cq.get()).status;
    }
    // If the first to fail is a READ that was sent twice, the requester takes its NAK for stale.
    EXPECT_THAT(status, testing::AnyOf(IBV_WC_REM_ACCESS_ERR, IBV_WC_RETRY_EXC_ERR));
    EXPECT_EQ(buffer.bytes, file_bytes) << "a READ made up bytes that the file does not have";
  }
  EXPECT_THAT(journal(), HasSubstr("their file has been truncated"));
  ASSERT_TRUE(set_with(shm_file_with(file_bytes), all_shared));
  EXPECT_EQ(fetch(), file_bytes);
}

TEST_F(RegionCommands, ABadListRefusesARegistrationAndLosesARegion) {
  const abi::Fd file = memfd_with(file_bytes);
  const std::array fds{file.get()};
  for (const abi::ExtentList& list : {
           abi::ExtentList{17},
           list_of({{0, kRegionBytes + 1, 0, Kind::kShared}}),
           list_of({{kRegionBytes, 1, 0, Kind::kLost}}),
           list_of({{8, UINT64_MAX - 3, 0, Kind::kLost}}),
           list_of({{0, 8, UINT64_MAX - 3, Kind::kShared}}),
           list_of({{0, 8, UINT64_MAX - 3, Kind::kCopied}}),
           list_of({{0, 8, 0, Kind::kShared}, {7, 8, 0, Kind::kShared}}),
           list_of({{8, 8, 0, Kind::kShared}, {0, 8, 0, Kind::kShared}}),
           list_of({{0, 8, 0, static_cast<Kind>(3)}}),
           list_of({{0, 8, 0, Kind::kCopied, static_cast<abi::CopyReason>(abi::kCopyReasons)}}),
       }) {
    ASSERT_TRUE(register_with(file, all_shared));
    EXPECT_EQ(ask(control, registration(list), fds), EINVAL);
    EXPECT_EQ(listed_memory(), memory_json(kRegionBytes));
    EXPECT_EQ(ask(control, abi::SetExtents{region.handle, list}, fds), EINVAL);
    EXPECT_EQ(listed_memory(), memory_json(0, json::object(), kRegionBytes));
  }
}

TEST_F(RegionCommands, OnlyTheContextsOwnRegionsHaveExtents) {
  const abi::ExtentList one_lost = list_of({{0, 1, 0, Kind::kLost}});
  ASSERT_TRUE(register_with(memfd_with(file_bytes), all_shared));
  EXPECT_EQ(ask(Device("urnic1"), abi::SetExtents{region.handle, one_lost}), ENOENT);
  // A region that has gone is routine.
  EXPECT_THAT(journal(), testing::Not(HasSubstr("registered memory: an object is gone")));

  const auto window = own(ibv_alloc_mw(remote.pd.get(), IBV_MW_TYPE_1));
  const auto null_region = own(ibv_alloc_null_mr(remote.pd.get()));
  for (const abi::Handle handle : {remote.pd->handle, window->handle, null_region->handle}) {
    EXPECT_EQ(ask(control, abi::SetExtents{handle, one_lost}), EINVAL);
  }
  EXPECT_THAT(journal(), HasSubstr("registered memory: only a region"));
  EXPECT_EQ(fetch(), file_bytes);
}

TEST_F(RegionCommands, ExtentsCanBeSetAfterAFatalError) {
  register_with({}, {});
  ask_json({{"command", "fault.fatal"}, {"device", "urnic1"}});
  ASSERT_EQ(ask(control, abi::AllocPd{}), EIO);
  EXPECT_TRUE(set_with(memfd_with(file_bytes), all_shared));
  EXPECT_EQ(listed_memory(), memory_json(kRegionBytes));
}

using RegionCommandsInCopyMode = RegionCommands;

TEST_F(RegionCommandsInCopyMode, TheDaemonMapsNothing) {
  const abi::Fd file = memfd_with(file_bytes);
  EXPECT_FALSE(register_with(file, all_shared));
  EXPECT_FALSE(set_with(file, all_shared));
  EXPECT_EQ(listed_memory(), memory_json(0, {{"copy_mode", kRegionBytes}}));
  EXPECT_EQ(fetch(), own_bytes);
}

}  // namespace
}  // namespace urnic::verbs
