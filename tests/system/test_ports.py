"""Ports that DPDK owns. Programs' TCP set-up crosses them too, by way of each device's tap."""

import contextlib
import dataclasses
import os
import signal
import socket
from pathlib import Path

import pytest
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import IPv6, in6_chksum
from scapy.layers.l2 import Dot1Q, Ether

from harness import cm
from harness.applications import compile_program
from harness.capture import capture, checked_roce_frames, read_frames
from harness.hosts import new_host
from harness.nic import run_pair
from harness.process import PYTHON, Process, run, wait_until
from harness.programs import WATCH_EVENTS

EXAMPLES = Path(__file__).resolve().parents[2] / "config"

SEND_WITH_CHECKSUMS = """
import sys
from pyverbs import cq, device, enums, mr, pd, qp, wr
context = device.Context(name="urnic0")
domain, completions = pd.PD(context), cq.CQ(context, 4)
raw = qp.QP(domain, qp.QPInitAttr(enums.IBV_QPT_RAW_PACKET, scq=completions, rcq=completions,
                                  cap=qp.QPCap(max_send_wr=4)), qp.QPAttr())
for text in sys.argv[1:]:
    frame = bytes.fromhex(text)
    region = mr.MR(domain, len(frame), enums.IBV_ACCESS_LOCAL_WRITE)
    region.write(frame, len(frame))
    raw.post_send(wr.SendWR(num_sge=1, sg=[wr.SGE(region.buf, len(frame), region.lkey)],
                            send_flags=enums.IBV_SEND_SIGNALED | enums.IBV_SEND_IP_CSUM))
    assert any(completions.poll()[0] for _ in range(10 ** 7))
"""


def device(number, arguments, keys=""):
    return (f'[[device]]\ndpdk = "{arguments}"\nmac = "02:00:00:00:01:0{number}"\ntap = "side"\n'
            f'addresses = ["198.51.100.{number}/24", "2001:db8:1::{number}/64"]\n{keys}\n')


def memif(scratch, role):
    return f"net_memif0,role={role},socket={scratch}/memif,socket-abstract=no,bsize=8192"


def zero_copy(scratch):
    return memif(scratch, "client") + ",zero-copy=yes"


def shared_memory_ends(scratch):
    """For each driver, the arguments of the end that listens and of the end that connects."""
    return {"memif": [memif(scratch, "server"), memif(scratch, "client")],
            "vhost": [f"net_vhost0,iface={scratch}/vhost",
                      f"net_virtio_user0,path={scratch}/vhost"]}


def is_active(urnic, end):
    return urnic.ask(end, "device")[0]["state"] == "active"


@pytest.mark.parametrize("driver", ["af_packet", "af_xdp", "memif", "pcap", "vhost"])
def test_two_daemons_pass_traffic(urnic, hosts, configured, scratch, driver):
    arguments = shared_memory_ends(scratch).get(driver, 2 * [f"net_{driver}0,iface=wire"])
    for host in hosts:
        host.ip("address flush dev wire")
    keys = "mtu = 4200" if driver == "memif" else ""
    ends = [configured(hosts[index], f"198.51.100.{index + 1}",
                       device(index + 1, arguments[index], keys)) for index in (0, 1)]
    wait_until(lambda: all(is_active(urnic, end) for end in ends), "both links were up")

    [described] = urnic.ask(ends[0], "device")
    assert (described["port"], described["interface"]) == (driver, "side")
    assert described["active_mtu"] == (4096 if driver == "memif" else 1024)
    run_pair(*ends, "ibv_rc_pingpong -c -n 50 -g 1")
    run_pair(*ends, "ibv_ud_pingpong -n 50 -g 2")
    run_pair(*ends, "ib_read_bw -F -x 1 -s 65537 -n 100")
    cm.rping(*ends)
    assert urnic.counters(ends[0])["drop_bad_icrc"] == 0


