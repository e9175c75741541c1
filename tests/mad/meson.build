unit_tests += {'mad': executable('mad_test',
  'connection_test.cpp',
  'services_test.cpp',
  dependencies: [mad, test_support, pcap],
  override_options: ['optimization=0'],
  build_by_default: false,
)}
