"""conda-forge's current rdma-core, UCX, libfabric, Open MPI and MPICH, run by an ordinary user.

Each brings its own libibverbs. The counters show that RoCE carried the data.
"""

import contextlib
import dataclasses
import re
import shutil

import pytest

from harness import cm, remote_shell
from harness.applications import (SUMS_IN_A_ROUND, check_allreduce, compile_program, counters,
                                  fi_pingpong, ucx_perftest)
from harness.hosts import new_host
from harness.nic import run_pair
from harness.process import ENVIRONMENT, PYTHON, Process, assert_quiet, run
from harness.stacks import conda_mpich, conda_open_mpi

# MPI finds shared memory between hosts that have one name, or one IPC namespace. Its launcher
# copies URNIC_SOCKET to every host, so each has its own daemon's socket at that path.
BECOME_SEPARATE_HOST = ["unshare", "--uts", "--ipc", "--mount", "sh", "-ec", """
    hostname "$0"
    mount -t sysfs none /sys
    mount --bind "$1" "$URNIC_SOCKET"
    shift
    exec "$@"
"""]


@pytest.fixture(scope="module")
def ends(urnic):
    path = f"{conda_open_mpi()}/bin:{ENVIRONMENT['PATH']}"
    with new_host() as host, urnic.private_devices(host) as endpoints:
        yield [dataclasses.replace(end, launcher=[*end.launcher, f"PATH={path}"])
               for end in endpoints]


@pytest.fixture
def carried(urnic, ends):
    """Tells how many RoCE packets have arrived since the test began."""
    before = counters(urnic, ends[0])["rx_roce_packets"]
    return lambda: counters(urnic, ends[0])["rx_roce_packets"] - before


def test_devinfo(ends):
    report = ends[0].run("ibv_devinfo", "-v", "-d", "urnic0")
    assert_quiet(report)
    assert re.search(r"effective_speed:\s+100.0 Gbps", report.stdout), repr(report)
    assert re.search(rf"GID\[\s*1\]:\s+::ffff:{ends[0].address}, RoCE v2", report.stdout)


@pytest.mark.parametrize("program", [
    "ibv_rc_pingpong -c", "ibv_rc_pingpong -c -e", "ibv_rc_pingpong -c -N", "ibv_uc_pingpong -c",
    "ibv_ud_pingpong -c", "ibv_srq_pingpong -c", "ibv_xsrq_pingpong",
    "ibv_rc_pingpong -c --allow-cc-unprotected",
])
def test_pingpong(ends, carried, program):
    run_pair(*ends, f"{program} -g 1 -n 100")
    assert carried() >= 200


def test_rping(ends, carried):
    cm.rping(*ends)
    assert carried() >= 60


@pytest.mark.parametrize("transport, test", [
    ("rc_verbs", "put_bw -D zcopy -s 65536"), ("ud_verbs", "am_lat"),
    ("rc_verbs,ud_verbs", "tag_bw -s 100000"), ("rc_verbs,ud_verbs", "ucp_put_bw -s 8192"),
    ("rc_verbs,ud_verbs", "ucp_get -s 8192"),
])
def test_ucx_perftest(ends, carried, transport, test):
    ucx_perftest(*ends, transport, test)
    assert carried() >= 200


@pytest.mark.parametrize("provider, kind, largest", [
    ("verbs", "msg", "1m"), ("verbs", "dgram", "4k"), ("verbs;ofi_rxm", "rdm", "1m"),
])
def test_fi_pingpong(ends, carried, provider, kind, largest):
    """conda-forge packages the library alone, so the program is Debian's."""
    libraries = f"LD_LIBRARY_PATH={conda_open_mpi()}/lib"
    ends = [dataclasses.replace(end, launcher=[*end.launcher, libraries]) for end in ends]
    assert f"{conda_open_mpi()}/lib/libfabric" in ends[0].run("ldd", "/usr/bin/fi_pingpong").stdout
    fi_pingpong(*ends, provider, kind, largest)
    assert carried() >= 80


