"""Measurements by the programs in bench/."""

import os

from .footprint import kib_beyond_queues
from .lab import Lab
from .process import Command, Process, Unavailable, find_numbers, on_cores, run
from .stock import NUMBER, Figures, perftest_between

IDLE_QPS = 10000


def printed(name: str, output: str) -> float:
    return find_numbers(f"^{name} {NUMBER}$", output)[0]


def machine_limit(lab: Lab, dma: str) -> Figures:
    output = run([lab.program("bench/machine_limit"), lab.seconds / 4])
    return {"gbps": printed(dma, output),
            **{case: printed(f"{dma}_{case}", output) for case in ("many_qps", "no_offloads")}}


def core_round_trip(lab: Lab) -> Figures:
    if len(os.sched_getaffinity(0)) < 2:
        raise Unavailable("needs two cores")
    with on_cores(2):
        return {"us": printed("us", run([lab.program("bench/core_round_trip"), lab.seconds / 4]))}


def udp_rate(lab: Lab) -> Figures:
    return {"rate": printed("rate", run([lab.program("bench/udp_rate"), lab.seconds]))}


def fabric_model(lab: Lab) -> Figures:
    return {"rate": printed("rate", run([lab.program("bench/fabric_model"), lab.seconds]))}


def vxlan_rate(lab: Lab, dma: str) -> Figures:
    with lab.devices(dma) as (device, _):
        output = run([lab.program("bench/vxlan_rate"), lab.seconds], device.env)
    return {"rate": printed("rate", output)}


def send_stream(lab: Lab, dma: str, size: int, run_options: Command) -> Figures:
    with lab.devices(dma, run_options) as (device, _):
        output = run([lab.program("bench/send_stream"), size, lab.seconds], device.env)
    figures = {name: printed(name, output) for name in ("rate", "early_mib", "mib")}
    return {**figures, "gbps": figures["rate"] * size * 8e-3}


def beside_idle_qps(lab: Lab, dma: str, command: str) -> Figures:
    """Runs perftest on one daemon before and after the idle QPs are made."""
    count = lab.iterations(IDLE_QPS)
    with (lab.devices(dma) as (server, client),
          Process([lab.program("bench/idle_qps"), count], server.env, limit=120) as holder):
        daemon = server.daemon_pid()
        holder.expect("open")
        before = perftest_between(server, client, command)
        kib = kib_beyond_queues(daemon)
        holder.tell("go")
        holder.expect("ready")
        kib = kib_beyond_queues(daemon) - kib
        after = perftest_between(server, client, command)
        holder.finish()
    return {"gbps_before": before["gbps"], "gbps": after["gbps"], "kib_per_qp": kib / count}
