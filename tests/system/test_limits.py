"""Input and programs that reach a limit: each is served, or refused with the limit's name."""

import contextlib
import errno
import json
import os
import re
import socket
import struct
from pathlib import Path

import pytest

from harness.applications import compile_program
from harness.process import PYTHON, TIMEOUT_SECONDS, Process, run, wait_until

MAX_NESTING = 16
MAX_VALUES = 262144
MAX_REQUEST_BYTES = 64 << 20
MAX_TRANSACTIONS = 1024

# Usage: METHOD RMPP_FLAGS TIMEOUT_MS READS. Two agents of one umad file send MADs to their own
# port, where nobody serves them, until one is refused. It prints the errno and how many were sent.
# If READS is 1, it then reads an outcome for each, prints how many differ, and sends once more.
SEND_MADS = """
import ctypes, errno, os, select, struct, sys
method, rmpp_flags, timeout_ms, reads = map(int, sys.argv[1:])
DEVICE_MANAGEMENT = 6
umad = ctypes.CDLL("libibumad.so.3")
port = umad.umad_open_port(b"urnic0", 1)
agents = [umad.umad_register(port, DEVICE_MANAGEMENT, 1, 1, None) for _ in range(2)]
def send(number):
    header = struct.pack("III52x", agents[number % 2], 0, timeout_ms)
    mad = struct.pack(">BBBB4xQ10xB229x", 1, DEVICE_MANAGEMENT, 1, method, number, rmpp_flags)
    os.write(port, header + mad)
def receive():
    select.select([port], [], [], 10)  # libibumad's file does not block
    return os.read(port, 320)
try:
    for sent in range(20000):
        send(sent)
except OSError as error:
    print(errno.errorcode[error.errno], sent)
if reads:
    print(len({receive()[76:80] for _ in range(sent)}))
    send(sent)
"""
MAD_GET, MAD_SEND = 1, 3

# A program that tries chroot() gets a standby connection, and uses it once connect() has failed.
OPEN_WITH_STANDBY = """
import ctypes, resource
ctypes.CDLL("libibverbs.so.1", ctypes.RTLD_GLOBAL)
shim = ctypes.CDLL(None)
shim.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
device = ctypes.c_void_p(shim.ibv_get_device_list(None)[0])
shim.chroot(b"/nonexistent")
resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
assert not shim.ibv_open_device(device)
"""

# Binds ids to port 0 of an address until none is left, and prints whether they got the whole range.
# Then it prints whether another address still gets a port, and whether a freed port is found.
TAKE_EVERY_PORT = """
import ctypes, os, socket, struct
cm = ctypes.CDLL("librdmacm.so.1")
cm.rdma_create_event_channel.restype = ctypes.c_void_p
channel = ctypes.c_void_p(cm.rdma_create_event_channel())
def bind(variable):
    cm_id = ctypes.c_void_p()
    assert cm.rdma_create_id(channel, ctypes.byref(cm_id), None, 0x106) == 0
    address = struct.pack("HH4s8x", socket.AF_INET, 0, socket.inet_aton(os.environ[variable]))
    if cm.rdma_bind_addr(cm_id, address) == 0:
        return socket.ntohs(cm.rdma_get_src_port(cm_id) & 0xffff), cm_id
first, last = map(int, open("/proc/sys/net/ipv4/ip_local_port_range").read().split())
ids = dict(bind("URNIC0_ADDR") for _ in range(first, last + 1))
print(sorted(ids) == list(range(first, last + 1)), bind("URNIC0_ADDR"), bool(bind("URNIC1_ADDR")))
for port in (first, last):
    cm.rdma_destroy_id(ids[port])
    print(bind("URNIC0_ADDR")[0] == port)
"""

HOLD_TWO_OF_EACH = """
import sys
from pyverbs import cmid, cq, device, enums, mr, pd, qp, srq
held = []
for port in (7001, 7002):
    context = device.Context(name="urnic0")
    domain, queue = pd.PD(context), cq.CQ(context, 4)
    shared = srq.SRQ(domain, srq.SrqInitAttr(srq.SrqAttr()))
    listener = cmid.CMID(cmid.AddrInfo(src="0.0.0.0", src_service=str(port), port_space=0x106,
                                       flags=1))
    held += [listener, mr.MR(domain, 64, 0), mr.MW(domain, enums.IBV_MW_TYPE_1),
             qp.QP(domain, qp.QPInitAttr(enums.IBV_QPT_RC, scq=queue, rcq=queue, srq=shared))]
print(flush=True)
sys.stdin.read()
"""


