steering_deps = [layer_headers, wire, fmt, verbs_headers]
steering = declare_dependency(
  link_with: static_library('steering',
    'classifier.cpp',
    'fault_rules.cpp',
    'flow_table.cpp',
    'key.cpp',
    'rss.cpp',
    'rule.cpp',
    'trace.cpp',
    'verbs_rule.cpp',
    'language/keywords.cpp',
    'language/language.cpp',
    'language/quantity_text.cpp',
    'language/value_text.cpp',
    dependencies: steering_deps,
  ),
  dependencies: steering_deps,
)
