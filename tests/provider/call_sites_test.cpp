#include "provider/linking/call_sites.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <malloc.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include <fstream>
#include <set>

#include "child.h"
#include "provider/bare/bare_call.h"
#include "provider/linking/dynamic_linker.h"
#include "provider/linking/machine_code.h"

namespace urnic::provider {
namespace {

void* original_munmap;
void* original_sbrk;
Range last_unmapped;
intptr_t last_break_change;

int watch_munmap(void* start, size_t size) {
  last_unmapped = {reinterpret_cast<uintptr_t>(start), reinterpret_cast<uintptr_t>(start) + size};
  return bare_call(SYS_munmap, start, size);
}

void* watch_sbrk(intptr_t change) {
  if (change != 0) last_break_change = change;
  return reinterpret_cast<decltype(&::sbrk)>(original_sbrk)(change);
}

/// The replacements are in the program, which is out of a call's reach from the C library.
bool redirect_to_watchers() {
  return redirect_libc_calls(
      std::array{Redirection{"munmap", reinterpret_cast<void*>(watch_munmap), &original_munmap},
                 Redirection{"sbrk", reinterpret_cast<void*>(watch_sbrk), &original_sbrk}});
}

void expect_free_to_be_seen() {
  constexpr size_t kBytes = 64 << 20;
  void* volatile block = std::malloc(kBytes);
  const auto address = reinterpret_cast<uintptr_t>(block);
  std::free(block);
  EXPECT_LE(last_unmapped.start, address);
  EXPECT_GE(last_unmapped.end, address + kBytes);
}

/// As systemd does for MemoryDenyWriteExecute on a kernel without PR_SET_MDWE.
void refuse_to_make_pages_executable() {
  std::array<sock_filter, 6> code{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_mprotect, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[2])),
      BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, PROT_EXEC, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog filter{code.size(), code.data()};
  ASSERT_EQ(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), 0);
}

TEST(CallSites, TheAllocatorsOwnCallsReachTheReplacements) {
  run_in_child([] {
    ASSERT_EQ(::dlopen("/missing", RTLD_NOW), nullptr);
    errno = EDOM;
    ASSERT_TRUE(redirect_to_watchers());
    EXPECT_EQ(errno, EDOM);
    EXPECT_NE(::dlerror(), nullptr);
    EXPECT_EQ(original_munmap, ::dlsym(RTLD_NEXT, "munmap"));
    expect_free_to_be_seen();

    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);)
      EXPECT_EQ(line.find(" rwx"), std::string::npos) << line;
  });
}

TEST(CallSites, TheHeapsGrowingAndTrimmingReachTheReplacement) {
  run_in_child([] {
    ASSERT_TRUE(redirect_to_watchers());
    ::mallopt(M_MMAP_MAX, 0);
    void* volatile block = std::malloc(4 << 20);
    EXPECT_GT(last_break_change, 0);
    std::free(block);
    EXPECT_LT(last_break_change, 0);
  });
}

TEST(CallSites, AreRedirectedWhereCodeMayNotBeMadeWritable) {
  run_in_child([] {
    refuse_to_make_pages_executable();
    ASSERT_TRUE(redirect_to_watchers());
    expect_free_to_be_seen();
  });
}

TEST(CallSites, AMissingFunctionIsReported) {
  void* original = nullptr;
  EXPECT_FALSE(redirect_libc_calls(std::array{Redirection{"missing", nullptr, &original}}));
}

TEST(CallSites, TheUnmappingOfALibraryReachesTheReplacement) {
  run_in_child([] {
    ASSERT_TRUE(redirect_linker_unmapping(reinterpret_cast<void*>(watch_munmap)));
    void* library = ::dlopen("libresolv.so.2", RTLD_NOW);
    ASSERT_NE(library, nullptr);
    const auto function = reinterpret_cast<uintptr_t>(::dlsym(library, "ns_get16"));
    ::dlclose(library);
    EXPECT_TRUE(last_unmapped.overlaps({function, function + 1}));
  });
}

TEST(CallSites, AnEntryIsRedirectedUnlessItAlreadyLeadsElsewhere) {
  run_in_child([] {
    ASSERT_TRUE(redirect_libc_entry("munmap", reinterpret_cast<void*>(watch_munmap)));
    EXPECT_TRUE(redirect_libc_entry("munmap", reinterpret_cast<void*>(::abort)));
    void* page = ::mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT_EQ(reinterpret_cast<decltype(&::munmap)>(libc_symbol("munmap"))(page, 1), 0);
    EXPECT_EQ(last_unmapped.start, reinterpret_cast<uintptr_t>(page));
  });
  for (const char* name :
       {"munmap", "mmap", "mremap", "madvise", "mprotect", "shmat", "shmdt", "syscall"})
    EXPECT_FALSE(is_diverted(reinterpret_cast<uintptr_t>(libc_symbol(name)))) << name;
}

