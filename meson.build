project('urnic', 'c', 'cpp',
  version: '0.1.0',
  license: 'BSD-3-Clause',
  meson_version: '>= 1.0.0',
  default_options: [
    'c_std=gnu11',
    'cpp_std=gnu++20',
    'optimization=2',
    'debug=false',
    'warning_level=2',
    # Code for a shared library cannot inline its own exported functions.
    'b_staticpic=false',
    # One translation unit for each target. That builds and lints in a third of the time, and lets
    # the packet path inline across files. -Dunity=off rebuilds less after a small change.
    'unity=on',
    'unity_size=100',
  ],
)

cpp = meson.get_compiler('cpp')

# Designated initialisers leave the other members zero on purpose.
add_project_arguments('-Wno-missing-field-initializers', language: ['c', 'cpp'])
add_project_arguments('-DURNIC_VERSION="@0@"'.format(meson.project_version()), language: 'cpp')

python = [find_program('python3'), '-B']

# The packet path is many small functions, so it is allowed to grow more by inlining.
packet_path_flags = cpp.get_id() != 'gcc' ? [] : [
  '--param=max-inline-insns-auto=80', '--param=max-inline-insns-single=200', '--param=inline-unit-growth=100',
]
if cpp.get_id() == 'gcc' and host_machine.cpu_family() == 'x86_64'
  # Otherwise a structure is cleared by a string instruction, which takes as long as parsing a frame.
  foreach call : ['memset', 'memcpy']
    packet_path_flags += '-m@0@-strategy=vector_loop:512:noalign,libcall:-1:noalign'.format(call)
  endforeach
endif

if get_option('fuzzers')
  # The enumerations of verbs come from C, where they may hold any integer. The compiler assumes no
  # less unless it is given -fstrict-enums. The other three checks that are left out double the
  # time of the build, and find little that ASan does not.
  sanitizers = ['-fsanitize=address,undefined,fuzzer-no-link', '-fno-sanitize-recover=all',
                '-fno-sanitize=enum,function,null,vptr']
  add_project_arguments(sanitizers, '-gline-tables-only', '-D_GLIBCXX_ASSERTIONS', language: 'cpp')
  add_project_link_arguments(sanitizers, language: 'cpp')
endif

if get_option('b_sanitize') == 'thread'
  # DPDK's rings then use acquire and release, where on x86 they would rely on the processor. The
  # warning is about fences, which here only keep a thread from sleeping through its work, or order
  # writes to another process.
  add_project_arguments('-DRTE_USE_C11_MEM_MODEL', '-Wno-tsan', '-g1', language: 'cpp')
endif

fmt = dependency('fmt')
threads = dependency('threads')
ibverbs = dependency('libibverbs')
verbs_headers = ibverbs.partial_dependency(compile_args: true, includes: true)

subdir('src')
subdir('examples')
subdir('packaging')
if get_option('tests')
  subdir('tests')
endif
subdir('bench')
