// The flow table beside DPDK's rte_acl, on the same rules and the same parsed VXLAN frames.
//
// Rules match a VNI and the inner 5-tuple under one of eight masks, and all have one priority, so
// that the oldest match wins in both. A lookup starts from a parsed packet and ends with the rule's
// tag. rte_acl works on bursts, with the widest vectors that the processor has.

#include <benchmark/benchmark.h>
#include <fmt/format.h>
#include <rte_acl.h>
#include <rte_eal.h>

#include <chrono>
#include <map>
#include <random>
#include <set>

#include "steering/flow_table.h"
#include "support/frames.h"

namespace urnic {
namespace {

using steering::field;
using steering::Layer;

constexpr std::array<size_t, 3> kRuleCounts = {10, 1'000, 100'000};
constexpr size_t kFlows = 65536;
constexpr size_t kBurst = 32;

enum FlowField : uint8_t { kProtocol, kVni, kSource, kDestination, kSourcePort, kDestinationPort };
constexpr size_t kFlowFields = 6;
using Flow = std::array<uint32_t, kFlowFields>;

constexpr std::array<Flow, 8> kMasks = {{
    {0xff, 0xffffff, 0xffffffff, 0xffffffff, 0xffff, 0xffff},
    {0xff, 0xffffff, 0xffffffff, 0xffffffff, 0, 0xffff},
    {0xff, 0xffffff, 0xffffff00, 0xffffffff, 0, 0xffff},
    {0xff, 0xffffff, 0, 0xffffffff, 0, 0xffff},
    {0xff, 0xffffff, 0xffff0000, 0xffffff00, 0, 0xffff},
    {0, 0xffffff, 0xffffffff, 0xffffffff, 0, 0},
    {0, 0xffffff, 0xffffff00, 0xffffff00, 0, 0},
    {0, 0xffffff, 0, 0xffffff00, 0, 0},
}};

struct Pattern {
  Flow value;
  Flow mask;

  auto operator<=>(const Pattern&) const = default;
};

/// One of 1,024 tenants' flows within 10.0.0.0/8.
Flow random_flow(std::mt19937& random) {
  const auto below = [&](uint32_t limit) { return static_cast<uint32_t>(random() % limit); };
  return {below(2) == 0 ? wire::kProtocolTcp : wire::kProtocolUdp,
          5000 + below(1024),
          10U << 24 | below(1U << 24),
          10U << 24 | below(1U << 24),
          32768 + below(32768),
          1 + below(4096)};
}

std::vector<Pattern> random_patterns(size_t count, std::mt19937& random) {
  std::vector<Pattern> patterns;
  std::set<Pattern> seen;
  while (patterns.size() < count) {
    Pattern pattern{random_flow(random), kMasks[patterns.size() % kMasks.size()]};
    for (size_t i = 0; i < kFlowFields; ++i) pattern.value[i] &= pattern.mask[i];
    if (seen.insert(pattern).second) patterns.push_back(pattern);
  }
  return patterns;
}

/// Nine flows in ten are made to match some rule, with random bits wherever it allows them.
test::Frame random_frame(const std::vector<Pattern>& patterns, std::mt19937& random) {
  Flow flow = random_flow(random);
  if (random() % 10 != 0) {
    const Pattern& pattern = patterns[random() % patterns.size()];
    for (size_t i = 0; i < kFlowFields; ++i) {
      flow[i] = pattern.value[i] | (flow[i] & ~pattern.mask[i]);
    }
  }
  const auto address = [&](FlowField which) {
    return wire::IpAddress::from_ipv4(std::bit_cast<wire::Ipv4Bytes>(wire::Be32(flow[which])));
  };
  const test::Payload ports = flow[kProtocol] == wire::kProtocolTcp
                                  ? test::tcp(flow[kSourcePort], flow[kDestinationPort])
                                  : test::udp(flow[kSourcePort], flow[kDestinationPort]);
  const test::Frame inner =
      test::ethernet(test::datagram(ports, {address(kSource), address(kDestination)}));
  return test::ethernet(test::ipv4(test::vxlan(flow[kVni], inner)));
}

steering::Rule rule_for(const Pattern& pattern, uint32_t tag) {
  const bool tcp = pattern.value[kProtocol] == wire::kProtocolTcp;
  const std::array<steering::Field, kFlowFields> fields = {
      field("ip.proto").in(Layer::kInner),
      field("vxlan.vni"),
      field("ipv4.src").in(Layer::kInner),
      field("ipv4.dst").in(Layer::kInner),
      (tcp ? field("tcp.sport") : field("udp.sport")).in(Layer::kInner),
      (tcp ? field("tcp.dport") : field("udp.dport")).in(Layer::kInner)};
  steering::Rule rule{.actions = {.tag = tag, .qp = wire::Qpn{tag % 64}}};
  for (size_t i = 0; i < kFlowFields; ++i) {
    if (pattern.mask[i] != 0) rule.match.require(fields[i], pattern.value[i], pattern.mask[i]);
  }
  return rule;
}

using Burst = std::array<wire::Packet, kBurst>;
using Tags = std::array<uint32_t, kBurst>;

class Acl {
 public:
  explicit Acl(const std::vector<Pattern>& patterns) {
    const std::string name = fmt::format("rules{}", patterns.size());
    const rte_acl_param parameters{name.c_str(), SOCKET_ID_ANY, sizeof(AclRule),
                                   static_cast<uint32_t>(patterns.size())};
    context_.reset(rte_acl_create(&parameters));
    check(context_ ? 0 : -ENOMEM, "create");
    for (uint32_t index = 0; index < patterns.size(); ++index) {
      AclRule rule{.data = {.category_mask = 1,
                            .priority = static_cast<int32_t>(patterns.size() - index),
                            .userdata = index + 1}};
      for (size_t i = 0; i < kFlowFields; ++i) {
        rule.field[i].value.u32 = patterns[index].value[i];
        rule.field[i].mask_range.u32 = patterns[index].mask[i];
      }
      check(rte_acl_add_rules(context_.get(), reinterpret_cast<rte_acl_rule*>(&rule), 1), "add");
    }
    build();
  }

