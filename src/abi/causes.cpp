#include "abi/causes.h"

#include <algorithm>

namespace urnic::abi {
namespace {

/// After a word that ends in one of these, a number is a name, and so part of the cause.
constexpr std::string_view kWordsBeforeCodes[] = {"opcode", "status", "type",     "flags", "mask",
                                                  "option", "level",  "command",  "query", "class",
                                                  "reason", "space",  "supported"};

constexpr bool is_decimal_digit(char letter) { return letter >= '0' && letter <= '9'; }

constexpr bool is_part_of_word(char letter) {
  return is_decimal_digit(letter) || (letter >= 'a' && letter <= 'z') ||
         (letter >= 'A' && letter <= 'Z') || letter == '_' || letter == '.' || letter == ':';
}

/// The word, number or address at the start of `text`, without a colon that only follows it.
std::string_view first_word(std::string_view text) {
  std::string_view word(text.begin(), std::ranges::find_if_not(text, is_part_of_word));
  if (word.ends_with(':') && (!word.ends_with("::") || word.ends_with(":::")))
    word.remove_suffix(1);
  return word;
}

bool is_number_or_address(std::string_view word) {
  return is_decimal_digit(word.front()) || word.find(':') != std::string_view::npos;
}

bool announces_code(std::string_view word) {
  return std::ranges::any_of(kWordsBeforeCodes,
                             [&](std::string_view ending) { return word.ends_with(ending); });
}

}  // namespace

std::string cause_of(std::string_view line) {
  if (const size_t end = line.find(": QP 0x"); end < line.find(' ')) line.remove_prefix(end);
  std::string cause;
  bool expects_code = false;
  while (!line.empty()) {
    const std::string_view word = first_word(line);
    if (word.empty()) {
      cause += line.front();
      line.remove_prefix(1);
      continue;
    }
    cause += is_number_or_address(word) && !expects_code ? "#" : word;
    if (word != "is") expects_code = announces_code(word);
    line.remove_prefix(word.size());
  }
  return cause;
}

bool CauseTally::add(std::string_view line) {
  std::string cause = cause_of(line);
  if (const auto known = places_.find(cause); known != places_.end()) {
    Count& count = counts_[known->second];
    count.last_line = line;
    return ++count.times <= lines_per_cause_;
  }
  if (counts_.size() < kMaxCauses) {
    counts_.push_back({std::string(line), 1});
    places_.emplace(std::move(cause), counts_.size() - 1);
  }
  return true;
}

std::vector<std::string> CauseTally::counts() const {
  std::vector<std::string> lines;
  for (const auto& [last_line, times] : counts_) {
    if (times <= lines_per_cause_) continue;
    lines.push_back(std::to_string(times) + " times in all: " + last_line);
  }
  return lines;
}

bool WithheldLines::add(std::string_view line) {
  const bool is_new = !remove(line);
  if (lines_.size() == kMaxCauses) lines_.pop_front();
  lines_.emplace_back(line);
  return is_new;
}

bool WithheldLines::remove(std::string_view line) {
  const std::string cause = cause_of(line);
  return std::erase_if(lines_, [&](const auto& known) { return cause_of(known) == cause; }) != 0;
}

}  // namespace urnic::abi
