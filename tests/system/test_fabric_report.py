"""The report on a fabric: its findings on real traffic, its files, and its page in a browser."""

import json
import re
import socket

import pytest

from harness.applications import compile_program
from harness.browser import new_browser
from harness.process import TIMEOUT_SECONDS, Process, run

# flow FROM TO [OPTION...] starts endless WRITEs. `settle` waits until every flow is under way, and
# then lets them compete. A report that is taken then does not depend on who started first.
FLOWS = r"""
port=20000 senders=
flow() {
    local from=$1 to=$2
    shift 2
    port=$((port + 1)) senders="$senders $from"
    local command="ib_write_bw -F -s 1M -t 64 -p $port --run_infinitely $*"
    urnic on $to -- $command >/dev/null &
    (await_port $to $port && urnic on $from -- $command $to >/dev/null) &
}
has_sent() { urnic stats $1 | grep dma_read >/dev/null; }
settle() {
    for sender in $senders; do eventually has_sent $sender; done
    sleep 1
}
"""
WITHOUT_ECN = "pfc = true\necn = false"
WITH_ECN = "pfc = true\necn = true"
LOSSY = "pfc = false\necn = false"
HOSTILE = '</pre></title><script>alert(1)</script><img src="http://127.0.0.1/x">\'&amp;{0}'


def switch(name, hosts=(), uplinks=(), settings=WITHOUT_ECN):
    names = [f"host{number}" for number in hosts]
    return (f'[[switch]]\nname = "{name}"\nhosts = {json.dumps(names)}\n'
            f"uplinks = {json.dumps(uplinks)}\n{settings}\n")


def two_leaves(left, right, spines, settings=WITHOUT_ECN):
    return "".join([switch("leaf0", left, spines, settings),
                    switch("leaf1", right, spines, settings),
                    *(switch(spine, settings=settings) for spine in spines)])


def incast(senders):
    return "".join(f"flow host{number} host0\n" for number in senders)


class Report:
    def __init__(self, page):
        self.page = page
        self.data = json.loads(page.with_suffix(".json").read_text())
        self.kinds = [finding["kind"] for finding in self.data["findings"]]
        self.ports = {port["name"]: port for port in self.data["ports"]}

    def __repr__(self):
        return "\n".join(self.words(kind) for kind in self.kinds)

    def words(self, kind):
        finding = self.data["findings"][self.kinds.index(kind)]
        return f"{finding['title']}. {finding['text']}".replace("\N{NO-BREAK SPACE}", " ")

    def shares(self):
        """Gb/s at the bottleneck, by source."""
        return {self.data["flows"][share["flow"]]["source"]: share["gbps"]
                for share in self.data["bottleneck"]["shares"]}

    def total(self, owners, counter):
        return sum(owner["counters"][counter] for owner in self.data[owners])


def report_on(cluster, fabric, script):
    """The last host takes the report while the flows still run."""
    cluster.run(f"{FLOWS}{script}\nsettle\n"
                'urnic on "${URNIC_HOSTS##*[ ,]}" -- urnic report "$PWD/report.html"',
                "--fabric", cluster.write_fabric(fabric))
    return Report(cluster.folder / "report.html")


@pytest.fixture
def browser(host, scratch):
    with new_browser(host, scratch) as made:
        yield made


def assert_sound(browser, *pages):
    """Nothing but the pages themselves was fetched, and nothing in the last can run or fetch."""
    assert {url for url in browser.requests() if url != "data:,"} == {p.as_uri() for p in pages}
    assert browser.complaints() == []
    assert browser.texts("script, img, iframe, object, a, [src], [onerror]") == []
    assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert not re.search(r"\b(nan|inf)\b", pages[-1].read_text())


