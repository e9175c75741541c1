"""Looking at running programs: listings, `urnic top`, Prometheus's format and DPDK's telemetry."""

import contextlib
import json
import re
import signal
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness import cm
from harness.nic import PORTS, run_pair
from harness.process import CHECKOUT, PYTHON, Process, run, wait_until
from harness.queues import receiving, send
from harness.terminal import terminal

SCENE = [PYTHON, "-c", (CHECKOUT / "tests/system/harness/inspected_program.py").read_text()]
# IPv4, UDP, the BTH and the ICRC.
HEADER_BYTES = 20 + 8 + 12 + 4
# What mlx5 has in hw_counters, but for DC transport and its firmware's own retransmission.
MLX5_COUNTERS = """
    rx_write_requests rx_read_requests rx_atomic_requests out_of_buffer out_of_sequence
    duplicate_request rnr_nak_retry_err packet_seq_err implied_nak_seq_err local_ack_timeout_err
    rp_cnp_ignored rp_cnp_handled np_ecn_marked_roce_packets np_cnp_sent resp_local_length_error
    resp_cqe_error req_cqe_error req_remote_invalid_request req_remote_access_errors
    resp_remote_access_errors resp_cqe_flush_error req_cqe_flush_error rx_icrc_encapsulated
    req_transport_retries_exceeded req_rnr_retries_exceeded""".split()


@contextlib.contextmanager
def scene(endpoint, *words):
    with Process([*endpoint.launcher, *SCENE, *words]) as process:
        yield process, json.loads(process.first_line())
        assert process.wait() == 0, repr(process)


@pytest.fixture
def story(devices):
    with scene(devices[0], "story") as (process, facts):
        yield SimpleNamespace(pid=process.pid, **facts)


@pytest.fixture
def ask(urnic, devices):
    return lambda *words: urnic.ask(devices[0], *words)


@pytest.fixture
def traffic(devices, ask):
    """ib_write_bw from urnic1 to urnic0, until the test ends."""
    port = next(PORTS)
    command = f"ib_write_bw -x 1 -s 4096 -t 4 --run_infinitely -p {port}"
    with cm.start(devices[0], f"{command} -d urnic0") as server:
        server.wait_until(lambda: devices[0].is_listening(port), "it listened")
        with cm.start(devices[1], f"{command} -d urnic1 {devices[0].address}") as client:
            client.wait_until(
                lambda: any(qp["tx_packets"] for qp in ask("qp", "urnic1")
                            if qp["pid"] == client.pid), "it sent")
            yield client


def assert_has(row, **expected):
    assert {key: row[key] for key in expected} == expected


def table(text):
    headings, *rows = (re.split(r"  +", line) for line in text.splitlines())
    return [dict(zip(headings, row, strict=True)) for row in rows]


# Listings


def test_a_qp_shows_what_its_program_did(ask, devices, story):
    [sender] = ask("qp", "urnic0", "--qp", story.sender)
    assert_has(sender, device="urnic0", pid=story.pid, program="scene\033[2J", type="RC",
               state="RTS", peer=devices[1].address, peer_qp=story.receiver, mtu=1024, send_psn=1,
               unacknowledged_psn=1, receive_psn=0x200, sends=0, send_depth=8, last_error=None)
    # A loaded machine can provoke a loss probe.
    assert sender["tx_packets"] == 3 + sender["retransmissions"]
    assert sender["tx_bytes"] == sender["tx_packets"] * (1000 + HEADER_BYTES)
    assert sender["rx_bytes"] == sender["rx_packets"] * (4 + HEADER_BYTES) > 0

    [receiver] = ask("qp", "urnic1", "--qp", story.receiver)
    assert_has(receiver, receive_psn=1, receives=2, receive_depth=16, srq=False, retransmissions=0,
               rx_packets=sender["tx_packets"], rx_bytes=sender["tx_bytes"])

    qps = {qp["qp"]: qp for qp in ask("qp", "urnic0")}
    assert list(qps) == [story.sender, story.waiting, story.failed, story.fresh]
    assert_has(qps[story.waiting], sends=2, unacknowledged_psn=0x300, send_psn=0x302, rx_packets=0)
    assert_has(qps[story.fresh], state="RESET", peer=None, send_psn=None, tx_packets=0)
    failed = qps[story.failed]
    assert_has(failed, state="ERR", vendor_err=story.vendor_err, sends=0)
    assert "retr" in failed["last_error"]
    assert failed["tx_packets"] - 1 == failed["retransmissions"] >= 2
    assert_has(ask("stats", "urnic0")[0]["counters"], req_transport_retries_exceeded=1,
               req_cqe_error=1, resp_cqe_error=0)


