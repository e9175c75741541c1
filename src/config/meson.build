# The settings hold two plain structures of mad and transport, whose code is not linked.
config_headers = [layer_headers, mad_headers, transport_headers]
config_deps = [config_headers, wire, abi, steering]
config = declare_dependency(
  link_with: static_library('config',
    'assignment.cpp',
    'config.cpp',
    'device.cpp',
    'host_interface.cpp',
    'host_types.cpp',
    'key.cpp',
    'keys.cpp',
    'listing.cpp',
    'network.cpp',
    'operator_rules.cpp',
    'shell_value.cpp',
    'spelling.cpp',
    'text_file.cpp',
    'toml_text.cpp',
    'value.cpp',
    dependencies: [config_deps, dependency('tomlplusplus'),
                   dependency('libnl-route-3.0', include_type: 'system')],
  ),
  dependencies: config_deps,
)
