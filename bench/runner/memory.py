"""What registration costs, and what the shim adds to a process's own use of memory."""

import contextlib
import re
from pathlib import Path

from .footprint import status_field
from .lab import Lab
from .process import Process, run
from .stock import NUMBER, Figures

QUICK_BYTES = 8 << 20


def figures_in(output: str) -> Figures:
    return {name: float(value) for name, value in re.findall(rf"^(\w+) {NUMBER}$", output, re.M)}


def kib_held(pids: list[int]) -> float:
    """Private memory and page tables, and each memfd once, whether or not its pages are mapped."""
    blocks = {}
    for pid in pids:
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):  # it was closed meanwhile
                if str(descriptor.readlink()).startswith("/memfd:"):
                    status = descriptor.stat()
                    blocks[status.st_ino] = status.st_blocks
    private = sum(status_field(pid, name) for pid in pids for name in ("RssAnon", "VmPTE"))
    return private + sum(blocks.values()) / 2


def registration(lab: Lab, dma: str, size: int, state: str) -> Figures:
    size = min(size, QUICK_BYTES) if lab.is_quick else size
    command = [lab.program("bench/registration"), size, state, lab.seconds / 5]
    with lab.devices(dma) as (device, _), Process(command, device.env, limit=120) as program:
        pids = [int(program.expect(r"ready (\d+)\n")[1]), device.daemon_pid()]
        peak = before = kib_held(pids)
        program.tell("go")
        while "done" not in program.output and Path(f"/proc/{pids[0]}").exists():
            peak = max(peak, kib_held(pids))
        return {**figures_in(program.finish()), "extra_mib": (peak - before) / 1024}


def process_costs(lab: Lab, dma: str | None, state: str) -> Figures:
    """With no `dma`, it runs without the shim. Adds each figure in microseconds, as NAME_us."""
    command = [lab.program("bench/process_costs"), state, lab.seconds / 5]
    if dma is None:
        figures = figures_in(run(command))
    else:
        with lab.devices(dma) as (device, _):
            figures = figures_in(run(command, device.env))
    return figures | {f"{name}_us": value / 1000 for name, value in figures.items()}
