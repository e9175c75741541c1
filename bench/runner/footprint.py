"""What urnic costs when it carries no traffic."""

import ctypes
import re
import time
from pathlib import Path

from .lab import Lab, dma_options
from .process import Failure, find_numbers, run
from .stock import Figures


def status_field(pid: int, name: str) -> int:
    return int(find_numbers(rf"^{name}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def kib_beyond_queues(pid: int) -> int:
    """Resident memory, without the files that clients share with the daemon."""
    mappings = re.findall(r"^([0-9a-f]+-.*)\n(?:.*\n)*?Rss:\s*(\d+)",
                          Path(f"/proc/{pid}/smaps").read_text(), re.MULTILINE)
    return sum(int(kib) for title, kib in mappings if "/memfd:urnic" not in title)


def cpu_seconds(pid: int) -> float:
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise Failure(f"cannot read the CPU time of the daemon, process {pid}")
    return time.clock_gettime(clock.value)


def start_and_stop(lab: Lab, dma: str) -> Figures:
    start = time.monotonic()
    run([lab.urnic, "run", *dma_options(dma), "--", "true"])
    return {"seconds": time.monotonic() - start}


def at_rest(lab: Lab, dma: str) -> Figures:
    with lab.devices(dma) as (device, _):
        daemon = device.daemon_pid()
        time.sleep(lab.seconds / 4)
        before = cpu_seconds(daemon)
        time.sleep(lab.seconds)
        share = (cpu_seconds(daemon) - before) / lab.seconds
        kib = sum(status_field(pid, "VmHWM") for pid in (daemon, status_field(daemon, "PPid")))
    return {"percent": 100 * share, "mib": kib / 1024}