/// The kernel's flags for the mapping that holds the address.
std::string flags_of_mapping(uintptr_t address) {
  std::ifstream maps("/proc/self/smaps");
  bool is_inside = false;
  for (std::string line; std::getline(maps, line);) {
    char* rest = nullptr;
    const uintptr_t start = std::strtoul(line.c_str(), &rest, 16);
    if (*rest == '-') is_inside = start <= address && address < std::strtoul(rest + 1, nullptr, 16);
    if (is_inside && line.starts_with("VmFlags:")) return line;
  }
  return "";
}

TEST(CallSites, TheCodeKeepsItsBranchProtection) {
  run_in_child([] {
    const std::string before = flags_of_mapping(libc_code().start);
    ASSERT_TRUE(redirect_to_watchers());
    const std::string after = flags_of_mapping(libc_code().start);
    ASSERT_NE(after, "");
    EXPECT_EQ(after.find(" bt") != std::string::npos, before.find(" bt") != std::string::npos);
  });
}

struct Branch {
  auto operator<=>(const Branch&) const = default;
  uintptr_t address;
  uintptr_t target;
};

#ifdef __aarch64__
constexpr const char* kObjdump = "aarch64-linux-gnu-objdump";
#else
constexpr const char* kObjdump = "objdump";
#endif

/// Every instruction of the C library that objdump shows with one of the targets: conditional and
/// short jumps too.
std::set<Branch> branches_by_objdump(const std::set<uintptr_t>& targets) {
  Dl_info library{};
  ::dladdr(libc_symbol("munmap"), &library);
  const auto base = reinterpret_cast<uintptr_t>(library.dli_fbase);
  // Under QEMU the library's name leads to a file in the sysroot, which only a descriptor finds.
  const int file = ::open(library.dli_fname, O_RDONLY);
  const std::string command =
      std::string(kObjdump) + " -d --no-show-raw-insn /dev/fd/" + std::to_string(file);
  const std::unique_ptr<FILE, int (*)(FILE*)> listing(::popen(command.c_str(), "r"), ::pclose);
  std::set<Branch> branches;
  for (std::array<char, 512> line{}; std::fgets(line.data(), line.size(), listing.get());) {
    const std::string_view text = line.data();
    const size_t label = text.find(" <");
    if (label == std::string_view::npos || !text.starts_with(' ')) continue;
    const char* operand = &text[text.find_last_of(" \t", label - 1)];
    const Branch branch{base + std::strtoul(line.data(), nullptr, 16),
                        base + std::strtoul(operand, nullptr, 16)};
    if (targets.contains(branch.target)) branches.insert(branch);
  }
  ::close(file);
  return branches;
}

TEST(CallSites, AreAllThatObjdumpFinds) {
  std::vector<uintptr_t> targets;
  for (const char* name :
       {"munmap", "mmap", "mremap", "madvise", "mprotect", "brk", "sbrk", "_Fork"})
    targets.push_back(reinterpret_cast<uintptr_t>(libc_symbol(name)));
  std::vector<CallSite> sites(1000);
  sites.resize(find_calls(libc_code(), targets, sites));
  const std::set<Branch> expected = branches_by_objdump({targets.begin(), targets.end()});
  ASSERT_GT(expected.size(), 50);
  ASSERT_EQ(sites.size(), expected.size());
  auto site = sites.begin();
  for (const Branch& branch : expected) {
    EXPECT_LE(site->field - branch.address, 1);
    EXPECT_EQ(site++->target, branch.target);
  }
}

#ifdef __x86_64__
TEST(CallSites, BytesWithinOtherInstructionsAreNoCall) {
  std::vector<uint8_t> code(512, 0x90);
  const auto start = reinterpret_cast<uintptr_t>(code.data());
  // movl $95, -24(%rbp), whose last five bytes read as a call to offset 302; and that call.
  std::ranges::copy(std::array<uint8_t, 7>{0xc7, 0x45, 0xe8, 95, 0, 0, 0}, &code[200]);
  std::ranges::copy(std::array<uint8_t, 5>{0xe8, 47, 0, 0, 0}, &code[250]);
  std::array<CallSite, 2> sites{};
  ASSERT_EQ(find_calls({start, start + code.size()}, std::array{start + 302}, sites), 1);
  EXPECT_EQ(sites[0].field, start + 251);
}

TEST(CallSites, ACallIsFoundAfterTheRemainsOfAnOverwrittenInstruction) {
  std::vector<uint8_t> code(512, 0x90);
  const auto start = reinterpret_cast<uintptr_t>(code.data());
  code[220] = 0x0e;
  std::ranges::copy(std::array<uint8_t, 5>{0xe8, 47, 0, 0, 0}, &code[250]);
  EXPECT_EQ(find_calls({start, start + code.size()}, std::array{start + 302}, {}), 1);
}
#endif

}  // namespace
}  // namespace urnic::provider
