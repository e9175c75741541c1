"""What a second lcore adds, and what a packet costs the lcore at each end."""

import contextlib
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .isolation import write_stream
from .lab import Endpoint, Lab
from .process import Failure, Process, is_listening, run, two_cpus
from .stock import Figures, perftest_commands

# perftest cannot both wait for events and run for a set time, so this runs until it is stopped.
READ_STREAM = "ib_read_bw -e -s 1048576 -n 1000000"


def device_stats(lab: Lab, device: Endpoint) -> dict[str, Any]:
    """The `stats` of each of the daemon's devices, by name."""
    everything = json.loads(run([lab.urnic, "--json", "stats"], device.env))
    return {stats["name"]: stats for stats in everything}


def bytes_delivered(lab: Lab, clients: list[Endpoint]) -> list[int]:
    """The payload that each device has written to its programs' memory."""
    stats = device_stats(lab, clients[0])
    return [sum(stats[client.device]["counters"][f"dma_write_{way}_bytes"]
                for way in ("shared", "copied")) for client in clients]


@contextlib.contextmanager
def read_stream(lab: Lab, server: Endpoint, client: Endpoint) -> Iterator[None]:
    port, server_command, client_command = perftest_commands(server, client, READ_STREAM)
    with Process(server_command, server.env) as serving:
        serving.wait_until(lambda: is_listening(port), "it listened")
        with Process(client_command, client.env) as reading:
            reading.wait_until(lambda: bytes_delivered(lab, [client])[0], "it read anything")
            yield
            if reading.has_ended:
                raise reading.failure("ended while it was being measured")


def two_read_streams(lab: Lab, dma: str, lcores: int) -> Figures:
    """Counts both streams over the same time, so that neither has the daemon to itself."""
    two_cpus()  # with fewer, the row is left out
    with (lab.devices(dma, ["--lcores", lcores], count=4) as devices,
          read_stream(lab, devices[0], devices[1]), read_stream(lab, devices[2], devices[3])):
        clients = [devices[1], devices[3]]
        time.sleep(lab.seconds / 4)
        before, start = sum(bytes_delivered(lab, clients)), time.monotonic()
        time.sleep(2 * lab.seconds)
        after, end = sum(bytes_delivered(lab, clients)), time.monotonic()
    return {"gbps": (after - before) * 8e-9 / (end - start)}


@dataclass(frozen=True)
class LcoreWork:
    """What one lcore did during a stream of WRITEs."""

    cpu_ns: int
    requests_sent: int
    acknowledgements_sent: int


def cpu_ns(device: Endpoint, lcore: int) -> int:
    return int((device.lcore_thread(lcore) / "schedstat").read_text().split()[0])


def packets_sent_by_lcore(lab: Lab, device: Endpoint) -> list[int]:
    lcores = device_stats(lab, device)[device.device]["lcores"]
    return [counters["tx_qp_packets"] for counters in lcores]


def work_of_lcores(lab: Lab, dma: str, message_bytes: int, cpus: list[int],
                   offloads: bool) -> list[LcoreWork]:
    """Runs a stream with an lcore on each CPU. They never poll while idle, so all time is work."""
    options = ["--lcores", len(cpus), "--set", "dataplane.poll=never",
               "--set", f"device.offloads={str(offloads).lower()}",
               "--set", f"dataplane.cpu={','.join(map(str, cpus))}"]
    with lab.devices(dma, options) as (server, client):
        before = [cpu_ns(server, lcore) for lcore in range(len(cpus))]
        with write_stream(lab, server, message_bytes, "apart"):
            time.sleep(lab.seconds)
        spent = [cpu_ns(server, lcore) - start for lcore, start in enumerate(before)]
        return list(map(LcoreWork, spent, packets_sent_by_lcore(lab, client),
                        packets_sent_by_lcore(lab, server)))


def packet_costs(lab: Lab, dma: str, message_bytes: int, offloads: bool = True) -> Figures:
    """Nanoseconds for each request packet, and the extra for each frame that changes lcore."""
    cpus = list(two_cpus())
    [both] = work_of_lcores(lab, dma, message_bytes, cpus[-1:], offloads)
    receiver, sender = sorted(work_of_lcores(lab, dma, message_bytes, cpus, offloads),
                              key=lambda work: work.requests_sent)
    if receiver.requests_sent or sender.acknowledgements_sent:
        raise Failure("the stream's two ends shared an lcore, so their costs cannot be told apart")
    together = both.cpu_ns / both.requests_sent
    extra_ns = sender.cpu_ns + receiver.cpu_ns - together * sender.requests_sent
    return {"together": together,
            "send": sender.cpu_ns / sender.requests_sent,
            "receive": receiver.cpu_ns / sender.requests_sent,
            "crossing": extra_ns / (sender.requests_sent + receiver.acknowledgements_sent)}
