// Regions that are registered by descriptor. driver_dmabuf_test.cpp has those of a real dma-buf.

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "verbs/pages.h"

namespace urnic::verbs {
namespace {

constexpr size_t kFileBytes = 1 << 16;
constexpr uint64_t kFileOffset = 0x1123;
constexpr uint64_t kFileIova = 0x5000'0123;
constexpr uint32_t kFileRegionBytes = 30000;
constexpr int kFileAccess = IBV_ACCESS_LOCAL_WRITE | kRemoteAccess;

enum class FileKind : uint8_t { kSealedMemfd, kMemfd, kOnDisk };

struct Dmabuf : TwoDevices, testing::WithParamInterface<FileKind> {
  Dmabuf() {
    if (GetParam() == FileKind::kOnDisk) {
      std::string path = "/var/tmp/urnic-dmabuf-XXXXXX";
      fd = ::mkstemp(path.data());
      ::unlink(path.c_str());
    } else {
      fd = ::memfd_create("urnic-dmabuf-test", MFD_ALLOW_SEALING);
    }
    if (::write(fd, contents.data(), kFileBytes) != kFileBytes) must(errno);
    if (GetParam() == FileKind::kSealedMemfd) must(::fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK));
  }
  Dmabuf(const Dmabuf&) = delete;
  Dmabuf& operator=(const Dmabuf&) = delete;
  ~Dmabuf() override { ::close(fd); }

  [[nodiscard]] ibv_mr* try_region(int file, int access = kFileAccess) const {
    return ibv_reg_dmabuf_mr(remote.pd.get(), kFileOffset, kFileRegionBytes, kFileIova, file,
                             access);
  }
  [[nodiscard]] Bytes contents_of_region() const {
    return {&contents[kFileOffset], &contents[kFileOffset + kFileRegionBytes]};
  }
  static bool is_mapped_here() {
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
      if (line.find("urnic-dmabuf-") != std::string::npos) return true;
    }
    return false;
  }

  Bytes contents = random_bytes(kFileBytes);
  int fd = -1;
  Connection connection{local, remote};
  Buffer copy = local.buffer(Bytes(kFileRegionBytes));
};

const char* name_of_file_kind(const testing::TestParamInfo<FileKind>& test) {
  return std::array{"SealedMemfd", "Memfd", "OnDisk"}.at(test.index);
}

INSTANTIATE_TEST_SUITE_P(, Dmabuf,
                         testing::Values(FileKind::kSealedMemfd, FileKind::kMemfd,
                                         FileKind::kOnDisk),
                         name_of_file_kind);

TEST_P(Dmabuf, TheRegionIsTheFilesBytesAfterTheDescriptorIsClosed) {
  const Pages view(kFileBytes, fd);
  const auto mr = own(try_region(fd));
  ::close(std::exchange(fd, -1));
  EXPECT_EQ(address_of(mr->addr), kFileOffset);
  EXPECT_EQ(mr->length, kFileRegionBytes);
  ASSERT_EQ(connection.run(read(copy.sge()).at(kFileIova, mr->rkey)), IBV_WC_SUCCESS);
  EXPECT_EQ(copy.bytes, contents_of_region());

  const Buffer source = local.buffer(random_bytes(kFileRegionBytes, 2));
  ASSERT_EQ(connection.run(write(source.sge()).at(kFileIova, mr->rkey)), IBV_WC_SUCCESS);
  std::ranges::copy(source.bytes, &contents[kFileOffset]);
  EXPECT_EQ(view.bytes(), contents);

  post_receive(connection.responder.get(), {{kFileIova, 16, mr->lkey}});
  ASSERT_EQ(connection.run(send({source.sge(100, 16)})), IBV_WC_SUCCESS);
  next_success(connection.responder_cq.get());
  std::ranges::copy(source.slice(100, 16), &contents[kFileOffset]);
  EXPECT_EQ(view.bytes(), contents);

  constexpr uint64_t kToWord = 8 - kFileOffset % 8;
  uint64_t word = 0;
  std::memcpy(&word, &contents[kFileOffset + kToWord], sizeof(word));
  Request add(IBV_WR_ATOMIC_FETCH_AND_ADD, {copy.sge(0, 8)});
  add.wr.wr.atomic = {kFileIova + kToWord, 1, 0, mr->rkey};
  ASSERT_EQ(connection.run(add), IBV_WC_SUCCESS);
  ++word;
  std::memcpy(&contents[kFileOffset + kToWord], &word, sizeof(word));
  EXPECT_EQ(connection.run(write(source.sge()).at(kFileIova + 1, mr->rkey)), IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(view.bytes(), contents);
}

TEST_P(Dmabuf, DeregisteringOrClosingTheDeviceLetsGoOfTheFile) {
  own(try_region(fd));
  EXPECT_FALSE(is_mapped_here());
  {
    Device device(device_name(0));
    ibv_unimport_mr(own(ibv_reg_dmabuf_mr(device.pd.get(), 0, kFileBytes, 0, fd, 1)).release());
    ibv_unimport_pd(device.pd.release());
  }
  EXPECT_FALSE(is_mapped_here());
  // The kernel refuses this seal while any process has a writable mapping.
  if (GetParam() != FileKind::kOnDisk) {
    EXPECT_EQ(::fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE), 0);
  }
}

