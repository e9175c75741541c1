#include "provider/bare/kernel_access.h"

#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/io_uring.h>
#include <linux/userfaultfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "child.h"
#include "provider/bare/bare_call.h"

namespace urnic::provider {
namespace {

TEST(KernelAccess, OrdinaryFilesGiveNone) {
  run_in_child([] {
    for (const char* path : {"/dev/null", "/dev/zero", "/dev/urandom", "/proc/version"})
      ASSERT_GE(::open(path, O_RDONLY), 0);
    ASSERT_GE(::socket(AF_UNIX, SOCK_STREAM, 0), 0);
    ASSERT_NE(::mmap(nullptr, 4096, PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0), MAP_FAILED);
    EXPECT_FALSE(kernel_may_use_pages());
  });
}

TEST(KernelAccess, AnAioRingGivesItWhileItLasts) {
  EXPECT_FALSE(kernel_may_use_pages());
  aio_context_t ring = 0;
  ASSERT_EQ(bare_call(SYS_io_setup, 8, &ring), 0);
  EXPECT_TRUE(kernel_may_use_pages());
  EXPECT_TRUE(kernel_may_use_pages());
  ASSERT_EQ(bare_call(SYS_io_destroy, ring), 0);
  EXPECT_FALSE(kernel_may_use_pages());
}

// Docker's default seccomp profile refuses io_uring and userfaultfd, and then they give no access.

TEST(KernelAccess, AnIoUringGivesItByItsDescriptorOrItsMapping) {
  run_in_child([] {
    for (int i = 0; i < 100; ++i) ASSERT_GE(::dup(STDERR_FILENO), 0);
    EXPECT_FALSE(kernel_may_use_pages());
    io_uring_params parameters{};
    const int ring = bare_call(SYS_io_uring_setup, 8, &parameters);
    EXPECT_EQ(kernel_may_use_pages(), ring >= 0);
    void* queues = ::mmap(nullptr, 4096, PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
    ::close(ring);
    EXPECT_EQ(kernel_may_use_pages(), ring >= 0);
    ::munmap(queues, 4096);
    EXPECT_FALSE(kernel_may_use_pages());
  });
}

TEST(KernelAccess, AUserfaultfdGivesItEvenOnceItIsClosed) {
  run_in_child([] {
    const int fd = bare_call(SYS_userfaultfd, UFFD_USER_MODE_ONLY);
    EXPECT_EQ(kernel_may_use_pages(), fd >= 0);
    note_userfaultfd();
    ::close(fd);
    EXPECT_TRUE(kernel_may_use_pages());
  });
}

TEST(KernelAccess, IsAssumedIfProcCannotBeRead) {
  run_in_child([] {
    const rlimit no_descriptors{};
    ASSERT_EQ(::setrlimit(RLIMIT_NOFILE, &no_descriptors), 0);
    EXPECT_TRUE(kernel_may_use_pages());
  });
}

}  // namespace
}  // namespace urnic::provider
