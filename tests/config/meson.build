unit_tests += {'config': executable('config_test',
  'config_listing_test.cpp',
  'config_reference_test.cpp',
  'config_set_test.cpp',
  'config_support.cpp',
  'config_test.cpp',
  cpp_args: '-DURNIC_CHECKOUT="@0@"'.format(meson.project_source_root()),
  link_args: '-Wl,--wrap=getpwnam,--wrap=getpwuid,--wrap=getgrnam',
  dependencies: [config, test_support, rapidcheck],
  override_options: ['optimization=0'],
  build_by_default: false,
)}

unit_tests += {'operator_rules': executable('operator_rules_test', 'operator_rules_test.cpp',
  cpp_args: '-DURNIC_RULE_SAMPLES="@0@"'.format(meson.current_source_dir() / 'samples'),
  dependencies: [config, test_support],
  override_options: ['optimization=0'],
  build_by_default: false,
)}
