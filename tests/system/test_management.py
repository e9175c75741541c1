"""What rests on management datagrams: connections, multicast, path records and port counters."""

import contextlib
import ipaddress
import json
import re
import signal
import socket
from dataclasses import replace

import pytest
from scapy.contrib.roce import BTH
from scapy.layers.l2 import ARP, Ether

from harness import cm
from harness.capture import capture, checked_roce_frames
from harness.process import AS_ORDINARY_USER, PYTHON, Process, run, wait_until
from harness.queues import receiving

GROUP = "239.1.2.3"
GROUP_WITH_THE_SAME_MAC = "239.129.2.3"
QKEY = 0x01234567
FULL_MEMBER, SEND_ONLY_FULL_MEMBER = 1, 8

RESOLVE_ROUTE = """
import ctypes, socket, struct, sys
RDMA_PS_TCP = 0x106
library, cm_id = ctypes.CDLL("librdmacm.so.1"), ctypes.c_void_p()
target = struct.pack("=HH4s8x", socket.AF_INET, 0, socket.inet_aton(sys.argv[1]))
assert library.rdma_create_id(None, ctypes.byref(cm_id), None, RDMA_PS_TCP) == 0
assert library.rdma_resolve_addr(cm_id, None, target, 2000) == 0
assert library.rdma_resolve_route(cm_id, 2000) == 0
"""
SEND_FRAME = """
import socket, sys
socket.socket(socket.AF_PACKET, socket.SOCK_RAW).sendto(bytes.fromhex(sys.argv[1]), ("wire", 0))
"""


def groups(urnic, endpoint):
    return urnic.ask(endpoint, "mcast", "list", endpoint.device)


def members(urnic, administrator):
    return {(record["group"], record["port"], record["join_state"])
            for record in groups(urnic, administrator)["administrator"]}


def values_in(report, name):
    """The values of the "name.....value" lines that infiniband-diags print."""
    return re.findall(rf"^\s*{name}:?\.+(\S+)", report, re.MULTILINE)


# Connections


@pytest.mark.parametrize("size", [64, 101, 4097])
def test_rping(devices, size):
    cm.rping(*devices, size=size)


def test_rping_over_ipv6(urnic, devices):
    cm.rping(*devices, [device["gids"][2]["address"] for device in urnic.ask(devices[0], "device")])


def test_rping_with_both_ends_on_one_device(devices):
    cm.rping(devices[1], devices[1])


def test_udaddy(devices):
    cm.udaddy(*devices)


@pytest.mark.parametrize("server, client", [
    ("ucmatose -c 4", "ucmatose -c 4 -s {server} -b {client}"),
    ("ucmatose -m", "ucmatose -m -s {server}"),
    ("udaddy", "udaddy -s {server}"),
    ("rdma_server", "rdma_client -s {server}"),
    ("rstream -T v -S 4099 -C 10 -I 5", "rstream -T v -S 4099 -C 10 -I 5 -s {server}"),
    ("ib_write_bw -R -F -n 50 -d urnic1", "ib_write_bw -R -F -n 50 -d urnic0 {server}"),
], ids=["ucmatose", "ucmatose-migrates", "udaddy", "rdma_server", "rstream", "ib_write_bw"])
def test_a_stock_server_on_the_wildcard_address(devices, server, client):
    addresses = {"client": devices[0].address, "server": devices[1].address}
    cm.connect_pair(devices[1], server, devices[0], client.format(**addresses))


def test_a_port_with_no_listener_rejects_with_reason_8(devices):
    process = devices[1].run("rping", "-c", "-a", devices[0].address, "-C", 1, status=None)
    assert process.status != 0 and "RDMA_CM_EVENT_REJECTED, error 8" in process.stderr


@contextlib.contextmanager
def streaming_rping(endpoint, command):
    """A client that has had its first answer."""
    with cm.start(endpoint, command) as client:
        client.wait_until(lambda: "ping data" in client.stdout, "it had an answer")
        yield client


