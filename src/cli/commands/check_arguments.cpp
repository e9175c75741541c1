#include "cli/commands/check_arguments.h"

namespace urnic::cli {

void add_check_options(CLI::App& app, CheckOptions& options) {
  // A flag takes a value only after "=", and so never takes the next word.
  CLI::Option* check = app.add_flag("--check")->description(
      "Report misuse of RDMA, and give status 66 for it. --check=timing also makes the NIC as "
      "awkward as the standard allows");
  check->each([&options](const std::string& value) {
    // CLI11 gives "true" for a flag without a value.
    if (value != "true" && value != "timing") {
      throw CLI::ValidationError("there is no mode '" + value +
                                 "'; write --check or --check=timing");
    }
    options.enabled = true;
    options.timing |= value == "timing";
  });
  app.add_option("--suppressions", options.suppressions,
                 "Do not report the findings that this file's KIND:PATTERN lines match")
      ->type_name("FILE")
      ->allow_extra_args(false)
      ->needs(check);
  app.add_flag("--no-default-suppressions", options.no_default_suppressions,
               "Also report the known findings in other projects' code")
      ->needs(check);
  app.add_option("--check-json", options.json, "At the end, write all findings here as JSON")
      ->type_name("FILE")
      ->needs(check);
  app.add_flag("--mark-send-buffers", options.mark_send_buffers,
               "Make Valgrind and ASan stop at any access to a send buffer, even a legal read")
      ->needs(check);
}

}  // namespace urnic::cli
