"""Who may connect and operate, the daemon's own user, and its life as a service."""

import json
import signal
import socket
import stat
from pathlib import Path

import pytest

from harness.nic import Endpoint, run_pair
from harness.process import PYTHON, Process, needs_root, run

DEVICES = """
[[device]]
addresses = ["127.0.9.1/24"]
[[device]]
addresses = ["127.0.9.2/24"]
"""
MEMBERS, OPERATORS = 7001, 7002


TRY_PRIVILEGES = """
import os
from pyverbs import cq, device, enums, pd, qp
from pyverbs.pyverbs_error import PyverbsRDMAError
context = device.Context(name="urnic0")
domain, completions = pd.PD(context), cq.CQ(context, 4)
def make(kind, qkey=1):
    attributes = qp.QPAttr()
    attributes.qkey = qkey
    qp.QP(domain, qp.QPInitAttr(kind, scq=completions, rcq=completions), attributes)
for step in (lambda: make(enums.IBV_QPT_UD), lambda: make(enums.IBV_QPT_RAW_PACKET),
             lambda: make(enums.IBV_QPT_UD, 0x80010000),
             lambda: os.open("/dev/infiniband/umad63", os.O_RDWR)):
    try:
        step()
        print("yes")
    except (PyverbsRDMAError, PermissionError):
        print("no")
"""

