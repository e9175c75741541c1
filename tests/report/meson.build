unit_tests += {'report': executable('report_test',
  'report_test.cpp',
  dependencies: [report, test_support],
  override_options: ['optimization=0'],
  build_by_default: false,
)}
