"""Sharing an interface with the kernel, routers, and VXLAN segments."""

import pytest
from scapy.layers.inet import ICMP, IP, UDP
from scapy.layers.inet6 import ICMPv6DestUnreach, IPv6
from scapy.layers.l2 import ARP
from scapy.layers.vxlan import VXLAN

from harness import cm
from harness.capture import capture, checked_roce_frames, read_frames
from harness.hosts import new_host
from harness.nic import run_pair
from harness.process import PYTHON, Process, run, wait_until
from harness.programs import WATCH_EVENTS

ON_WIRE = '[[device]]\ninterface = "wire"\n'

RECEIVE_STREAM = """
import socket
listener = socket.create_server(("::", 7000), family=socket.AF_INET6, dualstack_ipv6=True)
assert len(listener.accept()[0].makefile("rb").read()) == 1 << 20
"""

SEND_IN_BULK = """
import socket, sys
UDP_SEGMENT = 103
with socket.create_connection((sys.argv[1], 7000)) as stream:
    stream.sendall(bytes(1 << 20))
    datagrams = socket.socket(stream.family, socket.SOCK_DGRAM)
    datagrams.setsockopt(socket.IPPROTO_UDP, UDP_SEGMENT, 1000)
    datagrams.sendto(bytes(20000), (sys.argv[1], 7000))
"""


def gids_of(urnic, end):
    return {gid["index"]: gid["address"] for gid in urnic.ask(end, "device")[0]["gids"]}


@pytest.mark.parametrize("gid", [1, 2])
def test_the_kernel_sends_no_port_unreachable(hosts, configured, scratch, gid):
    ends = [configured(hosts[index], f"192.0.2.{index + 1}", ON_WIRE) for index in (0, 1)]
    with capture(hosts[0], "wire", scratch / "wire.pcap"):
        run_pair(*ends, f"ibv_rc_pingpong -n 20 -g {gid}")
    assert checked_roce_frames(scratch / "wire.pcap")
    assert not [frame for frame in read_frames(scratch / "wire.pcap")
                if ICMP in frame or ICMPv6DestUnreach in frame]


def damage_in(counters):
    return {name: count for name, count in counters.items()
            if count and name.startswith(("drop_truncated", "drop_too_long", "drop_bad_"))}


@pytest.mark.parametrize("address", ["192.0.2.1", "2001:db8::1"])
def test_the_kernels_own_traffic_is_not_counted_as_damage(urnic, hosts, configured, address):
    """The kernel joins TCP segments, UDP datagrams and IP fragments into frames beyond the MTU."""
    ours = configured(hosts[0], "192.0.2.1", ON_WIRE)
    with Process([*hosts[0].as_admin, PYTHON, "-c", RECEIVE_STREAM]) as server:
        server.wait_until(lambda: hosts[0].is_listening(7000), "it listened")
        run([*hosts[1].as_admin, PYTHON, "-c", SEND_IN_BULK, address])
        assert server.wait() == 0, repr(server)
    run([*hosts[1].as_admin, "ping", "-c", "1", "-s", "8000", address])
    counters = urnic.counters(ours)
    assert counters["drop_unclaimed"] > 0 and damage_in(counters) == {}


def test_roce_beyond_the_mtu_is_counted_as_too_long(urnic, hosts, configured):
    ours = configured(hosts[0], "192.0.2.1", ON_WIRE)
    for host in hosts:
        host.ip("link set wire mtu 4200")
    run([*hosts[1].as_admin, "bash", "-c",
         "dd if=/dev/zero bs=4112 count=1 >/dev/udp/192.0.2.1/4791"])
    assert wait_until(lambda: damage_in(urnic.counters(ours)), "it arrived") == {"drop_too_long": 1}


