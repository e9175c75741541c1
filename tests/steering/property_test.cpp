// The flow table against a linear matcher, and the language against itself, on random rules.

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <map>
#include <set>

#include "steering/language/language.h"
#include "steering/trace.h"
#include "support/frames.h"

namespace urnic::test {
namespace {

using namespace steering;

unsigned below(unsigned limit) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(0U, limit));
}

/// A frame, with the values that were put in its fields. Values are small, so rules often match.
struct Sample {
  Frame frame;
  std::map<std::string, unsigned> fields;
};

Frame wrap(const Payload& payload, const std::string& layer, Sample& sample) {
  const unsigned host = below(4);
  const bool is_ipv4 = below(2) == 0;
  sample.fields[layer + (is_ipv4 ? "ipv4.dst" : "ipv6.dst")] = host;
  Payload packet = is_ipv4 ? ipv4(payload, "192.0.2.1", fmt::format("0.0.0.{}", host))
                           : ipv6(payload, "2001:db8::1", fmt::format("::{}", host));
  if (below(2) == 0) packet = vlan(sample.fields[layer + "vlan.id"] = below(4), packet);
  return ethernet(packet);
}

Sample random_sample() {
  Sample sample;
  const std::string layer = below(2) == 0 ? "inner." : "";
  const unsigned port = below(4);
  const bool is_udp = below(2) == 0;
  sample.fields[layer + (is_udp ? "udp.dport" : "tcp.dport")] = port;
  sample.frame = wrap(is_udp ? udp(9, port) : tcp(9, port), layer, sample);
  if (!layer.empty()) {
    sample.fields["udp.dport"] = wire::kVxlanPort;
    sample.frame = wrap(vxlan(sample.fields["vxlan.vni"] = below(4), sample.frame), "", sample);
  }
  return sample;
}

/// Keeps its own account of each rule's terms, and reads a sample's values, not its frame.
class LinearMatcher {
 public:
  struct Term {
    Field field;
    unsigned value;
    unsigned mask;
  };

  struct Model {
    RuleId id;
    Rule rule;
    std::vector<Term> terms;
  };

  [[nodiscard]] std::vector<const Model*> hits(const Sample& sample) const {
    std::vector<const Model*> found;
    for (unsigned priority = 0; priority <= kMaxPriority; ++priority) {
      for (const bool dont_trap : {true, false}) {
        const Model* first = nullptr;
        for (const Model& model : models) {
          if (model.rule.priority != priority || model.rule.flags.dont_trap != dont_trap) continue;
          if (first == nullptr && matches(model, sample)) first = &model;
          if (first != nullptr && model.rule.match == first->rule.match) found.push_back(&model);
        }
        if (first != nullptr && (!dont_trap || first->rule.actions.drop)) return found;
      }
    }
    return found;
  }

  std::vector<Model> models;  ///< oldest first

 private:
  static bool matches(const Model& model, const Sample& sample) {
    return std::ranges::all_of(model.terms, [&](const Term& term) {
      const auto found = sample.fields.find(term.field.name());
      return found != sample.fields.end() && (found->second & term.mask) == term.value;
    });
  }
};

void add_random_rule(FlowTable& table, LinearMatcher& linear) {
  constexpr std::array kFields = {field("vxlan.vni"), field("vlan.id"),   field("ipv4.dst"),
                                  field("ipv6.dst"),  field("udp.dport"), field("tcp.dport")};
  LinearMatcher::Model model{};
  Rule& rule = model.rule;
  rule.priority = 5 * below(4);
  rule.flags.dont_trap = below(3) == 0;
  rule.actions = below(6) == 0 ? Actions{.drop = true} : Actions{.qp = wire::Qpn{below(8)}};
  for (unsigned terms = 1 + below(3); terms > 0; --terms) {
    Field chosen = kFields.at(below(kFields.size()));
    if (chosen.has_inner_form() && below(2) == 0) chosen = chosen.in(Layer::kInner);
    const unsigned mask = below(4);
    model.terms.push_back({chosen, below(4) & mask, mask});
  }
  try {
    for (const auto& term : model.terms) rule.match.require(term.field, term.value, term.mask);
    model.id = table.add(rule);
    linear.models.push_back(model);
  } catch (const RuleError& error) {
    RC_ASSERT(error.code() == EINVAL || error.code() == EEXIST);
  }
}

