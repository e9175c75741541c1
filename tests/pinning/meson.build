# Linked to the stock library alone, so that the model can be checked on another NIC.
pinning_test = executable('pinning_test', 'main.cpp',
  dependencies: [test_support, ibverbs, fmt, threads, dependency('nlohmann_json')],
  override_options: ['optimization=1'],
)