HOLD_CONNECTIONS = """
import resource, socket, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
held = [socket.socket(socket.AF_UNIX) for _ in range(1024)]
for connection in held:
    connection.connect(sys.argv[1])
    connection.send(b'{"command": "device.list"}\\n')
    assert b'"ok":true' in connection.recv(9999)
print("holding", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def serve(urnic, host, scratch):
    def serve_with(text, launcher=host.as_admin):
        (scratch / "urnicd.toml").write_text(text)
        return urnic.serving(launcher, scratch / "nic.sock", "--config", scratch / "urnicd.toml")

    return serve_with


@pytest.fixture
def user(urnic, host, scratch):
    def as_user(uid, *groups, node=0):
        membership = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
        launcher = [*host.as_admin, "setpriv", f"--reuid={uid}", f"--regid={uid}", membership,
                    "env", f"URNIC_SOCKET={scratch}/nic.sock", f"LD_PRELOAD={urnic.shim}"]
        return Endpoint(launcher, f"urnic{node}", f"127.0.9.{node + 1}", host.is_listening)

    return as_user


@needs_root
def test_the_socket_is_private_by_default(urnic, serve, user, scratch):
    with serve(DEVICES):
        assert stat.S_IMODE((scratch / "nic.sock").stat().st_mode) == 0o600
        assert "Permission denied" in user(5001).run(urnic.cli, "device", status=1).stderr


@needs_root
def test_members_run_programs_and_only_operators_operate(urnic, serve, user):
    with serve(f"[access]\ngroup = {MEMBERS}\noperators = {OPERATORS}\n{DEVICES}"):
        member, operator = user(5001, MEMBERS), user(5002, MEMBERS, OPERATORS, node=1)
        user(5003).run(urnic.cli, "device", status=1)
        run_pair(member, operator, "ibv_rc_pingpong -c -g 1 -n 10")
        member.run(urnic.cli, "stats")
        assert member.run(PYTHON, "-c", TRY_PRIVILEGES).stdout.split() == ["yes", "no", "no", "no"]
        assert operator.run(PYTHON, "-c", TRY_PRIVILEGES).stdout.split() == 4 * ["yes"]
        for words in (["flow", "add", "urnic0", "actions=count"], ["qp"],
                      ["flow", "list", "urnic0"], ["capture", "-c", "0", "-w", "/dev/null"]):
            assert "uid 5001 is none of those" in member.run(urnic.cli, *words, status=1).stderr
            operator.run(urnic.cli, *words)


@needs_root
def test_one_user_cannot_take_every_connection(urnic, serve, user, scratch):
    with serve(f"[access]\nmode = '0666'\n{DEVICES}"):
        greedy = user(5001)
        hold = [PYTHON, "-c", HOLD_CONNECTIONS, scratch / "nic.sock"]
        with Process([*greedy.launcher, *hold]) as hog:
            hog.first_line()
            for program in ([urnic.cli, "device"], ["ibv_devices"]):
                assert "limit of 1024 connections" in greedy.run(*program, status=None).stderr
            assert "urnic1" in user(5002).run("ibv_devices").stdout


@needs_root
def test_the_daemon_drops_root_and_keeps_its_ports(urnic, hosts, serve, user, configured):
    peer = configured(hosts[1], "192.0.2.2", '[[device]]\ninterface = "wire"\n')
    with serve('[access]\nuser = "nobody"\nmode = "0666"\n[[device]]\ninterface = "wire"') as nic:
        for task in Path(f"/proc/{nic.pid}/task").iterdir():
            status = dict(line.split(":") for line in (task / "status").read_text().splitlines())
            assert status["Uid"].split() == 4 * ["65534"] and int(status["CapPrm"], 16) == 0
            assert status["Groups"].split() == []
        for uid in (0, 5001, 65534):
            run_pair(peer, user(uid), "ibv_rc_pingpong -c -g 1 -n 10")


@needs_root
@pytest.mark.parametrize("confine, through_descriptor", [
    ([], False), (["unshare", "--pid", "--fork"], True),
    (["setpriv", "--bounding-set=-sys_ptrace"], True),
])
def test_a_confined_root_is_not_reached_by_its_pid(serve, user, confine, through_descriptor):
    with serve(f'log_level = "debug"\n{DEVICES}') as nic:
        user(0).run(*confine, "ibv_devinfo", "-d", "urnic0")
        assert ("through /proc/self/mem" in nic.stderr) == through_descriptor


def test_a_stale_socket_is_taken_over_and_a_live_one_is_not(urnic, host, serve, scratch):
    with serve(DEVICES):
        command = [*host.as_admin, urnic.daemon, "--config", scratch / "urnicd.toml",
                   "--socket", scratch / "nic.sock"]
        assert "another daemon is serving" in run(command, status=1).stderr
        run([urnic.cli, "--socket", scratch / "nic.sock", "device"])
    with Process([*command, "--ready-fd=1"]) as doomed:
        doomed.first_line()
        doomed.signal(signal.SIGKILL)
        doomed.wait()
    assert (scratch / "nic.sock").exists()
    with serve(DEVICES):
        run([urnic.cli, "--socket", scratch / "nic.sock", "device"])


def test_sighup_reloads_the_rules_unless_any_is_bad(urnic, serve, scratch):
    def rules():
        return [[rule["rule"] for rule in json.loads(run(
            [urnic.cli, "--json", "--socket", scratch / "nic.sock", "flow", "list", name]).stdout)]
            for name in ("urnic0", "urnic1")]

    def reload(first, second, answer):
        (scratch / "0.rules").write_text(first)
        (scratch / "1.rules").write_text(second)
        before = nic.stderr.count(answer)
        nic.signal(signal.SIGHUP)
        nic.wait_until(lambda: nic.stderr.count(answer) > before, answer)

    (scratch / "0.rules").write_text("tcp actions=drop")
    (scratch / "1.rules").write_text("")
    with serve('[[device]]\nflow_file = "0.rules"\n[[device]]\nflow_file = "1.rules"') as nic:
        reload("udp actions=drop", "vxlan actions=drop", "reloaded the rules")
        good = [["priority=0 udp actions=drop"], ["priority=0 vxlan actions=drop"]]
        assert rules() == good
        reload("gre actions=drop", "\nudp.dprot=1 actions=drop", "keeping the old rules")
        assert rules() == good and "1.rules:2" in nic.stderr


def test_systemd_hears_that_it_is_ready(host, serve, scratch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(scratch / "notify"))
        manager.settimeout(60)
        with serve(DEVICES, [*host.as_admin, "env", f"NOTIFY_SOCKET={scratch}/notify"]):
            assert manager.recv(100) == b"READY=1"
