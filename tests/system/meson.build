# Linked to the stock library alone, so that the same file runs on urnic and on rxe.
executable('checked_transfers', 'checked_transfers.cpp',
  dependencies: ibverbs,
  override_options: ['optimization=1'],
)

executable('unwinding', 'unwinding.cpp', dependencies: [ibverbs, threads])

executable('seeded_traffic', 'seeded_traffic.cpp',
  dependencies: [test_support, ibverbs, fmt],
  override_options: ['optimization=1'],
)

executable('scripted_findings', 'scripted_findings.cpp',
  cpp_args: '-g',
  link_args: '-no-pie',
  dependencies: abi,
  override_options: ['optimization=1', 'b_pie=false'],
)
