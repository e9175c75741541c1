// Makes the tables of keys in docs/reference/configuration.md and fabric.md, from which the man
// pages and the completion of --set are made in turn.
#include <gtest/gtest.h>

#include <fstream>

#include "config/fabric/keys.h"
#include "config/keys/keys.h"
#include "config_support.h"

namespace urnic::config {
namespace {

constexpr std::string_view kTableHead = "| Key | Values | Default | Meaning |\n|---|---|---|---|\n";

/// The words of an error message, with its choices and examples as code.
std::string values_in_markdown(std::string values) {
  if (values.starts_with("one of \"")) std::ranges::replace(values, '"', '`');
  if (const size_t example = values.find("such as "); example != std::string::npos) {
    values.insert(example + std::strlen("such as "), "`").append("`");
  }
  values.front() = static_cast<char>(std::toupper(values.front()));
  return values;
}

std::string reference_of(const Keys& keys, std::string_view table) {
  std::string rows(kTableHead);
  for (const Key& key : keys) {
    if (key.table() != table || key.has_members()) continue;
    const Shown first_value = key.type.show();
    EXPECT_TRUE(first_value || !key.fallback.empty()) << key.name << " needs its default in words";
    rows += fmt::format(
        "| `{}` | {} | {} | {} |\n", key.last_part(), values_in_markdown(key.type.values),
        key.fallback.empty() ? "`" + first_value.value_or("") + "`" : key.fallback, key.meaning);
  }
  return rows;
}

/// Replaces the first table after the `heading`.
void refresh_table(std::string& page, const std::string& heading, const std::string& table) {
  const size_t start = page.find("| Key |", page.find("\n" + heading + "\n"));
  ASSERT_NE(start, std::string::npos) << "the page needs the heading " << heading << " and a table";
  page.replace(start, page.find("\n\n", start) + 1 - start, table);
}

void expect_reference(const std::string& file, const Keys& keys) {
  const std::string path = URNIC_CHECKOUT "/" + file;
  std::string page = contents_of(path);
  refresh_table(page, "## The file", reference_of(keys, ""));
  for (const Key& key : keys) {
    if (!key.has_members()) continue;
    const std::string header = fmt::format("[{}]", key.name);
    refresh_table(
        page,
        fmt::format("### `{}`", key.type.shape == Shape::kTableList ? "[" + header + "]" : header),
        reference_of(keys, key.name));
  }
  if (std::getenv("URNIC_REFRESH_REFERENCE") != nullptr) std::ofstream(path) << page;
  EXPECT_EQ(contents_of(path), page)
      << file
      << " is stale. To refresh it, run:\n"
         "  meson compile -C build-test config_test && "
         "URNIC_REFRESH_REFERENCE=1 build-test/tests/config/config_test";
}

TEST(ConfigReference, IsWhatTheTableOfKeysSays) {
  Draft draft;
  expect_reference("docs/reference/configuration.md", keys_of(draft));
}

TEST(FabricReference, IsWhatTheTableOfKeysSays) {
  FabricDraft draft;
  expect_reference("docs/reference/fabric.md", fabric_keys(draft));
}

}  // namespace
}  // namespace urnic::config
