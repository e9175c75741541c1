# The parts of the shim that need no daemon, linked into the program with their hooks. It is not
# among the unit tests, as a sanitizer's own hooks and stack frames keep a pause from being complete.
shim_sources = []
foreach name : ['bare/kernel_access', 'bare/memory_map', 'libc/wait_hooks', 'linking/call_sites',
                'linking/dynamic_linker', 'linking/machine_code', 'threads/signal_gate',
                'threads/sleepers', 'threads/thread_pause', 'threads/wait', 'tools/marks']
  shim_sources += meson.project_source_root() / 'src/provider' / name + '.cpp'
endforeach
provider_headers = declare_dependency(
  compile_args: '-I' + meson.project_build_root() / 'src/layers/provider')

# Without inlining, the standard library's noexcept functions cannot be cancelled asynchronously.
shim_parts = static_library('shim_parts', shim_sources,
  dependencies: provider_headers,
  override_options: ['optimization=2'],
)

provider_test = executable('provider_test',
  'call_sites_test.cpp',
  'kernel_access_test.cpp',
  'spin_test.cpp',
  'thread_pause_test.cpp',
  link_whole: shim_parts,
  dependencies: [provider_headers, abi_deps, test_support, threads, cpp.find_library('dl')],
  override_options: ['optimization=0'],
)

test('provider', provider_test, suite: 'provider', timeout: 120)

# The checker's stacks leave out their own module's frames, so they need a module to themselves.
stacks_sources = []
foreach name : ['bare/bare_memory', 'bare/memory_map', 'check/findings/stacks',
                'linking/dynamic_linker', 'tools/marks']
  stacks_sources += meson.project_source_root() / 'src/provider' / name + '.cpp'
endforeach
checker_stacks = shared_library('checker_stacks', stacks_sources,
  dependencies: [provider_headers, abi_deps],
  gnu_symbol_visibility: 'default',
  override_options: ['optimization=2'],
)

checker_test = executable('checker_test',
  'range_index_test.cpp',
  'stacks_test.cpp',
  link_with: checker_stacks,
  dependencies: [provider_headers, abi_deps, test_support, threads, cpp.find_library('dl')],
  export_dynamic: true,
  override_options: ['optimization=0'],
)

test('checker', checker_test, suite: 'provider')
