"""The operator's flow rules: the commands, the protocol under them, and the traffic they steer."""

import itertools
import json
import re
import shutil
import socket
import struct

import pytest
from scapy.contrib.roce import BTH
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether
from scapy.layers.vxlan import VXLAN
from scapy.utils import wrpcap

from harness.hosts import new_host
from harness.nic import run_pair
from harness.process import (AS_ORDINARY_USER, CHECKOUT, PYTHON, TIMEOUT_SECONDS, Process,
                             run, wait_until)
from harness.queues import receiving, send, streaming

MAX_RULES = 131072
QKEY = 0x1234  # of the receiver's UD queue pairs
GRH_BYTES = 40
UD_SEND_ONLY = 0x64


class Operator:
    """Runs `urnic flow` on one device, and makes frames that are addressed to it."""

    def __init__(self, urnic, endpoint, folder):
        self.urnic, self.endpoint, self.file = urnic, endpoint, folder / "test.rules"
        [self.mac] = [device["mac"] for device in urnic.ask(endpoint, "device")
                      if device["name"] == endpoint.device]

    def __call__(self, verb, *words, status=0):
        """The command's output, or its error if it is to fail."""
        process = self.endpoint.run(
            self.urnic.cli, "flow", verb, self.endpoint.device, *words, status=status)
        return process.stderr if status else process.stdout

    def json(self, verb, *words):
        return self.urnic.ask(self.endpoint, "flow", verb, self.endpoint.device, *words)

    def load(self, *lines, status=0):
        self.file.write_text("\n".join(lines))
        return self("load", self.file, status=status)

    def rules(self):
        return [listed["rule"] for listed in self.json("list")]

    def counter(self, name):
        return self.urnic.ask(self.endpoint, "stats", self.endpoint.device)[0]["counters"][name]

    def udp(self, port):
        return (Ether(src="02:00:00:00:00:99", dst=self.mac)
                / IP(src="127.0.0.9", dst=self.endpoint.address, flags="DF")
                / UDP(sport=49152, dport=port, chksum=0))

    def vxlan(self, vni, port):
        return self.udp(4789) / VXLAN(flags=8, vni=vni) / self.udp(port) / bytes(18)

    def datagram(self, qp, source_qp, psn=0):
        deth = struct.pack(">II", QKEY, source_qp)
        return self.udp(4791) / BTH(opcode=UD_SEND_ONLY, dqpn=qp, psn=psn) / (deth + b"data")


@pytest.fixture
def flow(urnic, devices, scratch):
    return Operator(urnic, devices[1], scratch)


@pytest.fixture
def control_socket(urnic, scratch):
    """A daemon with rules from a file and from a list, started in another folder."""
    (scratch / "lab.rules").write_text("vxlan actions=count\n")
    (scratch / "lab.toml").write_text(
        '[[device]]\nflow_file = "lab.rules"\nflows = ["priority=3 tcp actions=drop"]\n[[device]]')
    with urnic.serving(AS_ORDINARY_USER, scratch / "nic.sock", "--config", scratch / "lab.toml"):
        yield scratch / "nic.sock"


def ask(path, **request):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(TIMEOUT_SECONDS)
        connection.connect(str(path))
        connection.sendall(json.dumps(request).encode() + b"\n")
        return json.loads(connection.makefile().readline())


@pytest.mark.parametrize("verb", ["", "add", "list", "del", "load", "trace"])
def test_help_at_every_level(urnic, verb):
    text = run([urnic.cli, "flow", *verb.split(), "--help"]).stdout
    assert f"Usage: urnic flow {verb}" in text
    assert ("deth.qkey=N" in text and "mirror:QPN" in text) == (verb == "add")


def test_add_list_and_delete(flow):
    later = "priority=1 vxlan.vni=42 inner.udp.dport=53 actions=tag:7,qp:0x12"
    assert flow("list") == "" and flow.json("list") == []
    assert flow("add", later) == "1\n"
    assert flow.json("add", "TCP.DPORT=0x50", "actions=drop") == {
        "id": 2, "rule": "priority=0 tcp.dport=80 actions=drop"}
    assert flow.json("list")[1] == {"id": 1, "rule": later, "owner": 0, "packets": 0, "bytes": 0}
    assert flow("list").splitlines()[1] == f"{later} # id 1 owner operator packets 0 bytes 0"
    assert flow("del", 1) == "" and flow.json("del", 2) == {"id": 2}
    assert flow.rules() == []


