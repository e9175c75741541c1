"""The options of `urnic run` for CI: --require-traffic, --stats and --log."""

import json
import re
import signal

import pytest

from harness.process import PYTHON, Process, needs_root, run

LOG_LINE = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3} urnicd? \w+: .*"
KILL_DAEMON = """
import os, select, socket, struct
control = socket.socket(socket.AF_UNIX)
control.connect(os.environ["URNIC_SOCKET"])
pid = struct.unpack("3i", control.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
daemon = os.pidfd_open(pid)
os.kill(pid, 9)
select.select([daemon], [], [])
"""


@pytest.fixture
def urnic_run(urnic, host):
    return [*host.as_user(), urnic.cli, "run"]


@pytest.mark.parametrize("options, taken, reason", [
    ([], "", "no process listed the devices.*needs --netns.*LD_PRELOAD"),
    (["--netns"], "", "no process listed the devices(?!.*--netns)"),
    ([], "list", "listed, but none was opened"),
    ([], "open", "no QP was created"),
    ([], "qp", "QPs were created, but none sent a packet.*TCP or shared memory"),
    ([], "frame", "only raw packet QPs sent frames"),
    ([], "datagram", r"all were dropped \(tx_qp_packets 1, out_of_buffer 1\)"),
    (["--loss", "100%"], "datagram", r"all were dropped \(tx_qp_packets 1, drop_by_fault 1\)"),
])
def test_a_run_without_traffic_says_how_far_it_got(urnic_run, steps, options, taken, reason):
    report = run([*urnic_run, *options, "--require-traffic", "--", steps, *taken.split()], 66)
    assert re.search(f"^urnic: --require-traffic: .*{reason}", report.stderr, re.M), repr(report)


def test_a_refused_connection_is_not_traffic(urnic_run, scratch):
    report = run([*urnic_run, "--require-traffic", "--stats", scratch / "stats", "--", "sh", "-c",
                  "! rping -c -a $URNIC0_ADDR -I $URNIC1_ADDR -C 1"], 66)
    assert "only management datagrams" in report.stderr
    assert json.loads((scratch / "stats").read_text())[0]["counters"]["rx_roce_packets"] > 0


@pytest.mark.parametrize("step, receiver", [("write", 1), ("write-to-self", 0)])
def test_traffic_passes_and_is_in_the_stats(urnic, urnic_run, steps, scratch, step, receiver):
    path = scratch / "the stats.json"
    report = run([*urnic_run, "--require-traffic", "--stats", path.name, "--", "sh", "-c",
                  f"cd / && {steps} {step} && {urnic.cli} stats --json"], cwd=scratch)
    written, asked = json.loads(path.read_text()), json.loads(report.stdout)
    assert report.stderr == "" and list(scratch.iterdir()) == [path]
    assert written[receiver]["counters"]["rx_write_requests"] == 1
    assert [(device["name"], list(device), list(device["counters"])) for device in written] == [
        (device["name"], list(device), list(device["counters"])) for device in asked]


def test_a_failed_command_keeps_its_status_and_gets_its_stats(urnic_run, scratch):
    report = run([*urnic_run, "--require-traffic", "--stats", scratch / "stats", "--",
                  "sh", "-c", "exit 3"], 3)
    assert report.stderr == "" and len(json.loads((scratch / "stats").read_text())) == 2


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_signalled_run_leaves_whole_stats_or_none(urnic_run, scratch, ending):
    path = scratch / "stats"
    path.write_text("stale")
    path.chmod(0o666)
    with Process([*urnic_run, "--stats", path, "--", "sh", "-c", "echo; exec sleep 1000"],
                 env={"TMPDIR": scratch}) as session:
        session.first_line()
        assert not path.exists()
        session.signal(ending)
        assert session.wait() in (128 + ending, -ending)
    assert len(json.loads(path.read_text())) == 2 if ending == signal.SIGTERM else not path.exists()


def test_stats_keep_their_files_mode(urnic_run, scratch):
    script = 'umask 077; : >stats; umask 022; "$@" --stats stats -- true; stat -c %a stats'
    assert run([*urnic_run[:-2], "sh", "-c", script, "sh", *urnic_run[-2:]],
               cwd=scratch).stdout == "600\n"


def test_stats_go_through_a_link_and_follow_the_commands_output(urnic_run, scratch):
    (scratch / "link").symlink_to("target")
    run([*urnic_run, "--stats", scratch / "link", "--", "true"])
    assert (scratch / "link").is_symlink() and json.loads((scratch / "target").read_text())
    both = run([*urnic_run, "--stats", "/dev/stdout", "--", "echo", "a"])
    first, rest = both.stdout.split("\n", 1)
    assert first == "a" and len(json.loads(rest)) == 2


