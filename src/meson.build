# Each layer gets an include root that holds a link to its own folder and nothing else. So
# "wire/packet.h" is found only by layers that depend on wire, and a wrong-way include fails.
foreach layer : ['wire', 'abi', 'steering', 'transport', 'mad', 'fabric', 'report', 'config',
                 'dataplane', 'ctrl', 'provider', 'daemon', 'cli']
  root = meson.current_build_dir() / 'layers' / layer
  run_command('mkdir', '-p', root, check: true)
  run_command('ln', '-sfn', meson.current_source_dir() / layer, root / layer, check: true)
  layer_headers = declare_dependency(compile_args: ['-I' + root])
  subdir(layer)
endforeach
