version_script = meson.current_source_dir() / 'liburnic.map'

soversion = '0'

shim = shared_library('urnic',
  'daemon/arena.cpp',
  'daemon/connection.cpp',
  'daemon/explain.cpp',
  'daemon/fork.cpp',
  'datapath/cq_poll.cpp',
  'datapath/feeders.cpp',
  'datapath/post_send.cpp',
  'datapath/post_wr.cpp',
  'datapath/work_queues.cpp',
  'libc/cm_file.cpp',
  'libc/descriptor_hooks.cpp',
  'libc/directory_hooks.cpp',
  'libc/dlopen_hook.cpp',
  'libc/getifaddrs_hook.cpp',
  'libc/kernel_files.cpp',
  'libc/path_hooks.cpp',
  'libc/sysfs.cpp',
  'libc/umad_file.cpp',
  'memory/memory_map.cpp',
  'memory/page_file.cpp',
  'memory/populate.cpp',
  'memory/shared_pages.cpp',
  'verbs/address.cpp',
  'verbs/api.cpp',
  'verbs/context.cpp',
  'verbs/cq.cpp',
  'verbs/devices.cpp',
  'verbs/domains.cpp',
  'verbs/events.cpp',
  'verbs/flows.cpp',
  'verbs/qp.cpp',
  'verbs/queries.cpp',
  'verbs/regions.cpp',
  'verbs/rss.cpp',
  'verbs/srq.cpp',
  'verbs/unsupported.cpp',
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
