soak_client = executable('soak_client', 'client.cpp',
  dependencies: [test_support, ibverbs, dependency('librdmacm')],
  override_options: ['optimization=1'],
)
alias_target('soak-programs', soak_client, pinning_test, urnic, urnicd, shim)
