unit_tests += {'dataplane': executable('dataplane_test',
  'client_memory_test.cpp', 'doorbells_test.cpp', 'event_pipe_test.cpp', 'mapped_pages_test.cpp',
  'naps_test.cpp',
  dependencies: [dataplane, test_support],
  override_options: ['optimization=0'],
  build_by_default: false,
)}
