urnicd = executable('urnicd', 'main.cpp', 'dpdk_guards.cpp', 'log.cpp',
  dependencies: [layer_headers, ctrl, dependency('CLI11')],
  install: true,
)
