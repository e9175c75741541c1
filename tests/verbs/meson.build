buffer_library = shared_module('buffer_library', 'buffer_library.cpp')

# Linked to the stock libraries, as any program is; `urnic run` brings the shim. It uses `wire` only
# to build frames.
verbs_test = executable('verbs_test',
  'descriptor_test.cpp',
  'device_test.cpp',
  'management_test.cpp',
  'memory_test.cpp',
  'moving_fork_test.cpp',
  'moving_mappings_test.cpp',
  'moving_regions_test.cpp',
  'moving_threads_test.cpp',
  'order_test.cpp',
  'pinning_test.cpp',
  'queue_test.cpp',
  'steering_test.cpp',
  'transfer_test.cpp',
  'yield_test.cpp',
  link_depends: buffer_library,
  dependencies: [test_support, layer_headers, wire, ibverbs, dependency('librdmacm'), dependency('libibumad'),
                 fmt, threads, cpp.find_library('dl')],
  # The time goes to the daemon, so optimising the tests would only slow the build.
  override_options: ['optimization=0'],
)

# Three lcores are more than the usual test machine has cores.
foreach name, options : {
  'verbs': [],
  'verbs_on_lcores': ['--lcores', '3'],
  'verbs_copied': ['--lcores', '2', '--dma', 'copy'],
}
  test(name, urnic,
    args: ['run', options, '--', verbs_test],
    env: {'URNIC_TEST_DMA': 'copy' in options ? 'copy' : 'mapped', 'URNIC_CLI': urnic.full_path()},
    depends: [urnicd, shim],
    # Making 65,536 of each object takes minutes when other work keeps the cores busy.
    timeout: 900,
  )
endforeach

# The limits do not depend on the link, and a fabric's clock moves against the wall clock.
test('verbs_on_fabric', urnic,
  args: ['run', '--fabric', files('two_rails.toml'), '--', verbs_test,
         '--gtest_filter=-Capacity.*:QueueLimits.*:*WallClockKeepsOneDistance*'],
  env: {'URNIC_TEST_DMA': 'mapped', 'URNIC_CLI': urnic.full_path()},
  depends: [urnicd, shim],
  timeout: 300,
)

# rxe can neither import nor register a dma-buf, so these are not among the tests that run on it.
sharing_test = executable('sharing_test',
  'dmabuf_test.cpp',
  'import_test.cpp',
  dependencies: [test_support, ibverbs, fmt, threads],
  override_options: ['optimization=0'],
)

foreach name, options : {'sharing': ['--lcores', '2', '--dma', 'mapped'], 'sharing_copy': ['--dma', 'copy']}
  test(name, urnic,
    args: ['run', options, '--', sharing_test],
    env: {'URNIC_TEST_DMA': options[-1], 'URNIC_CLI': urnic.full_path()},
    depends: [urnicd, shim],
    timeout: 120,
  )
endforeach

# tests/system/test_stock_kernel.py runs it, in a guest that has huge pages and a DRM driver.
executable('guest_memory_test',
  'driver_dmabuf_test.cpp',
  'huge_page_test.cpp',
  dependencies: [test_support, ibverbs, threads],
  override_options: ['optimization=0'],
)

# It uses the kernel's header for rdma_cm, which cannot share a unity build with librdmacm's.
cm_test = executable('cm_test',
  'cm_command_test.cpp',
  'cm_connection_test.cpp',
  'cm_removal_test.cpp',
  dependencies: [test_support, ibverbs, fmt, threads],
  override_options: ['optimization=0'],
)

test('rdma_cm', urnic,
  args: ['run', '--', cm_test],
  env: {'URNIC_CLI': urnic.full_path()},
  depends: [urnicd, shim],
  timeout: 120,
)

explanation_test = executable('explanation_test',
  'device_fault_test.cpp',
  'explanation_test.cpp',
  dependencies: [test_support, ibverbs, fmt, threads],
  override_options: ['optimization=0'],
)

# Each part has its number of lcores. Many tests share a cause, so they ask for every line.
foreach name, part : {
  'explained_verbs': ['1', 'RefusedVerb.*:Unreliable.*'],
  'explained_access': ['1', 'BadAccess.*'],
  'explained_connections': ['3', 'BadConnection.*'],
  'device_faults': ['3', 'DeviceFault.*'],
}
  test(name, urnic,
    args: ['run', '--lcores', part[0], '--', explanation_test, '--gtest_filter=' + part[1]],
    env: {'URNIC_CLI': urnic.full_path(), 'URNIC_EXPLAIN': 'all'},
    depends: [urnicd, shim],
    timeout: 120,
  )
endforeach

# It uses `abi` to say what the shim never would.
mishap_test = executable('mishap_test',
  'check_commands_test.cpp',
  'hold_test.cpp',
  'isolation_test.cpp',
  'lcores_test.cpp',
  'mass_exit_test.cpp',
  'orphan_test.cpp',
  'region_commands_test.cpp',
  'slow_page_test.cpp',
  dependencies: [test_support, layer_headers, abi, ibverbs, dependency('librdmacm'),
                 dependency('nlohmann_json'), threads],
  override_options: ['optimization=0'],
)

foreach name, part : {
  'orphans': [[], 'Orphan.*'],
  'holds': [['--dma', 'copy', '--lcores', '1'], 'HeldMemory*'],
  'holds_on_lcores': [['--dma', 'mapped', '--lcores', '3'], 'HeldMemory*'],
  'holds_on_fabric': [['--fabric', files('two_rails.toml')], 'HoldOnAFabric.*'],
  'isolation_copied': [['--dma', 'copy'], 'Isolation.*'],
  'isolation': [['--lcores', '2'], 'Isolation.*'],
  'lcores': [['--lcores', '3'], 'Lcores.*'],
  'lcores_copied': [['--dma', 'copy', '--lcores', '3'], 'Lcores.*'],
  'slow_pages': [[], 'SlowPage.*'],
  'slow_pages_on_lcores': [['--dma', 'copy', '--lcores', '3'], 'SlowPage.*'],
  'mass_exit': [['--lcores', '2'], 'MassExit.*'],
  'check_commands': [['--dma', 'mapped', '--lcores', '2'], 'CheckCommands.*'],
  'check_commands_copy': [['--dma', 'copy'], 'CheckCommands.*'],
  'region_commands': [['--dma', 'mapped', '--lcores', '2'], 'RegionCommands.*'],
  'region_commands_copy': [['--dma', 'copy'], 'RegionCommandsInCopyMode.*'],
}
  test(name, urnic,
    args: ['run', part[0], '--', mishap_test, '--gtest_filter=' + part[1]],
    env: {'URNIC_CLI': urnic.full_path()},
    depends: [urnicd, shim],
    timeout: 120,
  )
endforeach
