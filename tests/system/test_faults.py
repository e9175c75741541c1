"""Packet faults, and captures of what they do."""

import collections
import json
import signal

import pytest

from harness import cm
from harness.capture import checked_roce_frames
from harness.nic import run_pair
from harness.process import Process, run, wait_until

Row = collections.namedtuple("Row", "time device outbound opcode psn comment")
ACK = 17


def rows_in(path):
    """The capture as tshark reads it."""
    fields = ["frame.time_epoch", "frame.interface_name", "frame.packet_flags_direction",
              "infiniband.bth.opcode", "infiniband.bth.psn", "frame.comment"]
    lines = run(["tshark", "-n", "-r", path, "-Y", "infiniband.bth", "-T", "fields",
                 *(word for field in fields for word in ("-e", field))]).stdout.splitlines()
    return [Row(float(time), device, int(way, 16) == 2, int(opcode), int(psn), comment)
            for time, device, way, opcode, psn, comment in (line.split("\t") for line in lines)]


def requests_of(device, rows):
    """What the device sent, with PSNs counted from the lowest."""
    sent = [row for row in rows if row.device == device and row.outbound and row.opcode != ACK]
    first = sent[0].psn
    return [row._replace(psn=(row.psn - first) % 2 ** 24) for row in sent]


def comments_in(path):
    """How often each device's frames carry each counter's name."""
    lines = run(["tshark", "-n", "-r", path, "-Y", "frame.comment", "-T", "fields",
                 "-e", "frame.interface_name", "-e", "frame.comment"]).stdout.splitlines()
    return collections.Counter((device, note.removeprefix("dropped: "))
                               for device, comment in (line.split("\t") for line in lines)
                               for note in comment.split(", "))


def start_capture(urnic, end, *options):
    process = Process([*end.launcher, urnic.cli, "capture", *options])
    process.wait_until(lambda: "capturing" in process.stderr, "the capture had started")
    return process


def stop(capture):
    capture.signal(signal.SIGINT)
    assert capture.wait() == 0, repr(capture)


@pytest.mark.parametrize("options, rule, counter", [
    ([], "egress chance=2% actions=drop", "drop_by_fault"),
    # The default seed loses the last ACK of these QPs, and its sender has exited by the retry.
    (["--lcores", "3"], "chance=2% seed=2 actions=drop", "drop_by_fault"),
    ([], "egress chance=2% actions=delay:2ms,jitter:1ms", "fault_delayed"),
    ([], "chance=2% actions=duplicate", "fault_duplicated"),
    ([], "egress chance=2% actions=reorder", "fault_reordered"),
    ([], "chance=2% actions=reorder:3", "fault_reordered"),
    ([], "egress chance=2% actions=corrupt", "drop_bad_icrc"),
    ([], "egress chance=2% actions=ecn", "np_cnp_sent"),
    ([], "egress chance=2% actions=rate:10mbit", "fault_delayed"),
])
def test_programs_survive_and_the_capture_agrees(urnic, host, scratch, options, rule, counter):
    # Only RC: the programs do not wait for a connection message that is lost as they exit.
    (scratch / "rules").write_text(f"bth.opcode=0/0xe0 {rule}\n")
    path = scratch / "run.pcapng"
    with urnic.private_devices(host, *options, "--flows", scratch / "rules",
                               "--capture", path) as ends:
        run_pair(*ends, "ibv_rc_pingpong -c -g 1 -n 300")
        cm.rping(*ends)
        settled = []
        wait_until(lambda: settled.append(urnic.ask(ends[0], "stats"))
                   or settled[-3:] == 3 * settled[-1:], "the traffic had ended")
    counters = {device["name"]: device["counters"] for device in settled[-1]}
    assert all(values[counter] > 5 for values in counters.values())
    noted = ("drop_", "fault_", "out_of_", "duplicate_request")
    assert comments_in(path) == {(device, name): count for device, values in counters.items()
                                 for name, count in values.items()
                                 if count and name.startswith(noted)}


def test_a_seed_loses_the_same_packets(urnic, host, scratch):
    def first_losses(seed):
        path = scratch / "run.pcapng"
        with urnic.private_devices(host, "--loss", "2%", "--seed", seed, "--capture", path) as ends:
            run_pair(*ends, "ib_write_bw -F -x 1 -s 16384 -n 200")
        fates = {}
        for row in requests_of("urnic1", rows_in(path)):
            fates.setdefault(row.psn, row.comment)
        assert len(fates) == 800
        return {psn for psn, comment in fates.items() if comment == "dropped: drop_by_fault"}

    losses = first_losses(7)
    assert 5 < len(losses) < 40
    assert first_losses(7) == losses != first_losses(8)


