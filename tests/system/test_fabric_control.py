"""Inspecting a fabric, capturing its ports and making it fail."""

import contextlib
import json
import re
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness.applications import compile_program
from harness.capture import capturing, checked_roce_frames
from harness.nic import PORTS, run_pair
from harness.process import CHECKOUT, IS_ROOT, PYTHON, Process, run, wait_until
from harness.programs import WATCH_EVENTS

# host0's link is the fastest, so what it sends to host1 queues on leaf1.
FABRIC = """
[[switch]]
name = "leaf0"
hosts = ["host0"]
uplinks = ["spine0", "spine1"]
rate = "400gbit"
pfc = true

[[switch]]
name = "leaf1"
hosts = ["host1"]
uplinks = ["spine0", "spine1"]
rate = "25gbit"
uplink = { rate = "400gbit" }
buffer = "64KiB"
pfc = [0, 3]

[[switch]]
name = "spine0"
pfc = true
ecn = { min = "1MiB", max = "2MiB", chance = "5%" }

[[switch]]
name = "spine1"
pfc = true
"""
PINGPONG = "ibv_rc_pingpong -c -g 1 -n 20 -s 10000"
BURSTS = "ib_write_bw -x 1 -n 8 -s 1048576"


@pytest.fixture
def start(urnic, host, scratch):
    """Starts a daemon on a fabric whose NICs are host0 and host1, and gives those."""
    with contextlib.ExitStack() as daemon:

        def start_with(fabric, settings="", appended=""):
            (scratch / "fabric.toml").write_text(fabric)
            (scratch / "urnicd.toml").write_text(f"fabric = 'fabric.toml'\n{settings}\n" + "".join(
                f"[[device]]\nname = 'host{n}'\naddresses = ['127.0.9.{n + 1}/24']\n"
                for n in range(2)) + appended)
            socket = scratch / "nic.sock"
            daemon.enter_context(
                urnic.serving(host.as_admin, socket, "--config", scratch / "urnicd.toml"))
            return [urnic.endpoint(host, socket, f"127.0.9.{n + 1}", f"host{n}") for n in range(2)]

        yield start_with


@pytest.fixture
def nics(start):
    return start(FABRIC)


@pytest.fixture
def cli(urnic, nics):
    return lambda words, **options: nics[0].run(urnic.cli, *words.split(), **options)


@pytest.fixture
def ports(cli):
    def by_name():
        return {port["name"]: port for port in json.loads(cli("fabric --json").stdout)["ports"]}

    return by_name


def rows_of(text):
    """The lines of tables, by their first cell."""
    return {line.split()[0]: re.split(r"  +", line)[1:] for line in text.splitlines() if line}


def comments_in(capture):
    return run(["tshark", "-n", "-r", capture, "-Y", "frame.comment", "-T", "fields",
                "-e", "frame.comment"]).stdout.splitlines()


def test_the_listing_shows_the_file_and_the_faults(cli):
    cli("fault link spine0:leaf0 --rate 10gbit --delay 2us")
    cli("fault link leaf0:spine0 --loss 0.5%")
    cli("fault switch spine1 down")
    rows = rows_of(cli("fabric").stdout)
    assert len(rows) == 2 + 4 + 12
    assert rows["leaf1"] == ["up", "64KiB", "0,3", "-", "dscp", "-"]
    assert rows["spine0"] == ["up", "2MiB", "all", "1MiB-2MiB,5%", "dscp", "-"]
    assert rows["spine1"] == ["down", "2MiB", "all", "-", "dscp", "down"]
    assert rows["host1:leaf1"] == ["up", "25gbit", "1us", "0", "-", "-"]
    assert rows["leaf0:spine1"] == ["down", "400gbit", "1us", "0", "-", "-"]
    assert rows["leaf0:spine0"] == rows["spine0:leaf0"] == [
        "up", "10gbit", "3us", "0", "-", "rate 10gbit, delay +2us, loss 0.5%"]
    assert "the switch spine1 has a fault, on command: down" in cli("events").stdout

    cli("fault link leaf0:spine0 clear")
    cli("fault switch spine1 up")
    rows = rows_of(cli("fabric leaf0").stdout)
    assert list(rows) == ["SWITCH", "leaf0", "PORT", "leaf0:host0", "leaf0:spine0", "leaf0:spine1"]
    assert rows["leaf0:spine0"] == rows["leaf0:spine1"] == ["up", "400gbit", "1us", "0", "-", "-"]


