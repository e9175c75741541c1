"""urnic against an independent RoCEv2 implementation: Linux's rxe, in a virtual machine.

A middle host bridges the guest (192.0.2.2) to a near host (192.0.2.1), and routes between it and a
far host (198.51.100.1). It is also where packets are lost.
"""

import contextlib
import json
import shutil
from dataclasses import dataclass

import pytest
from scapy.contrib.roce import BTH, cnp
from scapy.layers.inet import IP

from harness import cm
from harness.capture import capture, expected_icrc, read_frames
from harness.guest import guest
from harness.hosts import Host, new_host
from harness.nic import PORTS, Endpoint, run_pair
from harness.process import CHECKOUT, Process, run

both_families = pytest.mark.parametrize("gid", [1, 2], ids=["ipv4", "ipv6"])


@dataclass
class Lab:
    near: Host
    middle: Host
    far: Host
    rxe: Endpoint


def cable(near, middle, far):
    middle.ip("link add bridge0 type bridge mcast_snooping 0")
    middle.ip("tuntap add tap0 mode tap")
    middle.ip(f"link add near type veth peer name wire netns {near.pid}")
    middle.ip(f"link add far type veth peer name wire netns {far.pid}")
    for port in ("tap0", "near"):
        middle.ip(f"link set {port} master bridge0 up")
    middle.bring_up("bridge0", 9)
    near.bring_up("wire", 1)

    for host, interface, number in ((middle, "far", 9), (far, "wire", 1)):
        host.ip(f"link set {interface} address 02:00:00:00:01:{number:02x} addrgenmode none")
        host.ip(f"link set {interface} up")
        host.ip(f"address add 198.51.100.{number}/24 dev {interface}")
        host.ip(f"address add 2001:db8:1::{number}/64 dev {interface} nodad")
        host.ip(f"address add fe80::ff:fe00:10{number}/64 dev {interface} nodad")
    far.ip("route add 192.0.2.0/24 via 198.51.100.9")
    far.ip("route add 2001:db8::/64 via 2001:db8:1::9")
    run([*middle.as_admin, "sh", "-ec", "cd /proc/sys/net; echo 1 >ipv4/ip_forward;"
                                        "echo 1 >ipv6/conf/all/forwarding"])


@pytest.fixture(scope="module")
def lab():
    with new_host() as middle, new_host(beside=middle) as near, new_host(beside=middle) as far:
        cable(near, middle, far)
        with guest(middle, "--ipv6", "2001:db8::2/64") as rxe:
            rxe.run("sh", "-ec", "ip route add 198.51.100.0/24 via 192.0.2.9;"
                                 "ip route add 2001:db8:1::/64 via 2001:db8::9")
            yield Lab(near, middle, far, rxe)


@pytest.fixture(params=["urnic-serves", "rxe-serves"])
def ends_with(request, urnic, lab, scratch):
    """Starts urnic on a host, and gives the server, then the client."""
    with contextlib.ExitStack() as stack:

        def start(host, address):
            ours = stack.enter_context(
                urnic.on_interface(host, address, scratch / "nic.sock", "--interface", "wire"))
            return (ours, lab.rxe) if request.param == "urnic-serves" else (lab.rxe, ours)

        yield start


@pytest.fixture
def ends(ends_with, lab):
    return ends_with(lab.near, "192.0.2.1")


@pytest.fixture(scope="module")
def check_transfers(build_dir, workspace):
    """Runs checked_transfers.cpp on both ends."""
    program = shutil.copy(build_dir / "tests/system/checked_transfers", workspace)

    def check(server, client, gid, link="lossless"):
        port = next(PORTS)
        with Process([*server.launcher, program, server.device, gid, port, link]) as serving:
            serving.wait_until(lambda: server.is_listening(port), "it listened")
            asking = client.run(program, client.device, gid, port, link, server.address,
                                status=None)
            assert serving.wait() == 0 and asking.status == 0, f"{asking}\n{serving}"
        assert asking.stdout == serving.stdout == "RC checked\nUC checked\nUD checked\n"

    return check