def test_the_peer_of_a_killed_client_is_disconnected(urnic, devices):
    def is_quiet():
        return len({urnic.counters(devices[0])["tx_qp_packets"] for _ in range(10)}) == 1

    options = f"-a {devices[0].address} -C 1000000"
    with cm.listening(devices[0], f"rping -s {options}") as server:
        with streaming_rping(devices[1], f"rping -c -v {options}") as client:
            assert "DISCONNECT EVENT" not in server.stderr
            # A request that meets the dying client fails, and rping may then exit before the event.
            client.signal(signal.SIGSTOP)
            wait_until(is_quiet, "the server had nothing more to send")
            client.signal(signal.SIGKILL)
            server.wait_until(lambda: "DISCONNECT EVENT" in server.stderr, "it was told")


def test_a_hundred_connections_with_no_pause(devices):
    ping = f"rping -c -v -a {devices[0].address} -C 1 -V"
    with cm.listening(devices[0], f"rping -s -P -a {devices[0].address}"):
        with streaming_rping(devices[1], ping) as first:
            assert first.wait() == 0
        rounds = devices[1].run("sh", "-ec", f"for round in $(seq 100); do {ping}; done")
    assert rounds.stdout.count("ping data") == 100


# Multicast


@pytest.mark.parametrize("options", ["", "-o"], ids=["full-member", "send-only"])
def test_mckey_reaches_each_member_once_and_no_other_group(urnic, devices, options):
    sender, listener = devices
    with receiving(listener, "ud", "ud") as receiver:
        for qp, group in zip(receiver.qps, (GROUP, GROUP_WITH_THE_SAME_MAC)):
            urnic.ask(listener, "mcast", "join", listener.device, group, "--qp", hex(qp))
        cm.mckey(listener, sender, GROUP, options)
        assert [qp for qp, _, _ in receiver.wait_for(10)] == [receiver.qps[0]] * 10


def test_the_operators_joins_last_until_left(urnic, devices):
    administrator, member = devices

    def mcast(*words):
        return member.run(urnic.cli, "mcast", *words).stdout

    joined = urnic.ask(member, "mcast", "join", "urnic1", GROUP)
    assert joined == {"group": GROUP, "qkey": QKEY, "mlid": 0xC000, "mtu": 4096,
                      "service_level": 0, "hop_limit": 64}
    assert "group ff0e::1 qkey 0x01234567 mlid 0xc001" in mcast(
        "join", "urnic1", "ff0e::1", "--send-only")
    assert members(urnic, administrator) == {(GROUP, member.address, FULL_MEMBER),
                                             ("ff0e::1", member.address, SEND_ONLY_FULL_MEMBER)}
    assert groups(urnic, member)["administrator"] is None
    assert "join ff0e::1 qkey 0x01234567 send_only\n" in mcast("list", "urnic1")
    assert f"member {GROUP} port {member.address} join_state 1 " in mcast("list", "urnic0")

    assert mcast("leave", "urnic1", GROUP) == mcast("leave", "urnic1", "ff0e::1") == ""
    assert groups(urnic, member) == {"groups": [], "joins": [], "administrator": None}
    wait_until(lambda: not members(urnic, administrator), "the administrator dropped both groups")


def test_a_join_attaches_its_queue_pair_and_a_leave_detaches_it(urnic, devices):
    with receiving(devices[1], "ud") as receiver:
        [qp] = receiver.qps
        urnic.ask(devices[1], "mcast", "join", "urnic1", GROUP, "--qp", qp)
        state = groups(urnic, devices[1])
        assert [(group["group"], group["qps"]) for group in state["groups"]] == [(GROUP, [qp])]
        assert state["joins"] == [{"group": GROUP, "qp": qp, "send_only": False, "qkey": QKEY}]
        text = devices[1].run(urnic.cli, "mcast", "list", "urnic1").stdout
        assert re.search(rf"group {GROUP} subscribers \d+ qp {qp:#x}\n", text)
        assert urnic.ask(devices[1], "mcast", "leave", "urnic1", GROUP, "--qp", qp) == {}
        assert groups(urnic, devices[1])["groups"] == []


def test_a_join_that_no_administrator_answers_leaves_nothing_behind(urnic, scratch):
    config, path = scratch / "urnicd.toml", scratch / "control.sock"
    config.write_text('[[device]]\naddresses = ["127.0.9.1/24"]\nadministrator = "127.0.9.2"\n')
    with urnic.serving(AS_ORDINARY_USER, path, "--config", config):
        assert error_code(path, command="mcast.join", device="urnic0", group=GROUP) == "ETIMEDOUT"
        listed = run([*AS_ORDINARY_USER, urnic.cli, "--socket", path, "mcast", "list", "urnic0"])
        assert listed.stdout == ""


