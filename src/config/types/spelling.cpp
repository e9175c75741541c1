#include "config/types/spelling.h"

#include <algorithm>
#include <cctype>
#include <vector>

namespace urnic::config {
namespace {

std::string folded(std::string_view text) {
  // No key or name is longer, and the work grows with the length.
  constexpr size_t kMaxLetters = 100;
  std::string letters(text.substr(0, kMaxLetters));
  for (char& letter : letters) {
    letter = letter == '-' ? '_' : static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  }
  return letters;
}

}  // namespace

size_t edit_distance(std::string_view typed, std::string_view right) {
  const std::string from = folded(typed);
  const std::string to = folded(right);
  // edits(i, j) makes the first i letters of `from` into the first j letters of `to`.
  std::vector<size_t> cells((from.size() + 1) * (to.size() + 1));
  const auto edits = [&](size_t i, size_t j) -> size_t& { return cells[i * (to.size() + 1) + j]; };
  for (size_t i = 0; i <= from.size(); ++i) {
    for (size_t j = 0; j <= to.size(); ++j) {
      if (i == 0 || j == 0) {
        edits(i, j) = i + j;
        continue;
      }
      edits(i, j) = std::min({edits(i - 1, j) + 1, edits(i, j - 1) + 1,
                              edits(i - 1, j - 1) + (from[i - 1] == to[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && from[i - 1] == to[j - 2] && from[i - 2] == to[j - 1]) {
        edits(i, j) = std::min(edits(i, j), edits(i - 2, j - 2) + 1);
      }
    }
  }
  return cells.back();
}

size_t word_distance(std::string_view typed, std::string_view right) {
  const std::string from = folded(typed);
  const std::string to = folded(right);
  const bool is_prefix = !from.empty() && (from.starts_with(to) || to.starts_with(from));
  return is_prefix && from != to ? 1 : edit_distance(from, to);
}

const std::string& nearest_word(std::string_view typed, std::span<const std::string> words) {
  return *std::ranges::min_element(
      words, {}, [&](const std::string& word) { return word_distance(typed, word); });
}

}  // namespace urnic::config
