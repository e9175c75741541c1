prefix = get_option('prefix')
datadir = get_option('datadir')
docdir = datadir / 'doc/urnic'
config_file = prefix / get_option('sysconfdir') / 'urnic/urnicd.toml'

configure_file(
  input: 'urnicd.service.in',
  output: 'urnicd.service',
  configuration: {'urnicd': prefix / get_option('bindir') / 'urnicd', 'config': config_file},
  install_dir: 'lib/systemd/system',
)
install_data('urnic.sysusers', rename: 'urnic.conf', install_dir: 'lib/sysusers.d')

install_data('../README.md', install_dir: docdir)
install_subdir('../docs', install_dir: docdir)
install_subdir('../config', install_dir: docdir / 'examples', strip_directory: true)
meson.add_install_script('install-once', files('../config/urnicd.toml'), config_file)

# These are made from the programs' own help, so a cross build has none.
if not meson.is_cross_build()
  manual = files('../docs/reference/configuration.md')
  man_tools = files('help_text.py', 'roff.py')
  man_commands = {}
  fabric_manual = files('../docs/reference/fabric.md')
  foreach page, sources : {
    'urnic.1': [urnic, manual],
    'urnicd.8': [urnicd, manual],
    'urnicd.toml.5': [manual, manual],
    'urnic-fabric.5': [fabric_manual, fabric_manual],
  }
    command = [python, files('man_page.py'), page, sources, meson.project_version()]
    man_commands += {page: command}
    custom_target(
      output: page,
      command: [command, config_file, prefix / docdir],
      depend_files: man_tools,
      capture: true,
      install: true,
      install_dir: get_option('mandir') / 'man' + page.split('.')[-1],
    )
  endforeach

  completions = []
  foreach name, program : {'urnic': urnic, 'urnicd': urnicd}
    completions += custom_target(name + '-completion',
      output: name + '.bash',
      command: [python, files('completion.py'), program, files('completion.bash'), manual],
      depend_files: 'help_text.py',
      capture: true,
      install: true,
      install_dir: datadir / 'bash-completion/completions',
    )
  endforeach

  subdir('tarball')
endif
