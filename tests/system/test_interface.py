"""Daemons on the two ends of a veth pair: 192.0.2.1 on the left and 192.0.2.2 on the right."""

import contextlib

import pytest
from scapy.layers.inet import ICMP, IP
from scapy.layers.inet6 import ICMPv6EchoReply, ICMPv6ND_NA, ICMPv6ND_NS, IPv6
from scapy.layers.l2 import ARP, Dot1Q

from harness.capture import capture, checked_roce_frames, read_frames
from harness.nic import run_pair
from harness.process import PYTHON, run

CREATE_ADDRESS_HANDLE = """
import ipaddress, sys
from pyverbs.addr import AH, GID, AHAttr, GlobalRoute
from pyverbs.device import Context
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsError
route = GlobalRoute(dgid=GID(ipaddress.ip_address(sys.argv[2]).packed.hex(":", 2)),
                    sgid_index=int(sys.argv[1]))
pd = PD(Context(name="urnic0"))
try:
    AH(pd, attr=AHAttr(gr=route, is_global=1, port_num=1))
    print("resolved")
except PyverbsError:
    print("failed")
"""


@pytest.fixture
def start(urnic, hosts, scratch):
    """Starts a daemon on host 1 or 2, with `--interface` or else with extra keys for its device."""
    with contextlib.ExitStack() as daemons:

        def start_daemon(number, keys=None):
            options = ["--interface", "wire"]
            if keys:
                options = ["--config", scratch / f"{number}.toml"]
                options[1].write_text(f'[[device]]\ninterface = "wire"\n{keys}\n')
            return daemons.enter_context(urnic.on_interface(
                hosts[number - 1], f"192.0.2.{number}", scratch / f"{number}.sock", *options))

        yield start_daemon


def own_addresses(number):
    return f'addresses = ["192.0.2.{100 + number}/24", "2001:db8::{100 + number}/64"]'


def test_check_shows_what_the_interface_has(urnic, hosts):
    hosts[0].ip("link set wire mtu 20000")
    hosts[0].ip("address add 198.51.100.1/25 dev wire label wire:1")
    text = run([*hosts[0].as_user(), urnic.daemon, "--interface", "wire", "--check"]).stdout
    assert "urnic0: interface wire mac 02:00:00:00:00:01 mtu 9216" in text
    for address in ("192.0.2.1/24", "198.51.100.1/25", "2001:db8::1/64", "fe80::ff:fe00:1/64"):
        assert f"{address} shared with the kernel" in text


def test_the_device_takes_the_interfaces_identity(urnic, start):
    [device] = urnic.ask(start(1), "device")
    expected = {"port": "af_packet", "interface": "wire", "state": "active", "vlan": None,
                "mac": "02:00:00:00:00:01", "mtu": 1500, "active_mtu": 1024}
    assert {key: device[key] for key in expected} == expected
    assert [gid["address"].removeprefix("::ffff:") for gid in device["gids"]] == [
        "fe80::ff:fe00:1", "192.0.2.1", "2001:db8::1"]


@pytest.mark.parametrize("command", [
    "ibv_rc_pingpong -c -n 20 -g 0", "ibv_rc_pingpong -c -n 20 -g 1",
    "ibv_rc_pingpong -c -n 20 -g 2", "ibv_ud_pingpong -n 20 -g 1", "ibv_ud_pingpong -n 20 -g 2",
    "ib_write_bw -F -x 1 -s 4099 -n 20", "ib_read_bw -F -x 1 -s 4099 -n 20",
])
def test_two_daemons_exchange_valid_frames(hosts, start, scratch, command):
    left, right = start(1), start(2)
    with capture(hosts[1], "wire", scratch / "wire.pcap"):
        run_pair(left, right, command)
    senders = {frame.src for frame in checked_roce_frames(scratch / "wire.pcap")}
    assert senders == {"02:00:00:00:00:01", "02:00:00:00:00:02"}


@pytest.mark.parametrize("gid", [1, 2])
@pytest.mark.parametrize("vlan", [None, 100])
def test_devices_with_their_own_addresses(hosts, start, scratch, vlan, gid):
    tag = f"vlan = {vlan}\n" if vlan else ""
    left, right = (start(number, tag + own_addresses(number)) for number in (1, 2))
    with capture(hosts[1], "wire", scratch / "wire.pcap"):
        run_pair(left, right, f"ibv_rc_pingpong -c -n 20 -g {gid}")

    frames = checked_roce_frames(scratch / "wire.pcap")
    assert {frame[Dot1Q].vlan if Dot1Q in frame else None for frame in frames} == {vlan}
    expected = {"192.0.2.101", "192.0.2.102"} if gid == 1 else {"2001:db8::101", "2001:db8::102"}
    assert {frame[IP if gid == 1 else IPv6].src for frame in frames} == expected