def test_a_tap_port_takes_its_mac_and_mtu_from_the_driver(urnic, host, configured, scratch):
    ours = configured(host, "192.0.2.1", '[[device]]\naddresses = ["192.0.2.2/24"]\n'
                      'dpdk = "net_tap0,iface=wire,mac=02:00:00:00:00:77"\n')
    [described] = urnic.ask(ours, "device")
    assert (described["mac"], described["mtu"]) == ("02:00:00:00:00:77", 1500)
    host.ip("link set wire down")
    host.bring_up("wire", 1)
    theirs = configured(host, "192.0.2.1", '[[device]]\ninterface = "wire"\n')
    run([*host.as_admin, "ping", "-c", "1", "192.0.2.2"])
    with capture(host, "wire", scratch / "wire.pcap"):
        run_pair(theirs, ours, "ibv_rc_pingpong -c -n 20 -g 1")
    assert len({frame.src for frame in checked_roce_frames(scratch / "wire.pcap")}) == 2


def frames_without_and_with_checksums(start):
    """Each list has a UDP and a TCP frame that begin with that Ethernet header."""
    addresses = {"src": "192.0.2.8", "dst": "192.0.2.9"}
    payload = bytes(range(41))
    return [[bytes(start / IP(**addresses, chksum=value) / layer(chksum=value) / payload)
             for layer in (UDP, TCP)] for value in (0, None)]


def test_checksums_are_left_to_a_port_that_has_the_offload(host, configured, scratch):
    ours = configured(host, None, '[[device]]\ndpdk = "net_tap0,iface=wire"\n')
    start = Ether(dst="02:00:00:00:00:09", src="02:00:00:00:00:08")
    blank, right = frames_without_and_with_checksums(start)
    with capture(host, "wire", scratch / "wire.pcap"):
        ours.run(PYTHON, "-c", SEND_WITH_CHECKSUMS, *(frame.hex() for frame in blank))
    seen = [bytes(frame) for frame in read_frames(scratch / "wire.pcap") if frame.src == start.src]
    assert seen == right


@pytest.mark.parametrize("link, far_host, far_end", [
    ('dpdk = "net_tap0,iface=side"', 0, "side"), ('interface = "wire"', 1, "wire")])
def test_short_frames_are_padded_with_zeros(hosts, configured, scratch, link, far_host, far_end):
    ours = configured(hosts[0], None, f"[[device]]\n{link}\n")
    header = Ether(dst="02:00:00:00:00:09", src="02:00:00:00:00:08", type=0x88B5)
    # The long frames come first, so that every buffer has bytes that must not show.
    sizes = 70 * [100] + [14, 15, 16, 17, 59, 60, 61]
    frames = [bytes(header).ljust(size, b"\xff") for size in sizes]
    with capture(hosts[far_host], far_end, scratch / "wire.pcap"):
        ours.run(PYTHON, "-c", SEND_WITH_CHECKSUMS, *(frame.hex() for frame in frames))
    seen = [bytes(frame) for frame in read_frames(scratch / "wire.pcap") if frame.src == header.src]
    assert seen == [frame.ljust(60, b"\0") for frame in frames]


@pytest.mark.parametrize("driver, mtu", [("af_packet", 4200), ("af_xdp", 1950), ("af_xdp", 3434)])
def test_a_virtual_port_carries_frames_of_its_whole_mtu(urnic, hosts, configured, driver, mtu):
    for host in hosts:
        host.ip(f"link set wire mtu {mtu}")
    ours = configured(hosts[0], None, f'[[device]]\ndpdk = "net_{driver}0,iface=wire"\n'
                      f'mtu = {mtu}\naddresses = ["192.0.2.101/24"]\n')
    run([*hosts[1].as_admin, "ping", "-c", 1, "-M", "do", "-s", mtu - 28, "192.0.2.101"])
    assert urnic.counters(ours)["echo_replies"] == 1