void check_sample(FlowTable& table, const LinearMatcher& linear,
                  std::map<RuleId, uint64_t>& counts) {
  const Sample sample = random_sample();
  std::vector<RuleId> expected_ids;
  std::set<std::tuple<unsigned, bool, uint32_t>> copies;  // one for each stage and queue pair
  bool claimed = false;
  bool dropped = false;
  for (const auto* model : linear.hits(sample)) {
    const Rule& rule = model->rule;
    expected_ids.push_back(model->id);
    ++counts[model->id];
    if (rule.actions.qp)
      copies.emplace(rule.priority, rule.flags.dont_trap, value_of(*rule.actions.qp));
    dropped = rule.actions.drop;
    claimed = dropped || !rule.flags.dont_trap;
  }
  std::multiset<uint32_t> expected_qps;
  for (const auto& copy : copies) expected_qps.insert(std::get<2>(copy));

  const wire::Packet packet = wire::parse(sample.frame);
  const Verdict& verdict = table.reader().steer(packet);
  std::multiset<uint32_t> qps;
  for (const Delivery& delivery : verdict.deliveries) qps.insert(value_of(delivery.qpn));
  RC_ASSERT(qps == expected_qps);
  RC_ASSERT(verdict.claimed == claimed);
  RC_ASSERT(verdict.dropped == dropped);

  const Trace traced = trace(table, packet);
  std::vector<RuleId> traced_ids;
  for (const TraceStep& step : traced.steps) {
    if (step.hit) traced_ids.push_back(step.id);
  }
  RC_ASSERT(traced_ids == expected_ids);
  RC_ASSERT(traced.claimed == claimed);
}

RC_GTEST_PROP(FlowTableProperty, AgreesWithALinearMatcherAsRulesComeAndGo, ()) {
  FlowTable table;
  LinearMatcher linear;
  std::map<RuleId, uint64_t> counts;
  for (unsigned steps = below(300); steps > 0; --steps) {
    if (linear.models.empty() || below(4) != 0) {
      add_random_rule(table, linear);
    } else {
      const auto victim = linear.models.begin() + below(linear.models.size());
      table.remove(victim->id);
      linear.models.erase(victim);
    }
    check_sample(table, linear, counts);
  }
  for (const auto& model : linear.models)
    RC_ASSERT(table.hits(model.id).packets == counts[model.id]);
}

Value random_bits(Field field) {
  const auto word = rc::gen::resize(rc::kNominalSize, rc::gen::arbitrary<uint64_t>());
  return (Value{*word} << 64 | *word) & field.full_mask();
}

Match random_match() {
  Match match;
  for (unsigned terms = below(8); terms > 0; --terms) {
    const Field chosen = kAllFields.at(below(kAllFields.size()));
    const Value full = chosen.full_mask();
    const std::array<Value, 3> masks = {full, full << below(chosen.info().bits) & full,
                                        random_bits(chosen)};
    const Value mask = masks.at(below(masks.size()));
    try {
      match = Match(match).require(chosen, random_bits(chosen) & mask, mask);
    } catch (const RuleError& error) {
      RC_ASSERT(std::string_view(error.what()).find("contradicts") != std::string_view::npos);
    }
  }
  return match;
}

RC_GTEST_PROP(LanguageProperty, APrintedRuleParsesBackToItself, ()) {
  for (int round = 0; round < 20; ++round) {
    Rule rule{.match = random_match(),
              .priority = static_cast<uint16_t>(below(kMaxPriority + 1)),
              .flags = {.dont_trap = below(2) == 0, .egress = below(2) == 0},
              .counters = below(3)};
    Actions& actions = rule.actions;
    if (below(2) == 0) actions.tag = below(kMaxTag + 1);
    if (below(2) == 0) actions.mirror = wire::Qpn{below(1U << 24)};
    if (below(2) == 0 && !rule.flags.egress) actions.qp = wire::Qpn{below(1U << 24)};
    actions.pass = below(3) == 0;
    actions.drop = !actions.decide_fate() && below(2) == 0;
    actions.decapsulate = actions.qp && rule.match.value().get(field("vxlan")) == 1;

    const std::string text = to_string(rule);
    RC_LOG() << text << '\n';
    const bool same = parse_rule(text) == rule;
    RC_ASSERT(same);
  }
}

}  // namespace
}  // namespace urnic::test
