// Importing a context, and its domains, regions and device memory, in this process and in others.

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <optional>
#include <sstream>

#include "verbs/child_process.h"
#include "verbs/explanations.h"
#include "verbs/pages.h"

namespace urnic::verbs {
namespace {

constexpr uint32_t kImportedBytes = 20000;
constexpr unsigned kZeroBasedAccess = kFullAccess | IBV_ACCESS_ZERO_BASED;

struct Unimport {
  void operator()(ibv_mr* mr) const { ibv_unimport_mr(mr); }
  void operator()(ibv_dm* dm) const { ibv_unimport_dm(dm); }
};

template <typename Object>
std::unique_ptr<Object, Unimport> imported(Object* object) {
  return std::unique_ptr<Object, Unimport>(own(object).release());
}

/// A device whose context and domain are imported. It takes over the descriptor.
struct Importer : Device {
  Importer(int cmd_fd, uint32_t pd_handle) : Device(device_name(0)) {
    pd.reset();
    context = own(ibv_import_device(cmd_fd));
    pd = own(ibv_import_pd(context.get(), pd_handle));
  }
  explicit Importer(const Device& exporter)
      : Importer(::dup(exporter.context->cmd_fd), exporter.pd->handle) {}
  Importer(const Importer&) = delete;
  Importer& operator=(const Importer&) = delete;
  ~Importer() {
    if (pd) ibv_unimport_pd(pd.release());
  }
};

/// What an importer must be told.
struct Exported {
  uint32_t pd;
  uint32_t region;
  uint64_t address;
};

/// Through QPs of its own, the importer sends from the region, which holds random_bytes(), and
/// then has a peer overwrite it with the bytes of seed 2.
void use_imported_region(int cmd_fd, const Exported& exported) {
  const Device peer(device_name(0));
  const Importer importer(cmd_fd, exported.pd);
  const auto mr = imported(ibv_import_mr(importer.pd.get(), exported.region));
  const Buffer copy = peer.buffer(Bytes(kImportedBytes));
  EXPECT_EQ(
      Connection(importer, peer).run(write({exported.address, kImportedBytes, mr->lkey}).at(copy)),
      IBV_WC_SUCCESS);
  EXPECT_EQ(copy.bytes, random_bytes(kImportedBytes));
  const Buffer next = peer.buffer(random_bytes(kImportedBytes, 2));
  EXPECT_EQ(Connection(peer, importer).run(write(next.sge()).at(exported.address, mr->rkey)),
            IBV_WC_SUCCESS);
}

int status_of_process(pid_t child) {
  int status = -1;
  ::waitpid(child, &status, 0);
  return status;
}

/// Carries a command descriptor from one process to another.
class Courier {
 public:
  Courier() { must(::socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0, ends_.data())); }
  Courier(const Courier&) = delete;
  Courier& operator=(const Courier&) = delete;
  ~Courier() { std::ranges::for_each(ends_, ::close); }

  void send(int cmd_fd, Exported exported) {
    msghdr message = message_for(exported);
    *CMSG_FIRSTHDR(&message) = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(CMSG_DATA(CMSG_FIRSTHDR(&message)), &cmd_fd, sizeof(int));
    if (::sendmsg(ends_[0], &message, 0) < 0) must(errno);
  }
  int receive(Exported& exported) {
    msghdr message = message_for(exported);
    if (!is_readable(ends_[1]) || ::recvmsg(ends_[1], &message, 0) < 0) must(ETIMEDOUT);
    int cmd_fd = -1;
    std::memcpy(&cmd_fd, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof(int));
    return cmd_fd;
  }

 private:
  msghdr message_for(Exported& exported) {
    data_ = {&exported, sizeof(exported)};
    return {.msg_iov = &data_,
            .msg_iovlen = 1,
            .msg_control = control_.data(),
            .msg_controllen = control_.size()};
  }

  std::array<int, 2> ends_{};
  iovec data_{};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control_{};
};

Owned<ibv_dm> device_memory(const Device& device, size_t length) {
  ibv_alloc_dm_attr attributes{.length = length};
  return own(ibv_alloc_dm(device.context.get(), &attributes));
}

struct Import : TwoDevices {
  [[nodiscard]] Exported exported() const {
    return {remote.pd->handle, shared.mr->handle, shared.address()};
  }
  void expect_overwritten() const { EXPECT_EQ(shared.bytes, random_bytes(kImportedBytes, 2)); }

