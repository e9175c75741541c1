unit_tests += {'fabric': executable('fabric_test',
  'history_test.cpp',
  'network_test.cpp',
  dependencies: [fabric, test_support],
  build_by_default: false,
)}
