"""Registered memory behaves as if pinned: against a model, in QEMU, and beside other memory hooks.

Everything but the soak's parts runs as an ordinary user.
"""

import json
import shutil
from pathlib import Path

import pytest

from harness.applications import compile_program, counters
from harness.nic import Endpoint, run_pair
from harness.process import CHECKOUT, PYTHON, run
from harness.stacks import conda_mpich, conda_open_mpi

SOAK = CHECKOUT / "scripts/soak"
MODES = {"default": [], "copy": ["--dma", "copy"]}
STEPS = 250

# Each is told to give freed pages back at once, as it otherwise does after some seconds.
ALLOCATORS = {"libjemalloc.so.2": "MALLOC_CONF=dirty_decay_ms:0,muzzy_decay_ms:0",
              "libtcmalloc_minimal.so.4": "TCMALLOC_AGGRESSIVE_DECOMMIT=true"}

# What Docker's default profile refuses of the calls that concern memory and processes.
AS_IN_DOCKER = """
import errno, os, seccomp, sys
rules = seccomp.SyscallFilter(seccomp.ALLOW)
for call in '''userfaultfd io_uring_setup io_uring_enter io_uring_register unshare setns mount
        umount2 bpf perf_event_open kcmp pidfd_getfd process_madvise get_mempolicy set_mempolicy
        mbind move_pages migrate_pages open_by_handle_at fanotify_init'''.split():
    rules.add_rule(seccomp.ERRNO(errno.EPERM), call)
rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")
rules.load()
os.execv(sys.argv[1], sys.argv[1:])
"""

MPI_ROUNDS = 8
MPI_BYTES = MPI_ROUNDS * 2 * 2 * 131101 * 8
OPEN_MPI = "--oversubscribe --bind-to none"
OVER_UCX = (f"{OPEN_MPI} --mca pml ucx -x UCX_TLS=rc_verbs,ud_verbs,self "
            "-x UCX_NET_DEVICES=urnic0:1 -x UCX_RNDV_SCHEME=get_zcopy")
OVER_LIBFABRIC = f"{OPEN_MPI} --mca pml cm --mca mtl ofi -x FI_PROVIDER=verbs;ofi_rxm"
MPICH_OVER_LIBFABRIC = ("-genv MPIR_CVAR_NOLOCAL 1 -genv MPIR_CVAR_CH4_NETMOD ofi "
                        "-genv FI_PROVIDER verbs")


class Container:
    """A host whose programs, the daemon among them, run under a filter like Docker's."""

    def __init__(self, host):
        self.is_listening = host.is_listening
        self.as_user = lambda: [*host.as_user(), PYTHON, "-c", AS_IN_DOCKER, "/usr/bin/env"]


@pytest.fixture(scope="module")
def model(build_dir, workspace):
    """A copy, because the ordinary user may not be able to read the checkout."""
    return shutil.copy(build_dir / "tests/pinning/pinning_test", workspace)


def run_model(urnic, end: Endpoint, model, seed, *settings):
    report = end.run(f"URNIC_CLI={urnic.cli}", *settings, model, seed, STEPS, status=None)
    history = report.stdout.splitlines()
    assert report.status == 0, "\n".join([f"seed {seed}", *history[-30:], report.stderr])
    return json.loads(history[-1])


def payload_bytes(urnic, end):
    """How many bytes the daemon has moved through shared pages, and how many by copying."""
    counts = counters(urnic, end)
    return [counts[f"dma_read_{way}_bytes"] + counts[f"dma_write_{way}_bytes"]
            for way in ("shared", "copied")]


@pytest.mark.parametrize("mode", MODES)
def test_keys_reach_the_pinned_pages(urnic, host, model, mode):
    with urnic.private_devices(host, *MODES[mode]) as (end, _):
        summaries = [run_model(urnic, end, model, seed) for seed in range(1, 5)]
        shared, copied = payload_bytes(urnic, end)
        left = [device["memory"] for device in urnic.ask(end, "stats")]
    for summary in summaries:
        assert summary["copied_bytes"] > 0 and summary["pinned_pages_returned"] > 0
        assert (summary["shared_bytes"] > 0) == (mode == "default")
    assert copied > 0 and (shared > 0) == (mode == "default")
    assert not any(value for memory in left for value in memory.values())


