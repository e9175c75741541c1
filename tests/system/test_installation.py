"""What `meson install` gives besides the programs, and the description of the Debian package."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from harness.process import CHECKOUT, IS_ROOT, Process, run


COMPLETE = """
source "$1"
shift
COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
_"${1##*/}" "$1" "${COMP_WORDS[-1]}"
echo "${COMPREPLY[*]}"
"""

LIST_BOTH_WAYS = """
#include <rdma/rdma_cma.h>
#include <stdio.h>
int main(void) {
  puts(ibv_get_device_name(ibv_get_device_list(NULL)[0]));
  puts(ibv_get_device_name(rdma_get_devices(NULL)[0]->device));
  return rdma_create_event_channel() == NULL;
}
"""


def helps(program, *words):
    """Gives each command's words and its --help."""
    text = run([program, *words, "--help"]).stdout
    yield words, text
    listed = text.partition("\nSubcommands:\n")[2].partition("\n\n")[0]
    for name in re.findall(r"^  (\S+)", listed, re.MULTILINE):
        yield from helps(program, *words, name)


def options_in(text):
    return {name for names in re.findall(r"^  (-\S+)", text, re.MULTILINE)
            for name in names.split(",")}


def man(urnic, page):
    shown = run(["man", "--warnings", "--manpath", urnic.prefix / "share/man", page],
                env={"MANWIDTH": "1000"})
    assert shown.stderr == ""
    return shown.stdout


def complete(urnic, program, *words, **options):
    script = urnic.prefix / f"share/bash-completion/completions/{program}.bash"
    done = run(["bash", "-c", COMPLETE, "-", script, urnic.prefix / "bin" / program, *words],
               **options)
    assert done.stderr == ""
    return set(done.stdout.split())


@pytest.fixture
def installed(urnic, workspace):
    """Finds a file by its name, and gives it with its paths as they are under --destdir."""
    root = workspace / "root"
    prefix = f"/{urnic.prefix.relative_to(root)}"
    return lambda name: next(root.rglob(name)).read_text().replace(prefix, str(urnic.prefix))


@pytest.mark.parametrize("program", ["urnic", "urnicd"])
def test_every_command_and_option_is_in_the_man_page_and_completes(urnic, program):
    page = man(urnic, program)
    common = page.partition("\nCOMMANDS\n")[0]
    for words, text in helps(urnic.prefix / "bin" / program):
        section = ""
        if words:
            assert words[-1] in complete(urnic, program, *words[:-1], "")
            section = re.search(rf"\n   {program} {' '.join(words)} .*\n(\n| {{4}}.*\n)*", page)[0]
            assert text.splitlines()[0].replace("`", "") in section
        assert options_in(text) <= set(re.findall(r"-[\w-]+", common + section))
        assert options_in(text) == complete(urnic, program, *words, "-")


def test_the_man_pages_keep_values_limits_and_defaults(urnic):
    page = " ".join(man(urnic, "urnic").split())
    assert "--nodes N How many devices to make (default: 2). From 1 to 64." in page
    assert "all findings here as JSON. Needs: --check." in page
    assert "vxlan.vni=N" in page and "URNIC_SOCKET" in page


def test_every_key_of_the_example_files_is_in_the_man_page(urnic):
    daemon, fabric = man(urnic, "urnicd.toml"), man(urnic, "urnic-fabric")
    examples = list(urnic.prefix.glob("share/doc/urnic/examples/*.toml"))
    assert len(examples) == len(list(CHECKOUT.glob("config/*.toml")))
    for example in examples:
        page = fabric if example.name.startswith("fabric-") else daemon
        for key in re.findall(r"^(\w+) =", example.read_text(), re.MULTILINE):
            assert re.search(rf"^ +(\[device\.)?{key}\b", page, re.MULTILINE), key


