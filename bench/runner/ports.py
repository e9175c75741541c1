"""Two daemons, or two copies of dpdk-testpmd, at the ends of one cable."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass

from .lab import Endpoint, Lab
from .process import Process, Unavailable, run
from .stock import Figures, perftest_between

# Ethernet, IPv4, UDP, BTH and ICRC.
OVERHEAD_BYTES = 14 + 20 + 8 + 12 + 4


@dataclass(frozen=True)
class Port:
    driver: str
    mtu: int
    path_mtu: int

    @property
    def frame_bytes(self) -> int:
        return self.path_mtu + OVERHEAD_BYTES


ZERO_COPY = Port("memif_zero_copy", 4200, 4096)
PORTS = (Port("memif", 4200, 4096), ZERO_COPY, Port("af_xdp", 1500, 1024),
         Port("af_packet", 1500, 1024))


@contextlib.contextmanager
def cable(lab: Lab, port: Port) -> Iterator[list[str]]:
    """Gives DPDK's device arguments for the receiving end, then for the sending one."""
    if port.driver.startswith("memif"):
        client = "client,zero-copy=yes" if port == ZERO_COPY else "client"
        # An abstract socket belongs to the network namespace.
        yield [f"net_memif0,role={role},socket=bench,bsize=8192" for role in ("server", client)]
        return
    if port.driver == "af_xdp" and not lab.is_root:
        raise Unavailable("needs root")
    run("ip link add wire0 type veth peer name wire1".split())
    try:
        for end in (0, 1):
            run(f"ip link set wire{end} addrgenmode none up".split())
        yield [f"net_{port.driver}0,iface=wire{end}" for end in (0, 1)]
    finally:
        run("ip link delete wire0".split())


@contextlib.contextmanager
def daemon(lab: Lab, dma: str, port: Port, number: int,
           arguments: str) -> Iterator[tuple[Process, Endpoint]]:
    # With these addresses, perftest's own TCP connection goes over loopback.
    address = f"127.0.101.{number}"
    config, socket = (lab.scratch / f"{number}.{suffix}" for suffix in ("toml", "sock"))
    dataplane = f'[dataplane]\ndma = "{dma}"\n'
    config.write_text(f'{dataplane}[[device]]\ndpdk = "{arguments}"\n'
                      f'mac = "02:00:00:00:01:0{number}"\n'
                      f'mtu = {port.mtu}\naddresses = ["{address}/24"]\n')
    with Process([lab.program("src/daemon/urnicd"), "--config", config, "--socket", socket,
                  "--ready-fd=1"]) as process:
        process.expect(r"(?m)^\n")
        with lab.environment("exec", "--socket", socket) as env:
            yield process, Endpoint(env, "urnic0", address)


def two_daemons(lab: Lab, dma: str, port: Port, command: str) -> Figures:
    def is_up(end: Endpoint) -> bool:
        return bool(json.loads(run([lab.urnic, "--json", "device"], end.env))[0]["state"]
                    == "active")

    with (cable(lab, port) as arguments,
          daemon(lab, dma, port, 1, arguments[0]) as (process, server),
          daemon(lab, dma, port, 2, arguments[1]) as (_, client)):
        process.wait_until(lambda: is_up(server) and is_up(client), "the link was up")
        gbps = perftest_between(server, client, f"{command} -m {port.path_mtu}")["gbps"]
    return {"rate": gbps * 1e3 / 8 / port.path_mtu}


@contextlib.contextmanager
def testpmd(port: Port, arguments: str, mode: str, cpu: int) -> Iterator[Process]:
    buffers = ["--mbuf-size=8192"] if port.frame_bytes > 2048 else []
    memory = ["--single-file-segments"] if port == ZERO_COPY else []
    with Process(["stdbuf", "-oL", "dpdk-testpmd", f"--lcores=0@{cpu},1@{cpu}", "--no-huge",
                  "-m", 256, *memory, "--no-pci", "--no-shconf", "--no-telemetry",
                  "--vdev", arguments, "--",
                  "--interactive", "--auto-start", "--disable-link-check", "--no-mlockall",
                  "--total-num-mbufs=16384", *buffers, f"--forward-mode={mode}",
                  f"--txpkts={port.frame_bytes}"]) as process:
        process.expect("testpmd> ")
        yield process
        process.tell("quit")
        process.finish()


def two_testpmds(lab: Lab, port: Port) -> Figures:
    cpus = sorted(os.sched_getaffinity(0))
    with (cable(lab, port) as arguments,
          testpmd(port, arguments[0], "rxonly", cpus[0]) as receiver,
          testpmd(port, arguments[1], "txonly", cpus[-1])):
        # Each report has the rate since the one before.
        for seconds in (0.3, lab.seconds):
            time.sleep(seconds)
            receiver.tell("show port stats 0")
        # DPDK's memif driver can crash if its peer leaves while it is being polled.
        receiver.tell("stop")
        rate = receiver.expect(r"(?s)Rx-pps:.*Rx-pps:\s*(\d+).*Accumulated forward")[1]
    return {"rate": int(rate) / 1e6}
