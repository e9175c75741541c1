// One program holds all the fuzzers, which saves CI four builds. --fuzzer=NAME chooses.
#include <spdlog/spdlog.h>

#include <map>

#include "fuzzer.h"

namespace urnic::fuzz {
namespace {

void (*chosen_fuzzer)(Input) = nullptr;

void choose_fuzzer(std::span<char*> arguments) {
  const std::map<std::string_view, void (*)(Input)> fuzzers{{"--fuzzer=control", fuzz_control},
                                                            {"--fuzzer=frames", fuzz_frames},
                                                            {"--fuzzer=mads", fuzz_mads},
                                                            {"--fuzzer=queues", fuzz_queues},
                                                            {"--fuzzer=rules", fuzz_rules}};
  for (const char* argument : arguments) {
    if (fuzzers.contains(argument)) chosen_fuzzer = fuzzers.at(argument);
  }
  if (chosen_fuzzer != nullptr) return;
  fmt::print(stderr, "give --fuzzer=NAME: control, frames, mads, queues or rules\n");
  std::exit(EXIT_FAILURE);
}

}  // namespace

void require(bool holds, std::string_view promise) {
  if (holds) return;
  fmt::print(stderr, "broken promise: {}\n", promise);
  std::abort();
}

}  // namespace urnic::fuzz

extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  spdlog::set_level(spdlog::level::off);
  urnic::fuzz::choose_fuzzer({*argv, static_cast<size_t>(*argc)});
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  urnic::fuzz::chosen_fuzzer(urnic::fuzz::Input({data, size}));
  return 0;
}