# Paths and neighbours


def test_a_path_by_address_mac_or_guid(urnic, devices):
    here, there = urnic.ask(devices[0], "device")
    path = urnic.ask(devices[0], "path", "urnic0", devices[1].address)
    assert path == {
        "source": devices[0].address, "destination": devices[1].address, "mac": there["mac"],
        "service_level": 0, "flow_label": 0, "hop_limit": 64, "traffic_class": 0, "mtu": 4096,
        "rate_gbps": 25, "packet_lifetime": 16, "pkey": 0xFFFF, "paths": 1}
    for port in ("urnic0", here["guid"], ":".join(re.findall("....", here["guid"]))):
        assert urnic.ask(devices[0], "path", port, there["mac"]) == path
    text = devices[0].run(urnic.cli, "path", "urnic0", there["mac"]).stdout
    assert f"destination {devices[1].address} mac {there['mac']}\n" in text
    assert "mtu 4096 rate_gbps 25 packet_lifetime 16 pkey 0xffff paths 1\n" in text


def test_the_zero_mac_is_the_port_itself(urnic, devices):
    path = urnic.ask(devices[0], "path", "urnic1", "00:00:00:00:00:00")
    assert path["source"] == path["destination"] and path["packet_lifetime"] == 0


def test_both_ends_of_a_question_learn_a_neighbour(urnic, devices):
    assert urnic.ask(devices[0], "neighbour", "urnic0") == []
    urnic.ask(devices[0], "path", "urnic0", devices[1].address)
    macs = [device["mac"] for device in urnic.ask(devices[0], "device")]
    for here, there, mac in zip(devices, reversed(devices), reversed(macs)):
        [entry] = urnic.ask(here, "neighbour", here.device)
        assert (entry["address"], entry["mac"]) == (there.address, mac)
        assert 0 < entry["expires_in_ms"] <= 30_000
        text = here.run(urnic.cli, "neighbour", here.device).stdout
        assert text.startswith(f"{there.address} mac {mac} expires_in_ms ")


# Mistakes


def error_code(path, **request):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(60)
        connection.connect(str(path))
        connection.sendall(json.dumps(request).encode() + b"\n")
        return json.loads(connection.makefile().readline()).get("error", {}).get("code")


def test_each_mistake_has_its_error_code(devices):
    path = devices[0].run("printenv", "URNIC_SOCKET").stdout.strip()
    absent = str(ipaddress.ip_address(devices[0].address) + 100)
    join = {"command": "mcast.join", "device": "urnic1", "group": GROUP}
    get = {"command": "path.get", "port": "urnic0"}
    for request, code in [
        ({"command": "neighbour.list", "device": "urnic7"}, "ENODEV"),
        ({**join, "group": "192.0.2.1"}, "EINVAL"),
        ({**join, "qp": 0x999}, "EINVAL"),
        ({**join, "command": "mcast.leave"}, "ENOENT"),
        (join, None),
        (join, "EEXIST"),
        (get, "EINVAL"),
        ({**get, "mac": "02:00"}, "EINVAL"),
        ({**get, "mac": "02:00:00:00:00:99"}, "ENOENT"),
        ({**get, "mac": "00:00:00:00:00:00", "port": "0011223344556677"}, "ENODEV"),
        ({**get, "mac": "00:00:00:00:00:00", "version": 2}, "EPROTO"),
        ({**get, "address": absent}, "ETIMEDOUT"),
    ]:
        assert error_code(path, **request) == code, request


def test_the_command_line_names_what_is_wrong(urnic, devices):
    for arguments, status, message in [
        ("neighbour urnic7", 1, "urnic7"),
        ("mcast", 2, "subcommand is required"),
        ("mcast join urnic0", 2, "GROUP is required"),
        ("mcast join urnic0 192.0.2.1", 1, "192.0.2.1"),
        (f"mcast join urnic0 {GROUP} --qp one", 2, "--qp"),
        (f"mcast leave urnic0 {GROUP}", 1, GROUP),
        ("path urnic0 next-door", 1, '"next-door" is not a MAC or an IP address'),
        ("path urnic0 02:00:00:00:00:99", 1, "02:00:00:00:00:99"),
        ("path urnic7 00:00:00:00:00:00", 1, "urnic7"),
    ]:
        process = devices[0].run(urnic.cli, *arguments.split(), status=status)
        assert message in process.stderr and process.stdout == "", repr(process)


