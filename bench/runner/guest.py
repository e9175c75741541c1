"""urnic and Linux's rxe in one emulated machine, for a host whose own kernel need have no RDMA."""

import contextlib
import functools
import os
import sys

from .lab import CHECKOUT, Lab, dma_options
from .process import Command, Failure, Process, Unavailable, run
from .stock import Figures, perftest_figures, perftest_words

RXE_PEER = CHECKOUT / "tests/system/rxe-peer"
RUN_PAIR = CHECKOUT / "scripts/lib/run-pair"
ADDRESS = "192.0.2.2"

# QEMU leaves its parent, so a shell stays behind to stop it even if the runner is killed.
HOLD_GUEST = '"$0" start "$@" && echo booted && cat; "$0" stop "$1"'


def fetch_kernel() -> None:
    """Needs the machine's own network. If it fails, so does the row that needs the guest."""
    try:
        run([RXE_PEER, "build"], limit=600)
    except Failure as error:
        print(f"bench: {error}", file=sys.stderr)


@functools.cache
def booted_guest(lab: Lab) -> str:
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        raise Unavailable("needs root, or access to /dev/net/tun")
    name = f"urnic-bench-{os.getpid()}"
    with contextlib.ExitStack() as stack:
        run("ip tuntap add guest mode tap".split())
        stack.callback(run, "ip link delete guest".split())
        run("ip link set guest mtu 4200 up".split())
        stack.callback(run, [RXE_PEER, "stop", name])  # first: QEMU spins if it loses its tap
        holder = stack.enter_context(Process(
            ["bash", "-c", HOLD_GUEST, RXE_PEER, name, "guest", f"{ADDRESS}/24", "--mtu", 4200,
             "--cpus", 2], limit=1800))
        holder.expect("booted")
        lab.held.enter_context(stack.pop_all())
    return name


def perftest(lab: Lab, launcher: Command, command: str) -> Figures:
    return perftest_figures(run([RXE_PEER, "exec", booted_guest(lab), *launcher, RUN_PAIR,
                                 *perftest_words(command)], limit=180))


def on_urnic(lab: Lab, dma: str, command: str) -> Figures:
    return perftest(lab, [lab.urnic, "run", *dma_options(dma), "--"], command)


def on_rxe(lab: Lab, command: str) -> Figures:
    return perftest(lab, ["env", "SERVER_DEVICE=rxe0", "CLIENT_DEVICE=rxe0",
                          f"SERVER_ADDRESS={ADDRESS}"], command)