@pytest.fixture
def two_nodes(urnic, hosts, scratch):
    with contextlib.ExitStack() as daemons:
        yield [daemons.enter_context(urnic.on_interface(
            host, f"192.0.2.{number}", scratch / f"{number}.sock", "--interface", "wire"))
            for number, host in enumerate(hosts, 1)]


@pytest.fixture
def on_first_node(hosts, two_nodes, scratch):
    """Runs a command on the first node, from which MPI's launchers can reach the second."""
    shell = [PYTHON, shutil.copy(remote_shell.__file__, scratch), str(scratch)]
    (scratch / "remote").write_text(f'#!/bin/sh\nexec {" ".join(shell)} "$@"\n')
    (scratch / "remote").chmod(0o755)
    (scratch / "socket").touch()
    env = {"HOME": scratch, "TMPDIR": scratch, "SHELL": "/bin/sh",
           "URNIC_SOCKET": scratch / "socket", "URNIC_EXPLAIN": "1",
           "PRTE_MCA_plm_ssh_agent": scratch / "remote", "HYDRA_LAUNCHER_EXEC": scratch / "remote"}
    with contextlib.ExitStack() as servers:
        for number, (host, node) in enumerate(zip(hosts, two_nodes), 1):
            launcher = [*host.as_admin, *BECOME_SEPARATE_HOST, f"node{number}",
                        scratch / f"{number}.sock", *host.as_user()[len(host.as_admin):]]
            servers.enter_context(
                Process([*launcher, *shell, "serve", node.address], env=env)).first_line()
        yield lambda *command: run([*hosts[0].as_user(), *shell, two_nodes[0].address, *command])


def test_ucx_leaves_tcp_out_beside_roce(urnic, two_nodes, on_first_node):
    shown = on_first_node(urnic.cli, "exec", "--", conda_open_mpi() / "bin/ucx_info",
                          "-e", "-u", "tr", "-P", "inter").stdout
    lanes = re.findall(r"lane\[\d+\]: +\d+:(\w+)/", shown)
    assert "rc_verbs" in lanes and "tcp" not in lanes, shown


@pytest.mark.parametrize("environment, options", [
    (conda_open_mpi, "--host"), (conda_mpich, "-hosts"),
    (conda_mpich, "-genv MPIR_CVAR_CH4_NETMOD ofi -genv FI_PROVIDER verbs -hosts"),
], ids=["open-mpi", "mpich", "mpich-over-libfabric"])
def test_mpi_between_two_hosts(urnic, two_nodes, on_first_node, scratch, environment, options):
    """Ranks race to end, and a daemon cannot tell a distant peer that has ended from a lost one."""
    prefix = environment()

    def mpirun(name, *arguments, least_bytes):
        program = compile_program(name, scratch, f"-I{prefix}/include", f"-L{prefix}/lib",
                                  f"-Wl,-rpath,{prefix}/lib", "-lmpi")
        before = [urnic.counters(node)["rx_roce_packets"] for node in two_nodes]
        report = on_first_node(prefix / "bin/mpirun", options,
                               ",".join(node.address for node in two_nodes), "-n", 2,
                               urnic.cli, "exec", "--", program, *arguments)
        assert not re.search("urnic: (?!.*retries exhausted)", report.stderr), repr(report)
        for node, packets in zip(two_nodes, before):
            assert urnic.counters(node)["rx_roce_packets"] - packets >= least_bytes // 1024
        return report

    check_allreduce(mpirun("allreduce", 2, least_bytes=2 * SUMS_IN_A_ROUND * 8), ranks=2, rounds=2)
    report = mpirun("one_sided", least_bytes=2 * 50021 * 8)
    assert sorted(report.stdout.splitlines()) == ["rank 0: 0 wrong", "rank 1: 0 wrong"]