def test_mistakes_are_explained(urnic, flow):
    assert "udp.dport: expected" in flow("add", "udp.dport=70000 actions=drop", status=1)
    assert "expected one rule" in flow("add", "tcp actions=drop #\nudp actions=drop", status=1)
    assert "no rule 9 on urnic1" in flow("del", 9, status=1)
    assert "ID" in flow("del", "nine", status=2)
    assert "/nonexistent: No such file" in flow("load", "/nonexistent", status=1)
    flow.file.write_text("tcp actions=drop", encoding="utf-16")
    assert "save it as UTF-8" in flow("load", flow.file, status=1)
    assert "urnic7" in flow.endpoint.run(urnic.cli, "flow", "list", "urnic7", status=1).stderr
    assert flow.rules() == []


def test_what_list_prints_goes_back_into_add_and_load(urnic, flow):
    shutil.copy(CHECKOUT / "config/example.rules", flow.file)
    assert flow.json("load", flow.file) == {"ids": [1, 2, 3, 4, 5]}
    flow("add", "udp actions=tag:3,count:77")
    rules, lines = flow.rules(), flow("list").splitlines()
    assert "priority=0 udp actions=tag:3" in rules

    piped = flow.endpoint.run("sh", "-c", '"$0" flow list urnic1 | "$0" flow load urnic1 -',
                              urnic.cli)
    assert piped.stdout == "urnic1: loaded 6 rules\n" and flow.rules() == rules
    assert flow.load() == "urnic1: loaded 0 rules\n" and flow.rules() == []
    for line in lines:
        flow("add", line)
    assert flow.rules() == rules


@pytest.mark.parametrize("line, message", [
    ("vxlan.vni=banana actions=drop", "{0}:3: vxlan.vni: expected"),
    ("tcp actions=tag:2", "{0}:3: the rule at {0}:1 has the same match"),
])
def test_one_bad_line_changes_nothing(devices, flow, line, message):
    flow.load("udp.dport=9 actions=drop")
    frame = flow.udp(9) / bytes(22)
    send(devices[0], frame)
    wait_until(lambda: flow.counter("drop_by_rule") == 1, "the frame was dropped")
    assert message.format(flow.file) in flow.load("tcp actions=tag:1", "", line, status=1)
    assert flow("list").endswith("# id 1 owner operator packets 1 bytes 64\n")
    assert len(flow.rules()) == 1


def test_a_programs_rule_is_listed_but_stays_its_own(flow):
    with receiving(flow.endpoint, "raw:53") as program:
        [listed] = flow.json("list")
        assert listed["owner"] == program.process.pid
        assert listed["rule"] == f"priority=0 udp.dport=53 actions=qp:{program.qps[0]:#x}"
        assert f"owner pid:{program.process.pid} " in flow("list")
        assert f"program with pid {program.process.pid}" in flow("del", listed["id"], status=1)

        flow.load(flow("list"))
        before = flow.json("list")
        assert [rule["owner"] for rule in before] == [program.process.pid, 0]
        refusal = flow.load("tcp actions=drop", "udp.dport=53 actions=drop", status=1)
        assert f"{flow.file}:2: rule {listed['id']} has the same match" in refusal
        assert flow.json("list") == before
    wait_until(lambda: flow.json("list") == before[1:], "only the operator's copy was left")


def test_a_full_table_works_and_refuses_more(devices, flow, scratch):
    with receiving(flow.endpoint, "raw") as receiver:
        [qp] = receiver.qps
        lines = [f"vxlan.vni={n} actions=tag:{n},qp:{qp}" for n in range(1, MAX_RULES + 2)]
        assert flow.load(*lines[:-1]) == f"urnic1: loaded {MAX_RULES} rules\n"
        limit = f"the flow table already has its limit of {MAX_RULES} rules"
        assert limit in flow("add", lines[-1], status=1)
        assert f"{flow.file}:{MAX_RULES + 1}: {limit}" in flow.load(*lines, status=1)
        assert flow("list").count("\n") == MAX_RULES

        frame = flow.vxlan(100000, 53)
        send(devices[0], frame)
        assert receiver.wait_for(1) == [(qp, 100000, bytes(frame))]
    wrpcap(str(scratch / "one.pcap"), [frame])
    [trace] = flow.json("trace", scratch / "one.pcap")
    assert (trace["steps"][-1]["id"], trace["misses_omitted"]) == (100000, 99999 - 100)