def test_mistakes_are_explained_and_change_nothing(cli, ports):
    for words, message in [
            ("fault link leaf0:spin0 down", "no port 'leaf0:spin0'; the nearest is leaf0:spine0"),
            ("fault switch spin1 down", "no switch 'spin1'; the nearest is spine1"),
            ("fault switch host0 down", "no switch 'host0'"),
            ("fault link leaf0:spine0", "give a state (down, up or clear), a rate"),
            ("fault link leaf0:spine0 off", "'off' is none of down, up, clear"),
            ("fault link leaf0:spine0 down --rate 10", "rate: expected a rate from 1mbit"),
            ("fault link leaf0:spine0 --rate 1kbit", "rate: expected a rate from 1mbit"),
            ("fault link host1 --rate 26gbit", "cannot make a link faster; give at most 25gbit"),
            ("fault link leaf0:spine0 --delay 1s", "delay: expected a time from 0ns to 100ms"),
            ("fault switch leaf1 --delay 2ms", "leaf1:spine0: a link of 400gbit with a delay of"),
            ("fault switch leaf1 --loss 0.1", "loss: expected a chance from 0% to 100%"),
            ("fault port leaf0:spine0 down", "use `urnic fault link leaf0:spine0 down`"),
            ("fault clear leaf0", "use `urnic fault switch leaf0 clear`"),
            ("stats leaf0:host1", "no port 'leaf0:host1'"),
            ("stats lef1", "the daemon has host0, host1. The nearest switch is leaf1"),
            ("top leaf0 --qp 17 --count 1", "a switch has no queue pairs"),
            ("capture spine0:spine1 -w /dev/null", "no port 'spine0:spine1'")]:
        assert message in cli(words, status=1).stderr
    assert {(port["state"], port["delay_ns"], port["fault"]) for port in ports().values()} == {
        ("up", 1000, None)}


def test_without_a_fabric_each_command_says_so(urnic, devices):
    for words in ("fabric", "fault link a:b down", "fault switch a down", "stats a:b",
                  "top a:b --count 1", "capture a:b -w /dev/null"):
        failed = devices[0].run(urnic.cli, *words.split(), status=1)
        assert "on no fabric; use `urnic run --fabric FILE`" in failed.stderr
    assert "fabric" not in urnic.ask(devices[0], "stats")[0]


def test_traffic_takes_the_spine_that_is_up(cli, nics, ports):
    for down, other in (("spine0", "spine1"), ("spine1", "spine0")):
        cli(f"fault switch {down} down")
        cli(f"fault switch {other} up")
        before = ports()
        run_pair(*nics, PINGPONG)
        sent = {name: port["counters"]["tx_bytes"] - before[name]["counters"]["tx_bytes"]
                for name, port in ports().items()}
        assert sent[f"leaf0:{down}"] == sent[f"leaf1:{down}"] == 0
        assert min(sent[f"leaf0:{other}"], sent[f"leaf1:{other}"]) > 20 * 10000


def test_a_nic_hears_of_its_link(cli, nics):
    with Process([*nics[0].launcher, PYTHON, "-u", "-c", WATCH_EVENTS]) as watcher:
        watcher.first_line()
        cli("fault switch leaf0 down")
        watcher.wait_until(lambda: "PORT_ERR" in watcher.stdout, "the port went down")
        assert "PORT_DOWN" in nics[0].run("ibv_devinfo", "-d", "host0").stdout
        assert "port is down, since the switch leaf0 is down" in cli("events host0").stdout
        cli("fault switch leaf0 clear")
        watcher.wait_until(lambda: "PORT_ACTIVE" in watcher.stdout, "the port came up")
    run_pair(*nics, PINGPONG)


def test_losses_are_counted_and_captured_at_the_port(urnic, cli, nics, ports, scratch):
    cli("fault link host1 --loss 2%")
    with capturing(urnic, nics[0], "leaf1:host1", "-w", scratch / "port.pcapng", "-s", "64"):
        run_pair(nics[1], nics[0], "ib_write_bw -x 1 -n 500 -s 4096")
    lost = ports()["leaf1:host1"]["counters"]["drop_by_fault"]
    assert comments_in(scratch / "port.pcapng").count("dropped: drop_by_fault") == lost > 0