def test_cqs_regions_and_windows_show_too(ask, story):
    [cq] = ask("cq", "urnic1")
    assert_has(cq, pid=story.pid, completions=3, channel=False, armed=None, overrun=False,
               cq=ask("qp", "urnic1")[0]["receive_cq"])
    busy, spare = ask("cq", "urnic0")
    assert busy["completions"] == 0 and busy["depth"] >= 64 > spare["depth"]
    assert ask("cq", "urnic0", "--qp", story.fresh) == [spare]

    region, window = ask("mr", "urnic0")
    assert_has(region, kind="region", key=story.key, address=story.buffer, iova=story.buffer,
               length=4096, access=["local_write", "remote_read"])
    assert_has(window, kind="window_2", key=story.window, length=0, region=None)
    memory = region["memory"]
    assert memory["shared_bytes"] + memory["copied_bytes"] == 4096 and memory["lost_bytes"] == 0
    assert sum(memory["copied_because"].values()) == memory["copied_bytes"]
    assert ask("stats", "urnic0")[0]["memory"] == memory
    assert ask("mr", "urnic0", "--qp", story.sender) == [region]
    assert ask("mr", "--qp", "0xabcde") == []


def test_the_text_says_the_same_and_cannot_drive_the_terminal(urnic, devices, story):
    def text(*words):
        output = devices[0].run(urnic.cli, *words).stdout
        assert "\033" not in output
        return output

    [row] = table(text("qp", "urnic0", "--qp", hex(story.waiting)))
    assert_has(row, QP=hex(story.waiting), PID=str(story.pid), PROGRAM="scene?[2J", STATE="RTS",
               PEER_QP="0xabcde", SEND_PSN="0x302", SENDS="2/8", RECVS="0/16", LAST_ERROR="-")
    assert len(table(text("qp"))) == 5
    assert table(text("cq", "urnic1"))[0]["COMPLETIONS"].startswith("3/")
    assert_has(table(text("mr"))[0], KEY=hex(story.key), ACCESS="local_write,remote_read")
    memory = urnic.ask(devices[0], "mr")[0]["memory"]
    reasons = memory["copied_because"].items()
    assert_has(table(text("mr"))[0], SHARED=str(memory["shared_bytes"]), LOST="0",
               COPIED=str(memory["copied_bytes"]),
               COPIED_BECAUSE=",".join(f"{name}={size}" for name, size in reasons) or "-")
    for name, size in [("shared_bytes", memory["shared_bytes"]), *reasons]:
        assert re.search(rf"^ +{name} +{size}\b", text("stats", "urnic0"), re.MULTILINE)
    assert re.search(r"^lost_bytes +0$", text("mr", "--detail"), re.MULTILINE)
    assert re.search(r"^unacknowledged_psn +0x300$", text("qp", "--detail"), re.MULTILINE)
    assert f"urnic0: {devices[1].address} mac " in text("neighbour")
    assert {entry["device"] for entry in urnic.ask(devices[0], "neighbour")} == {"urnic0", "urnic1"}


