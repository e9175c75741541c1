// Finds what someone meant to type.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace urnic::config {

/// How many letters must be added, dropped, changed or swapped to make one text the other. Case
/// does not count, nor the difference between '-' and '_'.
size_t edit_distance(std::string_view typed, std::string_view right);

/// The same, but a word that is only cut short or lengthened, such as "warning", is one edit away.
size_t word_distance(std::string_view typed, std::string_view right);

/// The first of the nearest `words`, of which there must be one.
const std::string& nearest_word(std::string_view typed, std::span<const std::string> words);

}  // namespace urnic::config