  void build() {
    constexpr uint8_t kType = RTE_ACL_FIELD_TYPE_BITMASK;
    const rte_acl_config config{
        .num_categories = 1,
        .num_fields = kFlowFields,
        .defs = {{kType, 1, kProtocol, 0, offsetof(Input, protocol)},
                 {kType, 4, kVni, 1, offsetof(Input, vni)},
                 {kType, 4, kSource, 2, offsetof(Input, source)},
                 {kType, 4, kDestination, 3, offsetof(Input, destination)},
                 {kType, 2, kSourcePort, 4, offsetof(Input, ports)},
                 {kType, 2, kDestinationPort, 4, offsetof(Input, ports) + 2}}};
    check(rte_acl_build(context_.get(), &config), "build");
  }

  void classify(const Burst& burst, Tags& tags) const {
    std::array<Input, kBurst> inputs;
    std::array<const uint8_t*, kBurst> pointers;
    for (size_t i = 0; i < kBurst; ++i) {
      inputs[i] = input_for(burst[i]);
      pointers[i] = wire::bytes_of(inputs[i]).data();
    }
    rte_acl_classify(context_.get(), pointers.data(), tags.data(), kBurst, 1);
  }

 private:
  RTE_ACL_RULE_DEF(AclRule, kFlowFields);

  struct Input {
    wire::Be32 vni;
    wire::Ipv4Bytes source;
    wire::Ipv4Bytes destination;
    std::array<uint8_t, 4> ports;
    uint32_t protocol;  // the first byte only
  };

  static Input input_for(const wire::Packet& packet) {
    const wire::Headers& inner = packet.inner;
    if (packet.vxlan == nullptr || inner.ipv4 == nullptr) return {};
    Input input{wire::Be32(packet.vxlan->vni.get()),
                inner.ipv4->source,
                inner.ipv4->destination,
                {},
                inner.protocol};
    if (inner.ip_payload.size() >= 4) std::memcpy(input.ports.data(), inner.ip_payload.data(), 4);
    return input;
  }

  static void check(int status, const char* step) {
    if (status != 0) throw std::system_error(-status, std::generic_category(), step);
  }

  std::unique_ptr<rte_acl_ctx, void (*)(rte_acl_ctx*)> context_{nullptr, rte_acl_free};
};

/// Both classifiers, loaded with the same rules and checked to agree on every flow.
struct Workload {
  explicit Workload(size_t rules)
      : random(rules), patterns(random_patterns(rules, random)), acl(patterns) {
    for (uint32_t i = 0; i < rules; ++i) table.add(rule_for(patterns[i], i + 1));
    while (frames.size() < kFlows) frames.push_back(random_frame(patterns, random));
    for (size_t first = 0; first < kFlows; first += kBurst) {
      Tags ours;
      Tags theirs;
      parse_burst();
      steer(ours);
      acl.classify(burst, theirs);
      if (ours != theirs) throw std::runtime_error("the two classifiers disagree");
    }
  }

  void parse_burst() {
    for (wire::Packet& packet : burst) packet = wire::parse(frames[next_frame++ % kFlows]);
  }

  void steer(Tags& tags) {
    uint32_t* tag = tags.data();
    table.reader().steer_burst(
        burst, [&](const wire::Packet& /*packet*/, const steering::Verdict& verdict) {
          *tag++ = tag_of(verdict);
        });
  }

  void steer_singly(Tags& tags) {
    for (size_t i = 0; i < kBurst; ++i) tags[i] = tag_of(table.reader().steer(burst[i]));
  }

  static uint32_t tag_of(const steering::Verdict& verdict) {
    return verdict.claimed ? verdict.deliveries[0].tag : 0;
  }

