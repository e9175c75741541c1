"""What rdma_cm does with a host's users, interfaces and VLANs, and with a program's threads."""

import signal

import pytest
from scapy.contrib.roce import BTH
from scapy.layers.l2 import Dot1Q

from harness import cm
from harness.applications import compile_program
from harness.capture import capture, checked_roce_frames
from harness.nic import Endpoint
from harness.process import PYTHON, Process, run, wait_until
from harness.stacks import conda_open_mpi

ON_WIRE = '[[device]]\ninterface = "wire"\n'

# Binds an id to an IPv6 address and port, or resolves them. Prints its device, or else the errno.
BIND_OR_RESOLVE = """
import ctypes, errno, socket, struct, sys
RDMA_PS_TCP = 0x106
step, address, port, scope = sys.argv[1:]
library, cm_id = ctypes.CDLL("librdmacm.so.1", use_errno=True), ctypes.c_void_p()
target = struct.pack("=HHI16sI", socket.AF_INET6, socket.htons(int(port)), 0,
                     socket.inet_pton(socket.AF_INET6, address),
                     socket.if_nametoindex(scope) if scope else 0)
assert library.rdma_create_id(None, ctypes.byref(cm_id), None, RDMA_PS_TCP) == 0
if (library.rdma_bind_addr(cm_id, target) if step == "bind" else
        library.rdma_resolve_addr(cm_id, None, target, 3000)):
    print(errno.errorcode[ctypes.get_errno()])
elif context := ctypes.c_void_p.from_address(cm_id.value).value:
    name_of = library.ibv_get_device_name
    name_of.restype = ctypes.c_char_p
    print(name_of(ctypes.c_void_p.from_address(context)).decode())
else:
    print("no device")
"""

# Binds an id to each wildcard address, all with one port. Prints the port of each, or its errno.
BIND_WILDCARDS = """
import ctypes, errno, socket, struct, sys
RDMA_PS_TCP = 0x106
port, *families = sys.argv[1:]
library = ctypes.CDLL("librdmacm.so.1", use_errno=True)
for family in families:
    cm_id = ctypes.c_void_p()
    assert library.rdma_create_id(None, ctypes.byref(cm_id), None, RDMA_PS_TCP) == 0
    address = struct.pack("=HH24x", getattr(socket, family), socket.htons(int(port)))
    if library.rdma_bind_addr(cm_id, address):
        print(errno.errorcode[ctypes.get_errno()])
    else:
        print(socket.ntohs(library.rdma_get_src_port(cm_id) & 0xffff))
"""


def bind_wildcards(device, port, *families):
    return device.run(PYTHON, "-Sc", BIND_WILDCARDS, port, *families).stdout.split()


def outcome(launcher, step, address, port=0, scope=""):
    command = [*launcher, PYTHON, "-Sc", BIND_OR_RESOLVE, step, address, port, scope]
    return run(command).stdout.strip()


def test_threads_that_arrive_while_librdmacm_starts(urnic, host, scratch):
    program = compile_program("start_cm_threads", scratch, "-rdynamic", "-lrdmacm", "-pthread")
    report = run([*host.as_user(), urnic.cli, "run", "--", program])
    assert (report.stdout, report.stderr) == ("urnic1 asked urnic0\n", "")


def test_the_calls_of_a_current_librdmacm(urnic, host, scratch):
    prefix = conda_open_mpi()
    program = compile_program("write_cm_event", scratch, f"-I{prefix}/include", f"-L{prefix}/lib",
                              f"-Wl,-rpath,{prefix}/lib", "-lrdmacm")
    report = run([*host.as_user(), urnic.cli, "run", "--", program])
    assert (report.stdout, report.stderr) == ("event 7 102030405060708\nresolved on urnic1\n", "")


def test_a_low_port_needs_the_capability(urnic, host, devices):
    environment = devices[0].launcher[len(host.as_user()):]
    ordinary = [*host.as_user(), *environment]
    assert outcome(ordinary, "bind", "::", 1024) == "no device"
    assert outcome(ordinary, "bind", "::", 1023) == "EACCES"
    assert "port 1023 needs CAP_NET_BIND_SERVICE" in devices[0].run(urnic.cli, "events").stdout
    assert outcome([*host.as_user("net_bind_service"), *environment], "bind", "::", 1023) == (
        "no device")
    own_namespace = [*host.as_user(), "unshare", "--map-user=1", "--keep-caps", *environment]
    assert outcome(own_namespace, "bind", "::", 1023) == "EACCES"