def test_traffic_does_not_wait_for_a_drivers_firmware(urnic, host, scratch):
    firmware = compile_program("slow_firmware", scratch, "-shared", "-fPIC")
    (scratch / "nic.toml").write_text((EXAMPLES / "memif.toml").read_text())
    stall = scratch / "stall"
    launcher = [*host.as_admin, "env", f"LD_PRELOAD={firmware}", f"STALL_FILE={stall}"]
    with urnic.serving(launcher, scratch / "s.sock", "--config", scratch / "nic.toml") as daemon:
        ends = [urnic.endpoint(host, scratch / "s.sock", "127.0.101.1", name)
                for name in ("urnic0", "urnic1")]
        wait_until(lambda: all(each["state"] == "active" for each in urnic.ask(ends[0], "device")),
                   "both links were up")
        stall.touch()
        daemon.wait_until(lambda: "the firmware stalls" in daemon.stderr, "it asked the driver")
        run_pair(*ends, "ibv_rc_pingpong -c -n 20 -g 1")
        assert urnic.counters(ends[0])["rx_roce_packets"] >= 20
        stall.unlink()


def test_the_taps_traffic_is_in_the_devices_vlan(hosts, configured, scratch):
    keys = "vlan = 7\npriority = 5\ndscp = 26"
    ends = [configured(hosts[index], f"198.51.100.{index + 1}",
                       device(index + 1, "net_af_packet0,iface=wire", keys)) for index in (0, 1)]
    with capture(hosts[1], "wire", scratch / "wire.pcap"):
        run_pair(*ends, "ibv_rc_pingpong -c -n 5 -g 1")
    frames = [frame for frame in read_frames(scratch / "wire.pcap") if IP in frame]
    assert any(TCP in frame for frame in frames)
    assert {(frame[Dot1Q].vlan, frame[Dot1Q].prio) for frame in frames} == {(7, 5)}
    assert {frame[IP].tos >> 2 for frame in checked_roce_frames(scratch / "wire.pcap")} == {26}


def test_the_link_follows_the_memif_peer(urnic, host, configured, scratch):
    server = configured(host, None, device(1, memif(scratch, "server")))
    (scratch / "client.toml").write_text(device(2, memif(scratch, "client")))
    assert not is_active(urnic, server)
    with contextlib.ExitStack() as stack:
        watcher = stack.enter_context(Process([*server.launcher, PYTHON, "-uc", WATCH_EVENTS]))
        watcher.first_line()
        other = stack.enter_context(new_host(beside=host))
        with urnic.serving(other.as_admin, scratch / "c.sock", "--config", scratch / "client.toml"):
            watcher.wait_until(lambda: "PORT_ACTIVE" in watcher.stdout, "the port came up")
        watcher.wait_until(lambda: "PORT_ERR" in watcher.stdout, "the port went down")


@contextlib.contextmanager
def serving_port(urnic, host, scratch, arguments):
    """Gives the daemon, for a test that signals it, and its device."""
    (scratch / "server").write_text(device(1, arguments))
    with urnic.serving(host.as_admin, scratch / "s.sock", "--config", scratch / "server") as daemon:
        yield daemon, urnic.endpoint(host, scratch / "s.sock", None)


def dpdk_testpmd(host, ports, *options):
    return [*host.as_admin, "stdbuf", "-oL", "dpdk-testpmd",
            f"--lcores=(0,1)@{min(os.sched_getaffinity(0))}", "--no-huge", "-m", 128, "--no-pci",
            "--no-shconf", "--no-telemetry", *(f"--vdev={port}" for port in ports), "--",
            "--no-mlockall", "--disable-link-check", "--total-num-mbufs=2048", *options]


@contextlib.contextmanager
def running_testpmd(host, ports, *options):
    """Without options, it forwards between its two ports."""
    with Process(dpdk_testpmd(host, ports, *options)) as peer:
        peer.wait_until(lambda: "Press enter to exit" in peer.stdout, "its ports were started")
        yield peer