def test_a_full_buffer_is_named_in_the_capture(urnic, start, scratch):
    nics = start(FABRIC.replace("pfc = [0, 3]", ""))
    path = scratch / "port.pcapng"
    with capturing(urnic, nics[0], "leaf1:host1", "-w", path, "-s", "64"):
        run_pair(nics[1], nics[0], "ib_write_bw -x 1 -n 5 -s 262144")
    dropped = urnic.ask(nics[0], "stats", "leaf1:host1")[0]["counters"]["drop_buffer_full"]
    assert comments_in(path) == ["dropped: drop_buffer_full"] * dropped != []


def test_tshark_reads_the_pause_frames_of_a_switch(urnic, nics, ports, scratch):
    path = scratch / "leaf1.pcapng"
    with capturing(urnic, nics[0], "leaf1", "-w", path, "-s", "64"):
        run_pair(nics[1], nics[0], BURSTS)
    fields = ["frame.interface_name", "frame.packet_flags_direction", "eth.dst", "macc.opcode",
              "macc.cbfc.enbv.c0", "macc.cbfc.pause_time.c0"]
    lines = run(["tshark", "-n", "-r", path, "-Y", "macc && !_ws.expert", "-T", "fields",
                 *(word for field in fields for word in ("-e", field))]).stdout.splitlines()
    pauses, resumes = Counter(), Counter()
    for port, direction, destination, opcode, enabled, quanta in map(str.split, lines):
        assert (int(direction, 16), destination, int(opcode, 16)) == (2, "01:80:c2:00:00:01", 0x101)
        assert enabled in ("1", "True")
        (pauses if int(quanta) else resumes)[port] += 1
    counted = {name: port["counters"]["tx_pause_frames"] for name, port in ports().items()
               if port["node"] == "leaf1"}
    assert pauses == +Counter(counted) and pauses and set(resumes) == set(pauses)
    assert not any(port["counters"]["drop_buffer_full"] for port in ports().values())


def test_a_ports_capture_has_whole_frames(urnic, cli, nics, ports, scratch):
    cli("fault switch spine1 down")
    path = scratch / "uplink.pcapng"
    with capturing(urnic, nics[0], "spine0:leaf1", "-w", path, "-f", "bth"):
        run_pair(*nics, PINGPONG + " -m 4096")
    opcodes = Counter(frame.opcode for frame in checked_roce_frames(path))
    # The first, middle and last packet of each SEND, in both directions.
    assert [opcodes[opcode] for opcode in range(3)] == 3 * [2 * 20]


def test_every_form_of_stats_agrees(cli, nics, ports):
    run_pair(nics[1], nics[0], BURSTS)
    listed = ports()
    egress = listed["leaf1:host1"]
    assert egress["counters"]["tx_bytes"] == listed["host1:leaf1"]["counters"]["rx_bytes"] > 8 << 20
    assert egress["peak_queue_bytes"] > 4096 and listed["leaf0:host0"]["counters"]["rx_packets"] > 0

    def stats(name=""):
        return json.loads(cli(f"stats {name} --json").stdout)

    everything = stats()
    assert [device["name"] for device in everything] == ["host0", "host1"]
    assert everything[0]["fabric"]["ports"] == list(listed.values())
    assert stats("host1")[0]["fabric"]["ports"] == [listed["host1:leaf1"]]
    assert stats("leaf1:host1")[0]["counters"] == egress["counters"]
    assert stats("leaf1")[0]["counters"]["tx_bytes"] == sum(
        port["counters"]["tx_bytes"] for port in listed.values() if port["node"] == "leaf1")

    heading, *lines = cli("stats leaf1:host1 --all").stdout.splitlines()
    shown = {name: int(count) for name, count in map(str.split, lines)}
    assert heading == "leaf1:host1:" and egress["counters"].items() <= shown.items()
    assert shown["tx_prio0_packets"] == egress["by_priority"]["tx_packets"][0] > 2048
    assert "\nleaf1:host1:\n" in cli("stats").stdout
    manual = (CHECKOUT / "docs/reference/inspection.md").read_text().partition("## The fabric")[2]
    assert [name for name in egress["counters"] if f"`{name}`" not in manual] == []

    for name in ("", "leaf1", "leaf1:host1"):
        samples = {sample.name: sample.value
                   for family in text_string_to_metric_families(
                       cli(f"stats {name} --prometheus").stdout)
                   for sample in family.samples if sample.labels.get("port") == "leaf1:host1"}
        assert samples["urnic_fabric_rate_gbps"] == 25 and samples["urnic_fabric_port_up"] == 1
        assert {counter: samples[f"urnic_fabric_{counter}_total"]
                for counter in egress["counters"]} == egress["counters"]


