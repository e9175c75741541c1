"""A virtual machine with Debian's kernel, which has rxe and a PCI bus."""

import contextlib
import os
import re
from pathlib import Path

import pytest

from harness.nic import Endpoint
from harness.process import run

# rxe-peer keeps its image in the cache of whoever runs the suite, and fetches it with their apt.
RXE_PEER = ["env", *(f"{name}={value}" for name, value in os.environ.items()
                     if name in ("HOME", "XDG_CACHE_HOME") or name.endswith("_proxy")),
            Path(__file__).parents[1] / "rxe-peer"]


def build_guest():
    """Gives the series of the guest's kernel, such as "6.1"."""
    if (build := run([*RXE_PEER, "build"], status=None, timeout=600)).status != 0:
        pytest.skip(f"cannot build the rxe guest: {build.stderr.strip()}")
    return re.search(r"^\d+\.\d+", build.stdout, re.MULTILINE)[0]


@contextlib.contextmanager
def guest(host, *options):
    """Boots 192.0.2.2 on the host's tap0, and gives its rxe0."""
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        pytest.skip("the rxe guest needs access to /dev/net/tun")
    build_guest()

    name = f"urnic-test-{os.getpid()}"
    in_guest = [*RXE_PEER, "exec", name]

    def is_listening(port):
        return f":{port:04X} " in run([*in_guest, "cat", "/proc/net/tcp", "/proc/net/tcp6"]).stdout

    try:
        run([*host.as_admin, *RXE_PEER, "start", name, "tap0", "192.0.2.2/24", *options],
            timeout=180)
        yield Endpoint(in_guest, "rxe0", "192.0.2.2", is_listening)
    finally:
        run([*RXE_PEER, "stop", name])