@pytest.mark.parametrize("options, complaint", [
    ("--stats missing/file", "--stats: cannot write 'missing/file': No such file"),
    ("--stats .", "--stats: cannot write '.': Is a directory"),
    ("--stats kept", "--stats: cannot write 'kept': Permission denied"),
    ("--log missing/file", "--log: cannot write 'missing/file': No such file"),
    ("--log -", "--log needs a file"),
    ("--stats new --log ./new", "--stats and --log both name './new'"),
    ("--flows kept --log kept", "--flows and --log both name 'kept'"),
    ("--set device.flow_file=kept --log kept", "flow_file and --log both name 'kept'"),
    ("--set device.urnic1.flow_file=./kept --stats kept", "flow_file and --stats both name"),
    ("--set device.flow_file=kept --capture kept", "flow_file and --capture both name"),
    ("--set log_level=error --log new", "--log would lose the explanations"),
])
def test_a_bad_file_is_refused_before_the_command(urnic_run, scratch, options, complaint):
    (scratch / "kept").write_text("# precious")
    (scratch / "kept").chmod(0o444)
    report = run([*urnic_run, *options.split(), "--", "echo", "started"], 125, cwd=scratch)
    assert complaint in report.stderr and report.stdout == ""
    assert [path.read_text() for path in scratch.iterdir()] == ["# precious"]


@pytest.mark.parametrize("options, command, complaint", [
    ("--stats /dev/full", ["true"], "--stats: cannot write '/dev/full': No space"),
    ("--stats folder/stats", ["rmdir", "folder"], "--stats: cannot write 'folder/stats'"),
    ("--stats folder/stats", [PYTHON, "-c", KILL_DAEMON], "--stats has nothing to write"),
    ("--log /dev/full --verbose", ["true"], "the log has lost lines: No space"),
    ("--log log", [PYTHON, "-c", KILL_DAEMON], "urnicd was killed by SIGKILL"),
])
def test_a_lost_report_is_no_success(urnic_run, scratch, options, command, complaint):
    (scratch / "folder").mkdir()
    (scratch / "folder").chmod(0o777)
    assert complaint in run([*urnic_run, *options.split(), "--", *command], 125, cwd=scratch).stderr
    assert list(scratch.glob("folder/*")) == []


def check_log(path):
    """It has each mistake of two processes, a drop and a failed completion."""
    lines = path.read_text().splitlines()
    assert [line for line in lines if not re.fullmatch(LOG_LINE, line)] == []
    for mistake in ("there is no such transition", "the QP is in RESET"):
        processes = [re.search(r"process (\d+): ", line)[1] for line in lines if mistake in line]
        assert (len(processes), len(set(processes))) == (8, 2), lines
    for failure in ("SEND dropped", "retries exhausted"):
        assert sum(failure in line for line in lines) == 1, lines
    return lines


@pytest.mark.parametrize("options", [[], ["--netns", "--verbose"]])
def test_the_log_takes_every_line(urnic_run, steps, scratch, options):
    (scratch / "the log").write_text("stale\n")
    (scratch / "the log").chmod(0o666)
    report = run([*urnic_run, *options, "--log", "the log", "--", "sh", "-c",
                  f"{steps} chdir mistakes datagram send-astray; {steps} qp close-all mistakes; "
                  "echo own >&2"], cwd=scratch)
    assert (report.stdout, report.stderr) == ("", "own\n")
    assert any(" debug: " in line for line in check_log(scratch / "the log")) == bool(options)


@needs_root
def test_the_log_follows_a_change_of_user(urnic, host, steps, scratch):
    scratch.chmod(0o700)
    report = run([*host.as_admin, urnic.cli, "run", "--log", scratch / "log", "--", "sh", "-c",
                  f"{steps} setuid mistakes datagram send-astray; {steps} setuid mistakes"])
    assert report.stderr == ""
    check_log(scratch / "log")


def test_the_reason_for_the_status_is_in_the_log_and_on_standard_error(urnic_run, steps, scratch):
    report = run([*urnic_run, "--require-traffic", "--log", scratch / "log", "--", steps, "probe"],
                 66)
    log = (scratch / "log").read_text()
    assert report.stderr.count("\n") == 1 and report.stderr.removeprefix("urnic: ") in log
    assert "cqe is" in log