def test_top_gives_rates_in_fabric_time(cli, nics, ports):
    cli("fault link host1 --rate 100mbit")
    server, client = nics[1], nics[0]
    port = next(PORTS)
    # The queue holds seconds of traffic, so the link stays busy however slow the programs are.
    words = ["ib_write_bw", "-x", "1", "-n", "1000", "-s", "1048576", "-p", port]
    with Process([*server.launcher, *words, "-d", server.device]) as serving:
        serving.wait_until(lambda: server.is_listening(port), "it listened")
        with Process([*client.launcher, *words, "-d", client.device, server.address]) as sending:
            sending.wait_until(lambda: ports()["leaf1:host1"]["queue_bytes"] > 0, "frames queued")
            snapshot = json.loads(cli("top --json --count 1 --interval 0.5").stdout)
            text = cli("top leaf1 --count 1 --interval 0.1").stdout
    rows = {row["port"]: row for row in snapshot["fabric"]["ports"]}
    assert rows["leaf1:host1"]["tx_bits_per_s"] == pytest.approx(100e6, rel=0.05)
    assert rows["leaf1:host1"]["busy_percent"] > 95 and rows["leaf1:host1"]["queue_bytes"] > 0
    assert snapshot["fabric"]["slowdown"] >= 1 and snapshot["active_qps"] == 2
    assert re.match(r"Rates over \S+ s of fabric time, (not slowed|slowed \S+ times)\.", text)
    assert set(rows_of(text)) == {"Rates", "PORT", "leaf1:host1", "leaf1:spine0", "leaf1:spine1"}


@pytest.mark.parametrize("rate, shown, width, speed", [
    ("1mbit", "2.5 Gb/sec (1X SDR)", "1X", "2.5"),
    ("10gbit", "10 Gb/sec (1X QDR)", "1X", "10.0"),
    ("50gbit", "50 Gb/sec (1X HDR)", "1X", "50.0"),
    ("390gbit", "400 Gb/sec (4X NDR)", "4X", "100.0"),
    ("1600gbit", "1200 Gb/sec (12X NDR)", "12X", "100.0"),
])
def test_a_port_reports_the_nearest_rate(start, rate, shown, width, speed):
    nic, _ = start(f"[[switch]]\nname = 's'\nhosts = ['host0', 'host1']\nrate = '{rate}'")
    assert nic.run("cat", "/sys/class/infiniband/host0/ports/1/rate").stdout == shown + "\n"
    report = nic.run("ibv_devinfo", "-v", "-d", "host0").stdout
    assert re.search(rf"active_width:\s+{width} .*\n\s+active_speed:\s+{speed} Gbps", report)


def test_a_vxlan_device_shares_the_link_with_its_underlay(urnic, host, start, scratch):
    nics = start("[[switch]]\nname = 's'\nhosts = ['host0', 'host1']\nrate = '1gbit'", "", "".join(
        f"[[device]]\nname = 'red{n}'\naddresses = ['127.0.10.{n + 1}/24']\n"
        f"vxlan = {{ underlay = 'host{n}', vni = 5, remotes = ['127.0.9.{2 - n}'] }}\n"
        for n in range(2)))
    reds = [urnic.endpoint(host, scratch / "nic.sock", f"127.0.10.{n + 1}", f"red{n}")
            for n in range(2)]

    def sent():
        return [urnic.counters(end)["tx_qp_packets"] for end in (nics[0], reds[0])]

    with contextlib.ExitStack() as streams:
        for client, server in (nics, reds):
            port = next(PORTS)
            words = [*"ib_write_bw -F -x 1 -m 1024 -t 1024 --run_infinitely -p".split(), port, "-d"]
            streams.enter_context(Process([*server.launcher, *words, server.device])).wait_until(
                lambda: server.is_listening(port), "it listened")
            streams.enter_context(
                Process([*client.launcher, *words, client.device, server.address]))
        wait_until(lambda: min(sent()) > 0, "both were sending")
        before = sent()
        wait_until(lambda: sum(sent()) > sum(before) + 50_000, "both had sent for a while")
        own, wrapped = (now - then for now, then in zip(sent(), before))
    assert own == pytest.approx(wrapped, rel=0.2)
    assert urnic.counters(reds[0])["resent_packets"] == 0