def test_values_complete(urnic, scratch):
    (scratch / "lab.toml").write_text('[[device]]\nname = "lab0"\n')
    assert complete(urnic, "urnicd", "--log-level", "d") == {"debug"}
    assert complete(urnic, "urnicd", "--config", "l", cwd=scratch) == {"lab.toml"}
    assert complete(urnic, "urnic", "flow", "load", "lab0", "", cwd=scratch) == {"lab.toml"}
    assert complete(urnic, "urnic", "run", "--nodes", "") == set()
    assert complete(urnic, "urnic", "on", "h", env={"URNIC_HOSTS": "host0 left"}) == {"host0"}
    assert complete(urnic, "urnic", "run", "--set", "device.m") == {"device.mac=", "device.mtu="}
    assert complete(urnic, "urnicd", "--set", "log_l") == {"log_level="}
    assert complete(urnic, "urnicd", "--set", "log_level", "=", "") == set()
    assert complete(urnic, "urnic", "run", "--nodes", "2", "--", "ibv_devin") == {"ibv_devinfo"}
    with urnic.serving([], scratch / "nic.sock", "--config", scratch / "lab.toml"):
        assert complete(urnic, "urnic", "--socket", scratch / "nic.sock", "stats", "") == {"lab0"}


def test_a_program_linked_by_pkg_config_needs_no_preload(urnic, devices, scratch):
    flags = run(["pkg-config", f"--define-variable=prefix={urnic.prefix}", "--cflags", "--libs",
                 urnic.shim.parent / "pkgconfig/urnic.pc", "librdmacm"]).stdout.split()
    (scratch / "list.c").write_text(LIST_BOTH_WAYS)
    run(["cc", "-o", scratch / "list", scratch / "list.c", *flags])
    listed = devices[0].run("env", "--unset=LD_PRELOAD", scratch / "list").stdout.split()
    assert listed[0] == "urnic0" and listed[1].startswith("urnic")


def test_systemd_accepts_the_unit(urnic, installed, scratch):
    (scratch / "urnicd.service").write_text(installed("urnicd.service"))
    verdict = run(["systemd-analyze", "verify", scratch / "urnicd.service"],
                  env={"MANPATH": urnic.prefix / "share/man"})
    assert "urnicd" not in verdict.stdout + verdict.stderr


@pytest.mark.skipif(not IS_ROOT, reason="the service starts as root")
def test_the_units_command_serves_its_group_and_opens_no_interface(urnic, installed, host, scratch):
    (scratch / "etc").mkdir()
    run(["systemd-sysusers", "--root", scratch, urnic.prefix / "lib/sysusers.d/urnic.conf"])
    uid, gid = (scratch / "etc/passwd").read_text().split(":")[2:4]
    command = shlex.split(re.search("^ExecStart=(.*)", installed("urnicd.service"), re.M)[1])
    with_users = ["unshare", "--mount", "sh", "-ec", """
        for file in passwd group; do mount --bind "$0/etc/$file" /etc/$file; done
        exec "$@" """, scratch]
    with Process([*host.as_admin, *with_users, *command, "--socket", scratch / "nic.sock",
                  "--ready-fd=1"]) as daemon:
        daemon.first_line()
        assert f"Uid:\t{uid}\t{uid}" in Path(f"/proc/{daemon.pid}/status").read_text()
        member = ["setpriv", "--reuid=54321", "--regid=54321", f"--groups={gid}"]
        listed = run([*member, urnic.cli, "--json", "--socket", scratch / "nic.sock", "device"])
        assert [device["port"] for device in json.loads(listed.stdout)] == ["switch", "switch"]


def test_installing_again_keeps_the_operators_configuration(build_dir, scratch):
    install = ["meson", "install", "-C", build_dir, "--no-rebuild", "--destdir", scratch / "root"]
    run(install)
    [config] = scratch.rglob("etc/urnic/urnicd.toml")
    config.write_text("# mine\n")
    run(install)
    assert config.read_text() == "# mine\n"
    shutil.rmtree(scratch / "root")


def test_the_package_has_the_builds_version(urnic):
    version = run([urnic.cli, "--version"]).stdout.split()[1]
    assert (CHECKOUT / "debian/changelog").read_text().startswith(f"urnic ({version}) ")
