"""Running daemons, and stock programs between their devices."""

import contextlib
import itertools
import json
import re
import signal
from dataclasses import dataclass
from typing import Callable, Optional

from harness.process import Process, assert_quiet, run

# Servers run only on hosts that the tests made, where nothing else takes a port.
PORTS = itertools.count(20000)


@dataclass
class Endpoint:
    """One RDMA device, and how to run a program on it."""

    launcher: list  # the start of a command line
    device: str
    address: str  # where its programs accept TCP connections
    is_listening: Callable[[int], bool]
    operator: Optional["Endpoint"] = None  # who may inspect its daemon, if its programs may not

    def run(self, *command, **options):
        return run([*self.launcher, *command], **options)


class Urnic:
    """An installed prefix."""

    def __init__(self, prefix):
        self.prefix = prefix
        self.cli = prefix / "bin/urnic"
        self.daemon = prefix / "bin/urnicd"
        self.shim = next(prefix.rglob("liburnic.so.0"))

    @contextlib.contextmanager
    def private_devices(self, host, *options):
        """Holds an `urnic run` open, and gives its two devices."""
        script = "echo $URNIC0_ADDR $URNIC1_ADDR $URNIC_SOCKET $LD_PRELOAD; exec cat"
        command = [*host.as_user(), self.cli, "run", *options, "--", "sh", "-c", script]
        with Process(command) as session:
            *addresses, socket, preload = session.first_line().split()
            launcher = [*host.as_user(), "env", f"URNIC_SOCKET={socket}", f"LD_PRELOAD={preload}",
                        "URNIC_EXPLAIN=1"]
            yield [Endpoint(launcher, f"urnic{node}", address, host.is_listening)
                   for node, address in enumerate(addresses)]
            assert session.wait() == 0 and "urnic: " not in session.stderr, repr(session)

    @contextlib.contextmanager
    def serving(self, launcher, socket, *options):
        """Runs urnicd until the block ends, and checks that it then stops cleanly."""
        with Process([*launcher, self.daemon, "--socket", socket, "--ready-fd=1", *options]) as nic:
            nic.first_line()
            yield nic
            nic.signal(signal.SIGTERM)
            assert nic.wait() == 0, repr(nic)

    @contextlib.contextmanager
    def on_interface(self, host, address, socket, *options):
        """Runs urnicd with only the privilege that an interface needs, and gives its urnic0."""
        with self.serving(host.as_user("net_raw", "net_admin"), socket, *options):
            launcher = [*host.as_user(), self.cli, "exec", "--socket", socket, "--"]
            yield Endpoint(launcher, "urnic0", address, host.is_listening)

    def endpoint(self, host, socket, address, device="urnic0"):
        """A device of a daemon that runs with the host's full rights."""
        launcher = [*host.as_admin, self.cli, "exec", "--socket", socket, "--"]
        return Endpoint(launcher, device, address, host.is_listening)

    def counters(self, endpoint):
        return self.ask(endpoint, "stats", endpoint.device)[0]["counters"]

    def ask(self, endpoint, *command):
        return json.loads(endpoint.run(self.cli, "--json", *command).stdout)


def run_pair(server, client, command):
    """Runs a pingpong or perftest command line on both ends, and checks the client's report."""
    port = next(PORTS)
    words = [*command.split(), "-p", port]
    with Process([*server.launcher, *words, "-d", server.device]) as serving:
        serving.wait_until(lambda: server.is_listening(port), "it listened")
        try:
            asking = client.run(*words, "-d", client.device, server.address)
        except AssertionError as error:
            raise AssertionError(f"client: {error}\nserver: {serving}") from None
        assert serving.wait() == 0, repr(serving)

    assert_quiet(serving, asking)
    # With -c a pingpong server reports bad data, but still exits 0.
    assert "invalid data" not in serving.stdout
    # Each program prints its result last; that of ibv_xsrq_pingpong is one word.
    result = r"\d+ iters in|success" if "pingpong" in command else r"#bytes.*\n\s*\d+\s+\d+\s+\d"
    assert re.search(result, asking.stdout), repr(asking)
