# For tests that include "support/pcap.h".
pcap = dependency('libpcap')

unit_tests += {'wire': executable('wire_test',
  'crc32_test.cpp',
  'formats_test.cpp',
  'packet_test.cpp',
  'run_headers_test.cpp',
  dependencies: [wire, test_support, pcap, dependency('zlib')],
  build_by_default: false,
)}
