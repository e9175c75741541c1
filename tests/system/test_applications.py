"""Debian's communication libraries and benchmarks, unmodified.

They run as docs/how-to/run-applications.md shows.
Where a program could fall back to TCP or shared memory, the counters show that RoCE carried it.
"""

import contextlib
import json
import re
import shlex
from pathlib import Path

import pytest

from harness.applications import (SUMS_IN_A_ROUND, check_allreduce, compile_program, counters,
                                  fi_pingpong, ucx_perftest)
from harness.hosts import Host, new_host
from harness.nic import PORTS, Endpoint
from harness.process import PYTHON, Process, assert_quiet, run

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "pml", "ucx"]
STREAM_BYTES = 3_000_017

COUNT_INTERFACES = """
import ctypes
entry, count = ctypes.c_void_p(), 0
ctypes.CDLL(None).getifaddrs(ctypes.byref(entry))
while entry:
    entry, count = ctypes.c_void_p.from_address(entry.value), count + 1
print(count)
"""


@pytest.fixture(scope="module", params=["plain", "netns-mapped"])
def ends(request, urnic):
    """urnic0 and urnic1 of one `urnic run`, plain or with --netns and --dma mapped."""
    options = ["--netns", "--dma", "mapped"] if request.param == "netns-mapped" else []
    script = "echo $$ $URNIC0_ADDR $URNIC1_ADDR $URNIC_SOCKET $LD_PRELOAD; exec cat"
    with new_host() as host, Process(
            [*host.as_user(), urnic.cli, "run", *options, "--", "sh", "-c", script]) as session:
        pid, *addresses, socket, preload = session.first_line().split()
        launcher = host.as_user()
        if options:
            launcher += ["nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials"]
        launcher += ["env", f"URNIC_SOCKET={socket}", f"LD_PRELOAD={preload}", "URNIC_EXPLAIN=1"]
        yield [Endpoint(launcher, f"urnic{node}", address, Host(pid).is_listening)
               for node, address in enumerate(addresses)]
        assert session.wait() == 0, repr(session)
        # On a busy machine a datagram can find no receive, and UCX then sends it again.
        assert not re.search("urnicd warning: (?!.*SEND dropped)", session.stderr), repr(session)


@pytest.fixture
def carried(urnic, ends):
    """Tells how many RoCE packets have arrived since the test began."""
    before = counters(urnic, ends[0])["rx_roce_packets"]
    return lambda: counters(urnic, ends[0])["rx_roce_packets"] - before


@pytest.fixture(scope="module")
def allreduce(workspace):
    return compile_program("allreduce", workspace, compiler="mpicc")


@pytest.fixture(scope="module")
def tcp_stream(workspace):
    return compile_program("tcp_stream", workspace)


@pytest.mark.parametrize("transport, test", [
    ("rc_verbs", "am_lat"), ("rc_verbs", "put_bw -D zcopy -s 65536"),
    ("rc_verbs,ud_verbs", "tag_bw -s 100000"), ("ud_verbs", "am_lat"),
    ("ud_verbs", "tag_bw -s 20000"),
])
def test_ucx_perftest(ends, carried, transport, test):
    ucx_perftest(*ends, transport, test)
    assert carried() >= 200


@pytest.mark.parametrize("provider, kind, largest", [
    ("verbs", "msg", "1m"), ("verbs", "dgram", "4k"), ("verbs;ofi_rxm", "rdm", "1m"),
])
def test_fi_pingpong(ends, carried, provider, kind, largest):
    fi_pingpong(*ends, provider, kind, largest)
    assert carried() >= 80


def test_libfabric_alone_is_shown_an_interface_for_each_address(ends):
    listing = ends[0].run("fi_info", "-p", "verbs", "-t", "FI_EP_MSG", "-v")
    assert_quiet(listing)
    sources = re.findall(r"src_addr: fi_sockaddr_in://([\d.]+)", listing.stdout)
    assert set(sources) == {end.address for end in ends}
    with_shim, without = (ends[0].run("env", *options, PYTHON, "-c", COUNT_INTERFACES).stdout
                          for options in ([], ["-u", "LD_PRELOAD"]))
    assert with_shim == without


@pytest.mark.parametrize("transports", ["rc_verbs,ud_verbs,self", "ud_verbs,self"])
def test_open_mpi_over_ucx(ends, carried, allreduce, scratch, transports):
    report = ends[0].run(*MPIRUN, "-n", 2, "-x", f"UCX_TLS={transports}", allreduce, 2,
                         env={"HOME": scratch, "TMPDIR": scratch})
    check_allreduce(report, ranks=2, rounds=2)
    assert_quiet(report)
    assert carried() >= 2 * SUMS_IN_A_ROUND * 8 // 4096


def test_qperf(ends):
    server, client = ends
    port = next(PORTS)
    tests = ["rc_bw", "rc_rdma_read_lat", "ver_rc_fetch_add"]
    with Process([*server.launcher, "qperf", "-lp", port]) as serving:
        serving.wait_until(lambda: server.is_listening(port), "it listened")
        report = client.run("qperf", server.address, "-lp", port, "-cm1", "-t", 1, *tests)
    assert_quiet(serving, report)
    assert re.findall(r"^(\w+):\n +\w+ += +[\d.]*[1-9]", report.stdout, re.M) == tests, repr(report)


