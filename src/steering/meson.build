steering_deps = [layer_headers, wire, fmt, verbs_headers]
steering = declare_dependency(
  link_with: static_library('steering',
    'classifier.cpp',
    'fault_rules.cpp',
    'flow_table.cpp',
    'key.cpp',
    'keywords.cpp',
    'language.cpp',
    'quantity_text.cpp',
    'rss.cpp',
    'rule.cpp',
    'trace.cpp',
    'value_text.cpp',
    'verbs_rule.cpp',
    dependencies: steering_deps,
  ),
  dependencies: steering_deps,
)