@contextlib.contextmanager
def on_arrival(host, interfaces, match, action):
    """Applies an nftables action to RoCE packets, and checks that it struck on each interface."""
    nft = [*host.as_admin, "nft"]
    chains = "".join(f"chain from_{name} {{ type filter hook ingress device {name} priority 0;"
                     f" udp dport 4791 {match} counter {action}; }};" for name in interfaces)
    run([*nft, f"table netdev faults {{ {chains} }}"])
    try:
        yield
        listing = json.loads(run([*nft, "--json", "list table netdev faults"]).stdout)["nftables"]
    finally:
        run([*nft, "delete table netdev faults"])
    struck = [step["counter"]["packets"] for item in listing if "rule" in item
              for step in item["rule"]["expr"] if "counter" in step]
    assert len(struck) == len(interfaces) and all(struck), struck


@both_families
def test_data_arrives_exactly(ends, check_transfers, gid):
    check_transfers(*ends, gid)


@both_families
def test_data_arrives_exactly_under_loss(lab, ends, check_transfers, gid):
    # rxe takes nothing more on a UC QP once it has missed a WRITE's Middle or Last packet.
    spared = "@th,64,8 != { 0x27, 0x29 }" if ends[0] is lab.rxe else ""
    with on_arrival(lab.middle, ["tap0", "near"], f"{spared} numgen random mod 100 < 3", "drop"):
        check_transfers(*ends, gid, "lossy")


@both_families
def test_data_arrives_exactly_through_a_router(lab, ends_with, check_transfers, gid):
    check_transfers(*ends_with(lab.far, "198.51.100.1"), gid)


@pytest.mark.parametrize("ends_with", ["urnic-serves"], indirect=True)
def test_marks_draw_cnps_that_scapy_would_build_and_rxe_ignores(
        lab, ends, check_transfers, scratch):
    with capture(lab.near, "wire", scratch / "marked.pcap"), \
            on_arrival(lab.middle, ["tap0"], "numgen inc mod 20 0", "ip ecn set ce"):
        check_transfers(*ends, 1)
    ours = [frame for frame in read_frames(scratch / "marked.pcap")
            if BTH in frame and frame[IP].src == "192.0.2.1"]
    assert {(frame[BTH].opcode == 0x81, frame[IP].tos) for frame in ours} == {(True, 0xC2),
                                                                              (False, 0x02)}
    for frame in ours:
        if frame[BTH].opcode == 0x81:
            expected = bytes(cnp(frame[BTH].dqpn))[:-4] + expected_icrc(frame)
            assert frame[IP].original[28:] == expected


@both_families
@pytest.mark.parametrize("program", ["ibv_rc_pingpong -c", "ibv_ud_pingpong"])
def test_pingpong(ends, program, gid):
    run_pair(*ends, f"{program} -g {gid} -n 50")


# Left alone, each side would use its own limit on outstanding reads: 128 for rxe and 16 for urnic.
@pytest.mark.parametrize("command", [
    "ib_write_bw -s 16384", "ib_read_bw -s 16384 -o 16",
    "ib_atomic_bw -A FETCH_AND_ADD -o 16", "ib_atomic_bw -A CMP_AND_SWAP -o 16",
])
def test_perftest(ends, command):
    run_pair(*ends, f"{command} -F -x 1 -n 50")


def test_rping(ends):
    # An odd size, so that each side checks the other's padding.
    cm.rping(*ends, size=101)


def test_ece_options_reach_the_other_end(ends, scratch):
    server, client = ends
    program = scratch / "exchange_ece"
    run(["cc", "-o", program, CHECKOUT / "tests/system/programs/exchange_ece.c", "-lrdmacm"])
    with cm.listening(server, f"{program} serve {server.address}") as serving:
        assert client.run(program, "ask", server.address).stdout == "123456 0a0b0c0d\n"
        assert (serving.wait(), serving.stdout) == (0, "123456 01020304\n"), repr(serving)


def test_udaddy(ends):
    cm.udaddy(*ends)


def test_mckey(ends):
    cm.mckey(*ends, "239.1.2.3")