@pytest.mark.parametrize("verb", ["write", "read", "send"])
def test_fio(ends, carried, verb):
    server, client = ends
    job = ["fio", "--name=job", "--ioengine=rdma", f"--port={next(PORTS)}", "--bs=64k", "--size=4m"]
    # fio allows no RNR retry, so the server posts every receive at once.
    with Process([*server.launcher, "stdbuf", "-oL", *job, "--rw=read", "--iodepth=64"]) as serving:
        serving.wait_until(lambda: "waiting for connection" in serving.stdout, "it listened")
        # With --bindname, fio binds to whatever port is on its stack, which can be a reserved one.
        for _ in range(5):
            report = client.run(*job, "--rw=write", "--iodepth=4", f"--verb={verb}",
                                f"--hostname={server.address}", f"--bindname={client.address}",
                                "--output-format=json", status=None)
            if "needs CAP_NET_BIND_SERVICE" not in report.stderr:
                break
        assert report.wait() == 0, repr(report)
        assert serving.wait() == 0, repr(serving)
    assert_quiet(serving, report)
    result = json.loads(report.stdout)["jobs"][0]
    assert (result["error"], result["write"]["io_bytes"]) == (0, 4 << 20)
    assert carried() >= (4 << 20) // 4096


@pytest.mark.parametrize("order", ["{shim}:{rsockets}", "{rsockets}:{shim}"])
def test_tcp_program_under_librspreload(urnic, ends, carried, tcp_stream, order):
    server, client = ends
    rsockets = next(Path("/usr/lib").glob("*/rsocket/librspreload.so"))
    program = ["env", "LD_PRELOAD=" + order.format(shim=urnic.shim, rsockets=rsockets), tcp_stream]
    arguments = [server.address, next(PORTS), STREAM_BYTES]
    with Process([*server.launcher, *program, "server", *arguments]) as serving:
        serving.first_line()
        report = client.run(*program, "client", *arguments)
        assert serving.wait() == 0, repr(serving)
    assert_quiet(serving, report)
    assert report.stdout == f"{STREAM_BYTES} bytes were right\n"
    assert carried() >= STREAM_BYTES // 4096


@pytest.fixture
def cluster(urnic, host, scratch):
    """Four hosts, each with a daemon, on a bridge in `host`. Gives their endpoints."""
    host.ip("link add switch type bridge")
    host.bring_up("switch", 254)
    with contextlib.ExitStack() as stack:
        nodes = []
        for number in range(1, 5):
            node = stack.enter_context(new_host(beside=host))
            host.ip(f"link add port{number} type veth peer name wire netns {node.pid}")
            host.ip(f"link set port{number} master switch up")
            node.bring_up("wire", number)
            nodes.append(stack.enter_context(urnic.on_interface(
                node, f"192.0.2.{number}", scratch / f"{number}.sock", "--interface", "wire")))
        yield nodes


def write_remote_shell(urnic, path, nodes):
    """What mpirun uses in place of ssh. It starts in the switch's user namespace already."""
    lines = ["#!/bin/sh", "node=$1; shift", "case $node in"]
    for number, node in enumerate(nodes):
        launcher = [str(word) for word in node.launcher[:node.launcher.index(urnic.cli)]
                    if word not in ("--user", "--preserve-credentials")]
        socket = node.launcher[node.launcher.index("--socket") + 1]
        launcher += ["env", f"URNIC_SOCKET={socket}"]
        named = f'hostname node{number}; exec "$@"'
        command = shlex.join(["unshare", "--uts", "sh", "-c", named, "-", *launcher])
        lines.append(f'{node.address}) exec {command} sh -c "$*";;')
    path.write_text("\n".join([*lines, "esac", "exit 1", ""]))
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("percent_lost", [0, 1])
def test_allreduce_across_four_hosts(urnic, host, cluster, allreduce, scratch, percent_lost):
    rounds = 2
    run([*host.as_admin, "nft", f"""
        table bridge loss {{
            chain forward {{
                type filter hook forward priority 0
                udp dport 4791 counter numgen random mod 100 < {percent_lost} counter drop
            }}
        }}"""])
    remote_shell = write_remote_shell(urnic, scratch / "remote", cluster)
    report = run([*host.as_admin, *MPIRUN, "--host", ",".join(node.address for node in cluster),
                  "--mca", "plm_rsh_agent", remote_shell, "--mca", "plm_rsh_no_tree_spawn", 1,
                  "--bind-to", "none", "-x", "UCX_TLS=rc_verbs,ud_verbs,self",
                  urnic.cli, "exec", "--", allreduce, rounds],
                 env={"HOME": scratch, "TMPDIR": scratch})
    check_allreduce(report, ranks=4, rounds=rounds)

    rules = run([*host.as_admin, "nft", "list ruleset"]).stdout
    (_, seen_bytes), (lost, _) = (map(int, pair)
                                  for pair in re.findall(r"packets (\d+) bytes (\d+)", rules))
    # No rank can know the sums without hearing at least one vector's worth.
    least_bytes = rounds * SUMS_IN_A_ROUND * 8
    stats = [counters(urnic, node) for node in cluster]
    assert seen_bytes >= 4 * least_bytes
    assert all(node["rx_roce_packets"] >= least_bytes // 1024 for node in stats)
    assert (lost > 0) == (percent_lost > 0)
    if percent_lost:
        assert sum(node["out_of_sequence"] for node in stats) > 0
        assert sum(node["packet_seq_err"] + node["implied_nak_seq_err"]
                   + node["local_ack_timeout_err"] for node in stats) > 0