@pytest.mark.parametrize("mode, order", [
    ("default", "{shim}:{allocator}"), ("default", "{allocator}:{shim}"),
    ("copy", "{shim}:{allocator}"),
])
@pytest.mark.parametrize("name", ALLOCATORS)
def test_under_another_allocator(urnic, host, model, name, mode, order):
    preload = order.format(shim=urnic.shim, allocator=next(Path("/usr/lib").glob(f"*/{name}")))
    with urnic.private_devices(host, *MODES[mode]) as (end, _):
        summary = run_model(urnic, end, model, 5, f"LD_PRELOAD={preload}", ALLOCATORS[name])
    assert summary["pinned_pages_returned"] > 0
    assert (summary["shared_bytes"] > 0) == (mode == "default")


def test_the_model_holds_in_a_container(urnic, host, model):
    with urnic.private_devices(Container(host)) as (end, _):
        assert run_model(urnic, end, model, 6)["shared_bytes"] > 0


@pytest.mark.parametrize("command", ["ib_write_bw", "ib_read_bw", "ib_send_bw", "ib_write_bw -R"])
def test_perftest_gets_shared_pages_in_a_container(urnic, host, command):
    with urnic.private_devices(Container(host)) as (server, client):
        if "-R" in command:
            server.is_listening = lambda _: urnic.ask(server, "connection")
        run_pair(server, client, f"{command} -s 65536 -n 200")
        shared, copied = payload_bytes(urnic, server)
    assert shared >= 2 * 200 * 65536 and copied < shared // 100


@pytest.mark.parametrize("environment, options", [
    pytest.param(None, OVER_UCX, id="open-mpi-ucx"),
    pytest.param(None, f"{OVER_LIBFABRIC} -x FI_MR_CACHE_MONITOR=memhooks", id="open-mpi-ofi"),
    pytest.param(conda_open_mpi, OVER_UCX, id="conda-open-mpi-ucx"),
    pytest.param(conda_mpich, MPICH_OVER_LIBFABRIC, id="conda-mpich-ofi"),
])
@pytest.mark.parametrize("mode", MODES)
def test_registration_caches_see_every_unmap(urnic, host, scratch, mode, environment, options):
    if environment:
        prefix = environment()
        mpirun = prefix / "bin/mpirun"
        program = compile_program("reuse_buffers", scratch, f"-I{prefix}/include",
                                  f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi")
    else:
        mpirun, program = "mpirun", compile_program("reuse_buffers", scratch, compiler="mpicc")
    with urnic.private_devices(host, *MODES[mode]) as (end, _):
        report = end.run(mpirun, *options.split(), "-n", 2, program, MPI_ROUNDS,
                         env={"HOME": scratch, "TMPDIR": scratch})
        shared, copied = payload_bytes(urnic, end)
    assert sorted(report.stdout.splitlines()) == ["rank 0: 0 wrong", "rank 1: 0 wrong"]
    print(f"{shared / (shared + copied):.1%} of {shared + copied:,} bytes were shared")
    # Each byte is read at one end and written at the other.
    assert shared + copied >= 2 * MPI_BYTES
    assert (shared > 0) == (mode == "default")


def test_qemu_migrates_a_running_guest(build_dir):
    report = run([SOAK, "--build", build_dir, "--only", "migration", "--migrations", 1],
                 timeout=300).stdout
    assert "migrations: 1, " in report and report.endswith("passed\n")


def test_the_soak_runs_the_model(build_dir):
    report = run([SOAK, "--build", build_dir, "--only", "memory", "--memory-seeds", 1, "--seed", 7],
                 timeout=300).stdout
    assert "memory: 1 seeds" in report and report.endswith("passed\n")
