"""Stock programs on a modelled fabric, against the results that theory gives. Every figure is in
fabric time, so none depends on the machine's speed."""

import json
import random
import re

import pytest

from harness.applications import check_allreduce, compile_program
from harness.process import PYTHON

MTU = 4096
# Ethernet, IPv4, UDP, the BTH and the ICRC; and the preamble, the frame check and the gap.
OVERHEAD = 14 + 20 + 8 + 12 + 4 + 24
RETH = 16
PFC = "pfc = true"
PFC_AND_ECN = "pfc = true\necn = true"

FUNCTIONS = r"""
# pair FROM TO PORT COMMAND...: a perftest whose client's id is added to $clients.
clients=
pair() {
    urnic on "host$2" -- "${@:4}" -F -x 1 -p "$3" >/dev/null &
    await_port "host$2" "$3"
    urnic on "host$1" -- "${@:4}" -F -x 1 -p "$3" "host$2" &
    clients+=" $!"
}
await_clients() { for client in $clients; do wait "$client"; done; }
# first_number NAME ARGUMENT...: the first member of that name in what urnic prints.
first_number() { urnic --json "${@:2}" | grep -o "\"$1\": *[0-9]*" | sed -n '1s/.*: *//p'; }
exceeds() { (( $(first_number "${@:2}") > $1 )); }
await_sending() { eventually exceeds 100 tx_qp_packets stats "host$1"; }
pass_milliseconds() {
    eventually exceeds $(( $(first_number fabric_ns fabric) + $1 * 1000000 )) fabric_ns fabric
}
"""


def switch(name, hosts=(), uplinks=(), keys=""):
    return (f'[[switch]]\nname = "{name}"\nhosts = {json.dumps([f"host{i}" for i in hosts])}\n'
            f"uplinks = {json.dumps(list(uplinks))}\n{keys}\n")


def fabric_of(*switches, gbps=100, delay="1us"):
    return f'[link]\nrate = "{gbps}gbit"\ndelay = "{delay}"\n' + "".join(switches)


def two_switches(near, far, keys):
    return fabric_of(switch("near", range(near), keys=keys),
                     switch("far", range(near, near + far), ["near"], keys))


def leaf_spine(**link):
    spines = ["spine0", "spine1"]
    return fabric_of(switch("leaf0", [0, 2], spines, PFC), switch("leaf1", [1, 3], spines, PFC),
                     *(switch(name, keys=PFC) for name in spines), **link)


def start_pairs(pairs, command):
    return "".join(f"pair {source} {destination} {18515 + i} {command}\n"
                   for i, (source, destination) in enumerate(pairs))


def report_of(cluster, fabric, script):
    path = cluster.folder / "report.json"
    process = cluster.run(FUNCTIONS + script, "--fabric", cluster.write_fabric(fabric),
                          "--report", path)
    return process, json.loads(path.read_text())


def total(rows, *counters):
    return sum(row["counters"][counter] for row in rows for counter in counters)


def start_streams(pairs):
    # Each client posts enough to keep its link full for a long while without it.
    return (start_pairs(pairs, "ib_write_bw -s 1048576 -t 1024 --run_infinitely")
            + "".join(f"await_sending {source}\n" for source, _ in pairs))


def lossless_shares(cluster, fabric, pairs, settling_ms, measured_ms, gbps=100):
    """Each pair's share of a link, once the fabric has settled."""
    report_of(cluster, fabric, start_streams(pairs) + f"""
        pass_milliseconds {settling_ms}
        urnic report 0.json
        pass_milliseconds {measured_ms}
        urnic report 1.json""")
    reports = [json.loads((cluster.folder / f"{i}.json").read_text()) for i in range(2)]
    assert total(reports[1]["ports"], "drop_buffer_full") == 0
    assert total(reports[1]["nics"], "resent_packets", "duplicate_request") == 0
    before, after = ({flow["source"]: flow["bytes"] for flow in one["flows"]} for one in reports)
    nanoseconds = reports[1]["time"]["fabric_ns"] - reports[0]["time"]["fabric_ns"]
    full = nanoseconds * gbps / 8 * MTU / (MTU + OVERHEAD)
    return [(after[f"host{source}"] - before[f"host{source}"]) / full for source, _ in pairs]


@pytest.mark.parametrize("senders, gbps", [(3, 100), (6, 400)])
def test_with_pfc_each_sender_gets_an_equal_share(cluster, senders, gbps):
    fabric = fabric_of(switch("s", range(senders + 1), keys=PFC), gbps=gbps)
    shares = lossless_shares(cluster, fabric, [(i + 1, 0) for i in range(senders)], 1, 4, gbps)
    assert shares == pytest.approx([1 / senders] * senders, rel=0.1)


def test_without_pfc_or_ecn_an_incast_loses_packets_and_still_delivers_every_byte(cluster):
    # perftest does not check its data, but it can keep its buffer in a file.
    size = 4 << 20
    sent, received = cluster.folder / "host3", cluster.folder / "host0"
    for file in (sent, received):
        file.write_bytes(random.Random(file.name).randbytes(2 * size))
        file.chmod(0o666)
    perftest = f"""bash -c 'exec ib_write_bw -s {size} -n 5 --mmap="$HOSTNAME" "$@"' -"""
    _, report = report_of(cluster, fabric_of(switch("s", range(4))),
                          start_streams([(1, 0), (2, 0)])
                          + f"clients=\npair 3 0 18600 {perftest}\nawait_clients")
    [flow] = [flow for flow in report["flows"] if flow["source"] == "host3"]
    assert flow["dropped"] > 0 and flow["packets"] + flow["dropped"] > 5 * size // MTU
    assert total(report["ports"], "tx_pause_frames", "ecn_marked") == 0
    assert total(report["nics"], "resent_packets") > 0
    assert total(report["nics"], "req_transport_retries_exceeded") == 0
    assert sent.read_bytes()[:size] in received.read_bytes()


