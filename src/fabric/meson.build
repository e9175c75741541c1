fabric_deps = [layer_headers, wire]
fabric = declare_dependency(
  link_with: static_library('fabric',
    'layout.cpp',
    'topology.cpp',
    dependencies: fabric_deps,
    cpp_args: packet_path_flags,
  ),
  dependencies: fabric_deps,
)
