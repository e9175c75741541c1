"""What a cluster of the largest size costs, and how fast a modelled fabric is."""

import json
import time

from .crowded import ALLREDUCE_BYTES, allreduce_program
from .footprint import status_field
from .lab import Endpoint, Lab, dma_options
from .process import Failure, Process, run
from .programs import printed
from .stock import Figures, perftest_figures, perftest_words

HOSTS = 64
QUICK_HOSTS = 4
# It waits before and after the job, while the runner looks at the daemon.
SCRIPT = 'echo "socket $URNIC_SOCKET"; read -r line; mpirun "$@" && echo finished && cat'


def cluster_command(lab: Lab, dma: str) -> list[object]:
    return ["env", f"HOME={lab.scratch}", lab.urnic, "run", *dma_options(dma),
            "--hosts", QUICK_HOSTS if lab.is_quick else HOSTS]


def start_and_stop(lab: Lab, dma: str) -> Figures:
    start = time.monotonic()
    run([*cluster_command(lab, dma), "--", "true"])
    return {"seconds": time.monotonic() - start}


def allreduce(lab: Lab, dma: str) -> Figures:
    """One rank on each host. The daemon's memory includes the pages that it shares with them."""
    stats = lab.scratch / "cluster.json"
    with Process([*cluster_command(lab, dma), "--stats", stats, "--", "sh", "-c", SCRIPT, "sh",
                  allreduce_program(lab), lab.seconds / 2], limit=180) as cluster:
        socket = cluster.expect(r"socket (.*)\n")[1]
        daemon = Endpoint({"URNIC_SOCKET": socket}, "host0", "host0").daemon_pid()
        kib = {"start": status_field(daemon, "VmHWM")}
        cluster.tell("go")
        cluster.expect("finished")
        kib["peak"] = status_field(daemon, "VmHWM")
        output = cluster.finish()

    devices = json.loads(stats.read_text())
    calls = sum(printed(f"calls_{size}", output) for size in ALLREDUCE_BYTES.values())
    for device in devices:
        if (packets := device["counters"]["rx_roce_packets"]) < calls:
            raise Failure(f"RoCE did not carry the all-reduce: {device['name']} received {packets} "
                          f"packets in {calls:.0f} calls; check that Open MPI has UCX")
    return {**{f"mib_at_{when}": kib[when] / 1024 / len(devices) for when in kib},
            **{f"us_{size}": printed(f"us_{size}", output) for size in ALLREDUCE_BYTES.values()}}


def stream_on_fabric(lab: Lab, dma: str, command: str) -> Figures:
    """perftest between two hosts on one modelled switch."""
    script = ('urnic on host1 -- "$@" >/dev/null & '
              "until urnic on host1 -- ss -ltn | grep -q :18515; do sleep 0.02; done; "
              '"$@" host1 && wait $!')
    fabric = lab.scratch / "fabric.toml"
    fabric.write_text('[[switch]]\nname = "s"\nhosts = ["host0", "host1"]\npfc = true\necn = true')
    return perftest_figures(run([lab.urnic, "run", *dma_options(dma), "--fabric", fabric, "--",
                                 "sh", "-c", script, "sh", *perftest_words(command)]))