@pytest.mark.parametrize("keys, target", [
    (None, "192.0.2.1"), (None, "2001:db8::1"), (None, "fe80::ff:fe00:1"),
    (own_addresses(1), "192.0.2.101"), (own_addresses(1), "2001:db8::101"),
    (own_addresses(1), "fe80::ff:fe00:1"),
], ids=["shared-ipv4", "shared-ipv6", "shared-link-local", "own-ipv4", "own-ipv6", "link-local"])
def test_arp_ndp_and_ping_are_answered_exactly_once(hosts, start, scratch, keys, target):
    start(1, keys)
    with capture(hosts[1], "wire", scratch / "wire.pcap"):
        run([*hosts[1].as_admin, "ping", "-n", "-c", "3", "-i", "0.2", "-I", "wire", target])
    frames = read_frames(scratch / "wire.pcap")

    def count(layer, **fields):
        return sum(layer in frame and all(getattr(frame[layer], name) == value
                                          for name, value in fields.items()) for frame in frames)

    questions = count(ARP, op=1, pdst=target) + count(ICMPv6ND_NS, tgt=target)
    answers = count(ARP, op=2, psrc=target) + count(ICMPv6ND_NA, tgt=target, S=1)
    assert answers == questions >= 1
    assert count(ICMP, type=0) + count(ICMPv6EchoReply) == 3


@pytest.mark.parametrize("gid, present, absent", [
    (1, "::ffff:192.0.2.2", "::ffff:192.0.2.99"),
    (2, "2001:db8::2", "2001:db8::99"),
])
def test_an_address_that_nobody_answers_for_fails(start, gid, present, absent):
    left = start(1)
    assert left.run(PYTHON, "-c", CREATE_ADDRESS_HANDLE, gid, absent).stdout == "failed\n"
    assert left.run(PYTHON, "-c", CREATE_ADDRESS_HANDLE, gid, present).stdout == "resolved\n"


def limited_to(host, kibibytes):
    return [*host.as_user("net_raw", "net_admin"), "prlimit", f"--memlock={kibibytes << 10}"]


@pytest.mark.parametrize("mtu, interfaces", [(4200, 1), (9216, 1), (4200, 3)])
def test_the_rings_fit_the_usual_limit_on_locked_memory(urnic, hosts, start, scratch, mtu,
                                                        interfaces):
    for host in hosts:
        host.ip(f"link set wire mtu {mtu}")
    hosts[0].ip(f"link add spare0 mtu {mtu} type veth peer name spare1 mtu {mtu}")
    names = ["wire", "spare0", "spare1"][:interfaces]
    (scratch / "nic.toml").write_text("".join(f'[[device]]\ninterface = "{n}"\n' for n in names))
    with urnic.serving(limited_to(hosts[0], 8192), scratch / "nic.sock", "--config",
                       scratch / "nic.toml") as daemon:
        assert daemon.stderr.count("to fit `ulimit -l`") == interfaces
        ours = urnic.endpoint(hosts[0], scratch / "nic.sock", "192.0.2.1")
        # This goes round the rings several times.
        run_pair(ours, start(2), "ib_write_bw -F -x 1 -m 4096 -s 65536 -n 200")
        assert urnic.counters(ours)["rx_write_requests"] >= 200


def test_a_limit_on_locked_memory_that_no_ring_fits_is_named(urnic, hosts, scratch):
    attempt = run([*limited_to(hosts[0], 64), urnic.daemon, "--interface", "wire",
                   "--socket", scratch / "nic.sock"], status=1)
    assert "it must lock 256 KiB of memory and `ulimit -l` is 64" in attempt.stderr


@pytest.mark.parametrize("netdev, driver, gid_types, advice", [
    ("wire", "mlx5_core", ["IB/RoCE v1", "RoCE v2"],
     "`devlink dev param set pci/0000:03:00.0 name enable_roce value false cmode driverinit`"),
    ("wire/lower_bond0/lower_eth2", "mlx5_core", ["RoCE v2"],
     "`devlink dev reload pci/0000:03:00.0`"),
    ("wire", "bnxt_en", ["RoCE v2"], "switch RoCE off in its driver, bnxt_en"),
    ("wire", "mlx5_core", [], None),
    ("other", "mlx5_core", ["RoCE v2"], None),
], ids=["connectx", "under-a-bond", "other-vendor", "roce-off", "other-interface"])
def test_a_nic_that_keeps_roce_for_itself_is_named(urnic, hosts, scratch, netdev, driver, gid_types,
                                                   advice):
    """The daemon sees a made-up /sys/class/net."""
    nic = scratch / "0000:03:00.0"
    types = nic / "infiniband/rocep3s0/ports/1/gid_attrs/types"
    types.mkdir(parents=True)
    for index, text in enumerate(gid_types):
        (types / str(index)).write_text(text + "\n")
    (nic / "driver").symlink_to(f"../bus/pci/drivers/{driver}")
    (nic / "subsystem").symlink_to("../bus/pci")
    (scratch / "net" / netdev).mkdir(parents=True)
    (scratch / "net" / netdev / "device").symlink_to(nic)

    launcher = [*hosts[0].as_admin, "unshare", "--mount", "sh", "-c",
                f'mount --bind {scratch}/net /sys/class/net && exec "$@"', "sh"]
    with urnic.serving(launcher, scratch / "nic.sock", "--interface", "wire") as daemon:
        if advice:
            assert "no RoCE packet will arrive on wire" in daemon.stderr
            assert "rocep3s0" in daemon.stderr and advice in daemon.stderr
        else:
            assert "4791" not in daemon.stderr
