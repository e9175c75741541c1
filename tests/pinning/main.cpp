// Takes random actions on memory and keys, and after each step compares what the program and every
// key see with a model of pinned pages.
//
//   pinning_test SEED STEPS [ACTION...]
//
// The actions named are left out. It prints each action that it takes, and last a summary in JSON.

#include <dlfcn.h>

#include <set>

#include "pinning/forks.h"
#include "pinning/heap.h"
#include "pinning/holdings.h"
#include "pinning/keys.h"
#include "pinning/mappings.h"
#include "pinning/storers.h"

namespace urnic::pinning {
namespace {

constexpr size_t kMostAreas = 8;
constexpr size_t kMostKeys = 10;
constexpr size_t kStepsInPhase = 25;
constexpr std::array kPhases{Pace::kAbsent, Pace::kAsleep, Pace::kBusy, Pace::kAbsent,
                             Pace::kDozing};
/// For the shim's own tables, which may grow and stay.
constexpr int64_t kMostGrowthBytes = 1 << 20;

using Names = std::set<std::string, std::less<>>;

struct Summary {
  RegionBytes seen;  ///< summed over the phases
  size_t pinned_pages_returned = 0;
};

class Run {
 public:
  Run(uint64_t seed, const Device& first, const Device& second, const Names& left_out)
      : random_(seed), sides_{{{first, second}, {second, first}}}, left_out_(left_out) {
    for (const std::string& name : left_out) {
      require(name == "snapshot" || std::any_of(actions_.begin(), actions_.end(),
                                                [&](auto& action) { return action.name == name; }),
              "there is no action called {}", name);
    }
  }

  Summary take_steps(size_t steps) {
    Summary summary;
    for (size_t step = 0; step < steps; ++step) {
      if (step % kStepsInPhase == 0) {
        const RegionBytes bytes = step == 0 ? RegionBytes() : region_bytes();
        summary.seen.shared += bytes.shared;
        summary.seen.copied += bytes.copied;
        storers_.set_pace(kPhases[step / kStepsInPhase % kPhases.size()]);
      }
      note("step {}", step);
      // A check touches every page, so only a later action of the same step meets untouched ones.
      for (size_t left = random_.between(1, 3); left != 0; --left) take_action(Timing::kAlone);
      shrink_to(kMostAreas, kMostKeys);
      check();
    }
    storers_.set_pace(Pace::kAbsent);
    shrink_to(random_.below(2) * kMostAreas, kMostKeys);
    check();
    shrink_to(kMostAreas, 0);
    check();
    shrink_to(0, 0);
    mappings_.close_files();
    summary.pinned_pages_returned = heap_.pinned_pages_returned();
    return summary;
  }

 private:
  /// Whether an action can be taken while requests are in flight.
  enum class Timing : uint8_t { kAlone, kInFlight };

  struct Action {
    std::string_view name;
    size_t weight;
    Timing timing;
    std::function<void()> take;
  };

  void take_action(Timing timing) {
    std::vector<const Action*> choices;
    for (const Action& action : actions_) {
      if (action.timing < timing || left_out_.contains(action.name)) continue;
      choices.insert(choices.end(), action.weight, &action);
    }
    (*random_.any_of(choices))->take();
  }

  void shrink_to(size_t areas, size_t keys) {
    while (space_.areas.size() > areas) {
      const auto area = random_.any_of(space_.areas);
      area->is_heap() ? heap_.remove(area) : mappings_.remove(area);
    }
    while (keys_.count() > keys) keys_.remove();
  }

  void check() {
    space_.check();
    keys_.check();
    storers_.check();
  }

  void maybe_register(const Range& range) {
    if (!random_.one_in(3)) keys_.add(range);
  }

  void fork(Timing timing) {
    const auto in_parent = [&] {
      if (timing == Timing::kInFlight) return;
      space_.store();
      keys_.transfer();
    };
    fork_and_check(space_, in_parent, [&] {
      if (!left_out_.contains("snapshot")) storers_.check_snapshot();
    });
  }