def test_the_devices_clock_is_fabric_time(urnic, start, scratch):
    nics = start("[[switch]]\nname = 's'\nhosts = ['host0', 'host1']\nrate = '1600gbit'")
    program = compile_program("fabric_clock", scratch, "-libverbs")
    # No machine keeps up with that rate, so this leaves fabric time behind.
    run_pair(nics[1], nics[0], BURSTS.replace("-n 8", "-n 64"))
    nics[0].run(urnic.cli, "fault", "link", "host0", "--rate", "1gbit", "--delay", "100us")
    before, completed, after, (monotonic,) = (
        [int(number) for number in line.split()]
        for line in nics[0].run(program).stdout.splitlines())
    assert before[0] + 100_000 < completed[0] <= after[0] < monotonic - 1_000_000
    assert before[1] < completed[1] <= after[1]


@pytest.mark.skipif(not IS_ROOT, reason="it needs a second user")
def test_anyone_may_look_but_only_operators_may_interfere(urnic, host, start, scratch):
    start(FABRIC, "[access]\nmode = '0666'")
    stranger = [*host.as_admin, "setpriv", "--reuid=5001", "--regid=5001", "--clear-groups",
                urnic.cli, "--socket", scratch / "nic.sock"]
    for words in ("fault link host0 down", "fault switch leaf0 down", "capture leaf0 -w /dev/null"):
        assert "uid 5001 is none of those" in run([*stranger, *words.split()], status=1).stderr
    assert rows_of(run([*stranger, "fabric"]).stdout)["leaf0:host0"][0] == "up"
    assert run([*stranger, "stats", "leaf0"]).stdout.startswith("leaf0:\n")


@pytest.mark.skipif(not IS_ROOT, reason="it needs a second user")
@pytest.mark.parametrize("see_all", ["false", "true"])
def test_a_devices_own_socket_hides_the_fabric_with_the_other_nics(urnic, host, start, scratch,
                                                                   see_all):
    start(FABRIC, f"[access]\nmode = '0666'\noperators_see_all = {see_all}",
          f"socket = '{scratch}/own.sock'")
    for uid in (0, 5001):
        cli = [*host.as_admin, "setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups",
               urnic.cli, "--socket", scratch / "own.sock"]
        sees_all = uid == 0 and see_all == "true"
        assert ("host0" in run([*cli, "--json", "stats"]).stdout) == sees_all
        orders = ["fault link host0 --loss 1%", "fault switch leaf0 down",
                  "capture leaf0:host0 -w /dev/null", f"report {scratch}/r.json"]
        if sees_all:
            run([*cli, *orders[0].split()])
            continue
        for words in ["fabric", "stats leaf0:host0", *(orders if uid == 0 else [])]:
            assert "hidden from this socket" in run([*cli, *words.split()], status=1).stderr


@pytest.mark.parametrize("sample, last_host, last_port", [
    ("single-switch", "host7", "switch0:host7"),
    ("leaf-spine", "host7", "leaf1:host7"),
    ("rail-optimised", "host3", "rail0:host3"),
])
def test_each_sample_runs_and_any_host_controls_it(urnic, cluster, sample, last_host, last_port):
    fabric = urnic.prefix / f"share/doc/urnic/examples/fabric-{sample}.toml"
    shell = cluster.run(f"""
        there() {{ urnic on {last_host} -- "$@"; }}
        there urnic fault link host0 --delay 1us
        there urnic capture {last_port} --filter bth --count 5 -w port.pcapng 2>capture.log &
        eventually grep -qs capturing capture.log
        there ibv_rc_pingpong -d urnic0 -g 1 -c -n 10 >/dev/null &
        await_port {last_host} 18515
        ibv_rc_pingpong -d urnic0 -g 1 -c -n 10 {last_host} >/dev/null
        wait
        there urnic top --count 1 --interval 0.01 >/dev/null
        there urnic fabric""", "--fabric", fabric, "--stats", "stats.json")
    assert [row[2] for name, row in rows_of(shell.stdout).items()
            if name.startswith("host0:")] == ["2us"]
    assert "5 frames captured" in (cluster.folder / "capture.log").read_text()
    stats = json.loads((cluster.folder / "stats.json").read_text())
    [port] = (port for port in stats[0]["fabric"]["ports"] if port["name"] == last_port)
    assert len(stats) == 8 and port["counters"]["tx_bytes"] > 10 * 4096
