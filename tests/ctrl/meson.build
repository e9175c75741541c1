# These two are each built from one source file, which needs none of the daemon's DPDK.
unit_tests += {'incident_text': executable('incident_text_test', 'incident_text_test.cpp',
  meson.project_source_root() / 'src/ctrl/explain/incident_text.cpp',
  dependencies: [ctrl_headers, config, transport, test_support],
  override_options: ['optimization=0'],
  build_by_default: false,
)}

unit_tests += {'journal': executable('journal_test', 'journal_test.cpp',
  meson.project_source_root() / 'src/ctrl/explain/journal.cpp',
  dependencies: [ctrl_headers, config, transport, spdlog, test_support],
  override_options: ['optimization=0'],
  build_by_default: false,
)}
