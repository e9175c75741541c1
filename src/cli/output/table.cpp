#include "cli/output/table.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

namespace urnic::cli {
namespace {

std::string with_si_prefix(double value) {
  constexpr std::array kPrefixes{"", "k", "M", "G", "T"};
  size_t prefix = 0;
  for (; value >= 999.5 && prefix + 1 < kPrefixes.size(); ++prefix) value /= 1000;
  return fmt::format("{:.3g}{}", value, kPrefixes[prefix]);
}

bool is_identifier(std::string_view key) {
  return key == "qp" || key == "peer_qp" || key == "key" || key == "region" || key == "address" ||
         key == "iova" || key.ends_with("_psn");
}

}  // namespace

std::string cell_text(std::string_view key, const Json& value) {
  if (value.empty()) return "-";
  if (value.is_boolean()) return value.get<bool>() ? "yes" : "no";
  if (value.is_number_float()) return with_si_prefix(value.get<double>());
  if (value.is_number()) {
    const auto number = value.get<uint64_t>();
    return is_identifier(key) ? fmt::format("{:#x}", number) : std::to_string(number);
  }
  std::string text;
  // Iterating over a string gives just that string.
  for (const auto& part : value.items()) {
    text.append(text.empty() ? "" : ",") += value.is_object()
                                                ? part.key() + '=' + part.value().dump()
                                                : part.value().get<std::string>();
  }
  // A program chooses its own name, and must not get to drive the operator's terminal.
  std::ranges::replace_if(text, [](unsigned char byte) { return byte < ' ' || byte > '~'; }, '?');
  return text;
}

Table::Table(std::span<const Column> columns) : columns_(columns), widths_(columns.size()) {
  for (const Column& column : columns_) add_cell(column.heading);
}

void Table::add(const Json& row) {
  for (const Column& column : columns_) {
    std::string text = cell_text(column.key, row.at(column.key));
    if (column.out_of != nullptr) text += '/' + cell_text(column.out_of, row.at(column.out_of));
    add_cell(std::move(text));
  }
}

void Table::add_cell(std::string text) {
  size_t& width = widths_[cells_.size() % columns_.size()];
  width = std::max(width, text.size());
  cells_.push_back(std::move(text));
}

std::string Table::line(size_t index) const {
  const auto cells = std::span(cells_).subspan(index * columns_.size(), columns_.size());
  std::string text;
  for (size_t i = 0; i + 1 < cells.size(); ++i) {
    text.append(cells[i]).append(widths_[i] - cells[i].size() + 2, ' ');
  }
  return text + cells.back();
}

}  // namespace urnic::cli