@pytest.mark.parametrize("file_format", ["pcap", "nsecpcap", "pcapng"])
def test_trace_explains_hits_and_misses(flow, scratch, file_format):
    flow.load("priority=1 vxlan.vni=42 inner.udp.dport=53 actions=qp:0x12",
              "priority=2 vxlan actions=drop", "type=all_default actions=qp:0x13",
              "egress udp.dport=7 actions=drop")
    wrpcap(str(scratch / "made.pcap"), [flow.vxlan(42, 53), flow.vxlan(42, 80), flow.udp(7)] * 100)
    capture = scratch / "frames"
    run(["editcap", "-F", file_format, scratch / "made.pcap", capture])

    assert flow("trace", capture).splitlines()[:10] == [
        "frame 1, 110 bytes: steered to a queue pair",
        "    hit  rule 1: priority=1 vxlan.vni=42 inner.udp.dport=53 actions=qp:0x12",
        "frame 2, 110 bytes: dropped",
        "    miss rule 1: wants inner.udp.dport=53, but the frame has inner.udp.dport=80",
        "    hit  rule 2: priority=2 vxlan actions=drop",
        "frame 3, 42 bytes: goes on to the device (RoCE, ARP, NDP and ping)",
        "    miss rule 1: wants tunnel=1, but the frame has tunnel=0",
        "    miss rule 2: wants tunnel=1, but the frame has tunnel=0",
        "    if the device does not take it:",
        "    hit  rule 3: type=all_default actions=qp:0x13"]
    assert [(trace["frame"], trace["fate"]) for trace in flow.json("trace", capture)] == list(
        enumerate(["steered", "dropped", "device"] * 100, 1))
    assert [trace["fate"] for trace in flow.json("trace", capture, "--egress")[:3]] == [
        "sent", "sent", "dropped"]
    assert "2 more missed" in flow("trace", capture, "--max-misses", 0)
    assert {rule["packets"] for rule in flow.json("list")} == {0}


def test_trace_explains_captures_that_it_cannot_use(flow, scratch):
    whole, capture = scratch / "whole.pcap", scratch / "other.pcap"
    wrpcap(str(whole), [flow.udp(7)] * 2)
    run(["editcap", "-T", "linux-sll", whole, capture])
    assert "'Linux cooked v1', not Ethernet" in flow("trace", capture, status=1)
    run(["editcap", "-s", 20, whole, capture])
    assert "only 20 bytes were captured" in flow("trace", capture)
    capture.write_bytes(whole.read_bytes()[:-5])
    assert "cannot read the rest of the capture" in flow("trace", capture, status=1)
    capture.write_bytes(whole.read_bytes()[:24])
    assert flow.json("trace", capture) == []
    capture.write_text("tcp actions=drop\n")
    assert "expected an uncompressed pcap or pcapng file" in flow("trace", capture, status=1)


def test_run_loads_rules_on_every_device_or_does_not_start(urnic, scratch):
    rules = scratch / "run.rules"
    command = [*AS_ORDINARY_USER, urnic.cli, "run", "--nodes", 3, "--flows", rules, "--"]
    rules.write_text("tcp actions=drop\n")
    script = 'for n in 0 1 2; do "$0" flow list urnic$n; done'
    assert run([*command, "sh", "-c", script, urnic.cli]).stdout.count("tcp actions=drop") == 3
    rules.write_text("tcp actions=drop\ntcp.port=1 actions=drop\n")
    refused = run([*command, "echo", "ran"], status=125)
    assert f"{rules}:2: unknown field" in refused.stderr and refused.stdout == ""


def test_the_configuration_has_rules(urnic, control_socket, scratch):
    def rules(device):
        reply = ask(control_socket, command="flow.list", device=device)
        return [listed["rule"] for listed in reply["result"]]

    assert rules("urnic0") == ["priority=0 vxlan actions=count", "priority=3 tcp actions=drop"]
    assert rules("urnic1") == []
    (scratch / "lab.rules").write_text("\nvxlan actions=explode\n")
    checked = run([urnic.daemon, "--config", scratch / "lab.toml", "--check"], status=1)
    assert f"{scratch}/lab.rules:2: actions: expected" in checked.stderr


def test_the_documented_script_runs(control_socket):
    page = (CHECKOUT / "docs/reference/control-protocol.md").read_text()
    script, output = re.search(r"```python\n(.*?)```.*?```\n(.*?)```", page, re.DOTALL).groups()
    assert len(script.splitlines()) <= 10
    assert run([PYTHON, "-c", script], env={"URNIC_SOCKET": control_socket}).stdout == output