@contextlib.contextmanager
def flooded(urnic, host, server, peer_arguments, segments="1500"):
    """Gives a peer that is sending to the server as fast as it can."""
    flood = dpdk_testpmd(host, [peer_arguments], "--forward-mode=txonly", f"--txpkts={segments}")
    before = urnic.counters(server)["rx_packets"]
    with Process(flood) as peer:
        peer.wait_until(lambda: urnic.counters(server)["rx_packets"] > before + 10000, "it sent")
        yield peer


@contextlib.contextmanager
def frozen(process):
    """All of its threads learn at once what happened in the block."""
    process.signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)
    try:
        yield
    finally:
        process.signal(signal.SIGCONT)


@pytest.mark.parametrize("driver", ["memif", "vhost"])
def test_a_peer_may_be_killed_while_its_frames_are_read(urnic, host, scratch, driver):
    ours, theirs = shared_memory_ends(scratch)[driver]
    with serving_port(urnic, host, scratch, ours) as (daemon, server):
        for _ in range(8):
            with flooded(urnic, host, server, theirs) as peer, frozen(daemon):
                peer.signal(signal.SIGKILL)
                peer.wait()
            wait_until(lambda: not is_active(urnic, server), "the port went down")


@pytest.mark.parametrize("driver", ["memif", "vhost"])
def test_a_peer_may_be_killed_as_the_daemon_stops(urnic, host, scratch, driver):
    ours, theirs = shared_memory_ends(scratch)[driver]
    with serving_port(urnic, host, scratch, ours) as (daemon, server):
        with flooded(urnic, host, server, theirs) as peer, frozen(daemon):
            peer.signal(signal.SIGKILL)
            peer.wait()
            daemon.signal(signal.SIGTERM)
        assert daemon.wait() == 0, repr(daemon)


@pytest.mark.parametrize("driver", ["memif", "vhost"])
def test_a_frame_that_outgrows_a_buffer_is_dropped_whole(urnic, host, configured, scratch, driver):
    ours, theirs = shared_memory_ends(scratch)[driver]
    server = configured(host, None, device(1, ours))
    with flooded(urnic, host, server, theirs, segments="2000,2000"):
        pass
    # The counters agree with each other only once the frames have stopped.
    wait_until(lambda: not is_active(urnic, server), "the port went down")
    counters = urnic.counters(server)
    assert counters["drop_too_long"] == counters["rx_packets"] == counters["rx_bytes"] / 4000


def dpdk_memory_files(process):
    """The inodes of the files behind DPDK's memory, its own or a peer's, that it has mapped."""
    mappings = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in mappings if "/memfd:nohuge" in line}


@pytest.mark.parametrize("option, is_shared", [
    ("", False), (",zero-copy=no", False), (",zero-copy=yes", True),
    (",zero-copy=yes,rsize=5", True), (",zero-copy=yes,rsize=14", True)])
def test_memif_shares_the_clients_memory_only_if_asked(urnic, hosts, scratch, option, is_shared):
    ends, daemons = [], []
    with contextlib.ExitStack() as stack:
        for number, arguments in enumerate([memif(scratch, "server"),
                                            memif(scratch, "client") + option], 1):
            host, path = hosts[number - 1], scratch / f"{number}.toml"
            path.write_text('[dataplane]\nhuge_pages = "never"\n'
                            + device(number, arguments, "mtu = 4200"))
            control = path.with_suffix(".sock")
            daemons.append(stack.enter_context(
                urnic.serving(host.as_admin, control, "--config", path)))
            ends.append(urnic.endpoint(host, control, f"198.51.100.{number}"))
        wait_until(lambda: all(is_active(urnic, end) for end in ends), "both links were up")
        [clients_memory] = dpdk_memory_files(daemons[1])
        assert (clients_memory in dpdk_memory_files(daemons[0])) == is_shared
        run_pair(*ends, "ibv_rc_pingpong -c -n 50 -g 1 -m 4096 -s 70001")
        assert [urnic.counters(end)["drop_bad_icrc"] for end in ends] == [0, 0]


