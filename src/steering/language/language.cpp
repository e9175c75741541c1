#include "steering/language/language.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cerrno>

#include "steering/flow_table.h"
#include "steering/language/keywords.h"
#include "steering/language/text_lines.h"
#include "steering/language/value_text.h"

namespace urnic::steering {
namespace {

using Words = std::vector<std::string_view>;

constexpr std::string_view kBlanks = " \t\r\n";

const Keyword* find_keyword(std::span<const Keyword> keywords, std::string_view name) {
  const auto found = std::ranges::find(keywords, name, &Keyword::name);
  return found == keywords.end() ? nullptr : &*found;
}

std::vector<std::string> print_keywords(std::span<const Keyword> keywords, const Rule& rule) {
  std::vector<std::string> terms;
  for (const Keyword& keyword : keywords) {
    if (const auto suffix = keyword.print(rule)) {
      terms.push_back(std::string(keyword.name) + *suffix);
    }
  }
  return terms;
}

Words split(std::string_view text, std::string_view separators) {
  Words words;
  for (size_t start = 0; (start = text.find_first_not_of(separators, start)) != text.npos;) {
    words.push_back(text.substr(start, text.find_first_of(separators, start) - start));
    start += words.back().size();
  }
  return words;
}

/// Lower case, with no comment, and with no blanks beside the signs that join a term's parts.
std::string normalised(std::string_view text) {
  constexpr std::string_view kJoiners = "=,/";
  std::string result;
  for (const std::string_view word : split(text.substr(0, text.find('#')), kBlanks)) {
    if (!result.empty() && kJoiners.find(result.back()) == kJoiners.npos &&
        kJoiners.find(word.front()) == kJoiners.npos) {
      result += ' ';
    }
    for (const char c : word) result += c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  }
  return result;
}

void note_once(Words& seen, std::string_view name) {
  if (std::ranges::find(seen, name) != seen.end()) {
    throw RuleError(EINVAL, fmt::format("{}: given twice; expected it once in a rule", name));
  }
  seen.push_back(name);
}

void parse_actions(Rule& rule, std::string_view list) {
  const auto refuse_action = [](std::string_view found) {
    Words usages;
    for (const Keyword& action : all_actions()) usages.push_back(action.usage);
    refuse("actions", fmt::format("some of {}", fmt::join(usages, ", ")), found);
  };
  Words seen;
  for (const std::string_view text : split(list, ",")) {
    const Term term(text, ':');
    note_once(seen, term.name);
    if (const Keyword* action = find_keyword(all_actions(), term.name)) {
      action->parse(rule, term);
    } else {
      refuse_action(text);
    }
  }
  if (seen.empty()) refuse_action(list);
}

/// Offers the fields of the same header, if `name` starts like one.
[[noreturn]] void refuse_field(std::string_view name) {
  const std::string_view header = name.substr(0, name.rfind('.') + 1);
  std::vector<std::string> similar;
  for (const Field field : kAllFields) {
    const std::string other = field.name();
    if (!header.empty() && other.substr(0, other.rfind('.') + 1) == header)
      similar.push_back(other);
  }
  if (similar.empty()) refuse("unknown field", "a setting or a field such as udp.dport", name);
  refuse("unknown field", fmt::format("one of {}", fmt::join(similar, ", ")), name);
}

void parse_field(Rule& rule, const Term& term) {
  const auto* found = std::ranges::find(kAllFields, term.name, &Field::name);
  if (found == kAllFields.end()) refuse_field(term.name);
  const bool flag = found->info().format == Format::kFlag;
  const std::string_view text = term.argument.value_or(flag ? "1" : "");
  const auto masked = parse_masked(*found, text);
  if (!masked) refuse(term.name, expected_text(*found), text);
  rule.match.require(*found, masked->value, masked->mask);
}

/// Whether the match has another field that needs this one.
bool is_implied(const Match& match, Field field) {
  return std::ranges::any_of(kAllFields, [&](Field child) {
    const auto needed = prerequisite_of(child);
    const bool denial = child.info().format == Format::kFlag && match.value().get(child) == 0;
    return needed && needed->field == field && match.uses(child) && !denial;
  });
}

/// Calls `visit(line, number)` for each line that has a rule, and adds the place to its errors.
void for_each_rule_line(std::string_view text, std::string_view file_name, const auto& visit) {
  for_each_line(text, [&](std::string_view line, unsigned number) {
    const size_t start = line.find_first_not_of(kBlanks);
    if (start == line.npos || line[start] == '#') return;
    try {
      visit(line, number);
    } catch (const RuleError& error) {
      throw RuleError(error.code(), fmt::format("{}:{}: {}", file_name, number, error.what()));
    }
  });
}

}  // namespace

Rule parse_rule(std::string_view text, ActionsAre actions) {
  const std::string line = normalised(text);
  Rule rule;
  Words seen;
  for (const std::string_view word : split(line, " ")) {
    const Term term(word, '=');
    note_once(seen, term.name);
    if (term.name == "actions") {
      parse_actions(rule, term.argument.value_or(""));
    } else if (const Keyword* setting = find_keyword(all_settings(), term.name)) {
      setting->parse(rule, term);
    } else {
      parse_field(rule, term);
    }
  }
  if (actions == ActionsAre::kNeeded && std::ranges::find(seen, "actions") == seen.end()) {
    throw RuleError(EINVAL, "actions: missing; expected a term such as actions=tag:7,qp:0x12");
  }
  validate(rule);
  return rule;
}

void check_rule_count(size_t count) {
  if (count <= FlowTable::kMaxRules) return;
  throw RuleError(ENOSPC,
                  fmt::format("the flow table already has its limit of {} rules; remove some first",
                              FlowTable::kMaxRules));
}

RuleFile parse_rule_file(std::string_view text, std::string_view file_name, size_t other_rules) {
  size_t count = other_rules;
  for_each_rule_line(text, file_name, [&](std::string_view /*line*/, unsigned /*number*/) {
    check_rule_count(++count);
  });
  RuleFile file;
  for_each_rule_line(text, file_name, [&](std::string_view line, unsigned number) {
    file.rules.push_back(parse_rule(line));
    file.lines.push_back(number);
  });
  return file;
}

std::string to_string(const Rule& rule) {
  std::vector<std::string> terms = print_keywords(all_settings(), rule);
  for (const Field field : kAllFields) {
    if (!rule.match.uses(field) || is_implied(rule.match, field)) continue;
    const Masked masked{rule.match.value().get(field), rule.match.mask().get(field)};
    const bool bare = field.info().format == Format::kFlag && masked.value == 1;
    terms.push_back(bare ? field.name() : term_text(field, masked));
  }
  terms.push_back(fmt::format("actions={}", fmt::join(print_keywords(all_actions(), rule), ",")));
  return fmt::to_string(fmt::join(terms, " "));
}

std::string language_help() {
  std::string help = "A rule is: [SETTING...] [FIELD=VALUE[/MASK]...] actions=ACTION[,ACTION...]\n";
  const auto row = [&](std::string_view usage, std::string_view text) {
    help += fmt::format("  {:<22}{}\n", usage, text);
  };
  help += "\nSettings:\n";
  for (const Keyword& setting : all_settings()) row(setting.usage, setting.help);

  help += "\nFields (inner.FIELD looks inside the tunnel; an address also takes /PREFIX-LENGTH):\n";
  for (const Field field : kAllFields) {
    if (field.layer == Layer::kInner) continue;
    const FieldInfo& info = field.info();
    const bool number = info.format == Format::kDecimal || info.format == Format::kHex;
    const std::string_view value = info.format == Format::kFlag ? "[=0]" : "=ADDRESS";
    row(field.name() + (number ? fmt::format("=N ({}-bit)", info.bits) : std::string(value)),
        fmt::format("{}{}", info.help, field.has_inner_form() ? "" : " (no inner form)"));
  }
  help += "\nActions:\n";
  for (const Keyword& action : all_actions()) row(action.usage, action.help);
  return help;
}

}  // namespace urnic::steering