@pytest.mark.parametrize("device, way", [("urnic1", "egress"), ("urnic0", "")])
def test_a_rule_names_a_packet_and_its_rounds(urnic, devices, scratch, device, way):
    devices[0].run(urnic.cli, "flow", "add", device, f"{way} qp.psn=2 qp.round=1-2 actions=drop")
    with start_capture(urnic, devices[0], "-w", scratch / "c.pcapng") as capture:
        run_pair(*devices, "ib_write_bw -F -x 1 -s 4096 -n 8")
        stop(capture)
    rows = rows_in(scratch / "c.pcapng")
    first = next(row.psn for row in rows if row.opcode != ACK)
    assert [(row.psn - first) % 2 ** 24 for row in rows if "by_fault" in row.comment] == [2, 2]
    assert [row.psn for row in requests_of("urnic1", rows)].count(2) >= 3
    assert urnic.ask(devices[0], "flow", "list", device)[0]["packets"] == 2


def test_reordering_and_rates_show_on_the_wire(urnic, devices, scratch):
    for rule in ("egress qp.psn=1 qp.round=1 actions=reorder:2",
                 "egress qp.psn=10-19 actions=rate:40mbit"):
        devices[0].run(urnic.cli, "flow", "add", "urnic1", rule)
    with start_capture(urnic, devices[0], "urnic1", "-w", scratch / "c.pcapng") as capture:
        run_pair(*devices, "ib_write_bw -F -x 1 -s 16384 -n 5")
        stop(capture)
    sent = requests_of("urnic1", rows_in(scratch / "c.pcapng"))
    assert [row.psn for row in sent[:4]] == [0, 2, 3, 1]
    # Ten frames of over 4,096 bytes cannot cross such a link in less time.
    assert next(row.time for row in sent if row.psn == 19) - sent[0].time > 0.008


def test_a_capture_is_sound(urnic, host, scratch):
    with urnic.private_devices(host, "--capture", scratch / "run.pcapng") as ends:
        run_pair(*ends, "ibv_rc_pingpong -g 2 -n 10 -s 1001")
        run_pair(*ends, "ib_read_bw -F -x 1 -n 10 -s 9001")
        cm.rping(*ends)
        received = sum(urnic.counters(end)["rx_roce_packets"] for end in ends)
    assert len(checked_roce_frames(scratch / "run.pcapng")) >= received > 100


def test_a_capture_is_filtered_cut_and_counted_on_standard_output(urnic, devices, scratch):
    with start_capture(urnic, devices[0], "urnic0", "-f", "egress bth.opcode=17", "-c", "3",
                       "-s", "58") as capture:
        run_pair(*devices, "ibv_rc_pingpong -g 1 -n 10")
        assert capture.wait() == 0 and "3 frames captured" in capture.stderr
    (scratch / "c.pcapng").write_bytes(capture.stdout_bytes)
    shown = run(["tshark", "-r", scratch / "c.pcapng", "-T", "fields", "-e", "frame.len",
                 "-e", "frame.cap_len", "-e", "ip.src"]).stdout
    assert shown == 3 * f"62\t58\t{devices[0].address}\n"


def test_a_stopped_reader_stalls_nothing_and_its_losses_are_counted(urnic, devices):
    with start_capture(urnic, devices[0], "--json", "-w", "/dev/null") as capture:
        capture.signal(signal.SIGSTOP)
        run_pair(*devices, "ib_write_bw -F -x 1 -n 2000")
        capture.signal(signal.SIGCONT)
        stop(capture)
    totals = json.loads(capture.stdout)
    counters = [urnic.counters(end) for end in devices]
    assert totals["missed"] == sum(values["capture_missed"] for values in counters) > 0
    assert totals["frames"] + totals["missed"] >= sum(values["tx_packets"] for values in counters)


@pytest.mark.parametrize("words, complaint", [
    (["capture", "-w", "c", "-f", "bth.dqp=x"], "bth.dqp: expected"),
    (["capture", "-w", "c", "nic9"], "there is no device 'nic9'"),
    (["capture", "-w", "/nonexistent/c"], "cannot write the capture /nonexistent/c"),
    (["run", "--loss", "0.01", "--", "true"], "--loss: expected 0% to 100%"),
    (["run", "--capture", "/dev/full", "--", "true"], "No space left"),
])
def test_bad_options_are_explained_and_lose_nothing(urnic, devices, scratch, words, complaint):
    (scratch / "c").write_text("precious")
    (scratch / "c").chmod(0o666)
    attempt = devices[0].run(urnic.cli, *words, status=None, cwd=scratch)
    assert attempt.status != 0 and complaint in attempt.stderr
    assert (scratch / "c").read_text() == "precious"