def test_zero_copy_frames_cross_testpmd(urnic, hosts, configured, scratch):
    theirs = configured(hosts[1], "192.0.2.2", '[[device]]\ninterface = "wire"\n')
    with running_testpmd(hosts[0], [memif(scratch, "server"), "net_af_packet0,iface=wire"]) as peer:
        ours = configured(hosts[0], "192.0.2.1", f'[[device]]\ndpdk = "{zero_copy(scratch)}"\n'
                          'addresses = ["192.0.2.101/24"]\n')
        wait_until(lambda: is_active(urnic, ours), "the link was up")
        assert len(dpdk_memory_files(peer)) == 2
        with capture(hosts[1], "wire", scratch / "wire.pcap"):
            run_pair(theirs, ours, "ibv_rc_pingpong -c -e -n 10 -g 1 -s 4099")
    assert len({frame.src for frame in checked_roce_frames(scratch / "wire.pcap")}) == 2


def test_a_zero_copy_frame_that_outgrows_a_buffer_is_dropped(urnic, host, configured, scratch):
    with running_testpmd(host, [memif(scratch, "server")], "--forward-mode=txonly",
                         "--txpkts=2000,2000"):
        client = configured(host, None, device(2, zero_copy(scratch)))
        wait_until(lambda: urnic.counters(client)["rx_packets"] > 10000, "the peer sent")
    wait_until(lambda: not is_active(urnic, client), "the port went down")
    counters = urnic.counters(client)
    assert counters["drop_too_long"] == counters["rx_packets"] == counters["rx_bytes"] / 4000


@pytest.mark.parametrize("our_end", [0, 1], ids=["vhost", "virtio"])
def test_vxlan_over_ipv6_leaves_its_checksum_to_the_port(urnic, hosts, configured, scratch,
                                                         our_end):
    hosts[1].ip("link add segment type vxlan id 42 dstport 4789 local 2001:db8::2 "
                "remote 2001:db8::101 dev wire")
    hosts[1].ip("address add 10.9.0.2/24 dev segment")
    hosts[1].ip("link set segment up")
    ends = shared_memory_ends(scratch)["vhost"]
    text = (f'[[device]]\ndpdk = "{ends[our_end]}"\nmac = "02:00:00:00:01:01"\n'
            'addresses = ["2001:db8::101/64"]\n[[device]]\naddresses = ["10.9.0.1/24"]\n'
            'vxlan = {underlay = "urnic0", vni = 42, remotes = ["2001:db8::2"]}\n')
    # The vhost end listens, so it starts first.
    ours = configured(hosts[0], None, text) if our_end == 0 else None
    with running_testpmd(hosts[0], [ends[1 - our_end], "net_af_packet0,iface=wire"]):
        ours = ours or configured(hosts[0], None, text)
        with capture(hosts[1], "wire", scratch / "wire.pcap"):
            for size in (56, 1001):
                run([*hosts[1].as_admin, "ping", "-c", 1, "-w", 10, "-s", size, "10.9.0.1"])
    sent = [frame for frame in read_frames(scratch / "wire.pcap")
            if frame.src == "02:00:00:00:01:01" and UDP in frame]
    assert 2 <= len(sent) <= urnic.counters(ours)["tx_port_checksums"]
    for frame in sent:
        assert in6_chksum(socket.IPPROTO_UDP, frame[IPv6], frame[UDP].original) == 0


@pytest.mark.parametrize("sender", [0, 1], ids=["vhost", "virtio"])
def test_a_checksum_that_the_peer_has_left_is_completed(urnic, hosts, configured, scratch, sender):
    ends = [configured(hosts[index], None, device(index + 1, arguments))
            for index, arguments in enumerate(shared_memory_ends(scratch)["vhost"])]
    wait_until(lambda: all(is_active(urnic, end) for end in ends), "both links were up")
    start = Ether(dst=f"02:00:00:00:01:0{2 - sender}", src="02:00:00:00:00:08")
    blank, right = frames_without_and_with_checksums(start)
    receiver = ends[1 - sender]
    with capture(hosts[1 - sender], "side", scratch / "side.pcap"):
        ends[sender].run(PYTHON, "-c", SEND_WITH_CHECKSUMS, *(frame.hex() for frame in blank))
        wait_until(lambda: urnic.counters(receiver)["rx_packets"] >= 2, "the frames arrived")
    seen = [bytes(frame) for frame in read_frames(scratch / "side.pcap") if frame.src == start.src]
    assert seen == right
    assert urnic.counters(ends[sender])["tx_port_checksums"] == 2


