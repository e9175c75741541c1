"""Several lcores on ports that have a queue for each, and on ports that have fewer."""

import contextlib

import pytest

from harness.nic import PORTS, run_pair
from harness.process import PYTHON, Process, run, wait_until

LCORES = 4
ON_WIRE = '[[device]]\ninterface = "wire"\n'

SEND_MANY_FLOWS = """
import socket, sys
for port in range(30000, 30256):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
        sender.bind(("", port))
        sender.sendto(b"flow", (sys.argv[1], 9))
"""


def with_lcores(text):
    return f"[dataplane]\nlcores = {LCORES}\n{text}"


def run_pairs_at_once(server, client, count):
    """The programs overlap for a second, so each has an lcore to itself where there are enough."""
    words = "ib_write_bw -F -x 1 -q 16 -s 4096 -D 1".split()
    ports = [next(PORTS) for _ in range(count)]
    with contextlib.ExitStack() as stack:
        def start(end, port, *more):
            command = [*end.launcher, *words, "-p", port, "-d", end.device, *more]
            return stack.enter_context(Process(command))

        programs = [start(server, port) for port in ports]
        wait_until(lambda: all(server.is_listening(port) for port in ports), "they listened")
        programs += [start(client, port, server.address) for port in ports]
        for program in programs:
            assert program.wait() == 0, repr(program)


def by_lcore(urnic, end, name):
    [stats] = urnic.ask(end, "stats", end.device)
    counts = [lcore[name] for lcore in stats["lcores"]]
    assert len(counts) == LCORES
    return counts


def test_each_lcore_receives_steers_and_sends_its_own_share(urnic, hosts, configured):
    text = with_lcores(ON_WIRE + 'flows = ["udp.dport=9 actions=drop"]\n')
    ends = [configured(hosts[index], f"192.0.2.{index + 1}", text) for index in (0, 1)]
    run_pairs_at_once(*ends, LCORES)
    run([*hosts[1].as_admin, PYTHON, "-c", SEND_MANY_FLOWS, ends[0].address])
    wait_until(lambda: sum(by_lcore(urnic, ends[0], "drop_by_rule")) == 256, "all were steered")

    assert all(by_lcore(urnic, ends[0], "drop_by_rule"))
    assert urnic.ask(ends[0], "flow", "list", "urnic0")[0]["packets"] == 256
    for end in ends:
        for name in ("rx_packets", "rx_handed_over_packets", "rx_qp_packets", "tx_qp_packets"):
            assert all(by_lcore(urnic, end, name)), name
        # What an lcore builds leaves through its own queue, and does not pass through another.
        for built, sent in zip(by_lcore(urnic, end, "tx_qp_packets"),
                               by_lcore(urnic, end, "tx_packets")):
            assert 0 < sent < built + 100
        # The kernel's own frames, such as perftest's TCP, are not heard on their way out.
        assert urnic.counters(end)["drop_other_mac"] == 0


def test_the_switch_gives_each_packet_straight_to_its_qps_lcore(urnic, host):
    with urnic.private_devices(host, "--lcores", str(LCORES)) as ends:
        run_pairs_at_once(*ends, 2)
        received = [by_lcore(urnic, end, "rx_qp_packets") for end in ends]
        assert sum(1 for counts in zip(*received) if any(counts)) > 1
        assert [urnic.counters(end)["rx_handed_over_packets"] for end in ends] == [0, 0]


def test_a_tap_port_has_a_queue_for_each_lcore(urnic, host, configured):
    ours = configured(host, "192.0.2.1", with_lcores(
        '[[device]]\naddresses = ["192.0.2.2/24"]\ndpdk = "net_tap0,iface=wire"\n'
        'flows = ["udp.dport=9 actions=drop"]\n'))
    host.bring_up("wire", 1)
    run([*host.as_admin, "ping", "-c", "1", "192.0.2.2"])
    run([*host.as_admin, PYTHON, "-c", SEND_MANY_FLOWS, "192.0.2.2"])
    wait_until(lambda: sum(by_lcore(urnic, ours, "drop_by_rule")) == 256, "all were steered")
    assert all(by_lcore(urnic, ours, "drop_by_rule"))


def test_lcores_take_turns_at_a_port_with_one_queue(urnic, hosts, configured):
    ours = configured(hosts[0], "192.0.2.1", with_lcores(
        '[[device]]\naddresses = ["192.0.2.101/24"]\ndpdk = "net_af_packet0,iface=wire"\n'))
    theirs = configured(hosts[1], "192.0.2.2", ON_WIRE)
    run_pairs_at_once(ours, theirs, LCORES)
    assert sum(1 for count in by_lcore(urnic, ours, "rx_packets") if count) == 1
    assert sum(1 for count in by_lcore(urnic, ours, "tx_qp_packets") if count) > 1


@pytest.mark.parametrize("command", ["ibv_rc_pingpong -c -n 50 -g 1",
                                     "ib_read_bw -F -x 1 -q 8 -n 20"])
def test_an_overlay_is_shared_by_all_lcores(hosts, configured, command):
    ends = []
    for number, host in enumerate(hosts, 1):
        ends.append(configured(host, f"192.0.2.{number}", with_lcores(
            f'{ON_WIRE}[[device]]\nname = "red"\naddresses = ["10.9.0.{number}/24"]\n'
            f'vxlan = {{ underlay = "urnic0", vni = 42, remotes = ["192.0.2.{3 - number}"] }}\n')))
        ends[-1].device = "red"
    run_pair(*ends, command)