def test_an_incast_with_pfc_in_words_numbers_and_a_browser(cluster, browser):
    report = report_on(cluster, switch("tor", range(5)), incast(range(1, 5)))
    assert report.kinds == ["bottleneck", "shares", "pauses", "lossless", "time"], report
    assert report.words("bottleneck").startswith("The bottleneck was tor:host0.")
    assert report.words("shares").startswith("4 flows shared it evenly. Each got about 24")
    assert report.shares() == pytest.approx({f"host{n}": 24.5 for n in range(1, 5)}, rel=0.1)
    assert report.words("pauses").startswith("PFC paused 4 ports.")
    for flow in report.data["flows"]:
        assert sum(flow["samples"]["bytes"]) == flow["bytes"] > 0
        assert flow["paths"] == [[f"{flow['source']}:tor", "tor:host0"]]

    backgrounds = set()
    for width, scheme in ((1200, "light"), (360, "dark")):
        browser.open(report.page, width, scheme)
        assert_sound(browser, report.page)
        backgrounds.add(browser.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    assert browser.texts("dt") == [finding["title"] for finding in report.data["findings"]]
    assert browser.texts("figcaption b") == ["Flow rate", "Link use", "Queue depth", "PFC pauses"]
    assert browser.texts(".empty b") == ["ECN marks", "Drops"]
    assert browser.texts(".map .host text") == [f"host{n}" for n in range(5)]
    assert browser.texts(".map .culprit") == ["bottleneck"]
    widths = browser.evaluate("[...document.querySelectorAll('.chart:first-of-type .frame .line')]"
                              ".map(line => line.getBoundingClientRect().width)")
    assert len(widths) == 4 and min(widths) > 200


def test_an_incast_with_drops(cluster):
    report = report_on(cluster, switch("tor", range(5), settings=f'{LOSSY}\nbuffer = "256KiB"'),
                       incast(range(1, 5)))
    assert report.data["bottleneck"]["port"] == "tor:host0", report
    assert not {"pauses", "marks", "lossless"} & set(report.kinds), report
    drops = report.total("ports", "drop_buffer_full")
    assert f"A full buffer cost {drops:,} frames at tor:host0." in report.words("drops")
    naks = report.total("nics", "packet_seq_err")
    assert f" packets, for {naks:,} NAK" in report.words("drops")
    assert naks + report.total("nics", "local_ack_timeout_err") > 0
    assert len(report.shares()) >= 3, report


def test_the_root_is_named_and_not_the_ports_that_it_paused(cluster):
    report = report_on(cluster, two_leaves([0, 1], [2, 3, 4], ["spine"]), incast(range(1, 5)))
    assert report.data["bottleneck"]["port"] == "leaf0:host0", report
    assert report.shares() == pytest.approx(
        {"host1": 49, "host2": 16.3, "host3": 16.3, "host4": 16.3}, rel=0.2)
    assert re.match(r"4 flows shared it unevenly. host1 → host0 got .* PFC divides a link",
                    report.words("shares"))
    assert "spine:leaf0" in report.words("pauses").partition("spread the queue back to")[2]
    assert report.ports["spine:leaf0"]["queued_ns"] > 0
    assert not report.ports["spine:leaf0"]["congested"] and report.data["victims"] == []


@pytest.mark.parametrize("settings", [WITHOUT_ECN, WITH_ECN], ids=["pfc", "dcqcn"])
def test_a_victim_is_named_only_if_pauses_held_it_up(cluster, settings):
    report = report_on(cluster, two_leaves([0, 1, 2, 3], [4, 5], ["spine"], settings),
                       incast([1, 2, 4]) + "flow host5 host3")
    victims = [report.data["flows"][victim["flow"]]["source"] for victim in report.data["victims"]]
    if settings == WITH_ECN:
        assert victims == [] and "The senders acted on" in report.words("marks"), report
    else:
        assert report.data["bottleneck"]["port"] == "leaf0:host0" and victims == ["host5"], report
        assert "host5 → host3 does not cross" in report.words("victims")


def test_a_failed_spine_and_hostile_names(urnic, cluster, browser, scratch):
    report = report_on(cluster, two_leaves([0], [1], ["spine0", "spine1"]),
                       "flow host1 host0 -q 16 -t 4\nsettle\nurnic fault switch spine0 down")
    assert re.search(r"spine0 went down .* after the traffic began. \d+ flows? moved",
                     report.words("faults")), report
    assert "uneven_paths" not in report.kinds and not report.ports["leaf1:spine0"]["up"]
    assert {flow["paths"][-1][1] for flow in report.data["flows"]} == {"leaf1:spine1"}
    browser.open(report.page)
    assert "spine0 went down" in browser.texts(".chart text")
    assert len(browser.texts(".map .down")) == 4

    # A fabric's file allows no such names, so they come from a stand-in for the daemon.
    hostile = re.sub(r"(host|leaf|spine)\d", lambda name: json.dumps(HOSTILE)[1:-1] + name[0],
                     json.dumps({"version": 1, "ok": True, "result": report.data}))
    page = scratch / "hostile.html"
    with socket.create_server(str(scratch / "mock.sock"), family=socket.AF_UNIX) as server:
        server.settimeout(TIMEOUT_SECONDS)
        with Process([urnic.cli, "--socket", scratch / "mock.sock", "report", page]) as process:
            for command in ("fabric.time", "fabric.report"):
                with server.accept()[0] as connection:
                    assert json.loads(connection.recv(4096))["command"] == command
                    connection.sendall(hostile.encode() + b"\n")
            assert process.wait() == 0, process
    browser.open(page, 360)
    assert_sound(browser, report.page, page)
    assert browser.texts(".map .host title") == [f"{HOSTILE}host0", f"{HOSTILE}host1"]
    assert f"{HOSTILE}spine0 went down" in browser.texts("[data-kind=faults] dd")[0]


def test_uneven_paths(cluster):
    # Of five flows on eight paths, two usually collide. Each seed hashes them anew.
    spines = [f"spine{number}" for number in range(8)]
    for seed in range(20):
        report = report_on(cluster, f"seed = {seed}\n" + two_leaves(range(5), range(5, 10), spines),
                           "".join(f"flow host{n} host{n + 5}\n" for n in range(5)))
        uplinks = [flow["paths"][0][1] for flow in report.data["flows"]]
        shared = {uplink for uplink in uplinks if uplinks.count(uplink) > 1}
        if shared:
            break
        assert "uneven_paths" not in report.kinds, report
    (uneven,) = report.data["uneven_paths"]
    assert uneven["heavy"] in shared and uneven["light"] not in uplinks
    assert report.data["bottleneck"]["port"] in shared, report
    assert f"while {uneven['light']}, on an equally short path" in report.words("uneven_paths")


def test_64_hosts_all_to_all(urnic, host, browser, scratch):
    spines = [f"spine{number}" for number in range(4)]
    (scratch / "fabric.toml").write_text("".join(
        [switch(f"leaf{n}", range(8 * n, 8 * n + 8), spines, WITH_ECN) for n in range(8)]
        + [switch(spine, settings=WITH_ECN) for spine in spines]))
    (scratch / "urnicd.toml").write_text('fabric = "fabric.toml"\n' + "".join(
        f'[[device]]\nname = "host{n}"\naddresses = ["127.0.9.{n + 1}/24"]\n' for n in range(64)))
    program = compile_program("all_to_all", scratch, "-libverbs")
    control = scratch / "control.sock"
    with urnic.serving(host.as_admin, control, "--config", scratch / "urnicd.toml"):
        nics = urnic.endpoint(host, control, None)
        nics.run(program, 512 << 10)
        nics.run(urnic.cli, "report", scratch / "large.html")
    report = Report(scratch / "large.html")
    assert report.kinds[0] == "bottleneck" and len(report.data["flows"]) == 64 * 63
    assert all(sum(flow["samples"]["bytes"]) == flow["bytes"] for flow in report.data["flows"])
    assert report.page.stat().st_size < 1 << 20
    browser.open(report.page, 360)
    assert_sound(browser, report.page)
    assert len(browser.texts(".map .host")) == 64
    assert any("leaves out 3,904 more flows" in note for note in browser.texts(".note"))


def test_an_idle_path(cluster):
    cluster.run("ib_write_lat -F -n 5 -s 64 & await_port host0 18515\n"
                "urnic on host1 -- ib_write_lat -F -n 5 -s 64 host0; wait $!",
                "--hosts", 2, "--report", "idle.html")
    report = Report(cluster.folder / "idle.html")
    assert report.kinds == ["no_bottleneck", "lossless", "time"], report
    assert "A packet took 2.0" in report.words("no_bottleneck")
    assert [flow["latency_ns"]["min"] for flow in report.data["flows"]] == pytest.approx(
        [2026, 2026], rel=0.02)
    for port in report.data["ports"]:
        for counter in ("tx_bytes", "tx_busy_ns"):
            assert sum(port["samples"][counter]) == port["counters"][counter] > 0


def test_a_run_without_traffic_and_with_a_hostile_command_line(urnic, cluster, browser):
    run([*cluster.launcher, urnic.cli, "run", "--hosts", 2, "--report", "<b>.html", "--",
         "sh", "-c", "exit 3", HOSTILE, "\udcff\x1b"], status=3, cwd=cluster.folder)
    report = Report(cluster.folder / "<b>.html")
    assert report.kinds[0] == "no_traffic" and report.data["bottleneck"] is None
    browser.open(report.page.rename(cluster.folder / "page.html"), 360)
    assert_sound(browser, cluster.folder / "page.html")
    assert "</pre></title><script>alert(1)</script>" in browser.texts("#title")[0]
    assert browser.texts("dt")[0] == "No RoCE traffic crossed the fabric"


def test_json_alone(cluster):
    cluster.run("true", "--hosts", 2, "--report", "only.json")
    assert [path.name for path in cluster.folder.iterdir()] == ["only.json"]
    assert json.loads((cluster.folder / "only.json").read_text())["version"] == 1


@pytest.mark.parametrize("options, message", [
    ("--report kept.txt", "end the name in .html"),
    ("--report missing/kept.html", "--report: cannot write 'missing/kept.html'"),
    ("--report kept.html --stats kept.json", "both name 'kept.json'"),
    ("--report kept.html --flows kept.json", "both name 'kept.json'"),
    ("--report kept.html --log kept.html", "both name 'kept.html'"),
])
def test_a_bad_name_is_refused_before_anything_is_touched(cluster, options, message):
    for name in ("kept.html", "kept.json"):
        (cluster.folder / name).write_text("# kept")
    assert message in cluster.run("echo ran", "--hosts", 2, *options.split(), status=125).stderr
    assert [path.read_text() for path in cluster.folder.iterdir()] == ["# kept"] * 2


def test_without_a_fabric_the_last_report_stays(urnic, devices, scratch):
    page = scratch / "last.html"
    page.write_text("kept")
    assert "--fabric" in devices[0].run(urnic.cli, "report", page, status=1).stderr
    assert page.read_text() == "kept"
