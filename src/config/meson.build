# The settings hold two plain structures of mad and transport, whose code is not linked.
config_headers = [layer_headers, mad_headers, transport_headers]
libnl_route = dependency('libnl-route-3.0', include_type: 'system')
config_deps = [config_headers, wire, abi, steering, fabric]
config = declare_dependency(
  link_with: static_library('config',
    'config.cpp',
    'host_interface.cpp',
    'operator_rules.cpp',
    'text_file.cpp',
    'fabric/fabric_file.cpp',
    'fabric/keys.cpp',
    'fabric/quantities.cpp',
    'fabric/wiring.cpp',
    'keys/assignment.cpp',
    'keys/device.cpp',
    'keys/fabric_nics.cpp',
    'keys/keys.cpp',
    'keys/listing.cpp',
    'syntax/shell_value.cpp',
    'syntax/toml_text.cpp',
    'types/host_types.cpp',
    'types/key.cpp',
    'types/network_types.cpp',
    'types/spelling.cpp',
    'types/value.cpp',
    dependencies: [config_deps, dependency('tomlplusplus'), libnl_route],
  ),
  dependencies: config_deps,
)
