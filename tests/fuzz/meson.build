fuzz_sources = files(
  '../transport/harness.cpp',
  'bench_device.cpp',
  'control.cpp',
  'control_management.cpp',
  'control_program.cpp',
  'control_verbs.cpp',
  'frames.cpp',
  'live_pair.cpp',
  'mads.cpp',
  'main.cpp',
  'mangle.cpp',
  'queues.cpp',
  'rules.cpp',
)
fuzz_setup = {
  'include_directories': include_directories('..'),
  'dependencies': [ctrl, dpdk, dependency('gmock')],
}

if get_option('fuzzers')
  fuzzers = executable('fuzzers', fuzz_sources, link_args: '-fsanitize=fuzzer', kwargs: fuzz_setup)
  foreach name, runs : {'control': 500, 'frames': 2000, 'mads': 4000, 'queues': 4000, 'rules': 4000}
    test('fuzz_' + name, find_program('run'),
      args: [meson.project_build_root(), name, '', '-seed=1', '-runs=@0@'.format(runs)],
      depends: fuzzers,
      suite: 'fuzz',
      timeout: 600,
    )
  endforeach

  sanitized = [fuzzers]
  foreach name, program : unit_tests
    sanitized += program
  endforeach
  alias_target('sanitized', sanitized)
else
  # This only gives the linter a command.
  static_library('fuzzers', fuzz_sources, build_by_default: false, kwargs: fuzz_setup)
endif