def test_ephemeral_ports_come_from_the_hosts_range(urnic, host, devices):
    run([*host.as_admin, "sysctl", "-qw", "net.ipv4.ip_local_port_range=65533 65535"])
    *ports, last = bind_wildcards(devices[0], 0, *["AF_INET"] * 4)
    assert (sorted(ports), last) == (["65533", "65534", "65535"], "EADDRNOTAVAIL")
    assert "ip_local_port_range allows 65533 to 65535" in devices[0].run(urnic.cli, "events").stdout


@pytest.mark.parametrize("ipv6_only, second", [(0, "EADDRNOTAVAIL"), (1, "7471")])
def test_bindv6only_leaves_the_port_free_for_ipv4(host, devices, ipv6_only, second):
    run([*host.as_admin, "sysctl", "-qw", f"net.ipv6.bindv6only={ipv6_only}"])
    assert bind_wildcards(devices[0], 7471, "AF_INET6", "AF_INET") == ["7471", second]


def test_the_scope_of_a_link_local_address_picks_the_device(hosts, configured):
    """Each end has the same link-local address on two cables."""
    hosts[0].ip(f"link add spare type veth peer name spare netns {hosts[1].pid}")
    for number, host in enumerate(hosts, 1):
        host.ip(f"link set spare address 02:00:00:00:01:{number:02x} addrgenmode none")
        host.ip("link set spare up")
        host.ip(f"address add fe80::ff:fe00:{number}/64 dev spare nodad")
    left = configured(hosts[0], "192.0.2.1", ON_WIRE + '[[device]]\ninterface = "spare"\n').launcher
    own, peer = "fe80::ff:fe00:1", "fe80::ff:fe00:2"
    for scope, device in ("wire", "urnic0"), ("spare", "urnic1"):
        assert outcome(left, "bind", own, scope=scope) == device
        assert outcome(left, "resolve", peer, scope=scope) == device
    assert outcome(left, "bind", own) == "EINVAL"
    assert outcome(left, "bind", own, scope="lo") == "ENODEV"
    assert outcome(left, "resolve", peer, scope="lo") == "ENETUNREACH"


@pytest.mark.parametrize("keys, priority", [("", 6), ("priority = 3\n", 3)], ids=["tos", "fixed"])
def test_the_type_of_service_sets_the_vlan_priority(hosts, configured, scratch, keys, priority):
    server, client = (
        configured(host, f"192.0.2.{number}",
                   f'{ON_WIRE}vlan = 100\naddresses = ["192.0.2.{number}/24"]\n{keys}')
        for number, host in enumerate(hosts, 101))
    low_delay = 0x10
    with capture(hosts[1], "wire", scratch / "wire.pcap"):
        cm.connect_pair(server, "ucmatose", client, f"ucmatose -s {server.address} -t {low_delay}")
    data = [frame for frame in checked_roce_frames(scratch / "wire.pcap") if frame[BTH].dqpn != 1]
    assert len({frame.src for frame in data}) == 2
    assert {frame[Dot1Q].prio for frame in data} == {priority}


def test_a_connection_takes_the_interfaces_present_mtu(urnic, hosts, configured, scratch):
    ends = [configured(host, f"192.0.2.{number}", ON_WIRE) for number, host in enumerate(hosts, 1)]
    for ethernet_mtu, path_mtu in (1000, 512), (1500, 1024):
        for host, end in zip(hosts, ends):
            host.ip(f"link set wire mtu {ethernet_mtu}")
            wait_until(lambda: urnic.ask(end, "device")[0]["active_mtu"] == path_mtu, "it changed")
        with capture(hosts[1], "wire", scratch / "wire.pcap"):
            cm.rping(*ends, size=4096)
        frames = checked_roce_frames(scratch / "wire.pcap")
        assert path_mtu <= max(len(frame[BTH].payload) for frame in frames) < path_mtu + 32


@pytest.mark.parametrize("failure", ["fatal", "killed"])
def test_a_waiting_server_is_told_that_its_device_was_removed(urnic, host, scratch, failure):
    socket, config = scratch / "nic.sock", scratch / "nic.toml"
    config.write_text('[[device]]\naddresses = ["192.0.2.1/24"]\n')
    options = ["--socket", socket, "--ready-fd=1", "--config", config]
    with Process([*host.as_user(), urnic.daemon, *options]) as daemon:
        daemon.first_line()
        launcher = [*host.as_user(), urnic.cli, "exec", "--socket", socket, "--"]
        device = Endpoint(launcher, "urnic0", "192.0.2.1", host.is_listening)
        with cm.listening(device, "rping -s -a 192.0.2.1") as server:
            if failure == "fatal":
                device.run(urnic.cli, "fault", "fatal", "urnic0")
            else:
                daemon.signal(signal.SIGKILL)
            server.wait()
    assert "cma detected device removal" in server.stderr, repr(server)