def test_a_memif_peer_may_go_before_it_is_greeted(urnic, host, scratch):
    (scratch / "client").write_text(device(2, memif(scratch, "client")))
    with serving_port(urnic, host, scratch, memif(scratch, "server")) as (daemon, server):
        with frozen(daemon), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as peer:
            peer.connect(str(scratch / "memif"))
        with (new_host(beside=host) as other,
              urnic.serving(other.as_admin, scratch / "c.sock", "--config", scratch / "client")):
            wait_until(lambda: is_active(urnic, server), "the next peer was taken")


@pytest.mark.parametrize("text, advice", [
    ('[[device]]\ndpdk = "net_nonesuch0"', "check the driver's name"),
    ('[[device]]\ndpdk = "ffff:ff:1f.7"', "there is no such PCI device"),
    ('[[device]]\ndpdk = "net_af_xdp0,iface=wire"\nmtu = 9000', "lower `mtu` from 9000"),
    ('[[device]]\ntap = "wire"', "a name that is free"),
    ('[[device]]\ndpdk = "net_memif0,role=server,zero-copy=yes"', "to the client's end"),
    ('[[device]]\ndpdk = "net_memif0,zero-copy=yes,rsize=4"', "choose one from 5 to 14"),
    ('[dataplane]\nhuge_pages = "always"\n[[device]]\ndpdk = "net_memif0,zero-copy=yes"',
     'cannot share huge pages safely; set huge_pages = "auto"'),
    *((f'[[device]]\ndpdk = "net_memif0,zero-copy=yes"\n[[device]]\ndpdk = "{other}"',
       "urnic1 must share DPDK's memory too")
      for other in ("net_memif1,zero-copy=yes", "net_virtio_user0", "ffff:ff:1f.7")),
])
def test_a_port_that_cannot_open_names_the_fix(urnic, hosts, scratch, text, advice):
    (scratch / "nic.toml").write_text(text)
    attempt = run([*hosts[0].as_admin, urnic.daemon, "--config", scratch / "nic.toml",
                   "--socket", scratch / "nic.sock"], status=1)
    assert advice in attempt.stderr
    assert not (scratch / "nic.sock").exists()


def test_af_xdp_names_the_limit_on_locked_memory(urnic, hosts, scratch):
    (scratch / "nic.toml").write_text('[[device]]\ndpdk = "net_af_xdp0,iface=wire"')
    attempt = run([*hosts[0].as_admin, "prlimit", "--memlock=1048576", "setpriv",
                   "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock", urnic.daemon,
                   "--config", scratch / "nic.toml", "--socket", scratch / "nic.sock"], status=1)
    assert "`ulimit -l` is 1024" in attempt.stderr


@pytest.mark.parametrize("name", ["interface", "pci", "memif", "overlay", "switch"])
def test_the_example_configurations_pass_the_check(urnic, host, name):
    host.ip("link add eth0 type veth peer name eth1")
    assert "mac" in run([*host.as_admin, urnic.daemon, "--check", "--config",
                         EXAMPLES / f"{name}.toml"]).stdout


def test_the_memif_example_carries_traffic(urnic, host, configured):
    server = configured(host, "127.0.101.1", (EXAMPLES / "memif.toml").read_text())
    wait_until(lambda: is_active(urnic, server), "the link was up")
    run_pair(server, dataclasses.replace(server, device="urnic1"), "ib_write_bw -F -x 1 -n 100")
