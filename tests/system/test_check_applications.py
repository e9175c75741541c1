"""Stock programs work under the checker, which reports nothing beyond its shipped suppressions."""

import json
from pathlib import Path

import pytest

from harness.applications import check_allreduce, compile_program
from harness.checker import MODES
from harness.stacks import conda_open_mpi

RSOCKETS = next(Path("/usr/lib").glob("*/rsocket/librspreload.so"), None)

# A server on host1 and its client on host0.
PAIRS = r"""
# pair TCP_PORT SERVER... -- CLIENT...
pair() {
    local port=$1 server=()
    while shift && [[ $1 != -- ]]; do server+=("$1"); done
    shift
    urnic on host1 -- "${server[@]}" &
    if ((port)); then await_port host1 "$port"; else eventually has_cm_listener; fi
    "$@"
    wait $!
}
has_cm_listener() { urnic on host1 -- urnic connection | grep -qi listen; }
# same TCP_PORT COMMAND...: the client only adds the server's name.
same() { pair "$@" -- "${@:2}" host1; }
server=$(urnic on host1 -- printenv URNIC0_ADDR)
"""

RDMA_CORE = """
for program in "rc_pingpong -c" "rc_pingpong -c -e" "rc_pingpong -N -s 32" uc_pingpong \\
               ud_pingpong srq_pingpong xsrq_pingpong; do
    same 18515 ibv_$program -g 1 -n 50
done
pair 0 rping -s -a $server -V -C 20 -- rping -c -a $server -V -C 20
"""

UCX = """
# Debian 13's expects to be under mpirun unless it reads a terminal.
ucx() { same 13337 sh -c 'exec "$@" </dev/ptmx' - ucx_perftest -n 200 -w 10 "$@"; }
ucx -t put_bw -D zcopy -s 65536 -x rc_verbs -d urnic0:1
UCX_TLS=rc_verbs,ud_verbs ucx -t tag_bw -s 100000
UCX_TLS=ud_verbs ucx -t tag_bw -s 20000
"""

LIBFABRIC = """
fabric() { same 47592 fi_pingpong -c -S "$@"; }
fabric 100000 -p verbs -e msg
fabric 1000 -p verbs -e dgram
fabric 100000 -p "verbs;ofi_rxm" -e rdm
"""


@pytest.fixture(params=MODES)
def run_checked(request, cluster):
    """Runs a script on two hosts. Gives the process, and the suppressions that were used."""
    def run(script, least_packets, env=None):
        findings = cluster.folder / "findings.json"
        process, counters = cluster.run_counted(PAIRS + script, "--hosts", 2, request.param,
                                                "--check-json", findings, env=env)
        results = json.loads(findings.read_text())
        assert results["passed"] and results["processes"] >= 2, repr(process)
        assert counters["host1"]["rx_roce_packets"] >= least_packets
        assert "invalid data" not in process.stdout and "UCX  ERROR" not in process.stdout
        return process, {each["suppression"]["rule"] for each in results["suppressed"]}

    return run


def test_pingpongs_and_rping(run_checked):
    process, rules = run_checked(RDMA_CORE, least_packets=7 * 50)
    assert rules == {"buffer-posted-twice:ibv_*_pingpong"}
    assert "object-not-destroyed" not in process.stderr


def test_perftest(run_checked):
    _, rules = run_checked("same 18515 ib_send_bw -F -n 200; same 18515 ib_read_bw -F -n 200", 400)
    assert rules == {"buffer-posted-twice:ib_*_bw"}


def test_rsockets(run_checked, scratch):
    program = f'env LD_PRELOAD="$LD_PRELOAD:{RSOCKETS}" {compile_program("tcp_stream", scratch)}'
    process, rules = run_checked(f"pair 0 {program} server $server 7000 3000017 -- "
                                 f"{program} client $server 7000 3000017", 700)
    assert "3000017 bytes were right" in process.stdout
    assert rules == set()


def test_ucx_and_libfabric(run_checked):
    run_checked(UCX + LIBFABRIC, least_packets=5000)


def test_open_mpi(run_checked, scratch):
    program = compile_program("allreduce", scratch, compiler="mpicc")
    process, _ = run_checked(f"mpirun -n 2 {program} 2", least_packets=400)
    check_allreduce(process, ranks=2, rounds=2)


def test_conda_forges_open_mpi_ucx_and_libfabric(run_checked, scratch):
    prefix = conda_open_mpi()
    program = compile_program("allreduce", scratch, f"-I{prefix}/include", f"-L{prefix}/lib",
                              f"-Wl,-rpath,{prefix}/lib", "-lmpi")
    script = f"""
        PATH={prefix}/bin:$PATH
        mpirun -n 2 {program} 2
        exec >&2
        export LD_LIBRARY_PATH={prefix}/lib
        {LIBFABRIC}
    """
    process, _ = run_checked(script, least_packets=800)
    check_allreduce(process, ranks=2, rounds=2)


def test_a_bug_of_an_mpi_program_is_still_reported(cluster, scratch):
    program = compile_program("early_reuse", scratch, "-g", compiler="mpicc")
    process = cluster.run(f"mpirun -n 2 {program}", "--hosts", 2, "--check", status=66,
                          env={"UCX_ZCOPY_THRESH": "1k", "UCX_RNDV_THRESH": "1m"})
    assert "ERROR: send-buffer-changed" in process.stderr, repr(process)
    assert "early_reuse.c:" in process.stderr
