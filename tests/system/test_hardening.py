"""RDMA in a process that changes: its user, its limits, its files, its threads or its program."""

import json
from pathlib import Path

import pytest

from harness.applications import compile_program
from harness.process import BECOME_NOBODY, PYTHON, Process, assert_quiet, needs_root, run

# As in a container. The daemon then cannot use the pid of a program that has changed user.
WITHOUT_PTRACE = ["setpriv", "--bounding-set=-sys_ptrace"]
DEVICES = '[[device]]\naddresses = ["127.0.9.1/24"]\n[[device]]\naddresses = ["127.0.9.2/24"]\n'

# Asks for a connection with a socket pair that it made, and then with one that its parent made.
PASS_SOCKETS = """
import os, socket
def is_served(pair):
    socket.send_fds(standby, [b"\\xfd"], [pair[1].fileno()])
    pair[1].close()
    try:
        pair[0].send(b'{"command": "device.list"}\\n')
        return b"urnic0" in pair[0].recv(9999)
    except ConnectionError:
        return False
standby = socket.socket(socket.AF_UNIX)
standby.connect(os.environ["URNIC_SOCKET"])
standby.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
parents = socket.socketpair()
if os.fork() == 0:
    print(is_served(socket.socketpair()), is_served(parents))
else:
    parents[1].close()
    os.wait()
"""

# Prints how many descriptors lead to a process's memory: before a change, after it, and in a child.
COUNT_KEPT = """
import ctypes, os
def count():
    links = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
    print(sum(os.path.realpath(link).endswith("/mem") for link in links), flush=True)
os.seteuid(os.geteuid())
count()
for _ in range(2):
    ctypes.CDLL(None).prctl(*map(ctypes.c_long, (38, 1, 0, 0, 0)))  # PR_SET_NO_NEW_PRIVS
count()
count() if os.fork() == 0 else os.wait()
"""


@pytest.fixture(scope="module")
def hardened(workspace):
    return compile_program("hardened", workspace, "-lrdmacm", "-libverbs", "-pthread")


@pytest.fixture(scope="module")
def changed_memory(workspace):
    return compile_program("changed_memory", workspace, "-no-pie", "-libverbs")


@pytest.fixture
def carried(urnic, scratch):
    """Runs a command under `urnic run` in an empty directory, and checks that RoCE was received."""
    def run_and_count(launcher, dma, *command):
        script = '"$@" && "$0" --json stats urnic1'
        process = run([*launcher, urnic.cli, "run", "--dma", dma, "--", "sh", "-c", script,
                       urnic.cli, *command], cwd=scratch)
        assert json.loads(process.stdout)[0]["counters"]["rx_roce_packets"] >= 10
        return process

    return run_and_count


def orders(steps):
    """With RDMA first used after the steps, and used before them too."""
    return [[*steps.split(), "use"], ["use", *steps.split(), "use"]]


@pytest.mark.parametrize("dma", ["copy", "mapped"])
@pytest.mark.parametrize("steps", [
    "main_exit", "undumpable", "main_exit undumpable", "namespaces", "seccomp", "no_files",
    "small_files", "no_new_privs umask no_locking"])
def test_an_ordinary_user_hardens_a_program(host, carried, hardened, steps, dma):
    for order in orders(steps):
        assert_quiet(carried(host.as_user(), dma, hardened, *order))


@needs_root
@pytest.mark.parametrize("confine, dma", [([], "mapped"), (WITHOUT_PTRACE, "copy")],
                         ids=["root", "container"])
@pytest.mark.parametrize("steps", [
    "setuid", "setresuid", "seteuid", "syscall_setuid", "setgid capset", "chroot",
    "umask no_files chroot setgid setuid undumpable seccomp"])
def test_root_hardens_a_program(host, carried, hardened, steps, confine, dma):
    for order in orders(steps):
        assert_quiet(carried([*host.as_admin, *confine], dma, hardened, *order))


@needs_root
@pytest.mark.parametrize("launcher, steps", [
    ([], "fork setgid setuid use"), ([], "chroot fork use"), (BECOME_NOBODY, "use"),
    (BECOME_NOBODY, "namespaces use"), ([], "setgid setuid fork use"),
    ([], "chroot setuid fork main_exit use")])
def test_the_commands_descendants_reach_the_daemon(host, carried, hardened, launcher, steps):
    assert_quiet(carried(host.as_admin, "copy", *launcher, hardened, *steps.split()))


def test_a_child_that_was_never_dumpable_is_told_why_it_cannot_open_a_device(devices, hardened):
    refused = devices[0].run(hardened, "undumpable", "fork", "use", status=1)
    assert "not dumpable when it started: fork first" in refused.stderr


@needs_root
def test_other_users_cannot_reach_the_daemon_of_roots_run(urnic, host, scratch):
    script = "echo $URNIC_SOCKET $URNIC_SOCKET_KEY; exec cat"
    scratch.chmod(0o700)
    with Process([*host.as_admin, urnic.cli, "run", "--", "sh", "-c", script],
                 env={"TMPDIR": scratch}) as session:
        socket, key = session.first_line().split()
        outer = Path(socket).parents[1]
        ask = [*host.as_user(), urnic.cli, "--socket", socket, "device"]
        assert "urnic0" in run(ask, env={"URNIC_SOCKET_KEY": key}).stdout
        for env in ({}, {"URNIC_SOCKET_KEY": key[::-1]}):
            assert "Permission denied" in run(ask, env=env, status=1).stderr
        run([*host.as_user(), "ls", outer], status=2)
        assert key not in run([*host.as_user(), "cat", "/proc/net/unix"]).stdout
        assert session.wait() == 0
    assert not outer.exists()


@needs_root
@pytest.mark.parametrize("steps", ["setgid setuid use", "chroot setgid setuid use"])
@pytest.mark.parametrize("group, is_admitted", [(65534, True), (7001, False)])
def test_a_daemon_of_its_own_judges_the_new_user(configured, host, hardened, scratch, steps, group,
                                                 is_admitted):
    device = configured(host, "127.0.9.1", f"[access]\ngroup = {group}\n{DEVICES}")
    process = device.run("env", "URNIC0_ADDR=127.0.9.1", "URNIC1_ADDR=127.0.9.2", hardened,
                         *steps.split(), cwd=scratch, status=0 if is_admitted else 1)
    assert ("the group that `group` names in [access]" in process.stderr) != is_admitted


def test_a_standby_connection_takes_only_the_senders_own_sockets(devices):
    assert devices[0].run(PYTHON, "-c", PASS_SOCKETS).stdout.split() == ["True", "False"]


def test_the_memory_file_is_kept_only_after_a_change_and_not_in_a_child(devices):
    assert devices[0].run(PYTHON, "-c", COUNT_KEPT).stdout.split() == ["0", "1", "0"]


@pytest.mark.parametrize("dma", ["copy", "mapped"])
@pytest.mark.parametrize("change", ["exec", "protect", "protect_on_demand"])
def test_a_write_after_a_change_to_the_regions_addresses(host, carried, changed_memory, change,
                                                         dma):
    carried(host.as_user(), dma, changed_memory, change)