def test_raw_frames_count_whole(urnic, ask, devices):
    mac = ask("device")[1]["mac"]
    with receiving(devices[1], "raw") as receiver:
        devices[0].run(urnic.cli, "flow", "add", "urnic1",
                       f"eth.dst={mac} actions=qp:{receiver.qps[0]}")
        send(devices[0], bytes.fromhex(mac.replace(":", "")) + bytes(94))
        receiver.wait_for(1)
        [qp] = ask("qp", "urnic1")
        assert_has(qp, type="RAW_PACKET", rx_packets=1, rx_bytes=100, peer=None)


def test_connections_and_listeners_show_until_their_program_goes(ask, devices):
    with cm.start(devices[0], "rping -s -P -a 0.0.0.0 -p 7000") as server:
        server.wait_until(lambda: [c["state"] for c in ask("connection")] == ["listening"] * 2,
                          "it listened on both devices")
        [listener] = ask("connection", "urnic1")
        assert_has(listener, pid=server.pid, program="rping", address="0.0.0.0", port=7000,
                   peer=None, qp=None)
        command = f"rping -c -I {devices[1].address} -a {devices[0].address} -p 7000"
        with cm.start(devices[1], command) as client:
            def both_ends():
                ends = [c for c in ask("connection") if c["state"] == "established"]
                return ends if len(ends) == 2 else None

            passive, active = wait_until(both_ends, "they connected")
            [qp] = ask("qp", "urnic1")
            assert_has(active, pid=client.pid, type="RC", peer=devices[0].address, peer_port=7000,
                       qp=qp["qp"], peer_qp=qp["peer_qp"])
            assert_has(passive, pid=server.pid, peer=devices[1].address, peer_port=active["port"],
                       qp=active["peer_qp"], peer_qp=active["qp"])
            assert ask("connection", "urnic1", "--qp", qp["qp"]) == [active]
    wait_until(lambda: not any(ask(view) for view in ("connection", "qp", "cq", "mr")), "all went")


def test_a_long_listing_comes_in_pages_that_survive_a_change(ask, devices):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(devices[0].run("printenv", "URNIC_SOCKET").stdout.strip())
        stream = connection.makefile("rw")

        def page(**members):
            print(json.dumps({"command": "qp.list", **members}), file=stream, flush=True)
            return json.loads(stream.readline())

        with scene(devices[0], "crowd", 2500) as (_, first):
            with scene(devices[0], "crowd", 300) as (_, second):
                assert [qp["qp"] for qp in ask("qp")] == first + second
                assert [qp["qp"] for qp in ask("qp", "--qp", second[-1])] == second[-1:]
                start = page()["result"]
                assert len(start["items"]) < len(first)
            wait_until(lambda: ask("device")[0]["clients"] == 1, "the second program went")
            rest = page(after=start["next"])["result"]
            assert [qp["qp"] for qp in start["items"] + rest["items"]] == first
            assert rest["next"] is None
        for members in ({"after": "x"}, {"after": 1}, {"qp": "17"}, {"active": 1}):
            assert page(**members)["error"]["code"] == "EINVAL"


def test_the_command_line_names_what_is_wrong(urnic, devices):
    for arguments, status, message in [
        ("qp urnic7", 1, "urnic7"),
        ("top urnic7", 1, "urnic7"),
        ("stats --prometheus urnic7", 1, "urnic7"),
        ("stats --prometheus --json", 1, "choose one"),
        ("cq --qp one", 2, "--qp"),
        ("mr --qp 0x1000000", 2, "--qp"),
        ("top --interval 0", 2, "0.01 to 3600"),
        ("top --interval nan", 2, "0.01 to 3600"),
        ("top --count 0", 2, "--count"),
    ]:
        result = devices[0].run(urnic.cli, *arguments.split(), status=status)
        assert message in result.stderr and not result.stdout, repr(result)


# top


