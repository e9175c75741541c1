"""What other programs, and the operator, cost one stream."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator

from .lab import Endpoint, Lab
from .process import Failure, Process, on_cores, run, two_cpus
from .programs import printed
from .stock import ONE_SECOND, Figures, perftest_between

IDLE_CONTEXTS = 900
RULES = 100000
# Long enough for a stream to reach its speed, and for the daemon to finish work that it put off.
SETTLE_SECONDS = 0.25


class Stream:
    """A running bench/write_stream."""

    def __init__(self, process: Process):
        self._process = process
        self._periods = itertools.count()

    def end_period(self) -> Figures:
        """The figures for the time since the last call."""
        self._process.tell("")
        words = self._process.expect(rf"period {next(self._periods)}: (.*)\n")[1].split()
        return dict(zip(words[::2], map(float, words[1::2])))

    def measure(self, seconds: float) -> Figures:
        self.end_period()
        time.sleep(seconds)
        return self.end_period()


@contextlib.contextmanager
def lcore_on_its_own_core(lab: Lab, dma: str) -> Iterator[Endpoint]:
    """Gives urnic0. The daemon's other threads, and all that the block starts, share one core."""
    shared_cpu, lcore_cpu = two_cpus()
    # The daemon refuses to pin an lcore to a CPU that it may not use, so it starts unconfined.
    with lab.devices(dma, ["--set", f"dataplane.cpu={lcore_cpu}"]) as (device, _), on_cores(1):
        lcore = device.lcore_thread(0)
        for thread in device.daemon_threads():
            if thread != lcore:
                with contextlib.suppress(ProcessLookupError):  # it has just ended
                    os.sched_setaffinity(int(thread.name), [shared_cpu])
        yield device


@contextlib.contextmanager
def write_stream(lab: Lab, device: Endpoint, message_bytes: int = 65536,
                 ends: str = "together") -> Iterator[Stream]:
    command = [lab.program("bench/write_stream"), device.lcore_thread(0) / "schedstat",
               message_bytes, ends]
    with Process(command, device.env) as process:
        process.expect("ready")
        time.sleep(SETTLE_SECONDS)
        yield Stream(process)
        process.finish()


def beside_idle_contexts(lab: Lab, dma: str) -> Figures:
    """Runs perftest on one daemon before and after the idle contexts are opened."""
    command = f"ib_write_bw -s 64 -t 1 -Q 1 {ONE_SECOND}"
    holding = [lab.program("bench/idle_contexts"), lab.iterations(IDLE_CONTEXTS)]
    with lab.devices(dma) as (server, client):
        before = perftest_between(server, client, command)
        with Process(holding, server.env, limit=120) as holder:
            holder.expect("ready")
            after = perftest_between(server, client, command)
            holder.finish()
    return {"rate_before": before["rate"], "rate": after["rate"]}


def beside_churn(lab: Lab, dma: str) -> Figures:
    """Measures the churn alone, and then the stream before, beside and after it."""
    command = [lab.program("bench/churn")]
    with lcore_on_its_own_core(lab, dma) as device:
        with Process(command, device.env) as churn:
            churn.expect("ready")
            time.sleep(lab.seconds / 2)
            rate_alone = printed("rate", churn.finish())
        with write_stream(lab, device) as stream:
            before = stream.measure(lab.seconds / 2)
            with Process(command, device.env) as churn:
                churn.expect("ready")
                beside = stream.measure(lab.seconds)
                rate = printed("rate", churn.finish())
            time.sleep(SETTLE_SECONDS)
            after = stream.measure(lab.seconds / 2)
    return {"gbps": beside["gbps"], "gbps_alone": (before["gbps"] + after["gbps"]) / 2,
            "rate": rate, "rate_alone": rate_alone}


def tenant_rule(number: int) -> str:
    """A line with a VNI, an inner 5-tuple and one of eight masks. It never matches the stream."""
    source_bits, destination_bits = 16 + 4 * (number % 4), 24 + 8 * (number // 4 % 2)
    return (f"priority=1 vxlan.vni={number} inner.ipv4.src=10.{number % 256}.0.0/{source_bits} "
            f"inner.ipv4.dst=172.16.{number % 251}.0/{destination_bits} "
            f"inner.udp.sport={1024 + number % 60000} inner.udp.dport=53 actions=drop\n")


def while_rules_load(lab: Lab, dma: str) -> Figures:
    """The stream's gaps while its receiver loads rules, and then for as long while nothing does."""
    rules = lab.scratch / "many.rules"
    rules.write_text("".join(map(tenant_rule, range(lab.iterations(RULES)))))
    with lcore_on_its_own_core(lab, dma) as device, write_stream(lab, device) as stream:
        stream.end_period()
        start = time.monotonic()
        # The first load fills an empty table, and the second has a full one to replace and free.
        for _ in range(2):
            run([lab.urnic, "flow", "load", device.device, rules], device.env)
        time.sleep(SETTLE_SECONDS)
        loading = stream.end_period()
        quiet = stream.measure(time.monotonic() - start)
    # A gap is known only when it ends, so one that outlasted the period would have been missed.
    if quiet["gbps"] == 0:
        raise Failure("the stream did not go on after the rules had loaded")
    return loading | {f"{name}_quiet": value for name, value in quiet.items()}