# infiniband-diags


def test_ibstat_describes_each_port(urnic, devices):
    for device in urnic.ask(devices[0], "device"):
        text = devices[0].run("ibstat", device["name"]).stdout
        for line in (f"Node GUID: 0x{device['guid']}", f"Port GUID: 0x{device['guid']}",
                     "State: Active", "Physical state: LinkUp", "Link layer: Ethernet"):
            assert line in text


def test_perfquery_and_sysfs_agree_with_stats(urnic, devices):
    cm.rping(*devices, size=4097)
    folder = "/sys/class/infiniband/urnic1/ports/1/counters"

    def in_sysfs(name):
        return int(devices[1].run("cat", f"{folder}/{name}").stdout)

    for file, attribute, counter, bytes_each in [
        ("port_xmit_packets", "PortXmitPkts", "tx_packets", 1),
        ("port_rcv_packets", "PortRcvPkts", "rx_packets", 1),
        ("port_xmit_data", "PortXmitData", "tx_bytes", 4),
        ("port_rcv_data", "PortRcvData", "rx_bytes", 4),
    ]:
        before = urnic.counters(devices[1])[counter] // bytes_each
        readings = [in_sysfs(file)]
        for options in ([], ["-x"]):
            report = devices[1].run("perfquery", "-C", "urnic1", *options).stdout
            readings.append(int(values_in(report, attribute)[0]))
        after = urnic.counters(devices[1])[counter] // bytes_each
        assert before >= 30 and all(before <= reading <= after for reading in readings), file
    assert in_sysfs("port_rcv_errors") == 0


@pytest.mark.parametrize("device", ["urnic0", "urnic1"])
def test_saquery_lists_members_in_several_segments(urnic, devices, device):
    # A segment has room for 200 bytes of records, and each takes 56.
    joined = [f"239.2.0.{number}" for number in range(1, 21)]
    for group in joined:
        urnic.ask(devices[1], "mcast", "join", "urnic1", group)
    report = devices[0].run("saquery", "-C", device, "MCMR").stdout
    assert values_in(report, "MGID") == [f"::ffff:{group}" for group in joined]
    assert set(values_in(report, "PortGid")) == {f"::ffff:{devices[1].address}"}
    assert set(values_in(report, "qkey")) == {f"{QKEY:#x}"}

    one = devices[0].run("saquery", "-C", device, "MCMR", "--mgid", f"::ffff:{joined[7]}").stdout
    assert values_in(one, "MGID") == [f"::ffff:{joined[7]}"]


def test_saquery_gets_a_path_record(devices):
    source, destination = (f"::ffff:{device.address}" for device in reversed(devices))
    report = devices[1].run("saquery", "-C", "urnic1", "PR",
                            "--sgid", source, "--dgid", destination).stdout
    assert [values_in(report, name) for name in ("sgid", "dgid", "pkey", "mtu", "rate")] == [
        [source], [destination], ["0xFFFF"], ["0x85"], ["0x8F"]]


# Two daemons on a veth pair. The left one is the administrator.

DEVICE_ON_THE_WIRE = """
[[device]]
interface = "wire"
administrator = "192.0.2.1"
[device.broadcast]
service_level = 3
flow_label = 0x12345
hop_limit = 9
traffic_class = 104
rate = 100
packet_lifetime = 14
"""


@pytest.fixture
def far_host(hosts):
    return hosts[1]


@pytest.fixture
def pair(urnic, host, far_host, scratch):
    config = scratch / "wire.toml"
    config.write_text(DEVICE_ON_THE_WIRE)
    with contextlib.ExitStack() as daemons:
        yield [daemons.enter_context(urnic.on_interface(
            place, f"192.0.2.{number}", scratch / f"{number}.sock", "--config", config))
            for number, place in enumerate((host, far_host), start=1)]