class Daemon:
    """The daemon behind a device, with one connection to it that stays open."""

    def __init__(self, device, connections):
        self.device = device
        self._connections = connections
        self._path = device.run("printenv", "URNIC_SOCKET").stdout.strip()
        self.connection = self.connect()
        self.pid, = struct.unpack(
            "i", self.connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))
        self.process = Path(f"/proc/{self.pid}")

    def connect(self):
        connection = self._connections.enter_context(socket.socket(socket.AF_UNIX))
        connection.connect(self._path)
        connection.settimeout(TIMEOUT_SECONDS)
        return connection

    def ask(self, line='{"command":"usage"}', connection=None):
        connection = connection or self.connection
        connection.sendall(line.encode() + b"\n")
        with connection.makefile() as replies:
            return json.loads(replies.readline())

    def close_connections(self):
        self._connections.close()

    def fill_descriptors(self):
        """Connects until no number below the highest is free, and returns the next number."""
        assert self.ask()["ok"]
        while len(numbers := os.listdir(self.process / "fd")) <= max(map(int, numbers)):
            assert self.ask(connection=self.connect())["ok"]
        return len(numbers)

    def anonymous_kib(self):
        return int(re.search(r"RssAnon:\s*(\d+)", (self.process / "status").read_text())[1])

    def await_return_of_memory(self, before, peak):
        assert peak - before > 8 << 10
        wait_until(lambda: self.anonymous_kib() - before < (peak - before) / 4,
                   f"the daemon went back from {peak} KiB to near {before}")

    def limit_descriptors(self, count):
        self.device.run("prlimit", f"--pid={self.pid}", f"--nofile={count}:")


@pytest.fixture
def daemon(devices):
    with contextlib.ExitStack() as connections:
        yield Daemon(devices[0], connections)


@pytest.fixture(scope="module")
def at_limits(workspace):
    return compile_program("at_limits", workspace, "-libverbs")


@pytest.fixture(scope="module")
def hoard(workspace):
    return compile_program("hoard", workspace, "-libverbs")


def with_note(note):
    return f'{{"command":"usage","note":{note}}}'


