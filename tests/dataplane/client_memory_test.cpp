// The daemon's copies by address, with this process as the program.
#include "dataplane/memory/client_memory.h"

#include <fcntl.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <climits>
#include <numeric>
#include <vector>

#include "abi/process_commands.h"
#include "dataplane/memory/confinement.h"

namespace urnic::dataplane {
namespace {

using transport::Direction;

struct OwnMemory : testing::Test {
  ~OwnMemory() override { ::munmap(guard, 4 * page); }

  ClientMemory attach(bool passes_file) const {
    *reinterpret_cast<uint64_t*>(guard) = 77;
    return attach_memory({::getpid(), ::geteuid(), ::getegid()},
                         abi::Fd(passes_file ? ::open("/proc/self/mem", O_RDWR) : -1),
                         {.address = reinterpret_cast<uintptr_t>(guard), .value = 77});
  }

  /// Copies all three pages, as one range.
  size_t copy(transport::AddressSpace& space, Direction direction) {
    const std::array<iovec, 2> local{{{bytes.data(), 100}, {&bytes[100], bytes.size() - 100}}};
    const iovec program{pages, bytes.size()};
    return space.copy(direction, local, {&program, 1});
  }

  [[nodiscard]] size_t written() const { return std::count(pages, pages + bytes.size(), 'w'); }

  const size_t page = ::getpagesize();
  uint8_t* const guard = static_cast<uint8_t*>(
      ::mmap(nullptr, 4 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  uint8_t* const pages = guard + page;
  std::vector<uint8_t> bytes = std::vector<uint8_t>(3 * page, 'w');
};

TEST_F(OwnMemory, TheLongestListFitsBesideTheGuard) {
  std::iota(bytes.begin(), bytes.end(), 1);
  std::vector<iovec> local;
  std::vector<iovec> program;
  for (size_t i = 0; i < IOV_MAX; ++i) {
    local.push_back({&bytes[i], 1});
    program.push_back({&pages[2 * i], 1});
  }
  EXPECT_EQ(attach(false).ordinary->copy(Direction::kToProgram, local, program), IOV_MAX);
  for (size_t i = 0; i < IOV_MAX; ++i) ASSERT_EQ(pages[2 * i], bytes[i]) << i;
}

TEST_F(OwnMemory, OnlyAnOnDemandRegionStopsAtAProtectedPage) {
  const ClientMemory memory = attach(true);
  ASSERT_EQ(::mprotect(pages + page, page, PROT_READ), 0);
  EXPECT_EQ(copy(*memory.on_demand, Direction::kToProgram), page);
  EXPECT_EQ(written(), page);
  EXPECT_EQ(copy(*memory.ordinary, Direction::kToProgram), 3 * page);
  EXPECT_EQ(written(), 3 * page);

  ASSERT_EQ(::mprotect(pages, page, PROT_NONE), 0);
  uint64_t word = 0;
  const auto address = reinterpret_cast<uintptr_t>(pages);
  EXPECT_FALSE(memory.on_demand->copy_word(Direction::kFromProgram, address, word));
  EXPECT_TRUE(memory.ordinary->copy_word(Direction::kFromProgram, address, word));
}

TEST_F(OwnMemory, WithoutTheGuardThePidCopiesNothing) {
  const ClientMemory memory = attach(false);
  EXPECT_FALSE(memory.ordinary->has_ended());
  ASSERT_EQ(::mprotect(guard, page, PROT_NONE), 0);
  EXPECT_EQ(copy(*memory.ordinary, Direction::kToProgram), 0);
  EXPECT_EQ(written(), 0);
  EXPECT_EQ(copy(*memory.ordinary, Direction::kFromProgram), 0);
  EXPECT_TRUE(memory.ordinary->has_ended());
}

TEST_F(OwnMemory, TheDescriptorFinishesACopyThatThePidCannotStart) {
  const ClientMemory memory = attach(true);
  ASSERT_EQ(::mprotect(guard, page, PROT_NONE), 0);
  EXPECT_EQ(copy(*memory.on_demand, Direction::kToProgram), 3 * page);
  EXPECT_EQ(written(), 3 * page);
  EXPECT_FALSE(memory.ordinary->has_ended());
}

TEST(MemoryChallenge, ItTakesTheDrawnValueAtTheDrawnAddress) {
  EXPECT_FALSE(MemoryChallenge(::getpid()).take_file());
  for (const bool is_right : {false, true}) {
    MemoryChallenge challenge(::getpid());
    auto* word = reinterpret_cast<uint64_t*>(abi::guard_address(challenge.guard_value()));
    ASSERT_EQ(::mmap(word, sizeof(*word), PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0),
              word);
    *word = challenge.guard_value() + (is_right ? 0 : 1);
    EXPECT_EQ(static_cast<bool>(challenge.take_file()), is_right);
    ::munmap(word, sizeof(*word));
  }
}

}  // namespace
}  // namespace urnic::dataplane
