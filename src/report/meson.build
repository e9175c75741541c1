report_deps = [layer_headers, fabric, fmt]
report = declare_dependency(
  link_with: static_library('report',
    'analysis.cpp',
    'findings.cpp',
    'timeline.cpp',
    'units.cpp',
    dependencies: report_deps,
  ),
  dependencies: report_deps,
)
