example_programs = [
  executable('urnic-vxlan-example', 'vxlan_tenants.c', dependencies: ibverbs, install: true),
  executable('urnic-reconnect-example', 'reconnect.c',
    dependencies: [ibverbs, dependency('librdmacm')],
    install: true,
  ),
]