  Buffer shared = remote.buffer(random_bytes(kImportedBytes));
};

TEST_F(Import, TheObjectsAreDescribedAsTheManualSays) {
  const int cmd_fd = ::dup(remote.context->cmd_fd);
  {
    const Importer importer(cmd_fd, remote.pd->handle);
    EXPECT_EQ(importer.context->device, remote.context->device);
    EXPECT_EQ(importer.context->cmd_fd, cmd_fd);
    EXPECT_EQ(importer.pd->handle, remote.pd->handle);
    const auto mr = imported(ibv_import_mr(importer.pd.get(), shared.mr->handle));
    EXPECT_EQ(mr->addr, nullptr);
    EXPECT_EQ(std::tie(mr->length, mr->handle, mr->lkey, mr->rkey),
              std::tie(shared.mr->length, shared.mr->handle, shared.mr->lkey, shared.mr->rkey));
    EXPECT_EQ(ibv_rereg_mr(mr.get(), IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0, 0),
              IBV_REREG_MR_ERR_INPUT);
  }
  EXPECT_EQ(::fcntl(cmd_fd, F_GETFD), -1) << "closing the device closes the descriptor";
}

TEST_F(Import, InTheSameProcess) {
  use_imported_region(::dup(remote.context->cmd_fd), exported());
  expect_overwritten();
}

TEST_F(Import, InAForkedChild) {
  const auto body = [&] { use_imported_region(::dup(remote.context->cmd_fd), exported()); };
  EXPECT_EQ(status_of_process(start_process(body)), 0);
  expect_overwritten();
}

TEST_F(Import, AfterExec) {
  if (const char* given = std::getenv("URNIC_TEST_EXPORTED")) {
    int cmd_fd = -1;
    Exported told{};
    std::istringstream(given) >> cmd_fd >> told.pd >> told.region >> told.address;
    return use_imported_region(cmd_fd, told);
  }
  const pid_t child = start_process([&] {
    std::ostringstream told;
    told << ::dup(remote.context->cmd_fd) << ' ' << exported().pd << ' ' << exported().region << ' '
         << exported().address;
    ::setenv("URNIC_TEST_EXPORTED", told.str().c_str(), 1);
    ::dup2(STDERR_FILENO, STDOUT_FILENO);
    ::execl("/proc/self/exe", "importer", "--gtest_filter=Import.AfterExec", "--gtest_brief=1",
            nullptr);
    must(errno);
  });
  EXPECT_EQ(status_of_process(child), 0);
  expect_overwritten();
}

TEST_F(Import, OverASocketAndOnFromAnImporter) {
  Courier courier;
  const pid_t child = start_process([&] {
    Exported told{};
    const int cmd_fd = courier.receive(told);
    use_imported_region(cmd_fd, told);
  });
  const Importer middle(remote);
  courier.send(middle.context->cmd_fd, exported());
  EXPECT_EQ(status_of_process(child), 0);
  expect_overwritten();
}

TEST_F(Import, EachRegionOfADomainIsInItsOwnProcess) {
  // After the fork, both processes have different bytes at the same address.
  Courier courier;
  const pid_t child = start_process([&] {
    const Importer importer(remote);
    std::ranges::copy(random_bytes(kImportedBytes, 3), shared.bytes.begin());
    const auto mr = importer.region(shared.bytes.data(), kImportedBytes);
    courier.send(importer.context->cmd_fd, {.region = mr->handle});
    ::pause();
  });
  Exported told{};
  ::close(courier.receive(told));
  const auto childs = imported(ibv_import_mr(remote.pd.get(), told.region));
  const Buffer copy = local.buffer(Bytes(kImportedBytes));
  const Connection connection(local, remote);
  EXPECT_EQ(connection.run(read(copy.sge()).at(shared.address(), childs->rkey)), IBV_WC_SUCCESS);
  EXPECT_EQ(copy.bytes, random_bytes(kImportedBytes, 3));
  EXPECT_EQ(connection.run(read(copy.sge()).at(shared)), IBV_WC_SUCCESS);
  EXPECT_EQ(copy.bytes, random_bytes(kImportedBytes));

  // The child's region outlasts it, and must be deregistered before the domain can go.
  ::kill(child, SIGKILL);
  status_of_process(child);
  EXPECT_EQ(refusal(ibv_import_mr(remote.pd.get(), told.region)), 0);
}

TEST_F(Import, AnyContextCanDestroyAnObjectThatNoneUses) {
  Importer importer(remote);
  auto mr = own(ibv_import_mr(importer.pd.get(), shared.mr->handle));
  const uint32_t handle = mr->handle;
  const uint32_t key = mr->rkey;
  EXPECT_EQ(ibv_dealloc_pd(importer.pd.get()), EBUSY);
  mr.reset();
  ibv_unimport_mr(shared.mr.release());
  EXPECT_EQ(refusal(ibv_import_mr(remote.pd.get(), handle)), ENOENT);
  const Buffer copy = local.buffer(Bytes(8));
  EXPECT_EQ(
      Connection(local, remote).run(read(copy.sge()).at(address_of(shared.bytes.data()), key)),
      IBV_WC_REM_ACCESS_ERR);
  {
    const auto cq = importer.cq();
    const auto qp = importer.qp(IBV_QPT_RC, cq.get());
    EXPECT_EQ(ibv_dealloc_pd(remote.pd.get()), EBUSY);
  }
  importer.pd.reset();
  EXPECT_EQ(refusal(ibv_import_pd(remote.context.get(), remote.pd->handle)), ENOENT);
  ibv_unimport_pd(remote.pd.release());
}

TEST_F(Import, ARegionThatItsMakerUnimportsStaysUsable) {
  const Exported told = exported();
  ibv_unimport_mr(shared.mr.release());
  use_imported_region(::dup(remote.context->cmd_fd), told);
  expect_overwritten();
  own(ibv_import_mr(remote.pd.get(), told.region));
}

TEST_F(Import, AClosedContextsRegionNeverReachesWhatComesNext) {
  const Pages pages;
  std::optional<Device> exporter(device_name(1));
  ibv_mr* region = exporter->region(pages.data(), Pages::kUsualSize).release();
  const Importer importer(*exporter);
  const auto mr = own(ibv_import_mr(importer.pd.get(), region->handle));
  ibv_unimport_mr(region);
  ibv_unimport_pd(exporter->pd.release());
  exporter.reset();

  pages.discard();
  pages.protect(PROT_READ | PROT_WRITE);
  const Buffer source = local.buffer(random_bytes(Pages::kUsualSize));
  EXPECT_NE(
      Connection(local, importer).run(write(source.sge()).at(address_of(pages.data()), mr->rkey)),
      IBV_WC_SUCCESS);
  EXPECT_EQ(pages.bytes(), Bytes(Pages::kUsualSize));
  EXPECT_THAT(urnic("events"), testing::HasSubstr("that registered them has been closed"));
}

TEST_F(Import, ARegionOfASharedFileOutlivesItsMaker) {
  const int file = ::memfd_create("shared", 0);
  must(::ftruncate(file, Pages::kUsualSize));
  const Pages pages(Pages::kUsualSize, file);
  std::ranges::copy(random_bytes(kImportedBytes), pages.data() + 100);
  Courier courier;
  const pid_t child = start_process([&] {
    const Importer maker(remote);
    ibv_mr* by_address = maker.region(pages.data() + 100, kImportedBytes).release();
    ibv_mr* by_descriptor = own(ibv_reg_dmabuf_mr(maker.pd.get(), 100, kImportedBytes, 100, file,
                                                  IBV_ACCESS_LOCAL_WRITE | kRemoteAccess))
                                .release();
    for (ibv_mr* mr : {by_address, by_descriptor}) {
      courier.send(maker.context->cmd_fd, {.region = mr->handle});
      ibv_unimport_mr(mr);
    }
  });
  ASSERT_EQ(status_of_process(child), 0);
  ::close(file);
  // In copy mode, the daemon reached the first through the address space that has gone.
  for (const auto& [address, lasts] :
       {std::pair{address_of(pages.data() + 100), in_mapped_mode()}, {100, true}}) {
    Exported told{};
    ::close(courier.receive(told));
    const auto mr = own(ibv_import_mr(remote.pd.get(), told.region));
    const Buffer copy = local.buffer(Bytes(kImportedBytes));
    EXPECT_EQ(Connection(local, remote).run(read(copy.sge()).at(address, mr->rkey)),
              lasts ? IBV_WC_SUCCESS : IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(copy.bytes, lasts ? random_bytes(kImportedBytes) : Bytes(kImportedBytes));
  }
}

TEST_F(Import, DeviceMemoryIsSharedAndOutlivesItsMaker) {
  Courier courier;
  const pid_t child = start_process([&] {
    Device maker(device_name(1));
    ibv_dm* dm = device_memory(maker, kImportedBytes).release();
    must(ibv_memcpy_to_dm(dm, 0, random_bytes(kImportedBytes).data(), kImportedBytes));
    const ibv_mr* mr =
        own(ibv_reg_dm_mr(maker.pd.get(), dm, 0, kImportedBytes, kZeroBasedAccess)).release();
    courier.send(maker.context->cmd_fd, {maker.pd.release()->handle, mr->handle, dm->handle});
  });
  ASSERT_EQ(status_of_process(child), 0);
  Exported told{};
  const int cmd_fd = courier.receive(told);
  use_imported_region(::dup(cmd_fd), {told.pd, told.region, 0});

  const Importer importer(cmd_fd, told.pd);
  const auto dm = own(ibv_import_dm(importer.context.get(), told.address));
  Bytes copy(kImportedBytes);
  must(ibv_memcpy_from_dm(copy.data(), dm.get(), 0, copy.size()));
  EXPECT_EQ(copy, random_bytes(kImportedBytes, 2));
  EXPECT_EQ(ibv_memcpy_from_dm(copy.data(), dm.get(), 4, copy.size()), EFAULT);
  EXPECT_EQ(ibv_free_dm(dm.get()), EBUSY);
  own(ibv_import_mr(importer.pd.get(), told.region));
}

TEST_F(Import, ObjectsLastUntilTheLastContextAndDescriptorAreClosed) {
  ibv_alloc_dm_attr all_of_it{.length = local.limits().max_dm_size};
  const auto allocate = [&] { return refusal(ibv_alloc_dm(local.context.get(), &all_of_it)); };
  const auto leave_memory_behind = [&] {
    const Device maker(device_name(0));
    ibv_unimport_dm(device_memory(maker, 64).release());
    return ::dup(maker.context->cmd_fd);
  };

  auto context = own(ibv_import_device(leave_memory_behind()));
  EXPECT_EQ(allocate(), ENOMEM);
  context.reset();
  EXPECT_TRUE(eventually([&] { return allocate() == 0; }));

  const int cmd_fd = leave_memory_behind();
  EXPECT_EQ(allocate(), ENOMEM);
  ::close(cmd_fd);
  EXPECT_TRUE(eventually([&] { return allocate() == 0; }));
}

TEST_F(Import, AClosedImporterLeavesNoQueuesBehind) {
  const pid_t child = start_process([&] {
    const Importer importer(local);
    const Connection connection(importer, importer);
    ::raise(SIGKILL);
  });
  ASSERT_EQ(status_of_process(child), SIGKILL);
  EXPECT_TRUE(eventually([&] { return ibv_dealloc_pd(local.pd.get()) == 0; }));
  std::ignore = local.pd.release();
}

TEST_F(Import, OnlyACommandDescriptorAndTheRightHandlesWillDo) {
  std::array<int, 2> sockets{};
  must(::socketpair(AF_UNIX, SOCK_STREAM, 0, sockets.data()));
  for (const int fd : {-1, sockets[0], sockets[1], remote.context->async_fd}) {
    EXPECT_EQ(refusal(ibv_import_device(fd)), EINVAL) << fd;
  }
  for (const int fd : sockets) EXPECT_EQ(::close(fd), 0) << "a failure leaves it open";

  const Importer importer(remote);
  const Device stranger(device_name(1));
  const auto window = own(ibv_alloc_mw(importer.pd.get(), IBV_MW_TYPE_1));
  EXPECT_EQ(refusal(ibv_import_pd(importer.context.get(), stranger.pd->handle)), ENOENT);
  EXPECT_EQ(refusal(ibv_import_pd(importer.context.get(), shared.mr->handle)), EINVAL);
  EXPECT_EQ(refusal(ibv_import_dm(importer.context.get(), shared.mr->handle)), EINVAL);
  EXPECT_EQ(refusal(ibv_import_mr(importer.pd.get(), remote.pd->handle)), EINVAL);
  EXPECT_EQ(refusal(ibv_import_mr(importer.pd.get(), window->handle)), EINVAL);
  EXPECT_EQ(refusal(ibv_import_mr(stranger.pd.get(), shared.mr->handle)), ENOENT);
}

}  // namespace
}  // namespace urnic::verbs
