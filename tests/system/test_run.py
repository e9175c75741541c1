"""`urnic run`: what the command inherits, how its status comes back, and what is left behind."""

import contextlib
import dataclasses
import ipaddress
import os
import shutil
import signal
from pathlib import Path

import pytest

from harness.nic import run_pair
from harness.process import AS_ORDINARY_USER, PYTHON, Process, is_alive, run, wait_until

WAIT_FOR_INPUT = ["sh", "-c", "echo $URNIC0_ADDR; exec cat"]


@pytest.fixture
def urnic_run(urnic):
    return [*AS_ORDINARY_USER, urnic.cli, "run"]


def environment_of(process):
    return dict(line.split("=", 1) for line in process.stdout.splitlines())


def children_of(pid):
    """The pids of the children of `pid`, by name."""
    children = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            name, _, rest = stat.read_text().partition("(")[2].rpartition(")")
            if int(rest.split()[1]) == pid:
                children[name] = int(stat.parent.name)
    return children


@pytest.mark.parametrize("command, status", [
    (["true"], 0),
    (["sh", "-c", "exit 7"], 7),
    (["sh", "-c", "kill -KILL $$"], 128 + signal.SIGKILL),
    (["/etc/passwd"], 126),
    (["no-such-program"], 127),
])
def test_exits_as_a_shell_would_and_cleans_up(urnic_run, scratch, command, status):
    run([*urnic_run, "--", *command], status=status, env={"TMPDIR": scratch})
    assert not list(scratch.iterdir())


def test_passes_arguments_untouched_and_prints_nothing_of_its_own(urnic_run):
    process = run([*urnic_run, "--", "printf", "[%s]", "--help", "--", "", "a b"])
    assert (process.stdout, process.stderr) == ("[--help][--][][a b]", "")


def test_verbose_shows_the_daemons_log(urnic_run):
    assert "is ready" in run([*urnic_run, "--verbose", "--", "true"]).stderr


def test_exports_a_loopback_address_for_each_device(urnic_run):
    env = environment_of(run([*urnic_run, "--nodes", "3", "--", "env"]))
    addresses = {ipaddress.ip_address(env[f"URNIC{node}_ADDR"]) for node in range(3)}
    assert len(addresses) == 3 and "URNIC3_ADDR" not in env
    assert all(address.is_loopback and str(address) != "127.0.0.1" for address in addresses)


def test_the_last_of_64_nodes_reaches_the_first(urnic, host):
    with urnic.private_devices(host, "--nodes", "64") as (first, second):
        last = dataclasses.replace(second, device="urnic63")
        run_pair(first, last, "ibv_rc_pingpong -c -g 1 -n 10")


def test_keeps_the_users_preloads_and_sanitizer_options(urnic, urnic_run):
    given = {"LD_PRELOAD": "libm.so.6", "ASAN_OPTIONS": "detect_leaks=0"}
    env = environment_of(run([*urnic_run, "--", "env"], env=given))
    assert env["LD_PRELOAD"] == f"libm.so.6:{urnic.shim}"
    assert env["ASAN_OPTIONS"] == "verify_asan_link_order=0:detect_leaks=0"


def test_a_sanitized_program_sees_the_devices(urnic_run, scratch):
    source = scratch / "count.c"
    source.write_text("#include <infiniband/verbs.h>\n"
                      "int main(void) {\n"
                      "  int count = 0;\n"
                      "  ibv_free_device_list(ibv_get_device_list(&count));\n"
                      "  return count >= 2 ? 0 : 3;\n"
                      "}\n")
    run(["gcc", "-fsanitize=address", source, "-libverbs", "-o", scratch / "count"])
    # The sanitizer of gcc 12 crashes at random on kernels with more address randomization.
    assert run([*urnic_run, "--", "setarch", "-R", scratch / "count"]).stderr == ""


def test_its_directory_is_private(urnic_run, scratch):
    with Process([*urnic_run, "--", *WAIT_FOR_INPUT], env={"TMPDIR": scratch}) as process:
        process.first_line()
        assert [path.stat().st_mode & 0o777 for path in scratch.iterdir()] == [0o700]


