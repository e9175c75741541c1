// A key reaches the pages that were registered and no others, whatever the program does to their
// addresses. Each test runs on whole pages, on partial ones, and beside a running thread, since
// urnic reaches those in different ways.

#include <dlfcn.h>
#include <malloc.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <functional>

#include "verbs/pages.h"

namespace urnic::verbs {
namespace {

enum class Registered { kWholePages, kPartialPages, kBesideAThread };

struct Pinned : TwoDevices, testing::WithParamInterface<Registered> {
  static constexpr size_t kSize = Pages::kUsualSize;
  static constexpr int kReadWrite = PROT_READ | PROT_WRITE;
  static constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS;

  Pinned() {
    if (GetParam() != Registered::kBesideAThread) return;
    runner = std::jthread([](const std::stop_token& stop) {
      while (!stop.stop_requested()) ::sched_yield();
    });
  }

  /// Fills the memory with `old_bytes`, and registers it.
  Owned<ibv_mr> pin(void* memory) const {
    std::memcpy(memory, old_bytes.data(), kSize);
    return remote.region(static_cast<uint8_t*>(memory) + margin, kSize - 2 * margin);
  }
  [[nodiscard]] Bytes inner(const void* memory) const {
    const auto* start = static_cast<const uint8_t*>(memory);
    return {start + margin, start + kSize - margin};
  }
  [[nodiscard]] Bytes fetch(const Owned<ibv_mr>& mr) const {
    EXPECT_EQ(connection.run(read(sink.sge(0, mr->length)).at(address_of(mr->addr), mr->rkey)),
              IBV_WC_SUCCESS);
    return sink.slice(0, mr->length);
  }
  void fill(const Owned<ibv_mr>& mr) const {
    EXPECT_EQ(
        connection.run(write(source.sge(margin, mr->length)).at(address_of(mr->addr), mr->rkey)),
        IBV_WC_SUCCESS);
  }
  /// The key reaches the old pages, and `successor`, if there is one, stays the program's own.
  void expect_parted(const Owned<ibv_mr>& mr, void* successor = nullptr) const {
    if (successor != nullptr) std::memset(successor, 'N', kSize);
    EXPECT_EQ(fetch(mr), inner(old_bytes.data()));
    fill(mr);
    EXPECT_EQ(fetch(mr), inner(source.bytes.data()));
    if (successor != nullptr) {
      EXPECT_EQ(inner(successor), Bytes(mr->length, 'N'));
    }
  }
  /// The key and the program see each other's stores at `memory`.
  void expect_joined(const Owned<ibv_mr>& mr, void* memory) const {
    std::memset(memory, 'P', kSize);
    EXPECT_EQ(fetch(mr), Bytes(mr->length, 'P'));
    fill(mr);
    EXPECT_EQ(inner(memory), inner(source.bytes.data()));
  }
  static void* map_at(void* address, int flags = MAP_FIXED_NOREPLACE) {
    void* mapped = ::mmap(address, kSize, kReadWrite, kAnonymous | flags, -1, 0);
    if (mapped != address) must(errno);
    return mapped;
  }
  static Bytes zeros() { return Bytes(kSize); }