def test_the_protocol_refuses_bad_requests(control_socket):
    for command, members, code, message in [
        ("add", {}, "EINVAL", 'a string "rule"'),
        ("list", {"device": "nope"}, "ENODEV", "nope"),
        ("delete", {"id": "1"}, "EINVAL", 'integer "id"'),
        ("delete", {"id": 2**32 + 1}, "EINVAL", 'integer "id"'),
        ("delete", {"id": 77}, "ENOENT", "no rule 77"),
        ("load", {}, "EINVAL", "either"),
        ("load", {"rules": [1]}, "EINVAL", "array of strings"),
        ("load", {"rules": ["tcp actions=drop", "tcp"]}, "EINVAL", "rules[1]: actions: missing"),
        ("trace", {"frames": ["", "0g"]}, "EINVAL", "frames[1]"),
        ("trace", {"frames": [], "egress": 1}, "EINVAL", 'a boolean "egress"'),
        ("trace", {"frames": [""] * 1025}, "E2BIG", "1024 frames"),
    ]:
        reply = ask(control_socket, **{"command": f"flow.{command}", "device": "urnic0", **members})
        assert reply["error"]["code"] == code and message in reply["error"]["message"]
    assert len(ask(control_socket, command="flow.list", device="urnic0")["result"]) == 2


def test_rules_on_roce_headers(devices, flow):
    with receiving(flow.endpoint, "ud", "ud", "raw") as receiver:
        addressed, other, raw = receiver.qps
        flow.load(f"priority=1 bth.dqp={addressed} bth.psn=1/1 actions=drop",
                  f"priority=2 deth.qkey={QKEY} deth.sqp=1 actions=tag:11,roce",
                  f"priority=2 bth.opcode={UD_SEND_ONLY} deth.sqp=2 actions=tag:22,qp:{other}",
                  f"priority=2 bth.pkey=0xffff deth.sqp=3 actions=tag:33,mirror:{raw}",
                  "priority=2 deth.sqp=4 actions=qp:0xabcdef")
        frames = [flow.datagram(addressed, 1, psn=5),
                  *(flow.datagram(addressed, source) for source in (4, 1, 2, 3, 5))]
        send(devices[0], *frames)
        completions = receiver.wait_for(5)

    def received(number):
        return [(tag, data if qp == raw else data[GRH_BYTES:])
                for qp, tag, data in completions if qp == number]

    assert received(addressed) == [(11, b"data"), (33, b"data"), (0, b"data")]
    assert received(other) == [(22, b"data")]
    assert received(raw) == [(33, bytes(frames[4]))]
    assert (flow.counter("drop_by_rule"), flow.counter("drop_unknown_qp")) == (1, 1)
    assert [rule["packets"] for rule in flow.json("list")] == [1] * 5


def test_decap_delivers_the_inner_frame_and_mirror_the_whole(devices, flow):
    with receiving(flow.endpoint, "raw", "raw", "ud") as receiver:
        tenant, monitor, ud = receiver.qps
        flow.load(f"vxlan.vni=42 actions=tag:7,decap,qp:{tenant},mirror:{monitor}",
                  f"vxlan.vni=43 inner.deth.sqp=6 actions=tag:8,decap,qp:{ud}")
        frame = flow.vxlan(42, 53)
        send(devices[0], flow.vxlan(41, 53), frame,
             flow.udp(4789) / VXLAN(flags=8, vni=43) / bytes(flow.datagram(ud, 6)))
        inner, whole, datagram = sorted(receiver.wait_for(3))
    assert inner == (tenant, 7, bytes(frame[VXLAN].payload))
    assert whole == (monitor, 7, bytes(frame))
    assert datagram[:2] == (ud, 8) and datagram[2][GRH_BYTES:] == b"data"


