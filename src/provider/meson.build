version_script = meson.current_source_dir() / 'liburnic.map'

soversion = '0'

shim = shared_library('urnic',
  'address.cpp',
  'api.cpp',
  'arena.cpp',
  'cm_file.cpp',
  'context.cpp',
  'cq.cpp',
  'cq_poll.cpp',
  'devices.cpp',
  'directory_hooks.cpp',
  'dlopen_hook.cpp',
  'domains.cpp',
  'events.cpp',
  'explain.cpp',
  'feeders.cpp',
  'flows.cpp',
  'getifaddrs_hook.cpp',
  'kernel_files.cpp',
  'libc_hooks.cpp',
  'link.cpp',
  'memory_map.cpp',
  'page_file.cpp',
  'pages.cpp',
  'post_send.cpp',
  'post_wr.cpp',
  'qp.cpp',
  'queries.cpp',
  'regions.cpp',
  'rss.cpp',
  'shared_pages.cpp',
  'srq.cpp',
  'sysfs.cpp',
  'umad_file.cpp',
  'unsupported.cpp',
  'work_queues.cpp',
  dependencies: [layer_headers, abi, threads, cpp.find_library('dl')],
  cpp_args: ['-fno-semantic-interposition', '-DURNIC_SONAME="liburnic.so.@0@"'.format(soversion)],
  # The C++ runtime is private, so that a program may bring any other. The stock library stays a
  # dependency because calls on other devices are passed on to it.
  link_args: ['-Wl,--version-script=' + version_script, '-static-libstdc++',
              '-Wl,--exclude-libs,ALL', '-Wl,--gc-sections', '-Wl,-z,nodelete',
              '-Wl,--push-state,--no-as-needed,-libverbs,--pop-state'],
  link_depends: version_script,
  soversion: soversion,
  install: true,
)

# Outside /usr, the dynamic linker may not know the folder.
run_path = get_option('prefix') == '/usr' ? [] : ['-Wl,-rpath,${libdir}']
import('pkgconfig').generate(
  name: 'urnic',
  description: 'Verbs on urnic devices, in place of libibverbs',
  libraries: ['-L${libdir}', run_path, '-Wl,--push-state,--no-as-needed,-lurnic,--pop-state'],
  requires: ['libibverbs'],
)