  size_t margin = GetParam() == Registered::kPartialPages ? 100 : 0;
  Connection connection{local, remote};
  Buffer source = local.buffer(random_bytes(kSize));
  Buffer sink = local.buffer(Bytes(kSize));
  Bytes old_bytes = random_bytes(kSize, 2);
  Pages pages;
  std::jthread runner;
};

std::string name_of_registration(const testing::TestParamInfo<Registered>& info) {
  return std::array{"WholePages", "PartialPages", "BesideAThread"}.at(info.index);
}

INSTANTIATE_TEST_SUITE_P(, Pinned,
                         testing::Values(Registered::kWholePages, Registered::kPartialPages,
                                         Registered::kBesideAThread),
                         name_of_registration);

TEST_P(Pinned, Munmap) {
  const auto mr = pin(pages.data());
  ASSERT_EQ(::munmap(pages.data(), kSize), 0);
  expect_parted(mr, map_at(pages.data()));
}

TEST_P(Pinned, MunmapByNumber) {
  const auto mr = pin(pages.data());
  ASSERT_EQ(::syscall(SYS_munmap, pages.data(), kSize), 0);
  expect_parted(mr, map_at(pages.data()));
}

// As Python's ctypes finds it.
TEST_P(Pinned, MunmapLookedUpInTheCLibrary) {
  const auto mr = pin(pages.data());
  void* function = ::dlsym(::dlopen("libc.so.6", RTLD_NOW | RTLD_NOLOAD), "munmap");
  ASSERT_EQ(reinterpret_cast<decltype(&::munmap)>(function)(pages.data(), kSize), 0);
  expect_parted(mr, map_at(pages.data()));
}

TEST_P(Pinned, MapFixed) {
  const auto mr = pin(pages.data());
  expect_parted(mr, map_at(pages.data(), MAP_FIXED));
}

TEST_P(Pinned, ANewKeyReachesTheNewPages) {
  auto stale = pin(pages.data());
  const auto fresh = pin(map_at(pages.data(), MAP_FIXED));
  expect_parted(stale, pages.data());
  stale.reset();
  expect_joined(fresh, pages.data());
}

TEST_P(Pinned, TwoKeysKeepTheSameOldPages) {
  const auto first = pin(pages.data());
  const auto second = pin(pages.data());
  pages.discard();
  fill(first);
  EXPECT_EQ(fetch(second), inner(source.bytes.data()));
}

TEST_P(Pinned, OldPagesServeSendsAndReceives) {
  const auto mr = pin(pages.data());
  map_at(pages.data(), MAP_FIXED);
  post_receive(connection.responder.get(), {sge_of(mr)});
  ASSERT_EQ(connection.run(send({source.sge(0, 16)})), IBV_WC_SUCCESS);
  next_success(connection.responder_cq.get());
  post_receive(connection.requester.get(), {sink.sge()});
  must(send({{address_of(mr->addr), 16, mr->lkey}}).post(connection.responder.get()));
  next_success(connection.requester_cq.get());
  EXPECT_EQ(sink.slice(0, 16), source.slice(0, 16));
  EXPECT_EQ(pages.bytes(), zeros());
}

TEST_P(Pinned, PartOfARegion) {
  const auto mr = pin(pages.data());
  const size_t page = ::getpagesize();
  // The protection divides the pages that go into two mappings.
  ASSERT_EQ(::mprotect(pages.data(), page, PROT_READ), 0);
  ASSERT_EQ(::mmap(pages.data(), 3 * page, kReadWrite, kAnonymous | MAP_FIXED, -1, 0),
            pages.data());
  EXPECT_EQ(fetch(mr), inner(old_bytes.data()));
  fill(mr);
  Bytes expected = source.bytes;
  std::fill_n(expected.begin(), 3 * page, 0);
  EXPECT_EQ(inner(pages.data()), inner(expected.data()));
}

TEST_P(Pinned, ACallThatFailsChangesNothing) {
  const auto mr = pin(pages.data());
  EXPECT_EQ(::mmap(pages.data(), kSize, kReadWrite, MAP_PRIVATE | MAP_FIXED, -1, 0), MAP_FAILED);
  EXPECT_EQ(errno, EBADF);
  EXPECT_EQ(::munmap(pages.data() + 1, kSize), -1);
  const auto on_stack = pin(::alloca(kSize));
  EXPECT_EQ(::munmap(pages.data(), -kSize), -1);
  EXPECT_EQ(::madvise(pages.data(), kSize, MADV_REMOVE), -1);
  ASSERT_EQ(::mlock(pages.data(), kSize), 0);
  EXPECT_EQ(::madvise(pages.data(), kSize, MADV_DONTNEED), -1);
  EXPECT_EQ(pages.bytes(), old_bytes);
  expect_joined(mr, pages.data());
}

TEST_P(Pinned, DontNeed) {
  const auto mr = pin(pages.data());
  ASSERT_EQ(::madvise(pages.data(), kSize, MADV_DONTNEED), 0);
  EXPECT_EQ(pages.bytes(), zeros());
  expect_parted(mr, pages.data());
}

TEST_P(Pinned, DontNeedDropsPagesUpToALockedOne) {
  const auto mr = pin(pages.data());
  ASSERT_EQ(::mlock(pages.data() + kSize / 2, kSize / 2), 0);
  EXPECT_EQ(::madvise(pages.data(), kSize, MADV_DONTNEED), -1);
  EXPECT_EQ(fetch(mr), inner(old_bytes.data()));
  fill(mr);
  Bytes expected = source.bytes;
  std::fill_n(expected.begin(), kSize / 2, 0);
  EXPECT_EQ(inner(pages.data()), inner(expected.data()));
}

// Linux takes this advice here from 6.13 on.
TEST_P(Pinned, DontNeedThroughAPidfd) {
  const auto mr = pin(pages.data());
  const auto self = static_cast<int>(::syscall(SYS_pidfd_open, ::getpid(), 0));
  const iovec range{pages.data(), kSize};
  if (::process_madvise(self, &range, 1, MADV_DONTNEED, 0) == kSize) {
    EXPECT_EQ(pages.bytes(), zeros());
    expect_parted(mr, pages.data());
  } else {
    expect_joined(mr, pages.data());
  }
  ::close(self);
}

TEST_P(Pinned, LazyFreeingLeavesThePages) {
  const auto mr = pin(pages.data());
  ASSERT_EQ(::madvise(pages.data(), kSize, MADV_FREE), 0);
  ::madvise(pages.data(), kSize, MADV_PAGEOUT);
  EXPECT_EQ(fetch(mr), inner(old_bytes.data()));
  expect_joined(mr, pages.data());
}

TEST_P(Pinned, ProtectionIsIgnored) {
  const auto mr = pin(pages.data());
  pages.protect(PROT_NONE);
  expect_parted(mr);
  pages.protect(kReadWrite);
  expect_joined(mr, pages.data());
}

TEST_P(Pinned, AKeyFollowsRemappedPages) {
  const Pages elsewhere(2 * kSize);
  auto mr = pin(pages.data());
  ASSERT_EQ(
      ::mremap(pages.data(), kSize, 2 * kSize, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere.data()),
      elsewhere.data());
  Bytes expected = old_bytes;
  expected.resize(2 * kSize);
  EXPECT_EQ(elsewhere.bytes(), expected);
  map_at(pages.data());
  expect_joined(mr, elsewhere.data());
  EXPECT_EQ(pages.bytes(), zeros());

  // It is still one mapping to the program.
  mr.reset();
  expected = elsewhere.bytes();
  const Pages further(3 * kSize);
  ASSERT_EQ(::mremap(elsewhere.data(), 2 * kSize, 3 * kSize, MREMAP_MAYMOVE | MREMAP_FIXED,
                     further.data()),
            further.data());
  expected.resize(3 * kSize);
  EXPECT_EQ(further.bytes(), expected);
}

TEST_P(Pinned, GrowingInPlaceGivesZeros) {
  const Pages room(2 * kSize);
  std::memset(room.data(), 1, 2 * kSize);
  const auto whole = remote.region(room.data(), 2 * kSize);
  const auto mr = pin(room.data());
  ASSERT_EQ(::mremap(room.data(), 2 * kSize, kSize, 0), room.data());
  ASSERT_EQ(::mremap(room.data(), kSize, 2 * kSize, 0), room.data());
  EXPECT_EQ(Bytes(room.data() + kSize, room.data() + 2 * kSize), zeros());
  ASSERT_EQ(connection.run(read(sink.sge()).at(address_of(room.data() + kSize), whole->rkey)),
            IBV_WC_SUCCESS);
  EXPECT_EQ(sink.bytes, Bytes(kSize, 1));
  expect_joined(mr, room.data());
}

TEST_P(Pinned, RemappingOverThePages) {
  const Pages other;
  const auto mr = pin(pages.data());
  ASSERT_EQ(::mremap(other.data(), kSize, kSize, MREMAP_MAYMOVE | MREMAP_FIXED, pages.data()),
            pages.data());
  map_at(other.data());
  expect_parted(mr, pages.data());
}

TEST_P(Pinned, SharedMappings) {
  const int file = ::memfd_create("shared", 0);
  ASSERT_EQ(::ftruncate(file, kSize), 0);
  const Pages first(kSize, file);
  const Pages second(kSize, file);
  const auto mr = pin(first.data());
  ::close(file);
  ASSERT_EQ(::madvise(first.data(), kSize, MADV_DONTNEED), 0);
  expect_joined(mr, first.data());
  first.protect(PROT_READ);
  expect_joined(mr, second.data());
  map_at(first.data(), MAP_FIXED);
  expect_joined(mr, second.data());
  EXPECT_EQ(first.bytes(), zeros());
}

TEST_P(Pinned, RemovingSharedPages) {
  const auto mr =
      pin(::mmap(pages.data(), kSize, kReadWrite, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0));
  ASSERT_EQ(::madvise(pages.data(), kSize, MADV_REMOVE), 0);
  EXPECT_EQ(pages.bytes(), zeros());
  expect_parted(mr, pages.data());
}

TEST_P(Pinned, SystemVSegments) {
  const auto replaced = pin(pages.data());
  const int segment = ::shmget(IPC_PRIVATE, kSize, 0600);
  ASSERT_EQ(::shmat(segment, pages.data(), SHM_REMAP), pages.data());
  ::shmctl(segment, IPC_RMID, nullptr);
  expect_parted(replaced, pages.data());
  const auto detached = pin(pages.data());
  ASSERT_EQ(::shmdt(pages.data()), 0);
  expect_parted(detached, map_at(pages.data()));
}

TEST_P(Pinned, AShrinkingHeap) {
  const auto grown = static_cast<intptr_t>(kSize + ::getpagesize());
  const auto start = address_of(::sbrk(grown));
  auto* memory = reinterpret_cast<void*>(start + -start % ::getpagesize());
  const auto mr = pin(memory);
  ASSERT_EQ(address_of(::sbrk(0)), start + grown) << "the allocator has grown the heap";
  ::sbrk(-grown);
  ASSERT_EQ(address_of(::sbrk(grown)), start);
  expect_parted(mr, memory);
}

/// Above any threshold, so that it is a mapping of its own.
constexpr size_t kMappedChunkBytes = 40 << 20;

uint8_t* first_page_in(void* chunk) {
  return static_cast<uint8_t*>(chunk) + -address_of(chunk) % ::getpagesize();
}

TEST_P(Pinned, Free) {
  void* chunk = std::malloc(kMappedChunkBytes);
  uint8_t* memory = first_page_in(chunk);
  const auto mr = pin(memory);
  std::free(chunk);
  expect_parted(mr, map_at(memory));
  ::munmap(memory, kSize);
}

TEST_P(Pinned, Realloc) {
  void* chunk = std::malloc(kMappedChunkBytes);
  const size_t offset = first_page_in(chunk) - static_cast<uint8_t*>(chunk);
  const auto mr = pin(first_page_in(chunk));
  auto* grown = static_cast<uint8_t*>(std::realloc(chunk, 8 * kMappedChunkBytes));
  EXPECT_EQ(inner(grown + offset), inner(old_bytes.data()));
  expect_joined(mr, grown + offset);
  std::free(grown);
}

// A registration cache relies on the first half.
TEST_P(Pinned, AFreedChunkStaysUntilTheHeapIsTrimmed) {
  // Each is too small for a mapping of its own, and the others keep one from the heap's end.
  std::array<std::unique_ptr<uint8_t[]>, 32> chunks;
  for (auto& chunk : chunks) chunk = std::make_unique<uint8_t[]>(kSize + 8 * ::getpagesize());
  std::ranges::sort(chunks);
  uint8_t* memory = first_page_in(chunks[16].get()) + 4 * ::getpagesize();
  const auto mr = pin(memory);
  chunks[16].reset();
  fill(mr);
  EXPECT_EQ(std::memcmp(memory + margin, &source.bytes[margin], mr->length), 0);
  ::malloc_trim(0);
  fill(mr);
  EXPECT_EQ(std::count(memory, memory + kSize, 0), kSize);
  EXPECT_EQ(fetch(mr), inner(source.bytes.data()));
}

TEST_P(Pinned, AThreadsStack) {
  Owned<ibv_mr> mr;
  uint8_t* memory = nullptr;
  std::thread([&] {
    // The C library drops all but the top of a stack when its thread ends.
    memory = first_page_in(::alloca(3 * kSize));
    mr = pin(memory);
  }).join();
  expect_parted(mr, memory);
}

TEST_P(Pinned, AnUnloadedLibrary) {
  void* library = ::dlopen("$ORIGIN/libbuffer_library.so", RTLD_NOW);
  ASSERT_NE(library, nullptr) << ::dlerror();
  void* memory = ::dlsym(library, "library_buffer");
  const auto mr = pin(memory);
  ASSERT_EQ(::dlclose(library), 0);
  expect_parted(mr, map_at(memory));
  ::munmap(memory, kSize);
}

TEST_P(Pinned, NoWriteInFlightReachesTheNewPages) {
  for (int round = 0; round < 10; ++round) {
    const auto mr = pin(pages.data());
    for (int i = 0; i < 32; ++i) {
      must(write(source.sge(margin, mr->length))
               .at(address_of(mr->addr), mr->rkey)
               .post(connection.requester.get()));
    }
    next_success(connection.requester_cq.get());
    map_at(pages.data(), MAP_FIXED);
    for (int i = 1; i < 32; ++i) next_success(connection.requester_cq.get());
    ASSERT_EQ(pages.bytes(), zeros());
    ASSERT_EQ(fetch(mr), inner(source.bytes.data()));
  }
}

TEST_P(Pinned, EveryKindOfForkLeavesThePagesWithTheParent) {
  const auto mr = pin(pages.data());
  std::array<int, 2> go{};
  std::function child = [&] {
    char unused = 0;
    ::close(go[1]);
    const bool is_kept =
        ::read(go[0], &unused, 1) == 0 && std::memcmp(pages.data(), old_bytes.data(), kSize) == 0;
    std::memset(pages.data(), 7, kSize);
    ::_exit(is_kept ? 0 : 1);
  };
  const Pages stack;
  const auto stack_region = pin(stack.data());
  const std::array<std::function<long()>, 4> forks{
      ::fork, ::_Fork, [] { return ::syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0); },
      [&] {
        const auto run = [](void* function) {
          return (*static_cast<decltype(child)*>(function))(), 1;
        };
        return ::clone(run, stack.data() + kSize, SIGCHLD, &child);
      }};
  for (const auto& fork : forks) {
    std::memcpy(pages.data(), old_bytes.data(), kSize);
    ASSERT_EQ(::pipe(go.data()), 0);
    const auto pid = static_cast<pid_t>(fork());
    if (pid == 0) child();
    expect_joined(mr, pages.data());
    for (const int end : go) ::close(end);
    int status = -1;
    ASSERT_EQ(::waitpid(pid, &status, 0), pid);
    EXPECT_EQ(status, 0);
    EXPECT_EQ(fetch(mr), inner(source.bytes.data()));
  }
}

}  // namespace
}  // namespace urnic::verbs
