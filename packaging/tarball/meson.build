# The tarball's programs and shim: the same objects as the installed ones, linked again so that they
# need little but glibc. Only scripts/build-tarball builds them.
#
# A library that is not named here stays shared, and the script ships it. That is meant for those
# under the LGPL, which a user must be able to replace.

# DPDK's drivers that need no further library. Each is left out if this DPDK does not have it.
wanted_drivers = [
  'af_packet', 'memif', 'null', 'pcap', 'ring', 'tap', 'vhost', 'virtio',
  'bnxt', 'e1000', 'ena', 'gve', 'i40e', 'iavf', 'ice', 'igc', 'ixgbe', 'vmxnet3',
]
# These register themselves from constructors, so all of each archive is linked.
dpdk_parts = [
  'bus_pci', 'bus_vdev', 'common_iavf', 'cryptodev', 'dmadev', 'eal', 'ethdev', 'gso', 'hash',
  'ip_frag', 'kvargs', 'log', 'argparse', 'mbuf', 'mempool', 'mempool_ring', 'meter', 'net', 'pci',
  'rcu', 'ring', 'security', 'telemetry', 'timer', 'vhost',
]

fs = import('fs')
dpdk_folder = dpdk.get_variable(pkgconfig: 'libdir')
drivers = []
foreach driver : wanted_drivers
  if fs.is_file(dpdk_folder / 'librte_net_@0@.a'.format(driver))
    drivers += driver
    dpdk_parts += 'net_' + driver
  endif
endforeach
dpdk_archives = []
foreach part : dpdk_parts
  archive = dpdk_folder / 'librte_@0@.a'.format(part)
  if fs.is_file(archive)
    dpdk_archives += archive
  endif
endforeach

runtime = static_library('tarball_runtime', 'glibc_2_34.cpp', 'private_unwinder.cpp',
  pic: true,
  build_by_default: false,
)
libraries = static_library('tarball_libraries', 'compiled_libraries.cpp', 'pcap_without_dbus.cpp',
  cpp_args: '-ffunction-sections',
  dependencies: [fmt, spdlog, dependency('tomlplusplus'), dependency('libpcap')],
  build_by_default: false,
)

# The script reads the map for the licences.
write_map = '-Wl,-Map=' + meson.current_build_dir() / '@0@.map'
program_link_args = [
  '-static-libstdc++', '-static-libgcc', '-Wl,--gc-sections',
  # DT_RPATH, unlike DT_RUNPATH, comes before LD_LIBRARY_PATH and serves the libraries too.
  '-Wl,--disable-new-dtags,-rpath,$ORIGIN/../lib/urnic',
]
static_libraries = ['-l:libpcap.a', '-l:libz.a', '-l:libbsd.a', '-l:libmd.a']

tarball_parts = [
  executable('urnic',
    objects: urnic.extract_all_objects(recursive: false),
    dependencies: [ctrl, dependency('fuse3'), dependency('libdw')],
    link_whole: [runtime, libraries],
    link_args: [program_link_args, write_map.format('urnic'), static_libraries],
    build_by_default: false,
  ),
  executable('urnicd', 'built_in_drivers.cpp',
    objects: urnicd.extract_all_objects(recursive: false),
    cpp_args: '-DURNIC_BUILT_IN_DRIVERS="@0@"'.format(', '.join(drivers)),
    dependencies: ctrl,
    link_whole: [runtime, libraries],
    link_args: [program_link_args, write_map.format('urnicd'),
                '-Wl,--push-state,--whole-archive,@0@,--pop-state'.format(','.join(dpdk_archives)),
                static_libraries, '-lnuma'],
    build_by_default: false,
  ),
  shared_library('urnic',
    objects: shim.extract_all_objects(recursive: false),
    dependencies: shim_deps,
    link_whole: runtime,
    link_args: [shim_link_args, '-static-libgcc', write_map.format('liburnic')],
    link_depends: version_script,
    soversion: soversion,
    build_by_default: false,
  ),
]

# These name no prefix.
foreach page, command : man_commands
  tarball_parts += custom_target('tarball-' + page,
    output: page,
    command: [command, 'urnicd.toml', 'share/doc/urnic'],
    depend_files: man_tools,
    capture: true,
  )
endforeach

# The heap's hooks need only glibc as they are.
alias_target('tarball-parts', tarball_parts, heap_hooks, completions, example_programs)
