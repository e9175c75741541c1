"""Each usual mistake in setting urnic up gets a message that names the fix.

test_ports.py has those of DPDK ports, such as a NIC that is not bound.
"""

import re
import shutil

import pytest

from harness.nic import Endpoint, run_pair
from harness.process import CHECKOUT, PYTHON, run

DEVICES = "".join(f'[[device]]\naddresses = ["127.0.9.{node}/24"]\n' for node in (1, 2))

FORBID_CALLS = """
import errno, os, seccomp, sys
rules = seccomp.SyscallFilter(seccomp.ALLOW)
for call in sys.argv[1].split():
    rules.add_rule(seccomp.ERRNO(errno.EPERM), call)
rules.load()
os.execv(sys.argv[2], sys.argv[2:])
"""
BLOCKED_CALLS = ["process_vm_readv process_vm_writev", "process_vm_writev"]


def without(host, folder):
    """The start of a command line for which `folder` is empty."""
    return [*host.as_admin, "unshare", "--mount", "sh", "-c",
            f'mount -t tmpfs none {folder} && exec "$@"', "-"]


@pytest.fixture
def config(scratch):
    (scratch / "nic.toml").write_text(DEVICES)
    return scratch / "nic.toml"


@pytest.fixture
def socket(scratch):
    return scratch / "nic.sock"


@pytest.fixture
def preload(urnic, socket):
    return ["env", f"URNIC_SOCKET={socket}", f"LD_PRELOAD={urnic.shim}"]


def test_no_permission_on_the_socket(urnic, host, config, socket, preload):
    with urnic.serving(host.as_admin, socket, "--config", config):
        socket.chmod(0)
        for command in ([urnic.cli, "device"], [urnic.cli, "exec", "--", "true"], ["ibv_devices"]):
            said = run([*host.as_user(), *preload, *command], status=None).stderr
            assert re.search(f"{socket}: Permission denied; .*join the group", said), said
            assert "start urnicd" not in said


def test_no_permission_on_the_sockets_folder(urnic, host, config, scratch):
    (scratch / "closed").mkdir(0o555)
    said = run([*host.as_user(), urnic.daemon, "--config", config, "--socket",
                scratch / "closed/urnic/nic.sock"], status=1).stderr
    assert "Permission denied; choose another path with --socket" in said


@pytest.mark.parametrize("capabilities", [[], ["net_raw"], ["net_admin"]])
def test_no_permission_on_the_interface(urnic, hosts, socket, capabilities):
    said = run([*hosts[0].as_user(*capabilities), urnic.daemon, "--interface", "wire", "--socket",
                socket], status=1).stderr
    assert re.search("cannot open wire .*it takes root, or CAP_NET_RAW and CAP_NET_ADMIN", said)


@pytest.mark.parametrize("name, cause", [("wier", "does not exist"), ("lo", "is not Ethernet")])
def test_a_wrong_interface(urnic, hosts, socket, name, cause):
    said = run([*hosts[0].as_admin, urnic.daemon, "--interface", name, "--socket", socket],
               status=1).stderr
    assert f"interface '{name}' {cause}; use one of wire" in said


def test_no_huge_pages(urnic, host, config, socket):
    config.write_text('[dataplane]\nhuge_pages = "always"\n' + DEVICES)
    said = run([*without(host, "/sys/kernel/mm"), urnic.daemon, "--config", config, "--socket",
                socket], status=1).stderr
    assert re.search(r"huge pages are needed and 0 are free; run `sysctl vm.nr_hugepages=\d", said)


@pytest.mark.parametrize("calls", BLOCKED_CALLS)
def test_blocked_calls_do_no_harm_while_there_is_proc(urnic, host, config, socket, preload, calls):
    with urnic.serving([*host.as_admin, PYTHON, "-c", FORBID_CALLS, calls], socket, "--config",
                       config):
        run_pair(*(Endpoint([*host.as_admin, *preload], f"urnic{node}", f"127.0.9.{node + 1}",
                            host.is_listening) for node in (0, 1)), "ibv_rc_pingpong -c -n 5 -g 1")


@pytest.mark.parametrize("calls", BLOCKED_CALLS)
def test_blocked_calls_and_no_proc(urnic, host, config, socket, preload, calls):
    with urnic.serving([*host.as_admin, PYTHON, "-c", FORBID_CALLS, calls], socket, "--config",
                       config):
        attempt = run([*without(host, "/proc"), *preload, "ibv_devinfo"], status=None)
    assert attempt.status != 0
    assert re.search("cannot reach this program's memory.*Mount /proc", attempt.stderr)


def test_a_program_needs_no_proc_if_the_calls_are_allowed(urnic, host, config, socket, preload):
    with urnic.serving(host.as_admin, socket, "--config", config):
        assert "PORT_ACTIVE" in run([*without(host, "/proc"), *preload, "ibv_devinfo"]).stdout


def test_urnic_run_without_proc(urnic, host):
    said = run([*without(host, "/proc"), urnic.cli, "run", "--", "true"], status=125).stderr
    assert "mount /proc" in said


def test_a_port_without_proc(urnic, hosts, socket):
    said = run([*without(hosts[0], "/proc"), urnic.daemon, "--interface", "wire", "--socket",
                socket], status=1).stderr
    assert re.search("cannot open wire .*mount /proc", said)


def test_a_shim_built_from_other_sources(urnic, host, config, socket, preload, scratch):
    """It is this shim, with the fingerprint that the build would give it after an edit."""
    version = run([urnic.cli, "--version"]).stdout.split()[1]
    sources = shutil.copytree(CHECKOUT / "src/abi", scratch / "abi")

    def fingerprint():
        run([PYTHON, CHECKOUT / "scripts/lib/fingerprint.py", sources, version, scratch / "out",
             scratch / "out.d"])
        return bytes(map(int, re.search("{(.*)}", (scratch / "out").read_text())[1].split(",")))

    ours = fingerprint()
    with open(sources / "work_queue.h", "a") as header:
        header.write("struct Added {};\n")
    assert ours in urnic.shim.read_bytes(), "the build is older than src/abi"
    (scratch / "other.so").write_bytes(urnic.shim.read_bytes().replace(ours, fingerprint()))

    with urnic.serving(host.as_admin, socket, "--config", config) as daemon:
        attempt = run([*host.as_admin, *preload, f"LD_PRELOAD={scratch}/other.so", "ibv_devices"],
                      status=None)
        assert "urnic0" not in attempt.stdout
        assert "different versions; restart urnicd if it was upgraded, or use" in attempt.stderr
        assert "different versions" in daemon.stderr
        assert "urnic0" in run([*host.as_admin, *preload, "ibv_devices"]).stdout