def test_top_puts_the_busiest_first(urnic, devices, story, traffic):
    command = [*devices[0].launcher, urnic.cli, "top", "--interval", "0.1"]
    with Process([*command, "--json", "--limit", "3", "urnic1"]) as top:
        def busy_snapshot():
            snapshots = map(json.loads, top.stdout.split("\n")[:-1])
            return next((s for s in snapshots if s["qps"][0]["tx_packets_per_s"] > 100), None)

        top.wait_until(busy_snapshot, "it saw traffic")
        snapshot = busy_snapshot()
    [device], (writer, idle) = snapshot["devices"], snapshot["qps"]
    assert_has(writer, pid=traffic.pid, program="ib_write_bw", peer=devices[0].address)
    assert_has(idle, qp=story.receiver, tx_bits_per_s=0, rx_bits_per_s=0)
    assert writer["tx_bits_per_s"] / writer["tx_packets_per_s"] == pytest.approx(
        8 * (4096 + 16 + HEADER_BYTES))
    assert device["device"] == "urnic1" and snapshot["active_qps"] == 2

    text = run([*command, "--count", "2", "--limit", "3"]).stdout
    assert text.count("Rates over") == 2 and "\033" not in text
    assert len(table(text.split("\n\n")[1])) == 3


def test_tops_rates_add_up_to_what_was_sent(urnic, ask, devices):
    command = [urnic.cli, "top", "urnic0", "--json", "--interval", "0.05"]
    with Process([*devices[0].launcher, *command]) as top:
        def total(key):
            snapshots = map(json.loads, top.stdout.split("\n")[:-1])
            return round(sum(s["devices"][0][key] * s["seconds"] for s in snapshots))

        top.first_line()
        send(devices[0], *[bytes.fromhex(ask("device")[1]["mac"].replace(":", "")) + bytes(94)] * 9)
        top.wait_until(lambda: total("tx_packets_per_s") >= 9, "it saw them all")
        assert (total("tx_packets_per_s"), total("tx_bits_per_s")) == (9, 9 * 100 * 8)


@pytest.mark.parametrize("ending", [b"q", b"\x03", signal.SIGTERM])
def test_top_follows_the_window_and_gives_the_terminal_back(urnic, devices, story, ending):
    with terminal(7, 40) as tty:
        before = tty.modes()
        with tty.start([*devices[0].launcher, urnic.cli, "top", "--interval", "3600"]) as top:
            top.wait_until(lambda: tty.lines()[6].startswith("urnic"), "it filled the screen")
            assert tty.lines()[0].startswith("Rates over") and tty.modes() != before
            assert tty.screen.cursor.hidden
            tty.resize(20, 120)
            top.wait_until(lambda: sum("scene?[2J" in line for line in tty.lines()) == 4,
                           "it used the new room")
            tty.type(ending) if isinstance(ending, bytes) else top.signal(ending)
            assert top.wait() == 0, repr(top)
        wait_until(lambda: tty.lines() and tty.output.endswith(b"\033[?1049l"), "it left")
        assert tty.modes() == before and not tty.screen.cursor.hidden


def test_top_lends_the_terminal_while_it_is_suspended(urnic, devices):
    with terminal(24, 80) as tty:
        before = tty.modes()
        with tty.start([*devices[0].launcher, urnic.cli, "top", "--interval", "3600"]) as top:
            top.wait_until(lambda: tty.lines()[0].startswith("Rates over"), "it drew")
            tty.type(b"\x1a")
            status = Path(f"/proc/{top.pid}/status")
            top.wait_until(lambda: "(stopped)" in status.read_text(), "it stopped")
            assert tty.modes() == before
            top.signal(signal.SIGCONT)
            top.wait_until(lambda: tty.modes() != before, "it took the terminal again")


def test_top_gives_the_terminal_back_when_the_daemon_goes(urnic, host):
    with terminal(24, 80) as tty, contextlib.ExitStack() as later:
        before = tty.modes()
        with urnic.private_devices(host) as devices:
            command = [*devices[0].launcher, urnic.cli, "top", "--interval", "0.05"]
            top = later.enter_context(tty.start(command))
            top.wait_until(lambda: tty.lines()[0].startswith("Rates over"), "it drew")
        wait_until(lambda: tty.lines() and top.status is not None, "it ended")
        assert top.status == 1 and "urnic: " in top.stderr and tty.modes() == before