def decoded(path, wanted, prefix, names):
    """For each packet that tshark finds `wanted` and well formed, its fields by name."""
    fields = [word for name in names for word in ("-e", prefix + name)]
    report = run(["tshark", "-n", "-r", path, "-Y", f"({wanted}) && !_ws.malformed",
                  "-o", "ip.check_checksum:TRUE", "-T", "fields", *fields]).stdout

    def value(text):
        return int(text, 0) if re.fullmatch(r"0x[0-9a-f]+|\d+", text) else text

    return [dict(zip(names, map(value, line.split("\t")))) for line in report.splitlines()]


def assert_decodes(path, wanted, prefix, expected):
    packets = decoded(path, wanted, prefix, list(expected))
    assert packets
    for packet in packets:
        assert packet == expected


def test_tshark_decodes_a_connection(pair, far_host, scratch):
    path = scratch / "wire.pcap"
    with capture(far_host, "wire", path):
        cm.rping(*pair)
    frames = checked_roce_frames(path)

    messages = decoded(path, "infiniband.mad.mgmtclass == 7", "infiniband.",
                       ["mad.attributeid", "mad.classversion", "bth.destqp", "deth.q_key"])
    request, reply, ready, disconnect, disconnected = 0x10, 0x13, 0x14, 0x15, 0x16
    kinds = {message.pop("mad.attributeid") for message in messages}
    assert kinds >= {request, reply, ready, disconnect, disconnected}
    assert all(message == {"mad.classversion": 2, "bth.destqp": 1, "deth.q_key": 0x80010000}
               for message in messages)
    assert_decodes(path, "infiniband.cm.req", "infiniband.cm.req.", {
        "serviceid.dport": 7174, "localcaguid": 0x000000FFFE000002, "transpsvctype": 0,
        "pkey": 0xFFFF, "pppmtu": 3, "prim_localgid_ipv4": "192.0.2.2",
        "prim_remotegid_ipv4": "192.0.2.1", "prim_tfcclass": 104, "prim_hoplim": 9, "prim_sl": 3,
        "ip_cm.ipv": 4, "ip_cm.sip4": "192.0.2.2", "ip_cm.dip4": "192.0.2.1"})
    # tshark 4.0 misplaces the flow label and the rate. They follow the DETH and the MAD header.
    assert bytes(frames[0][BTH].payload)[8 + 24 + 88:][:4] == (0x12345 << 12 | 16).to_bytes(4)

    # The client's first SEND goes to the queue pair that the reply named.
    offer = decoded(path, "infiniband.cm.rep", "infiniband.cm.rep.", ["localqpn"])[0]
    assert_decodes(path, "ip.src == 192.0.2.2 && infiniband.bth.opcode == 4", "",
                   {"infiniband.bth.destqp": offer["localqpn"], "ip.dsfield.dscp": 26})


def test_tshark_decodes_joins_and_leaves(urnic, pair, far_host, scratch):
    administrator, member = pair
    path = scratch / "wire.pcap"
    with capture(far_host, "wire", path):
        for verb in ("join", "leave"):
            for group in (GROUP, "ff0e::1:2"):
                urnic.ask(member, "mcast", verb, "urnic0", group)
        wait_until(lambda: not members(urnic, administrator), "both leaves arrived")
    checked_roce_frames(path)

    about_group = f"infiniband.mcmemberrecord.mgid == ::ffff:{GROUP}"
    exchange = decoded(path, about_group, "infiniband.", ["mad.method", "sa.componentmask"])
    set_, answer, delete, deleted = 0x02, 0x81, 0x15, 0x95
    assert [message["mad.method"] for message in exchange] == [set_, answer, delete, deleted]
    assert exchange[0]["sa.componentmask"] & 0x10003 == 0x10003  # MGID, port GID and join state
    assert_decodes(path, f"{about_group} && infiniband.mad.method == {answer}",
                   "infiniband.mcmemberrecord.", {
                       "portgid": "::ffff:192.0.2.2", "q_key": QKEY, "mlid": 0xC000, "mtu": 3,
                       "tclass": 104, "p_key": 0xFFFF, "rate": 16, "packetlifetime": 14, "sl": 3,
                       "flowlabel": 0x12345, "hoplimit": 9, "joinstate": FULL_MEMBER})

    exclude_none, include_none = 4, 3
    igmp = decoded(path, f"igmp.maddr == {GROUP} && ip.ttl == 1 && ip.opt.ra"
                         " && igmp.checksum.status == 1", "", ["ip.dst", "igmp.record_type"])
    mld = decoded(path, "icmpv6.mldr.mar.multicast_address == ff0e::1:2 && ipv6.hlim == 1"
                        " && ipv6.opt.router_alert && icmpv6.checksum.status == 1",
                  "", ["ipv6.dst", "icmpv6.mldr.mar.record_type"])
    for reports, routers in ((igmp, "224.0.0.22"), (mld, "ff02::16")):
        assert tuple(reports[0].values()) == (routers, exclude_none)
        assert tuple(reports[-1].values()) == (routers, include_none)


