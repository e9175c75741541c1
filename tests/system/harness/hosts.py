"""Network namespaces that stand in for machines. None has a route out."""

import contextlib
from pathlib import Path

import pytest

from harness.process import BECOME_NOBODY, IS_ROOT, Process, run

# Keeps its namespaces alive until its input closes, so they end with the suite however that ends.
HOLDER = ["sh", "-c", "echo ready; exec cat"]


class Host:
    def __init__(self, pid):
        self.pid = pid
        self.as_admin = ["nsenter", f"--target={pid}", "--net"]
        if not IS_ROOT:
            self.as_admin += ["--user", "--preserve-credentials"]

    def as_user(self, *capabilities):
        """The start of a command line that runs here with no privilege but `capabilities`."""
        drop = BECOME_NOBODY if IS_ROOT else ["setpriv", "--securebits=+noroot"]
        kept = ",".join(["-all", *(f"+{name}" for name in capabilities)])
        return [*self.as_admin, *drop, f"--inh-caps={kept}", f"--ambient-caps={kept}"]

    def ip(self, arguments):
        run([*self.as_admin, "ip", *arguments.split()])

    def bring_up(self, interface, number):
        """Makes `interface` station `number`. Its addresses work at once, having skipped DAD."""
        self.ip(f"link set {interface} address 02:00:00:00:00:{number:02x} addrgenmode none")
        self.ip(f"link set {interface} up")
        self.ip(f"address add 192.0.2.{number}/24 dev {interface}")
        self.ip(f"address add 2001:db8::{number:x}/64 dev {interface} nodad")
        self.ip(f"address add fe80::ff:fe00:{number:x}/64 dev {interface} nodad")

    def is_listening(self, port):
        tables = Path(f"/proc/{self.pid}/net").glob("tcp*")
        rows = [line.split() for table in tables for line in table.read_text().splitlines()]
        return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


@contextlib.contextmanager
def new_host(beside=None):
    """A host with only loopback. It can be cabled to the host that it is made `beside`."""
    if beside:
        unshare = [*beside.as_admin, "unshare", "--net"]
    else:
        unshare = ["unshare", "--net", *([] if IS_ROOT else ["--map-root-user"])]
    if (attempt := run([*unshare, "true"], status=None)).status != 0:
        pytest.skip(f"cannot make a network namespace: {attempt.stderr.strip()}")
    with Process([*unshare, *HOLDER]) as holder:
        holder.first_line()
        host = Host(holder.pid)
        host.ip("link set lo up")
        yield host
