mad_headers = layer_headers
mad_deps = [layer_headers, wire]
mad = declare_dependency(
  link_with: static_library('mad',
    'agent.cpp',
    'performance.cpp',
    'rmpp.cpp',
    'cm/connection.cpp',
    'cm/connection_manager.cpp',
    'sa/administrator.cpp',
    'sa/multicast.cpp',
    'sa/sa_records.cpp',
    dependencies: mad_deps,
  ),
  dependencies: mad_deps,
)