def test_mckey_sends_to_the_groups_mac_and_queue_pair(pair, far_host, scratch):
    path = scratch / "wire.pcap"
    with capture(far_host, "wire", path):
        cm.mckey(*pair, GROUP)
    expected = {"eth.dst": "01:00:5e:01:02:03", "infiniband.bth.destqp": 0xFFFFFF,
                "infiniband.deth.q_key": QKEY, "ip.ttl": 9}
    assert decoded(path, f"ip.dst == {GROUP}", "", list(expected)) == [expected] * 10


def test_a_client_connects_again_after_its_daemon_is_killed(urnic, host, far_host, scratch):
    def daemon_on(place, number):
        return urnic.on_interface(place, f"192.0.2.{number}", scratch / f"{number}.sock",
                                  "--interface", "wire")

    ping = "rping -c -v -a 192.0.2.1 -V -C"
    doomed = [*far_host.as_user("net_raw", "net_admin"), urnic.daemon, "--interface", "wire",
              "--socket", scratch / "doomed.sock", "--ready-fd=1"]
    with daemon_on(host, 1) as server, cm.listening(server, "rping -s -P -a 192.0.2.1"):
        with Process(doomed) as daemon:
            daemon.first_line()
            launcher = [*far_host.as_user(), urnic.cli, "exec", "--socket",
                        scratch / "doomed.sock", "--"]
            with streaming_rping(replace(server, launcher=launcher), f"{ping} 1000000"):
                daemon.signal(signal.SIGKILL)
                daemon.wait()
        # The server still has the old connection, and may reject one request as stale.
        with daemon_on(far_host, 2) as client:
            assert 0 in (client.run(*ping.split(), 1, status=None).status for _ in range(2))


def test_a_route_to_a_known_neighbour_sends_nothing(urnic, pair):
    def sent():
        return [urnic.counters(pair[1])[name] for name in ("neighbour_requests", "tx_packets")]

    pair[1].run(PYTHON, "-c", RESOLVE_ROUTE, "192.0.2.1")
    before = sent()
    pair[1].run(PYTHON, "-c", RESOLVE_ROUTE, "192.0.2.1")
    path = urnic.ask(pair[1], "path", "urnic0", "02:00:00:00:00:01")
    assert sent() == before and min(before) >= 1
    assert path == {
        "source": "192.0.2.2", "destination": "192.0.2.1", "mac": "02:00:00:00:00:01",
        "service_level": 3, "flow_label": 0x12345, "hop_limit": 9, "traffic_class": 104,
        "mtu": 1024, "rate_gbps": 100, "packet_lifetime": 14, "pkey": 0xFFFF, "paths": 1}


def test_a_path_follows_its_neighbours_new_mac(urnic, pair, far_host):
    old, new = "02:00:00:00:00:02", "02:00:00:00:00:22"

    def path(destination):
        return urnic.ask(pair[0], "path", "urnic0", destination)

    assert path("192.0.2.2")["mac"] == old
    far_host.ip(f"link set wire address {new}")
    notice = Ether(src=new, dst="ff:ff:ff:ff:ff:ff") / ARP(
        hwsrc=new, psrc="192.0.2.2", pdst="192.0.2.2")
    run([*far_host.as_admin, PYTHON, "-c", SEND_FRAME, bytes(notice).hex()])
    wait_until(lambda: path("192.0.2.2")["mac"] == new, "the record followed")
    assert path(new)["destination"] == "192.0.2.2"
    assert old in pair[0].run(urnic.cli, "path", "urnic0", old, status=1).stderr
    assert urnic.counters(pair[0])["neighbour_requests"] == 1
