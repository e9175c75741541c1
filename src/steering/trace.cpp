#include "steering/trace.h"

#include <fmt/format.h>

#include "steering/language/value_text.h"

namespace urnic::steering {
namespace {

bool is_on(Path path, Chain chain) {
  switch (chain) {
    case Chain::kFault: return false;
    case Chain::kSniffer: return path != Path::kUnclaimed;
    case Chain::kIngress: return path == Path::kReceived;
    case Chain::kEgress: return path == Path::kSent;
    case Chain::kDefault: return path == Path::kUnclaimed;
  }
  return false;
}

/// Describes the first field in which the key fails the match. Empty if there is none.
std::string first_difference(const Match& match, const Key& key) {
  for (const Field field : kAllFields) {
    if (!match.uses(field)) continue;
    const Masked wanted{match.value().get(field), match.mask().get(field)};
    if ((key.get(field) & wanted.mask) == wanted.value) continue;
    return fmt::format("wants {}, but the frame has {}", term_text(field, wanted),
                       term_text(field, {key.get(field), field.full_mask()}));
  }
  return {};
}

bool same_stage(const Rule& one, const Rule& other) {
  return chain_of(one) == chain_of(other) && stage_of(one) == stage_of(other);
}

}  // namespace

Trace trace(const FlowTable& table, const wire::Packet& packet, Path path) {
  return trace(table.list(), packet, path, SIZE_MAX);
}

Trace trace(std::span<const ListedRule> rules, const wire::Packet& packet, Path path,
            size_t max_misses) {
  Key key{};
  key.extract(packet, kAllWords);
  Trace result;
  size_t misses = 0;
  ListedRule winner{};  // the first hit in the latest stage that had one
  for (const ListedRule& listed : rules) {
    const Rule& rule = *listed.rule;
    if (!is_on(path, chain_of(rule))) continue;
    const bool contested = winner.rule != nullptr && same_stage(*winner.rule, rule);
    const bool equal = contested && winner.rule->match == rule.match;
    if (winner.rule != nullptr && ends_search(*winner.rule) && !equal) continue;

    const Match match = effective_match(rule);
    const bool matches = match.admits(key);
    if (matches && (!contested || equal)) {
      if (!contested) winner = listed;
      result.steps.push_back({listed.id, &rule, true});
    } else if (++misses > max_misses) {
      ++result.misses_omitted;
    } else {
      std::string reason =
          matches ? fmt::format("matches, but so does rule {}, which is older", winner.id)
                  : first_difference(match, key);
      result.steps.push_back({listed.id, &rule, false, std::move(reason)});
    }
  }
  if (winner.rule != nullptr) {
    const Rule& last = *winner.rule;
    result.claimed = path == Path::kUnclaimed || (ends_search(last) && !last.actions.pass);
    result.dropped = last.actions.drop;
  }
  return result;
}

}  // namespace urnic::steering
