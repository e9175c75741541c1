"""Programs that have only the daemon's socket and the shim: in a container, or as another user."""

import contextlib
import re
from dataclasses import replace

import pytest

from harness.applications import counters, ucx_perftest
from harness.cm import rping
from harness.hosts import Host
from harness.nic import Endpoint, run_pair
from harness.process import IS_ROOT, PYTHON, Process, run

ADDRESSES = ["127.0.100.1", "127.0.100.2"]
CONFIG = "".join(f'[[device]]\nname = "urnic{node}"\naddresses = ["{address}/24"]\n'
                 for node, address in enumerate(ADDRESSES))
BECOME_STRANGER = ["setpriv", "--reuid=54321", "--regid=54321", "--clear-groups"]

# A root of the system's programs and two files of urnic's. It has nowhere to write.
ENTER_CONTAINER = """
set -e
root=$1 socket=$2 shim=$3
mount -t tmpfs -o mode=755 none "$root"
cd "$root"
mkdir usr etc proc sys dev dev/shm urnic old
for name in bin sbin lib lib64; do ln -s usr/$name $name; done
mount --rbind /usr usr
mount --rbind /etc etc
mount -t proc none proc
mount -t sysfs -o ro none sys
share() { touch "$2"; mount --bind "$1" "$2"; }
share /dev/null dev/null
share "$socket" urnic/socket
share "$shim" urnic/liburnic.so.0
pivot_root . old
cd /
umount --lazy --no-mtab /old
mount --no-mtab -o remount,bind,ro /
ip link set lo up
echo ready
exec cat
"""

WALK_SYSFS = """
import os
root = os.open("/sys/class/infiniband", os.O_RDONLY | os.O_DIRECTORY)
print(sorted(os.listdir(root)))
print(os.read(os.open("urnic1/ports/1/gids/1", os.O_RDONLY, dir_fd=root), 99))
for path in ["/sys/class", "/", "/usr", "/urnic/socket"]:
    print(path, os.path.samestat(os.stat("../../.." + path, dir_fd=root), os.stat(path)))
print("/tmp", not os.access("../../../tmp", os.F_OK, dir_fd=root))
"""


@contextlib.contextmanager
def container(host, root, socket, shim):
    """Gives the pid of its first process."""
    root.mkdir()
    unshare = ["unshare", "--mount", "--pid", "--net", "--ipc", "--fork", "--kill-child"]
    with Process([*host.as_admin, *unshare, "sh", "-c", ENTER_CONTAINER, "-", root, socket,
                  shim]) as holder:
        holder.first_line()
        yield int(run(["pgrep", "--parent", holder.pid]).stdout)
        assert holder.wait() == 0


@pytest.fixture
def socket(urnic, host, scratch):
    """That of a daemon of the ordinary user's, open to all."""
    path = scratch / "daemon/control.sock"
    (scratch / "urnicd.toml").write_text(f"{CONFIG}\n[access]\nmode = '0666'\n")
    with urnic.serving(host.as_user(), path, "--config", scratch / "urnicd.toml"):
        yield path
        assert list(path.parent.iterdir()) == [path]


def endpoints(launcher, socket, shim, host):
    launcher = [*launcher, "env", f"URNIC_SOCKET={socket}", f"LD_PRELOAD={shim}"]
    return [Endpoint(launcher, f"urnic{node}", address, host.is_listening)
            for node, address in enumerate(ADDRESSES)]


@pytest.fixture
def outside(urnic, host, socket):
    return endpoints(host.as_user(), socket, urnic.shim, host)


@pytest.fixture(params=["container", "stranger", "stranger in a container"])
def inside(request, urnic, host, socket, scratch):
    if "stranger" in request.param and not IS_ROOT:
        pytest.skip("only root can become another user")
    become = BECOME_STRANGER if "stranger" in request.param else host.as_user()[len(host.as_admin):]
    if "container" not in request.param:
        yield endpoints([*host.as_admin, *become], socket, urnic.shim, host)
        return
    with container(host, scratch / "root", socket, urnic.shim) as pid:
        own = Host(pid)
        launcher = [*own.as_admin, "--mount", "--pid", "--ipc", *become]
        ends = endpoints(launcher, "/urnic/socket", "/urnic/liburnic.so.0", own)
        assert ends[0].run("ls", "/", "/urnic").stdout.split() == [
            "/:", "bin", "dev", "etc", "lib", "lib64", "old", "proc", "sbin", "sys", "urnic", "usr",
            "/urnic:", "liburnic.so.0", "socket"]
        yield ends


def test_verbs(inside):
    run_pair(*inside, "ibv_rc_pingpong -c -g 1 -n 100 -s 70001")
    run_pair(*inside, "ibv_ud_pingpong -e -g 1 -n 100")


def test_rdma_cm_with_a_program_outside(inside, outside):
    rping(replace(inside[0], operator=outside[0]), outside[1], size=4099)
    rping(outside[0], inside[1], size=4099)


def test_ibstat(inside, outside):
    report = inside[0].run("ibstat").stdout
    assert re.findall(r"CA '(\w+)'", report) == ["urnic0", "urnic1"]
    assert report.count("State: Active") == 2 and report == outside[0].run("ibstat").stdout


@pytest.mark.parametrize("inside", ["container"], indirect=True)
def test_perfquery(inside):
    assert "PortXmitPkts" in inside[0].run("perfquery", "-C", "urnic1").stdout


def test_ucx(urnic, inside, outside):
    ucx_perftest(*inside, "rc_verbs,ud_verbs", "tag_bw -s 100000", iterations=50)
    assert counters(urnic, outside[0])["rx_bytes"] >= 50 * 100000


@pytest.mark.parametrize("inside", ["container", "stranger in a container"], indirect=True)
def test_a_sysfs_directory_leads_only_to_the_programs_own_files(inside):
    lines = inside[0].run(PYTHON, "-c", WALK_SYSFS).stdout.splitlines()
    assert lines[:2] == ["['urnic0', 'urnic1']", r"b'0000:0000:0000:0000:0000:ffff:7f00:6402\n'"]
    assert len(lines) == 7 and all(line.endswith(" True") for line in lines[2:]), lines
