abi_deps = [layer_headers, verbs_headers]
fingerprint = custom_target(
  output: 'fingerprint.cpp',
  depfile: 'fingerprint.d',
  command: [python, files('../../scripts/lib/fingerprint.py'), meson.current_source_dir(),
            meson.project_version(), '@OUTPUT@', '@DEPFILE@'],
)
abi = declare_dependency(
  link_with: [
    static_library('abi', 'causes.cpp', 'process_limits.cpp', 'socket.cpp',
                   dependencies: abi_deps, pic: true),
    # Apart, so that the other sources can be linted before anything is built.
    static_library('fingerprint', fingerprint, dependencies: abi_deps, pic: true),
  ],
  dependencies: abi_deps,
)