def test_the_gid_table_follows_the_interface(urnic, hosts, configured):
    left, right = (configured(hosts[index], f"192.0.2.{index + 1}", ON_WIRE) for index in (0, 1))
    before = gids_of(urnic, left)
    with Process([*left.launcher, PYTHON, "-uc", WATCH_EVENTS]) as watcher:
        watcher.first_line()
        for number, host in enumerate(hosts, 1):
            host.ip(f"address add 198.51.100.{number}/24 dev wire")
        watcher.wait_until(lambda: "GID_CHANGE 1" in watcher.stdout, "it heard of the address")
    assert gids_of(urnic, left) == {**before, 3: "198.51.100.1"}
    wait_until(lambda: 3 in gids_of(urnic, right), "the other end had its address")
    run_pair(left, right, "ibv_rc_pingpong -c -n 5 -g 3")

    # The others keep their places, and the next address takes the one that is free.
    hosts[0].ip("address del 192.0.2.1/24 dev wire")
    wait_until(lambda: sorted(gids_of(urnic, left)) == [0, 2, 3], "the address had gone")
    assert "GID[  1]" not in left.run("ibv_devinfo", "-v").stdout
    hosts[0].ip("address add 2001:db8:5::1/64 dev wire nodad")
    wait_until(lambda: gids_of(urnic, left).get(1) == "2001:db8:5::1", "the place was reused")


def test_the_port_follows_the_link_and_the_mtu(urnic, hosts, configured):
    left, right = (configured(hosts[index], f"192.0.2.{index + 1}", ON_WIRE) for index in (0, 1))
    with Process([*left.launcher, PYTHON, "-uc", WATCH_EVENTS]) as watcher:
        watcher.first_line()
        hosts[1].ip("link set wire down")
        watcher.wait_until(lambda: "PORT_ERR 1" in watcher.stdout, "the port went down")
        assert "PORT_DOWN" in left.run("ibv_devinfo").stdout
        hosts[1].ip("link set wire up")
        watcher.wait_until(lambda: "PORT_ACTIVE 1" in watcher.stdout, "the port came up")
    run_pair(left, right, "ibv_rc_pingpong -c -n 5 -g 1")
    hosts[0].ip("link set wire mtu 1000")
    wait_until(lambda: urnic.ask(left, "device")[0]["active_mtu"] == 512, "the MTU had fallen")


def test_the_port_stays_down_if_its_interface_is_replaced(urnic, hosts, configured):
    ours = configured(hosts[0], "192.0.2.1", ON_WIRE)
    hosts[0].ip("link del wire")
    hosts[0].ip("link add wire type veth peer name other")
    hosts[0].ip("link set other up")
    hosts[0].bring_up("wire", 9)
    wait_until(lambda: "state UP" in run([*hosts[0].as_admin, "ip", "link", "show", "wire"]).stdout,
               "the new interface was up")
    assert urnic.ask(ours, "device")[0]["state"] == "down"


@pytest.fixture
def routed(host):
    """Two hosts with a router between: 10.N.0.1 and fd00:N::1 reach it at .254 and ::fe."""
    with new_host(beside=host) as router, new_host(beside=host) as other:
        run([*router.as_admin, "sysctl", "-qw", "net.ipv4.ip_forward=1",
             "net.ipv6.conf.all.forwarding=1", "net.ipv6.conf.default.accept_dad=0"])
        for number, end in enumerate((host, other), 1):
            router.ip(f"link add to{number} address 02:00:00:00:0{number}:fe type veth "
                      f"peer name wire netns {end.pid}")
            for station, name, v4, v6 in ((router, f"to{number}", 254, "fe"), (end, "wire", 1, 1)):
                station.ip(f"link set {name} up")
                station.ip(f"address add 10.{number}.0.{v4}/24 dev {name}")
                station.ip(f"address add fd00:{number}::{v6}/64 dev {name} nodad")
            end.ip(f"route add default via 10.{number}.0.254")
        yield host, other


