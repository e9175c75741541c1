"""iproute2's `rdma`, and other readers of NETLINK_RDMA."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

from harness.nic import PORTS
from harness.process import IS_ROOT, PYTHON, Process, run

# Sends a dump request and reads the answer as an event loop would.
DUMP_DEVICES = """
import errno, select, socket, struct
original = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, 20)
netlink = original.dup()
original.close()
assert netlink.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == 20
def ask(kind, flags):
    netlink.send(struct.pack("IHHII", 16, kind, flags, 77, 0))
    while select.select([netlink], [], [], 0)[0]:
        size = netlink.recv_into(bytearray(1), 1, socket.MSG_PEEK | socket.MSG_TRUNC)
        message, sender = netlink.recvfrom(size)
        length, kind, _, sequence, port = struct.unpack_from("IHHII", message)
        assert (length, sequence, port, sender) == (size, 77, netlink.getsockname()[0], (0, 0))
        yield kind, message
print(*(kind for kind, message in ask(5 << 10 | 1, 0x301) if kind == 3 or b"urnic" in message))
print(*(errno.errorcode[-struct.unpack_from("i", message, 16)[0]] for _, message in ask(5121, 1)))
try:
    netlink.recv(99)
except BlockingIOError:
    print("empty")
"""

HOLD_SRQS = """
import sys
from pyverbs import cq, device, enums, pd, qp, srq
context = device.Context(name="urnic0")
domain, completions = pd.PD(context), cq.CQ(context, 4)
used, unused = (srq.SRQ(domain, srq.SrqInitAttr(srq.SrqAttr())) for _ in range(2))
pair = qp.QP(domain, qp.QPInitAttr(enums.IBV_QPT_RC, scq=completions, rcq=completions, srq=used))
print(pair.qp_num, flush=True)
sys.stdin.read()
"""


def rdma(launcher, command):
    """The rows about urnic's devices. The machine may have others."""
    report = run([*launcher, "rdma", "--json", "--details", *command.split()]).stdout
    # iproute2 does not escape the scene's process name.
    return [row for row in json.loads(report, strict=False) if row["ifname"].startswith("urnic")]


@pytest.fixture
def scene(scratch):
    """Runs a scene of harness/inspected_program.py, and gives its process and its facts."""
    program = shutil.copy(Path(__file__).parent / "harness/inspected_program.py", scratch)
    with contextlib.ExitStack() as stack:

        def start(launcher, *arguments):
            process = stack.enter_context(Process([*launcher, PYTHON, program, *arguments]))
            return process, json.loads(process.first_line())

        yield start


def test_devices_are_those_of_verbs(devices):
    listed = [line.split() for line in devices[0].run("ibv_devices").stdout.splitlines()[2:]]
    shown = rdma(devices[0].launcher, "dev show")
    assert [[row["ifname"], row["node_guid"].replace(":", "")] for row in shown] == [
        row for row in listed if row[0].startswith("urnic")]
    assert {row["node_type"] for row in shown} == {"ca"}


def test_links_follow_the_port_and_name_its_interface(urnic, host):
    script = f"{urnic.cli} fault port urnic1 down && rdma link show"
    report = run([*host.as_user(), urnic.cli, "run", "--netns", "--", "sh", "-c", script]).stdout
    assert "link urnic0/1 state ACTIVE physical_state LINK_UP netdev urnic0" in report
    assert "link urnic1/1 state DOWN physical_state DISABLED netdev urnic1" in report


def test_objects_and_counters(urnic, devices, scene):
    nic = devices[0]
    process, facts = scene(nic.launcher, "story")
    summary = rdma(nic.launcher, "resource show urnic0")[0]
    assert {kind: summary[kind] for kind in ("pd", "cq", "qp", "mr", "ctx", "srq", "cm_id")} == {
        "pd": 2, "cq": 2, "qp": 4, "mr": 1, "ctx": 1, "srq": 0, "cm_id": 0}

    qps = {row["lqpn"]: row for row in rdma(nic.launcher, "resource show qp link urnic0/1")}
    assert [qps[facts[name]]["state"] for name in ("sender", "failed", "fresh")] == [
        "RTS", "ERR", "RESET"]
    sender = qps[facts["sender"]]
    assert (sender["type"], sender["rqpn"], sender["rq-psn"], sender["pid"]) == (
        "RC", facts["receiver"], 0x200, process.pid)
    assert rdma(nic.launcher, f"resource show qp link urnic0/1 lqpn {facts['sender']}") == [sender]

    [region] = rdma(nic.launcher, "resource show mr dev urnic0")
    assert (region["mrlen"], int(region["rkey"], 16), region["pdn"]) == (
        4096, facts["key"], sender["pdn"])
    assert [row["users"] for row in rdma(nic.launcher, "resource show pd dev urnic0")] == [5, 1]
    assert [row["users"] for row in rdma(nic.launcher, "resource show cq dev urnic0")] == [6, 2]
    assert [row["pid"] for row in rdma(nic.launcher, "resource show ctx")] == [process.pid] * 2

    counters = rdma(nic.launcher, "statistic show link urnic1/1")[0]
    assert counters["tx_packets"] == urnic.counters(devices[1])["tx_packets"] > 0


def test_srqs_and_listeners(devices):
    nic, port = devices[0], next(PORTS)
    with Process([*nic.launcher, PYTHON, "-c", HOLD_SRQS]) as holder, \
            Process([*nic.launcher, "rping", "-s", "-a", nic.address, "-p", port]) as server:
        qp_number = holder.first_line()
        srqs = rdma(nic.launcher, "resource show srq")
        assert [row.get("lqpn") for row in srqs] == [[qp_number], None]
        server.wait_until(lambda: rdma(nic.launcher, "resource show cm_id state LISTEN"),
                          "it listened")
        [listener] = rdma(nic.launcher, "resource show cm_id")
        assert (listener["ps"], listener["src-addr"], listener["pid"]) == (
            "TCP", f"{nic.address}:{port}", server.pid)


def test_a_long_dump_is_whole(devices, scene):
    _, numbers = scene(devices[0].launcher, "crowd", 3000)
    assert [row["lqpn"] for row in rdma(devices[0].launcher, "resource show qp")] == sorted(numbers)


def test_the_socket_behaves_as_the_kernels(devices):
    assert devices[0].run(PYTHON, "-c", DUMP_DEVICES).stdout == "5121 5121 3\nEINVAL\nempty\n"


def test_a_change_is_refused(devices):
    refusal = devices[0].run("rdma", "dev", "set", "urnic0", "name", "other", status=None)
    assert refusal.status != 0 and "Operation not supported" in refusal.stderr


@pytest.mark.skipif(not IS_ROOT, reason="only root can act as several users")
def test_other_users_see_only_their_own_objects_and_no_keys(urnic, host, configured, scene):
    operator = configured(host, None, '[access]\nmode = "0666"\n' + "".join(
        f'[[device]]\naddresses = ["127.0.9.{number}/24"]\n' for number in (1, 2)))
    user = [*host.as_user(), *operator.launcher[len(host.as_admin):]]
    scene(operator.launcher, "crowd", 3)
    process, _ = scene(user, "crowd", 1)
    assert len(rdma(operator.launcher, "resource show qp")) == 4
    for kind in ("qp", "mr", "cq", "pd", "ctx"):
        [row] = rdma(user, f"resource show {kind}")
        assert row["pid"] == process.pid and "rkey" not in row