# Counters


def test_prometheus_reads_every_counter(urnic, ask, devices):
    run_pair(*devices, "ib_write_bw -x 1 -n 7 -s 64")
    text = devices[0].run(urnic.cli, "stats", "--prometheus").stdout
    families = list(text_string_to_metric_families(text))
    samples = {(family.type, sample.name, sample.labels["device"]): sample.value
               for family in families for sample in family.samples}
    assert len({family.name for family in families}) == len(families)
    assert samples["counter", "urnic_rx_write_requests_total", "urnic0"] == 7
    assert samples["counter", "urnic_rx_write_requests_total", "urnic1"] == 0
    assert samples["gauge", "urnic_port_active", "urnic1"] == 1
    for name in ("shared_bytes", "copied_bytes", "lost_bytes"):
        assert ("gauge", f"urnic_{name}", "urnic0") in samples
    assert sum(samples["counter", f"urnic_dma_write_{way}_bytes_total", "urnic0"]
               for way in ("shared", "copied")) >= 7 * 64
    for name in [*ask("stats")[0]["counters"], *MLX5_COUNTERS]:
        assert ("counter", f"urnic_{name}_total", "urnic0") in samples


def test_the_manual_explains_every_counter(ask):
    manual = (CHECKOUT / "docs/reference/inspection.md").read_text()
    assert [name for name in ask("stats")[0]["counters"] if f"`{name}`" not in manual] == []


def test_dpdks_client_reads_the_counters_of_several_lcores(urnic, host, scratch):
    config, control, commands = scratch / "a.toml", scratch / "a.sock", scratch / "commands"
    config.write_text("""
        dataplane = { telemetry = "lab", lcores = 2 }
        device = [{ addresses = ["127.9.9.1/24"] }, { addresses = ["127.9.9.2/24"] }]""")
    commands.write_text("/urnic/list\n/urnic/stats,urnic0\n/urnic/stats,urnic7\n/urnic/stats\n")
    launcher = [*host.as_admin, "env", f"RUNTIME_DIRECTORY={scratch}"]
    with urnic.serving(launcher, control, "--config", config):
        ends = [urnic.endpoint(host, control, f"127.9.9.{n + 1}", f"urnic{n}") for n in (0, 1)]
        run_pair(*ends, "ib_write_bw -x 1 -n 7 -s 64")
        with scene(ends[0], "story") as (_, facts):
            [receiver] = urnic.ask(ends[0], "qp", "urnic1", "--qp", facts["receiver"])
            assert receiver["rx_packets"] >= 3
        with commands.open() as script:
            output = run([*launcher, "dpdk-telemetry.py", "-f", "lab"], stdin=script).stdout
        names, stats, *refused = map(json.loads, output.splitlines())
        assert names == {"/urnic/list": ["urnic0", "urnic1"]}
        assert list(stats["/urnic/stats"]) == list(urnic.counters(ends[0]))
        assert stats["/urnic/stats"]["rx_write_requests"] == 7
        assert refused == [{"/urnic/stats": None}] * 2
    assert list((scratch / "dpdk/lab").iterdir()) == []

    config.write_text("dataplane.telemetry = '../lab'\n[[device]]")
    refusal = run([urnic.daemon, "--check", "--config", config], status=1).stderr
    assert "dataplane.telemetry: expected a name" in refusal


def test_the_manual_explains_every_reason_for_copying(urnic, devices):
    manual = (CHECKOUT / "docs/reference/inspection.md").read_text().replace("`", "")
    text = devices[0].run(urnic.cli, "stats", "urnic0", "--all").stdout
    reasons = re.findall(r"^ {6}(\w+) +\d+  (.+)$", text, re.MULTILINE)
    assert "partial_page" in dict(reasons)
    assert [name for name, meaning in reasons if f"| {name} | {meaning} |" not in manual] == []
