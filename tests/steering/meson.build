unit_tests += {'steering': executable('steering_test',
  'fault_test.cpp',
  'operator_test.cpp',
  'property_test.cpp',
  'verbs_test.cpp',
  dependencies: [steering, test_support, rapidcheck],
  build_by_default: false,
)}