  std::mt19937 random;
  std::vector<Pattern> patterns;
  Acl acl;
  steering::FlowTable table;
  std::vector<test::Frame> frames;
  size_t next_frame = 0;
  Burst burst;
};

Workload& workload(const benchmark::State& state) {
  static std::map<size_t, Workload> workloads;
  return workloads.try_emplace(state.range(0), state.range(0)).first->second;
}

/// Times `step` alone. `prepare` runs before each, so that a lookup finds its burst in cache, as
/// it would straight after the parser.
template <typename Prepare, typename Step>
void measure(benchmark::State& state, size_t items, Prepare prepare, Step step) {
  for ([[maybe_unused]] const auto iteration : state) {
    prepare();
    const auto start = std::chrono::steady_clock::now();
    step();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    state.SetIterationTime(taken.count() / static_cast<double>(items));
  }
}

template <void (Workload::*Steer)(Tags&)>
void urnic_lookup(benchmark::State& state) {
  Workload& work = workload(state);
  Tags tags;
  measure(
      state, kBurst, [&] { work.parse_burst(); },
      [&] {
        (work.*Steer)(tags);
        benchmark::DoNotOptimize(tags);
      });
}

void acl_lookup(benchmark::State& state) {
  Workload& work = workload(state);
  Tags tags;
  measure(state, kBurst, [&] { work.parse_burst(); }, [&] { work.acl.classify(work.burst, tags); });
}

void urnic_add(benchmark::State& state) {
  Workload& work = workload(state);
  steering::Rule rule;
  steering::RuleId id = 0;
  measure(
      state, 1,
      [&] {
        if (id != 0) work.table.remove(id);
        rule = rule_for({random_flow(work.random), kMasks[0]}, 1);
      },
      [&] { id = work.table.add(rule); });
  work.table.remove(id);
}

void acl_rebuild(benchmark::State& state) {
  Workload& work = workload(state);
  measure(state, 1, [] {}, [&] { work.acl.build(); });
}

/// Keeps each benchmark's best repetition, which is the one that other processes disturbed least.
class RatioReporter : public benchmark::BenchmarkReporter {
 public:
  bool ReportContext(const Context& /*context*/) override { return true; }

  void ReportRuns(const std::vector<Run>& runs) override {
    for (const Run& run : runs) {
      if (run.run_type != Run::RT_Iteration) continue;
      const double time = run.GetAdjustedRealTime();
      double& best = best_ns_[run.run_name.args][run.run_name.function_name];
      if (best == 0 || time < best) best = time;
    }
  }

  void Finalize() override {
    for (auto& [rules, ns] : best_ns_) {
      fmt::print("{} rules\n", rules);
      const auto row = [](const char* what, double ours, double theirs) {
        if (ours == 0 || theirs == 0) return;  // filtered out
        fmt::print("  {:<24}{:>7.1f} ns   rte_acl {:>13.1f} ns   {:.2f} times its rate\n", what,
                   ours, theirs, theirs / ours);
      };
      row("lookup, in bursts", ns["burst"], ns["acl_burst"]);
      row("lookup, one at a time", ns["single"], ns["acl_burst"]);
      row("adding a rule", ns["add"], ns["acl_rebuild"]);
    }
  }

 private:
  std::map<std::string, std::map<std::string, double>> best_ns_;
};

void register_benchmark(const char* name, void (*function)(benchmark::State&), int iterations,
                        int repetitions) {
  // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): the library owns what it registers
  auto* registered = benchmark::RegisterBenchmark(name, function);
  registered->UseManualTime()->Iterations(iterations)->Repetitions(repetitions);
  for (const size_t rules : kRuleCounts) registered->Arg(static_cast<int64_t>(rules));
}

void start_dpdk() {
  std::vector<std::string> words = {
      "classifier",  "--no-huge", "--no-pci", "--no-shconf", "--no-telemetry",
      "--log-level", "error",     "-m",       "2048"};
  std::vector<char*> arguments;
  arguments.reserve(words.size());
  for (std::string& word : words) arguments.push_back(word.data());
  if (rte_eal_init(static_cast<int>(arguments.size()), arguments.data()) < 0) {
    throw std::runtime_error("DPDK's environment did not start");
  }
}

}  // namespace
}  // namespace urnic

int main(int argc, char** argv) try {
  using namespace urnic;
  // Interleaving gives both classifiers the same share of a busy machine's quiet moments.
  std::string interleave = "--benchmark_enable_random_interleaving=true";
  std::vector<char*> arguments(argv, argv + argc);
  arguments.insert(arguments.begin() + 1, interleave.data());
  argc = static_cast<int>(arguments.size());
  benchmark::Initialize(&argc, arguments.data());
  if (benchmark::ReportUnrecognizedArguments(argc, arguments.data())) return 1;
  start_dpdk();
  register_benchmark("single", urnic_lookup<&Workload::steer_singly>, kFlows / kBurst, 40);
  register_benchmark("burst", urnic_lookup<&Workload::steer>, kFlows / kBurst, 40);
  register_benchmark("acl_burst", acl_lookup, kFlows / kBurst, 40);
  register_benchmark("add", urnic_add, 10'000, 3);
  register_benchmark("acl_rebuild", acl_rebuild, 1, 1);
  RatioReporter reporter;
  benchmark::RunSpecifiedBenchmarks(&reporter);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "classifier: %s\n", error.what());
  return 1;
}
