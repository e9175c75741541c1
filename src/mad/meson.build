mad_headers = layer_headers
mad_deps = [layer_headers, wire]
mad = declare_dependency(
  link_with: static_library('mad',
    'administrator.cpp',
    'agent.cpp',
    'connection.cpp',
    'connection_manager.cpp',
    'multicast.cpp',
    'performance.cpp',
    'rmpp.cpp',
    'sa_records.cpp',
    dependencies: mad_deps,
  ),
  dependencies: mad_deps,
)