def test_no_frame_sees_half_a_load(devices, flow):
    with receiving(flow.endpoint, "raw", "raw") as receiver:

        def load(generation):
            """A frame is dropped if it meets the first rule without the last."""
            filler = (f"vxlan.vni={n} actions=drop" for n in range(500))
            qp = receiver.qps[generation % 2]
            flow.load("priority=2 udp actions=drop", *filler,
                      f"priority=1 udp.dport=9 actions=tag:{generation},qp:{qp}")

        def seen(generation):
            return any(tag == generation for _, tag, _ in receiver.completions())

        load(0)
        with streaming(devices[0], flow.udp(9) / bytes(22)) as sender:
            receiver.wait_for(1)
            for generation in range(1, 21):
                load(generation)
                wait_until(lambda: seen(generation) or sender.stdout, "a frame met the new rules")
        sent = int(sender.stdout)
        completions = receiver.wait_for(sent)

    in_order = sorted((int.from_bytes(data[-4:], "big"), tag, qp) for qp, tag, data in completions)
    assert [serial for serial, _, _ in in_order] == list(range(sent))
    assert all(qp == receiver.qps[tag % 2] for _, tag, qp in in_order)
    generations = [tag for tag, _ in itertools.groupby(tag for _, tag, _ in in_order)]
    assert len(generations) > 1 and generations == list(range(len(generations)))


def test_a_reliable_connection_survives_a_rule_that_drops(devices, flow):
    # The rule drops retransmissions too, so it is deleted once it has been hit.
    rule = flow("add", "bth.opcode=0x04 actions=drop").strip()
    remove = f'until "$0" flow list urnic1 | grep -q "packets [1-9]"; do sleep 0.01; done; ' \
             f'"$0" flow del urnic1 {rule}'
    with Process([*flow.endpoint.launcher, "sh", "-c", remove, flow.urnic.cli]) as remover:
        run_pair(flow.endpoint, devices[0], "ib_send_bw -F -x 1 -s 64 -n 20 -u 18")
        assert remover.wait() == 0
    assert flow.counter("drop_by_rule") > 0


def test_frames_from_the_kernels_vxlan_reach_their_tenants(urnic, host, scratch):
    with new_host(beside=host) as peer:
        host.ip(f"link add wire type veth peer name wire netns {peer.pid}")
        host.bring_up("wire", 1)
        peer.bring_up("wire", 2)
        for vni, remote in ((42, "192.0.2.1"), (43, "2001:db8::1"), (44, "192.0.2.1")):
            peer.ip(f"link add vx{vni} type vxlan id {vni} remote {remote} dstport 4789 dev wire")
            peer.ip(f"link set vx{vni} up")
            peer.ip(f"address add 10.{vni}.0.2/24 dev vx{vni}")
            peer.ip(f"neighbour add 10.{vni}.0.1 lladdr 02:00:00:00:01:01 dev vx{vni}")

        with (urnic.on_interface(host, "192.0.2.1", scratch / "nic.sock", "--interface", "wire")
              as nic, receiving(nic, "raw", "raw") as receiver):
            first, second = receiver.qps
            Operator(urnic, nic, scratch).load(
                f"priority=1 vxlan.vni=42 inner.udp.dport=53 actions=tag:7,decap,qp:{first}",
                f"priority=2 vxlan.vni=42 inner.ipv4.dst=10.42.0.0/24 actions=tag:8,qp:{first}",
                f"priority=2 vxlan.vni=43 inner.udp.dport=53 actions=tag:9,qp:{second}")
            run([*peer.as_user(), PYTHON, "-c", """if True:
                import socket
                for vni, port in (44, 53), (42, 53), (42, 80), (43, 80), (43, 53):
                    socket.socket(type=socket.SOCK_DGRAM).sendto(
                        f"{vni}:{port}".encode(), (f"10.{vni}.0.1", port))"""])
            completions = sorted(receiver.wait_for(3), key=lambda completion: completion[1])

    assert [(qp, tag, VXLAN in Ether(data), data[-5:]) for qp, tag, data in completions] == [
        (first, 7, False, b"42:53"), (first, 8, True, b"42:80"), (second, 9, True, b"43:53")]


def test_raw_ethernet_bw(urnic, devices, flow):
    client, server = devices
    client_mac, server_mac = (device["mac"] for device in urnic.ask(client, "device"))
    common = ["raw_ethernet_bw", "-F", "-s", 256, "-D", 2]
    with Process([*server.launcher, *common, "--server", "-d", server.device,
                  "-B", server_mac, "-E", client_mac]) as serving:
        serving.wait_until(flow.rules, "the server made its rule")
        sent = client.run(*common, "--client", "-d", client.device,
                          "-B", client_mac, "-E", server_mac).stdout
        assert serving.wait() == 0, repr(serving)
    for report in (sent, serving.stdout):
        assert re.search(r"#bytes.*\n\s*256\s+[1-9]", report), report
    assert flow.counter("rx_steered_packets") > 0
