"""Programs that poll, with more of them than there are cores."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from .lab import TCP_PORTS, Lab
from .lcores import device_stats
from .process import (Command, Environment, Failure, Process, Unavailable, find_numbers, on_cores,
                      run, two_cpus)
from .programs import printed
from .stock import NUMBER, Figures, run_pair, tcp_round_trip

ALLREDUCE_BYTES = {"8 B": 8, "1 MiB": 1 << 20}
PINGPONG_EXCHANGES = 10000

# Open MPI yields when it knows that ranks outnumber cores, but it counts the whole machine's.
MPIRUN = "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1"
OVER_ROCE = "--mca pml ucx -x UCX_TLS=rc_verbs,ud_verbs,self"
# Open MPI's own TCP transport, and UCX's, which it takes only if told to accept any.
OVER_TCP = ("--mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo",
            "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any"
            " -x UCX_TLS=tcp,self -x UCX_NET_DEVICES=lo")


def allreduce_program(lab: Lab) -> Path:
    if not (program := lab.build / "bench/allreduce").exists():
        raise Unavailable("needs a build that was set up with Open MPI installed")
    return program


def allreduce(lab: Lab, ranks: int, transport: str, env: Environment) -> Figures:
    program = allreduce_program(lab)
    output = run(["env", f"HOME={lab.scratch}", f"TMPDIR={lab.scratch}", *MPIRUN.split(),
                  *transport.split(), "-n", ranks, program, lab.seconds / 2], env)
    return {f"{figure}_{size}": printed(f"{figure}_{size}", output)
            for figure in ("us", "calls") for size in ALLREDUCE_BYTES.values()}


def allreduce_over_tcp(lab: Lab, ranks: int) -> Figures:
    """The faster transport's time for each size."""
    with on_cores(2):
        runs = [allreduce(lab, ranks, transport, None) for transport in OVER_TCP]
    return {f"us_{size}": min(figures[f"us_{size}"] for figures in runs)
            for size in ALLREDUCE_BYTES.values()}


def allreduce_over_roce(lab: Lab, dma: str, ranks: int) -> Figures:
    with on_cores(2), lab.devices(dma) as (device, _):
        figures = allreduce(lab, ranks, OVER_ROCE, device.env)
        devices = [stats["counters"] for stats in device_stats(lab, device).values()]
    # In each call, every rank must be sent at least one packet and one vector's worth of bytes.
    calls = {size: figures[f"calls_{size}"] for size in ALLREDUCE_BYTES.values()}
    for names, least in (
            (["rx_roce_packets"], ranks * sum(calls.values())),
            (["dma_write_shared_bytes", "dma_write_copied_bytes"],
             ranks * sum(size * count for size, count in calls.items()))):
        if (counted := sum(counters[name] for counters in devices for name in names)) < least:
            raise Failure(f"RoCE did not carry the all-reduce: {' + '.join(names)} is {counted}, "
                          f"and not {least:.0f} or more; check that UCX has its rc_verbs transport")
    return figures


@contextlib.contextmanager
def on_two_busy_cores() -> Iterator[None]:
    two_cpus()  # with fewer, the row is left out
    with on_cores(2), contextlib.ExitStack() as loops:
        for cpu in os.sched_getaffinity(0):
            loop = Process(["taskset", "-c", cpu, "sh", "-c", "echo busy; while :; do :; done"])
            loops.enter_context(loop).expect("busy")
        yield


def busy_tcp_round_trip() -> Figures:
    with on_two_busy_cores():
        return tcp_round_trip(64)


def busy_pingpong(lab: Lab, dma: str, options: Command = ()) -> Figures:
    port = next(TCP_PORTS)
    words = ["ibv_rc_pingpong", "-g", 1, "-s", 64, "-n", lab.iterations(PINGPONG_EXCHANGES),
             "-p", port, *options]
    with on_cores(2), lab.devices(dma) as (server, client), on_two_busy_cores():
        report = run_pair(port, [*words, "-d", server.device],
                          [*words, "-d", client.device, server.address], server.env, client.env)
    return {"us": find_numbers(f"{NUMBER} usec/iter", report)[0]}