@pytest.mark.parametrize("name", ["x" * 120, "with space", "missing"], ids=lambda name: name[:10])
def test_copes_with_an_unsuitable_tmpdir(urnic_run, scratch, name):
    if name != "missing":
        (scratch / name).mkdir()
        (scratch / name).chmod(0o777)
    env = environment_of(run([*urnic_run, "--", "env"], env={"TMPDIR": scratch / name}))
    directory = Path(env["URNIC_SOCKET"]).parent
    assert directory.parent == Path("/tmp") and not directory.exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_forwards_signals_and_cleans_up(urnic_run, scratch, number):
    command = ["env", "--default-signal", *urnic_run, "--", *WAIT_FOR_INPUT]
    with Process(command, env={"TMPDIR": scratch}) as process:
        process.first_line()
        children = children_of(process.pid)
        process.signal(number)
        wait_until(lambda: process.status is not None, "urnic ended")
    assert process.status == 128 + number
    assert len(children) == 2 and not any(map(is_alive, children.values()))
    assert not list(scratch.iterdir())


def test_ctrl_c_reaches_the_command_but_not_the_daemon(urnic):
    program = ("import os, signal, sys\n"
               "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])\n"
               "print(flush=True)\n"
               "signal.sigwait([signal.SIGINT])\n"
               "os.execv(sys.argv[1], ['urnic', 'device'])\n")
    keyboard, terminal = os.openpty()
    # Opening a terminal makes it the controlling one of a session leader, here the shell.
    command = ["sh", "-c", 'exec "$@" <"$0"', os.ttyname(terminal), *AS_ORDINARY_USER,
               urnic.cli, "run", "--", PYTHON, "-c", program, urnic.cli]
    with open(keyboard, "wb", buffering=0) as keys, open(terminal), Process(command) as process:
        process.first_line()
        keys.write(b"\x03")
        assert process.wait() == 0 and process.stderr == "", repr(process)
    assert "urnic1" in process.stdout


def test_no_process_survives_when_urnic_is_killed(urnic_run, scratch):
    with Process([*urnic_run, "--", *WAIT_FOR_INPUT], env={"TMPDIR": scratch}) as process:
        process.first_line()
        children = children_of(process.pid)
        assert len(children) == 2
        process.signal(signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, children.values())), "its children ended")


def test_says_so_and_cleans_up_if_the_daemon_dies(urnic_run, scratch):
    command = [*urnic_run, "--", "sh", "-c", "echo ready; exec cat"]
    with Process(command, env={"TMPDIR": scratch}) as process:
        process.first_line()
        assert list(scratch.glob("*/control.sock"))
        os.kill(children_of(process.pid)["urnicd"], signal.SIGKILL)
        process.wait_until(lambda: "urnicd was killed by SIGKILL" in process.stderr, "it noticed")
        assert process.wait() == 0
    assert not list(scratch.iterdir())


def test_concurrent_runs_have_their_own_addresses(urnic_run):
    with contextlib.ExitStack() as stack:
        runs = [stack.enter_context(Process([*urnic_run, "--", *WAIT_FOR_INPUT])) for _ in range(4)]
        assert len({process.first_line() for process in runs}) == 4
        assert [process.wait() for process in runs] == [0] * 4


def test_a_nested_run_starts_its_daemon_without_the_shim(urnic, urnic_run):
    inner = [urnic.cli, "run", "--nodes", "1", "--"]
    script = "echo $LD_PRELOAD ${URNIC1_ADDR:-unset}; exec cat"
    with Process([*urnic_run, "--", *inner, "sh", "-c", script]) as outer:
        assert outer.first_line() == f"{urnic.shim} unset"
        daemon = children_of(children_of(outer.pid)["urnic"])["urnicd"]
        assert "liburnic" not in run([*AS_ORDINARY_USER, "cat", f"/proc/{daemon}/maps"]).stdout


@pytest.mark.parametrize("name", ["plain", "with space", "with:colon"])
def test_works_from_a_moved_prefix(urnic, scratch, name):
    moved = shutil.copytree(urnic.prefix, scratch / name, symlinks=True)
    process = run([*AS_ORDINARY_USER, moved / "bin/urnic", "run", "--", "ibv_devices"])
    assert "urnic1" in process.stdout


def test_works_from_the_build_tree(build_dir):
    assert "urnic1" in run([build_dir / "src/cli/urnic", "run", "--", "ibv_devices"]).stdout


def test_reports_a_daemon_that_is_missing_or_cannot_start(urnic, scratch):
    prefix = shutil.copytree(urnic.prefix, scratch / "prefix", symlinks=True)
    command = [*AS_ORDINARY_USER, prefix / "bin/urnic", "run", "--", "true"]
    (prefix / "bin/urnicd").write_text("#!/bin/sh\nexit 3\n")
    assert "urnicd exited with status 3 while starting" in run(command, status=125).stderr
    (prefix / "bin/urnicd").unlink()
    assert "bin/urnicd is missing" in run(command, status=125).stderr