@pytest.mark.parametrize("gid", [1, 2])
def test_traffic_crosses_a_router(urnic, routed, configured, scratch, gid):
    # One end takes its routes from the kernel, even one that comes late. The other is told them.
    left = configured(routed[0], "10.1.0.1", ON_WIRE)
    routed[0].ip("route add fd00:2::/64 via fd00:1::fe")
    wait_until(lambda: {"to": "fd00:2::/64", "via": "fd00:1::fe"}
               in urnic.ask(left, "device")[0]["routes"], "it had the new route")
    right = configured(routed[1], "10.2.0.1", ON_WIRE + """
        addresses = ["10.2.0.9/24", "fd00:2::9/64"]
        gateways = ["fd00:2::fe"]
        routes = [{to = "10.0.0.0/8", via = "10.2.0.77"}, {to = "10.1.0.0/16", via = "10.2.0.254"}]
    """)
    with capture(routed[0], "wire", scratch / "wire.pcap"):
        run_pair(left, right, f"ibv_rc_pingpong -c -n 20 -g {gid}")
    arrived = [frame for frame in checked_roce_frames(scratch / "wire.pcap")
               if frame.src == "02:00:00:00:01:fe"]
    assert {frame[IP].ttl if gid == 1 else frame[IPv6].hlim for frame in arrived} == {63}
    right.address = "10.2.0.9"
    cm.rping(left, right)


@pytest.mark.parametrize("commands, gateway", [
    (["route add 10.2.0.0/24 via inet6 fe80::ff:fe00:1fe dev wire"], "fe80::ff:fe00:1fe"),
    (["route add 10.2.0.0/24 nexthop via inet6 fd00:1::fe nexthop via inet6 fe80::ff:fe00:1fe "
      "dev wire"], "fd00:1::fe"),
    (["nexthop add id 1 via fd00:1::fe dev wire", "route add 10.2.0.0/24 nhid 1"], "fd00:1::fe"),
], ids=["link-local", "multipath", "nexthop-object"])
def test_an_ipv4_route_may_have_an_ipv6_gateway(urnic, routed, configured, commands, gateway):
    left, right = (configured(routed[index], f"10.{index + 1}.0.1", ON_WIRE) for index in (0, 1))
    for command in commands:
        routed[0].ip(command)
    wait_until(lambda: {"to": "10.2.0.0/24", "via": gateway}
               in urnic.ask(left, "device")[0]["routes"], "it had the new route")
    run_pair(left, right, "ibv_rc_pingpong -c -n 20 -g 1")
    assert urnic.counters(right)["rx_roce_packets"] >= 20
    assert gateway in [entry["address"] for entry in urnic.ask(left, "neighbour", "urnic0")]


def test_a_static_neighbour_is_never_asked_for(urnic, hosts, configured, scratch):
    left = configured(hosts[0], "192.0.2.1", ON_WIRE + 'addresses = ["192.0.2.101/24"]\n'
                      'neighbours = [{address = "192.0.2.2", mac = "02:00:00:00:00:02"}]')
    hosts[1].ip("neighbour add 192.0.2.101 lladdr 02:00:00:00:00:01 dev wire")
    right = configured(hosts[1], "192.0.2.2", ON_WIRE)
    with capture(hosts[0], "wire", scratch / "wire.pcap"):
        run_pair(left, right, "ibv_rc_pingpong -c -n 5 -g 1")
    assert not [frame for frame in read_frames(scratch / "wire.pcap")
                if ARP in frame and "192.0.2.101" in (frame.psrc, frame.pdst)]
    assert "PERMANENT" in run([*hosts[1].as_admin, "ip", "neighbour"]).stdout
    assert {"device": "urnic0", "address": "192.0.2.2", "mac": "02:00:00:00:00:02",
            "expires_in_ms": None} in urnic.ask(left, "neighbour", "urnic0")


def tenant(name, number, vni, remote, keys=""):
    return (f'[[device]]\nname = "{name}"\naddresses = ["10.9.0.{number}/24"]\n{keys}\n'
            f'vxlan = {{underlay = "urnic0", vni = {vni}, remotes = ["{remote}"]}}\n')


