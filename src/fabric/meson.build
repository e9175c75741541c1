fabric_deps = [layer_headers, wire]
fabric = declare_dependency(
  link_with: static_library('fabric',
    'faults.cpp',
    'flow_control.cpp',
    'history_recorder.cpp',
    'layout.cpp',
    'network.cpp',
    'packet.cpp',
    'routes.cpp',
    'samples.cpp',
    'switching.cpp',
    'topology.cpp',
    dependencies: fabric_deps,
    cpp_args: packet_path_flags,
  ),
  dependencies: fabric_deps,
)