  Random random_;
  Sides sides_;
  const Names& left_out_;
  AddressSpace space_{random_};
  Mappings mappings_{space_};
  Heap heap_{space_};
  Keys keys_{space_, sides_};
  Storers storers_{random_, sides_};
  const std::vector<Action> actions_{
      {"mmap", 8, Timing::kInFlight, [this] { maybe_register(mappings_.map()); }},
      {"munmap", 3, Timing::kInFlight, [this] { mappings_.unmap(); }},
      {"replace", 4, Timing::kInFlight, [this] { mappings_.replace(); }},
      {"resize", 3, Timing::kInFlight, [this] { mappings_.resize(); }},
      {"move", 3, Timing::kInFlight, [this] { mappings_.move(); }},
      {"dontunmap", 1, Timing::kInFlight, [this] { mappings_.move_and_keep_mapped(); }},
      {"mprotect", 4, Timing::kInFlight, [this] { mappings_.protect(); }},
      {"dontneed", 4, Timing::kInFlight, [this] { mappings_.drop(); }},
      {"lazy-free", 2, Timing::kAlone, [this] { mappings_.free_lazily(); }},
      {"remove", 2, Timing::kInFlight, [this] { mappings_.punch_hole(); }},
      {"dontfork", 1, Timing::kInFlight, [this] { mappings_.set_inheritance(); }},
      {"wipeonfork", 1, Timing::kInFlight, [this] { mappings_.set_wiping(); }},
      {"malloc", 7, Timing::kAlone, [this] { maybe_register(heap_.allocate()); }},
      {"realloc", 3, Timing::kAlone, [this] { heap_.reallocate(); }},
      {"free", 3, Timing::kAlone, [this] { heap_.free(); }},
      {"store", 10, Timing::kAlone, [this] { space_.store(); }},
      {"register", 8, Timing::kInFlight, [this] { keys_.add(); }},
      {"on-demand", 1, Timing::kInFlight, [this] { keys_.add_on_demand(); }},
      {"forbidden", 1, Timing::kInFlight, [this] { keys_.add_forbidden(); }},
      {"reregister", 2, Timing::kInFlight, [this] { keys_.reregister(); }},
      {"deregister", 5, Timing::kInFlight, [this] { keys_.remove(); }},
      {"window", 2, Timing::kAlone, [this] { keys_.bind_window(); }},
      {"threads", 8, Timing::kInFlight, [this] { storers_.change_regions(); }},
      {"transfer", 10, Timing::kAlone, [this] { keys_.transfer(); }},
      {"in-flight", 16, Timing::kAlone,
       [this] { keys_.transfer([this] { take_action(Timing::kInFlight); }); }},
      {"fork", 2, Timing::kAlone, [this] { fork(Timing::kAlone); }},
      {"fork", 1, Timing::kInFlight, [this] { fork(Timing::kInFlight); }},
  };
};

/// Makes what a process keeps once it has had it: threads' stacks, and an arena for them.
void warm_up_threads() {
  const auto allocate = [] { Bytes(1).swap(*std::make_unique<Bytes>()); };
  for (std::thread& thread :
       std::array{std::thread(allocate), std::thread(allocate), std::thread(allocate)}) {
    thread.join();
  }
}

bool has_glibc_malloc() {
  Dl_info origin{};
  return ::dladdr(::dlsym(RTLD_DEFAULT, "malloc"), &origin) != 0 &&
         std::string_view(origin.dli_fname).ends_with("/libc.so.6");
}

void require_nothing_left(const Holdings& before) {
  const Holdings after;
  require(after.file_mappings.empty(), "mappings are left:\n{}", after.file_mappings);
  require(after.file_blocks == 0, "{} blocks of files are left", after.file_blocks);
  require(after.descriptors <= before.descriptors, "descriptors went from {} to {}",
          before.descriptors, after.descriptors);
  const auto growth = static_cast<int64_t>(after.mapped_bytes - before.mapped_bytes);
  // Other allocators keep the addresses that they have used.
  require(growth <= kMostGrowthBytes || !has_glibc_malloc(), "{} more bytes are mapped", growth);
  const RegionBytes bytes = region_bytes();
  require(bytes.shared + bytes.copied == 0, "the daemon still lists regions");
}

void test(uint64_t seed, size_t steps, const Names& left_out) {
  const Device first(device_name(0));
  const Device second(device_name(1));
  Run(seed, first, second, left_out).take_steps(0);
  warm_up_threads();
  const Holdings before;
  const Summary summary = Run(seed, first, second, left_out).take_steps(steps);
  require_nothing_left(before);
  require(!testing::UnitTest::GetInstance()->Failed(), "an object could not be destroyed");
  note(R"({{"shared_bytes": {}, "copied_bytes": {}, "pinned_pages_returned": {}}})",
       summary.seen.shared, summary.seen.copied, summary.pinned_pages_returned);
}

}  // namespace
}  // namespace urnic::pinning

// An exception ends the program where it was thrown, with its message.
int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  urnic::pinning::require(argc >= 3, "usage: pinning_test SEED STEPS [ACTION...]");
  urnic::pinning::test(std::stoull(argv[1]), std::stoull(argv[2]), {argv + 3, argv + argc});
}