TEST_P(Dmabuf, AReadOnlyDescriptorGivesOnlyReading) {
  const int read_only = ::open(("/proc/self/fd/" + std::to_string(fd)).c_str(), O_RDONLY);
  EXPECT_EQ(refusal(try_region(read_only)), EACCES);
  const auto mr = own(try_region(read_only, IBV_ACCESS_REMOTE_READ));
  ::close(read_only);
  ASSERT_EQ(connection.run(read(copy.sge()).at(kFileIova, mr->rkey)), IBV_WC_SUCCESS);
  EXPECT_EQ(copy.bytes, contents_of_region());
  EXPECT_EQ(ibv_rereg_mr(mr.get(), IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0, kFileAccess),
            IBV_REREG_MR_ERR_INPUT);
  EXPECT_EQ(connection.run(write(copy.sge()).at(kFileIova, mr->rkey)), IBV_WC_REM_ACCESS_ERR);
}

TEST_P(Dmabuf, TruncationFailsOnlyTheWorkOnTheRegion) {
  const auto mr = own(try_region(fd));
  const bool is_truncated = ::ftruncate(fd, 0) == 0;
  EXPECT_EQ(is_truncated, GetParam() != FileKind::kSealedMemfd);
  EXPECT_EQ(connection.run(write(copy.sge()).at(kFileIova, mr->rkey)) != IBV_WC_SUCCESS,
            is_truncated);
  const Buffer other = remote.buffer(Bytes(kFileRegionBytes));
  EXPECT_EQ(Connection(local, remote).run(write(copy.sge()).at(other)), IBV_WC_SUCCESS);
}

TEST_P(Dmabuf, BadArgumentsAreRefusedAsInLinux) {
  const auto attempt = [&](uint64_t offset, size_t length, uint64_t iova, int file, int access) {
    return refusal(ibv_reg_dmabuf_mr(remote.pd.get(), offset, length, iova, file, access));
  };
  // NCCL and UCX find out in these two ways whether the device supports dma-buf.
  EXPECT_EQ(attempt(0, 0, 0, -1, 0), EBADF);
  EXPECT_EQ(attempt(0, 4096, 0, -1, kFileAccess), EBADF);
  EXPECT_EQ(attempt(0, 4096, 0, 999999, 0), EBADF);
  EXPECT_EQ(attempt(0, kFileBytes, 0, fd, kFileAccess | IBV_ACCESS_RELAXED_ORDERING), 0);
  EXPECT_EQ(attempt(1, kFileBytes, 1, fd, 0), EINVAL);
  EXPECT_EQ(attempt(1, SIZE_MAX, 1, fd, 0), EINVAL);
  EXPECT_EQ(attempt(0, 0, 0, fd, 0), EINVAL);
  EXPECT_EQ(attempt(1, 8, 2, fd, 0), EINVAL);
  EXPECT_EQ(attempt(0, 8192, -4096, fd, 0), EINVAL);
  for (const int access :
       {IBV_ACCESS_REMOTE_WRITE, IBV_ACCESS_MW_BIND, IBV_ACCESS_ZERO_BASED, IBV_ACCESS_ON_DEMAND}) {
    EXPECT_EQ(attempt(0, 8, 0, fd, access), EINVAL) << access;
  }
  EXPECT_EQ(attempt(0, 8, 0, remote.context->cmd_fd, 0), EINVAL) << "a socket cannot be mapped";
  EXPECT_FALSE(is_mapped_here());
}

}  // namespace
}  // namespace urnic::verbs
