# What scripts/bench runs beside the stock programs. Those that use verbs link the stock library.
bench_programs = []
foreach name, needs : {'churn': ibverbs, 'core_round_trip': threads,
                       'fabric_model': fabric, 'growth': [ibverbs, dependency('librdmacm')],
                       'idle_contexts': ibverbs, 'idle_qps': ibverbs, 'machine_limit': wire,
                       'process_costs': ibverbs, 'registration': ibverbs, 'send_stream': ibverbs,
                       'udp_rate': threads, 'vxlan_rate': ibverbs, 'write_stream': ibverbs}
  bench_programs += executable(name, name + '.cpp',
    dependencies: needs,
    build_by_default: get_option('tests'),
  )
endforeach
open_mpi = dependency('ompi-c', required: false, include_type: 'system')
if open_mpi.found()
  bench_programs += executable('allreduce', 'allreduce.cpp',
    cpp_args: '-DOMPI_SKIP_MPICXX',
    dependencies: open_mpi,
    build_by_default: get_option('tests'),
  )
endif
alias_target('bench-programs', bench_programs)

if get_option('tests')
  benchmark('classifier', executable('classifier',
    'classifier.cpp',
    dependencies: [steering, test_support.partial_dependency(includes: true),
                   dependency('benchmark'), dependency('libdpdk', include_type: 'system')],
  ), timeout: 600)
endif
