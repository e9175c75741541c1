#include "steering/rule.h"

#include <fmt/format.h>

#include <cerrno>

#include "steering/language/value_text.h"

namespace urnic::steering {
namespace {

void refuse_if(bool wrong, const char* message) {
  if (wrong) throw RuleError(EINVAL, message);
}

void validate_actions(const Rule& rule) {
  const Actions& actions = rule.actions;
  if (actions.tag.value_or(0) > kMaxTag) {
    throw RuleError(EINVAL, fmt::format("tag {:#x} is too large: tags go up to {:#x}",
                                        actions.tag.value_or(0), kMaxTag));
  }
  refuse_if(actions.drop && (actions.qp || actions.pass),
            "drop cannot go with qp or roce; use mirror to keep a copy of a dropped frame");
  refuse_if(actions.decapsulate && !actions.qp, "decap needs a qp action to deliver the frame to");
  refuse_if(actions.decapsulate && rule.match.value().get(field("vxlan")) == 0,
            "decap needs a rule that matches only VXLAN; add vxlan or vxlan.vni");
  refuse_if(rule.flags.egress && actions.qp, "an egress rule cannot deliver to a qp; use mirror");
}

void validate_kind(const Rule& rule) {
  if (rule.kind == Kind::kNormal) return;
  refuse_if(rule.flags.dont_trap, "dont_trap goes only with a normal rule");
  refuse_if(rule.priority != 0, "only a normal rule has a priority");
  if (rule.kind == Kind::kMulticast) {
    refuse_if(!rule.actions.decide_fate(), "a multicast rule needs a qp, drop or roce action");
    return;
  }
  refuse_if(rule.flags.egress, "a sniffer or default rule cannot be an egress rule");
  refuse_if(rule.match != Match{}, "a sniffer or default rule takes no match fields");
  refuse_if(!rule.actions.qp || rule.actions != Actions{.qp = rule.actions.qp},
            "a sniffer or default rule takes a qp action and no other");
}

void validate_fault(const Rule& rule) {
  const bool has_impairments = rule.impairments != Impairments{};
  refuse_if(rule.kind != Kind::kNormal || rule.priority != 0 || rule.flags.dont_trap,
            "a fault rule comes before all others, so it takes no type, priority or dont_trap");
  refuse_if(rule.actions != Actions{.drop = rule.actions.drop},
            "a fault rule cannot tag, mirror or deliver; write a second rule for that");
  refuse_if(rule.actions.drop && has_impairments,
            "drop cannot go with another fault; write two rules");
  refuse_if(rule.impairments.jitter_us > rule.impairments.delay_us,
            "jitter needs a delay at least as long");
  refuse_if(rule.impairments.reorder != 0 &&
                (rule.impairments.delay_us | rule.impairments.bits_per_second) != 0,
            "reorder cannot go with delay or rate; a delay with jitter reorders too");
}

}  // namespace

bool Match::admits(const Key& key) const {
  uint64_t differences = 0;
  for (size_t word = 0; word < kKeyWords; ++word) {
    differences |= (key.words[word] & mask_.words[word]) ^ value_.words[word];
  }
  return differences == 0;
}

Match& Match::require(Field field, Value value, Value mask) {
  if ((value | mask) > field.full_mask()) {
    throw RuleError(EINVAL, fmt::format("{} has {} bits, too few for value {:#x} with mask {:#x}",
                                        field.name(), field.info().bits, value, mask));
  }
  if ((value & ~mask) != 0) {
    throw RuleError(EINVAL, fmt::format("{} has value bits outside its mask; expected {}",
                                        term_text(field, {value, mask}),
                                        term_text(field, {value & mask, mask})));
  }
  narrow(field, value, mask, field);
  return *this;
}

void Match::narrow(Field field, Value value, Value mask, Field cause) {
  // "Has no UDP header" holds for packets that are not even IP, so it needs nothing.
  const bool denial = field.info().format == Format::kFlag && mask != 0 && value == 0;
  if (const auto needed = prerequisite_of(field); needed && !denial) {
    narrow(needed->field, needed->value, needed->field.full_mask(), cause);
  }
  const Masked held{value_.get(field), mask_.get(field)};
  if (((held.value ^ value) & held.mask & mask) != 0) {
    throw RuleError(EINVAL,
                    fmt::format("{}{} contradicts {} in the same rule",
                                field == cause ? "" : cause.name() + " needs ",
                                term_text(field, {value, mask}) + (field == cause ? "" : ", which"),
                                term_text(field, held)));
  }
  value_.merge(field, value);
  mask_.merge(field, mask);
}

bool Match::uses(Field field) const {
  if (mask_.get(field) == 0) return false;
  // Of two fields that share bits, the one in use is the one whose prerequisite is matched.
  const auto needed = prerequisite_of(field);
  return field.info().format == Format::kFlag || !needed ||
         value_.get(needed->field) == needed->value;
}

void validate(const Rule& rule) {
  if (rule.priority > kMaxPriority) {
    // ENOMEM is what mlx5 gives, whatever its manual says.
    throw RuleError(ENOMEM, fmt::format("priority {} is too large: priorities go from 0 to {}",
                                        rule.priority, kMaxPriority));
  }
  if (rule.is_fault()) validate_fault(rule);
  validate_kind(rule);
  validate_actions(rule);
}

}  // namespace urnic::steering
