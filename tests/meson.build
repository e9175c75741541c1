gtest = [dependency('gtest_main'), dependency('gmock')]
rapidcheck = cpp.find_library('rapidcheck')

# Tests include their helpers as "support/NAME.h".
test_support = declare_dependency(
  include_directories: include_directories('.'),
  compile_args: ['-DURNIC_TEST_DATA="@0@"'.format(meson.current_source_dir() / 'data')] +
                (get_option('fuzzers') ? ['-fno-sanitize=fuzzer-no-link'] : []),
  dependencies: gtest,
)

unit_tests = {}
subdir('wire')
subdir('steering')
subdir('transport')
subdir('mad')
subdir('fabric')
subdir('report')
subdir('config')
subdir('dataplane')
subdir('ctrl')
if get_option('unit_tests')
  foreach name, program : unit_tests
    test(name, program, suite: 'unit', timeout: 600)
  endforeach
endif

subdir('provider')
needing_no_daemon = [provider_test, checker_test]
foreach name, program : unit_tests
  needing_no_daemon += program
endforeach
alias_target('unit-tests', needing_no_daemon)
if meson.is_cross_build()
  subdir('emulation')
endif

subdir('verbs')
subdir('pinning')
subdir('soak')
subdir('system')
subdir('fuzz')
