"""Where measurements happen: a build, a private network, and daemons in it."""

import contextlib
import ctypes
import itertools
import json
import os
import socket
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .process import Command, Failure, Process, Unavailable, run

CHECKOUT = Path(__file__).resolve().parents[2]
MODES = ("mapped", "copy")  # the default first
TCP_PORTS = itertools.count(20000)

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
HOLD_ENVIRONMENT = ("import json, os, sys; print('environment', json.dumps(dict(os.environ)),"
                    " flush=True); sys.stdin.read()")


def enter_private_network() -> None:
    """Stock servers listen on every address, so they get a network that has only loopback."""
    uid, gid = os.geteuid(), os.getegid()
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET | (CLONE_NEWUSER if uid else 0)):
        raise Failure(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}; "
                      "allow user namespaces, or run as root")
    if uid:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {uid} 1")
        Path("/proc/self/gid_map").write_text(f"0 {gid} 1")
    run("ip link set lo up".split())


@dataclass(frozen=True)
class Endpoint:
    """One RDMA device, and the environment in which programs see it."""

    env: dict[str, str]
    device: str
    address: str

    def daemon_pid(self) -> int:
        with socket.socket(socket.AF_UNIX) as control:
            control.connect(self.env["URNIC_SOCKET"])
            credentials = control.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return int(struct.unpack("3i", credentials)[0])

    def daemon_threads(self) -> list[Path]:
        """Each thread's folder in /proc."""
        return list(Path(f"/proc/{self.daemon_pid()}/task").iterdir())

    def lcore_thread(self, index: int) -> Path:
        name = f"lcore-{index}"
        for thread in self.daemon_threads():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
                if (thread / "comm").read_text().strip() != name:
                    continue
                if not (thread / "schedstat").exists():
                    raise Unavailable("needs a kernel with CONFIG_SCHED_INFO")
                return thread
        raise Failure(f"the daemon has no thread named {name}; build it from this checkout")


@dataclass(frozen=True, eq=False)
class Lab:
    build: Path
    scratch: Path
    is_root: bool  # outside the namespace too
    is_quick: bool
    # What stays up until a group of rows is done.
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @property
    def urnic(self) -> Path:
        return self.program("src/cli/urnic")

    @property
    def seconds(self) -> float:
        return 0.05 if self.is_quick else 1

    def iterations(self, count: int) -> int:
        return max(count // 100, 16) if self.is_quick else count

    def program(self, target: str) -> Path:
        if not (path := self.build / target).exists():
            raise Failure(f"{path} is missing; run `ninja -C {self.build} {target}`")
        return path

    @contextlib.contextmanager
    def environment(self, *arguments: object) -> Iterator[dict[str, str]]:
        """Holds `urnic run` or `urnic exec` open, and gives what its command inherits."""
        with Process([self.urnic, *arguments, "--", sys.executable, "-Sc", HOLD_ENVIRONMENT],
                     limit=180) as session:
            yield json.loads(session.expect(r"environment (.*)\n")[1])
            session.finish()

    @contextlib.contextmanager
    def devices(self, dma: str, options: Command = (), count: int = 2) -> Iterator[list[Endpoint]]:
        """urnic0, urnic1 and so on, of a fresh `urnic run`."""
        with self.environment("run", "--nodes", count, *dma_options(dma), *options) as env:
            yield [Endpoint(env, f"urnic{node}", env[f"URNIC{node}_ADDR"]) for node in range(count)]


def dma_options(dma: str) -> list[str]:
    return ["--dma", dma]
