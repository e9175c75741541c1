wire_deps = [layer_headers, fmt, dependency('zlib')]
crc_kernels = []
if host_machine.cpu_family() == 'x86_64'
  foreach name, flags : {'128': ['-msse4.1'], '256_in_halves': ['-mavx2'],
                         '256': ['-mavx2', '-mvpclmulqdq'], '512': ['-mavx512bw', '-mvpclmulqdq']}
    crc_kernels += static_library('crc32_' + name, 'crc32_folding.cpp',
      cpp_args: ['-mpclmul', flags, '-DURNIC_VECTOR_BITS=' + name.split('_')[0],
                 '-DURNIC_KERNEL=fold_crc32_' + name],
      dependencies: layer_headers,
    )
  endforeach
elif host_machine.cpu_family() == 'aarch64'
  crc_kernels += static_library('crc32_128', 'crc32_folding.cpp',
    cpp_args: ['-march=armv8-a+crypto', '-DURNIC_VECTOR_BITS=128', '-DURNIC_KERNEL=fold_crc32_128'],
    dependencies: layer_headers,
  )
  crc_kernels += static_library('crc32_instructions', 'crc32_instructions.cpp',
    cpp_args: '-march=armv8-a+crc',
    dependencies: layer_headers,
  )
endif

wire = declare_dependency(
  link_with: static_library('wire',
    'address.cpp',
    'checksum.cpp',
    'crc32.cpp',
    'header_edits.cpp',
    'icrc.cpp',
    'packet.cpp',
    'pcapng.cpp',
    'route.cpp',
    dependencies: wire_deps,
    link_with: crc_kernels,
    cpp_args: packet_path_flags,
  ),
  dependencies: wire_deps,
)