@pytest.mark.parametrize("network", ["192.0.2.", "2001:db8::"])
def test_an_overlay_reaches_a_linux_endpoint(urnic, hosts, configured, scratch, network):
    hosts[1].ip(f"link add segment type vxlan id 42 dstport 4789 local {network}2 "
                f"remote {network}1 dev wire")
    hosts[1].ip("address add 10.9.0.2/24 dev segment")
    hosts[1].ip("link set segment up")
    theirs = configured(hosts[1], "192.0.2.2", '[[device]]\ninterface = "segment"\n')
    ours = configured(hosts[0], "192.0.2.1", ON_WIRE + tenant("red", 1, 42, f"{network}2"))
    ours.device = "red"

    run([*hosts[1].as_admin, "ping", "-c", "1", "-M", "do", "-s", "1402", "10.9.0.1"])
    with capture(hosts[1], "segment", scratch / "inner.pcap"), \
            capture(hosts[1], "wire", scratch / "outer.pcap"):
        run_pair(ours, theirs, "ibv_rc_pingpong -c -n 20 -g 1")
        run_pair(theirs, ours, "ib_write_bw -F -x 1 -s 10001 -n 20")
    assert len({frame.src for frame in checked_roce_frames(scratch / "inner.pcap")}) == 2
    outer = read_frames(scratch / "outer.pcap")
    assert {(frame[UDP].dport, frame[VXLAN].vni) for frame in outer if UDP in frame} == {(4789, 42)}
    assert not [frame for frame in outer if ICMPv6DestUnreach in frame or ICMP in frame]


def test_tenants_with_the_same_addresses_stay_apart(urnic, hosts, configured, scratch):
    ends = {"red": [], "blue": []}
    for number, host in enumerate(hosts, 1):
        text = ON_WIRE
        for vni, name in enumerate(ends, 1):
            socket = scratch / f"{name}{number}.sock"
            text += tenant(name, number, vni, f"192.0.2.{3 - number}", f'socket = "{socket}"')
            ends[name].append(urnic.endpoint(host, socket, f"192.0.2.{number}", name))
        main = configured(host, None, text)
    assert [device["name"] for device in urnic.ask(main, "device")] == ["urnic0", "red", "blue"]
    assert "red" not in main.run("ibv_devices").stdout + ends["blue"][0].run("ibv_devices").stdout

    # Blue listens on the address and port that red then connects to.
    listen = ["rping", "-s", "-a", "10.9.0.1", "-p", "7000", "-C", "3"]
    connect = ["rping", "-c", "-a", "10.9.0.1", "-p", "7000", "-C", "3", "-V"]
    with Process([*ends["blue"][0].launcher, *listen]) as blue:
        run_pair(*ends["red"], "ibv_rc_pingpong -c -n 20 -g 1")
        assert "REJECTED" in ends["red"][1].run(*connect, status=None).stderr
        assert [urnic.counters(end)["rx_packets"] for end in ends["blue"]] == [0, 0]
        wait_until(lambda: ends["blue"][1].run(*connect, status=None).status == 0, "blue connected")
        assert blue.wait() == 0


@pytest.mark.parametrize("command", [
    "ibv_rc_pingpong -c -e -g 1", "ibv_ud_pingpong -g 1", "ibv_xsrq_pingpong -g 1",
    "ib_write_bw -F -x 1 -q 16 -n 200 -b", "ib_read_bw -F -x 1 -n 200", "ib_atomic_bw -F -x 1",
])
def test_more_lcores_than_cores(hosts, configured, command):
    text = "[dataplane]\nlcores = 4\n" + ON_WIRE
    run_pair(*(configured(hosts[index], f"192.0.2.{index + 1}", text) for index in (0, 1)), command)


@pytest.mark.parametrize("poll", ["always", "never"])
def test_the_poll_modes_that_ignore_the_load(hosts, configured, poll):
    end = configured(hosts[0], "192.0.2.1", f'[dataplane]\npoll = "{poll}"\n' + ON_WIRE)
    run_pair(end, end, "ibv_rc_pingpong -c -n 20 -g 1")
    run_pair(end, end, "ib_read_bw -F -x 1 -s 64 -q 3 -t 2 -n 50")