@pytest.mark.parametrize("keys, settling_ms, measured_ms, expected", [
    (PFC, 1, 10, [1 / 2, 1 / 6, 1 / 6, 1 / 6]),
    (PFC_AND_ECN, 20, 150, [1 / 4] * 4),
], ids=["pfc", "dcqcn"])
def test_one_near_sender_and_three_behind_an_uplink(cluster, keys, settling_ms, measured_ms,
                                                    expected):
    shares = lossless_shares(cluster, two_switches(2, 3, keys), [(i, 0) for i in range(1, 5)],
                             settling_ms, measured_ms)
    assert shares == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize("keys, settling_ms, measured_ms, expected", [
    (PFC, 1, 10, 1 / 4),
    (PFC_AND_ECN, 20, 40, 3 / 4),
], ids=["pfc", "dcqcn"])
def test_a_flow_that_shares_only_an_uplink_with_an_incast(cluster, keys, settling_ms, measured_ms,
                                                          expected):
    # The incast needs a quarter of the uplink. Pauses hold the victim to the same.
    pairs = [(6, 1), (2, 0), (3, 0), (4, 0), (5, 0)]
    shares = lossless_shares(cluster, two_switches(5, 2, keys), pairs, settling_ms, measured_ms)
    assert shares[0] == pytest.approx(expected, rel=0.2)


def test_a_message_on_an_idle_path_takes_its_delays_and_serialisation_times(cluster):
    script = start_pairs([(0, 1)], f"ib_write_lat -s {MTU} -n 50") + "await_clients"
    _, report = report_of(cluster, leaf_spine(gbps=25, delay="3us"), script)
    expected = 4 * (3000 + (MTU + OVERHEAD + RETH) * 8 / 25)
    assert len(report["flows"]) == 2
    for flow in report["flows"]:
        assert flow["packets"] == 50
        assert flow["latency_ns"]["mean"] == pytest.approx(expected, rel=0.02)


# The spines are slow at first, so that one can be caught with frames in its queues.
FAIL_A_SPINE = """
    for spine in spine0 spine1; do urnic fault switch $spine --rate 10mbit; done
    {start}
    has_a_queue() {{
        failed=$(urnic --json fabric | {python} -c '
import json, sys
ports = [port for port in json.load(sys.stdin)["ports"] if ":spine" in port["name"]]
print(*[port["name"].split(":")[1] for port in ports if port["queue_bytes"] > 100000][:1])')
        [ -n "$failed" ]
    }}
    eventually has_a_queue
    urnic fault switch "$failed" down
    urnic fault switch "$(echo "$failed" | tr 01 10)" clear
    await_clients"""


def check_that_flows_moved(report):
    assert total(report["ports"], "drop_link_down") > 0
    assert any(flow["dropped"] and len(flow["paths"]) > 1 for flow in report["flows"])


def test_an_all_reduce_ends_with_the_right_result_though_a_spine_fails(cluster, workspace):
    program = compile_program("allreduce", workspace, compiler="mpicc")
    start = f"mpirun -n 4 {program} 20 & clients=$!"
    process, report = report_of(cluster, leaf_spine(),
                                FAIL_A_SPINE.format(start=start, python=PYTHON))
    check_allreduce(process, 4, 20)
    check_that_flows_moved(report)


def test_perftest_ends_well_though_a_spine_fails(cluster):
    start = start_pairs([(0, 1)], "ib_write_bw -n 1000")
    _, report = report_of(cluster, leaf_spine(), FAIL_A_SPINE.format(start=start, python=PYTHON))
    check_that_flows_moved(report)


@pytest.mark.parametrize("script", [
    start_pairs([(1, 0)], "ib_send_bw -c UD -s 1024 -n 2000 -r 4096 --report_gbits")
    + "await_clients",
    "urnic on host1 -- raw_ethernet_bw --client -F -s 1024 -n 2000 --report_gbits "
    "-B 02:00:00:00:00:01 -E 02:00:00:00:00:02",
], ids=["ud", "raw"])
def test_traffic_with_no_acks_keeps_to_the_links_rate(cluster, script):
    process, report = report_of(cluster, fabric_of(switch("s", range(2)), gbps=0.1), script)
    [port] = [port for port in report["ports"] if port["name"] == "host1:s"]
    assert port["counters"]["tx_packets"] >= 1990 and port["peak_queue_bytes"] < 8 * 1024
    # Fabric time never runs ahead of the wall clock, so the program cannot see a higher rate.
    assert float(re.search(r"#bytes.*\n\s*1024\s+2000\s+\S+\s+(\S+)", process.stdout)[1]) <= 0.1


@pytest.mark.parametrize("faults, reason", [
    (["switch spine0 down", "link leaf1:spine1 down"],
     "the fabric has no path between them, with these down: spine0, leaf1:spine1"),
    (["link leaf1:host1 --loss 100%"],
     r"leaf1:host1 on their way has dropped \d+ frames by a fault"),
    (["link leaf1:host1 down"], "the port of host1 is down"),
], ids=["no-path", "loss", "port"])
def test_a_request_that_the_fabric_loses_is_explained(cluster, faults, reason):
    script = (start_streams([(0, 1)]) + "".join(f"urnic fault {fault}\n" for fault in faults)
              + "await_clients || true")
    process, _ = report_of(cluster, leaf_spine(gbps=1), script)
    assert re.search(f"host0: QP \\w+ retries exhausted: .*{reason}", process.stderr), repr(process)
