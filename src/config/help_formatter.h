// The layout of --help in urnic and urnicd. CLI11's own changes between its versions, and since 2.5
// it reflows the tables in a footer. packaging/help_text.py reads this layout, to make the man
// pages and the completions.
#pragma once

#include <CLI/CLI.hpp>
#include <string>

namespace urnic::config {

class HelpFormatter : public CLI::Formatter {
 public:
  std::string make_help(const CLI::App* app, std::string name,
                        CLI::AppFormatMode /*mode*/) const override {
    std::string positionals;
    std::string options;
    for (const CLI::Option* option : app->get_options()) {
      const bool is_positional = option->get_positional();
      (is_positional ? positionals : options) +=
          entry(make_option_name(option, is_positional) + make_option_opts(option),
                option->get_description());
    }
    std::string subcommands;
    for (const CLI::App* subcommand : app->get_subcommands({})) {
      subcommands += entry(subcommand->get_name(), subcommand->get_description());
    }
    const std::string footer = app->get_footer();
    return app->get_description() + '\n' + make_usage(app, name) +
           section("Positionals", positionals) + section("Options", options) +
           section("Subcommands", subcommands) + (footer.empty() ? "" : '\n' + footer + '\n');
  }

  std::string make_usage(const CLI::App* app, std::string name) const override {
    std::string usage = "Usage: " + name + " [OPTIONS]";
    for (const CLI::Option* option : app->get_options()) {
      if (option->get_positional()) usage += ' ' + make_option_usage(option);
    }
    if (!app->get_subcommands({}).empty()) {
      usage += app->get_require_subcommand_min() == 0 ? " [SUBCOMMAND]" : " SUBCOMMAND";
    }
    return usage + '\n';
  }

 private:
  static constexpr size_t kDescriptionColumn = 30;

  static std::string section(const std::string& title, const std::string& entries) {
    return entries.empty() ? "" : '\n' + title + ":\n" + entries;
  }

  /// The description starts on the next line if the name reaches its column.
  static std::string entry(const std::string& name, const std::string& description) {
    const std::string next_line = '\n' + std::string(kDescriptionColumn, ' ');
    std::string text = "  " + name;
    if (text.size() < kDescriptionColumn) {
      text.resize(kDescriptionColumn, ' ');
    } else {
      text += next_line;
    }
    for (const char character : description) {
      text += character == '\n' ? next_line : std::string(1, character);
    }
    return text + '\n';
  }
};

}  // namespace urnic::config