# In quadratic time, the wide ones would take many minutes. An empty object counts as two values.
SHAPES = {
    "keys": lambda: json.dumps({f"{'k' * 40}{key:06}": 0 for key in range(MAX_VALUES - 4)}),
    "objects": lambda: json.dumps([{}] * (MAX_VALUES // 2 - 2)),
    "numbers": lambda: json.dumps([0] * (MAX_VALUES - 3)),
    "nesting": lambda: "[" * (MAX_NESTING - 1) + "]" * (MAX_NESTING - 1),
    "punctuation in a string": lambda: json.dumps('\\"[{,' * MAX_VALUES),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_request_within_the_limits_is_answered(daemon, shape):
    assert daemon.ask(with_note(SHAPES[shape]()))["ok"]


@pytest.mark.parametrize("note, code, limit", [
    ("[" * MAX_NESTING + "]" * MAX_NESTING, "EINVAL", f"{MAX_NESTING} levels"),
    ('{"a":' * 100000, "EINVAL", f"{MAX_NESTING} levels"),
    ('["\\\\",' + "[" * MAX_NESTING, "EINVAL", f"{MAX_NESTING} levels"),
    (json.dumps([0] * (MAX_VALUES - 2)), "E2BIG", f"{MAX_VALUES} values"),
], ids=["arrays", "objects", "after a backslash", "values"])
def test_a_request_past_a_limit_is_refused_with_its_name(daemon, note, code, limit):
    error = daemon.ask(with_note(note))["error"]
    assert error["code"] == code and limit in error["message"]
    assert daemon.ask()["ok"]


def test_the_name_of_a_rule_file_is_limited(daemon):
    request = {"command": "flow.load", "device": "urnic0", "text": "bth actions=drop"}
    assert daemon.ask(json.dumps({**request, "name": "n" * 4096}))["ok"]
    assert "4096" in daemon.ask(json.dumps({**request, "name": "n" * 4097}))["error"]["message"]


def test_the_limit_on_a_requests_length_is_exact(daemon):
    assert daemon.ask(" " * (MAX_REQUEST_BYTES - len(with_note(0))) + with_note(0))["ok"]
    with contextlib.suppress(BrokenPipeError):
        daemon.connection.sendall(b" " * MAX_REQUEST_BYTES + b"0\n")
    assert b"at most 64 MiB" in daemon.connection.recv(4096)


@pytest.mark.parametrize("step", ["open_device", "create_cq", "create_comp_channel", "alloc_dm",
                                  "open_xrcd"])
def test_a_daemon_without_descriptors_names_its_limit(daemon, at_limits, step):
    limit = daemon.fill_descriptors()
    attempt = daemon.device.run(at_limits, step, daemon.pid, "files", limit)
    assert attempt.stdout == "EMFILE\n"
    assert f"urnicd is limited to {limit} open files, so raise `ulimit -n`" in attempt.stderr


@pytest.mark.parametrize("step", ["open_device", "create_cq", "create_comp_channel", "alloc_dm"])
def test_a_program_without_descriptors_names_its_limit(devices, at_limits, step):
    attempt = devices[0].run(at_limits, step, 0, "files", 3)
    assert attempt.stdout == "EMFILE\n"
    assert "at_limits is limited to 3 open files, so raise `ulimit -n`" in attempt.stderr


def test_any_error_of_the_shim_names_the_programs_limit(devices):
    attempt = devices[0].run(PYTHON, "-c", OPEN_WITH_STANDBY)
    assert attempt.stderr.count("is limited to 3 open files, so raise `ulimit -n`") == 1


def test_a_connection_through_a_standby_is_told_of_the_daemons_limit(daemon):
    standby = daemon.connect()
    standby.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)

    def pass_connection():
        own_end, daemons_end = socket.socketpair()
        with daemons_end:
            socket.send_fds(standby, [b"\xfd"], [daemons_end.fileno()])
        own_end.settimeout(TIMEOUT_SECONDS)
        return own_end

    with pass_connection() as served:
        assert daemon.ask(connection=served)["ok"]
        limit = daemon.fill_descriptors()
        daemon.limit_descriptors(limit)
        for _ in range(2):
            with pass_connection() as refused, refused.makefile("rb") as stream:
                code, _, reason = *struct.unpack("iI", stream.read(8)), stream.read().decode()
            assert code == errno.EMFILE and f"urnicd is limited to {limit} open files" in reason
        daemon.limit_descriptors(limit + 1)
        with pass_connection() as later:
            assert daemon.ask(connection=later)["ok"]


def test_the_agents_of_a_umad_file_share_its_limit_on_transactions(devices):
    attempt = devices[0].run(PYTHON, "-c", SEND_MADS, MAD_SEND, 0, 3600_000, 0)
    assert attempt.stdout == f"ENOMEM {MAX_TRANSACTIONS}\n"
    assert f"limit of {MAX_TRANSACTIONS} open transactions" in attempt.stderr


@pytest.mark.parametrize("method, timeout_ms", [(MAD_GET, 2000), (MAD_SEND, 1)],
                         ids=["responses", "timeouts"])
def test_a_umad_reader_that_is_behind_loses_no_outcome(devices, method, timeout_ms):
    attempt = devices[0].run(PYTHON, "-c", SEND_MADS, method, 0, timeout_ms, 1)
    code, sent, outcomes = attempt.stdout.split()
    assert code == "ENOMEM" and int(outcomes) == int(sent) >= MAX_TRANSACTIONS


@pytest.mark.parametrize("timeout_ms", [0, 3600_000])
def test_an_rmpp_transfer_past_the_limit_is_refused(devices, timeout_ms):
    attempt = devices[0].run(PYTHON, "-c", SEND_MADS, MAD_SEND, 1, timeout_ms, 0)
    code, sent = attempt.stdout.split()
    assert code == "ENOMEM" and int(sent) >= 64 and "limit of 64 RMPP transfers" in attempt.stderr


def test_every_ephemeral_rdma_cm_port_can_be_taken(devices):
    attempt = devices[0].run("env", f"URNIC0_ADDR={devices[0].address}",
                             f"URNIC1_ADDR={devices[1].address}", PYTHON, "-c", TAKE_EVERY_PORT)
    assert attempt.stdout.split() == ["True", "None", "True", "True", "True"]
    assert "net.ipv4.ip_local_port_range" in attempt.stderr


def test_netlink_answers_for_one_object_as_it_does_in_a_list(devices):
    def show(*words):
        report = devices[0].run("rdma", "--json", "resource", "show", *words).stdout
        return json.loads(report, strict=False)

    with Process([*devices[0].launcher, PYTHON, "-c", HOLD_TWO_OF_EACH]) as holder:
        holder.first_line()
        [summary] = show("urnic0")
        for kind, key in {"pd": "pdn", "cq": "cqn", "mr": "mrn", "srq": "srqn", "ctx": "ctxn",
                          "qp": "lqpn", "cm_id": "cm-idn"}.items():
            place = ("link", "urnic0/1") if kind in ("qp", "cm_id") else ("dev", "urnic0")
            rows = show(kind, *place)
            assert len(rows) == summary[kind] >= 2, kind
            for row in rows:
                assert show(kind, *place, key, row[key]) == [row]


def test_a_netlink_answer_names_the_daemons_limit_on_file_size(daemon):
    daemon.device.run("prlimit", f"--pid={daemon.pid}", "--fsize=16:")
    attempt = daemon.device.run("env", "URNIC_EXPLAIN=all", "rdma", "dev", "show", status=None)
    assert "urnicd is limited to 16 bytes in a file, so raise `ulimit -f`" in attempt.stderr


@pytest.mark.parametrize("limit", ["files", "bytes"])
def test_a_region_is_registered_whoever_is_at_a_limit(daemon, at_limits, limit):
    for pid, value in ((0, 3), (daemon.pid, daemon.fill_descriptors())):
        assert daemon.device.run(at_limits, "reg_mr", pid, limit, value).stdout == "done\n"


def test_opening_a_device_names_the_daemons_limit_wherever_it_is_reached(daemon):
    least = daemon.fill_descriptors()
    daemon.limit_descriptors(least)
    refusal = daemon.ask(connection=daemon.connect())["error"]
    assert refusal["code"] == "EMFILE" and "`ulimit -n`" in refusal["message"]

    for limit in range(least, least + 20):
        daemon.limit_descriptors(limit)
        attempt = daemon.device.run("env", "URNIC_EXPLAIN=all", "ibv_devinfo", status=None)
        if attempt.status == 0:
            break
        assert f"urnicd is limited to {limit} open files" in attempt.stderr, repr(attempt)
    assert attempt.status == 0 and limit > least


@pytest.mark.parametrize("step", ["open_device", "create_cq", "alloc_dm"])
def test_a_programs_limit_on_file_size_does_not_hinder_it(devices, at_limits, step):
    assert devices[0].run(at_limits, step, 0, "bytes", 1024).stdout == "done\n"


def test_a_daemon_names_its_limit_on_file_size(daemon, at_limits):
    attempt = daemon.device.run(at_limits, "alloc_dm", daemon.pid, "bytes", 1024)
    assert attempt.stdout == "EFBIG\n"
    assert "urnicd is limited to 1024 bytes in a file, so raise `ulimit -f`" in attempt.stderr


def test_queues_that_neither_side_may_size_name_the_limit(urnic, host, at_limits):
    attempt = run([*host.as_user(), "prlimit", "--fsize=1048576", urnic.cli, "run", "--",
                   at_limits, "create_cq", 0, "bytes", 1024])
    assert attempt.stdout == "EFBIG\n" and "`ulimit -f`" in attempt.stderr, repr(attempt)


@pytest.mark.parametrize("kind, count", [
    ("qps", 15000), ("cqs", 40000), ("regions", 40000), ("contexts", 400)])
def test_memory_returns_when_a_program_leaves(daemon, hoard, kind, count):
    before = daemon.anonymous_kib()
    with Process([*daemon.device.launcher, hoard, kind, count]) as program:
        program.first_line()
        peak = daemon.anonymous_kib()
        assert program.wait() == 0
    daemon.await_return_of_memory(before, peak)


def test_memory_returns_when_rules_are_removed(daemon):
    before = daemon.anonymous_kib()
    request = {"command": "flow.load", "device": "urnic0"}
    rules = [f"udp.dport={port} actions=drop" for port in range(1, 30000)]
    assert daemon.ask(json.dumps({**request, "rules": rules}))["ok"]
    peak = daemon.anonymous_kib()
    assert daemon.ask(json.dumps({**request, "rules": []}))["ok"]
    daemon.close_connections()
    daemon.await_return_of_memory(before, peak)
