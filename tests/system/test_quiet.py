"""What is not printed: repeats of a cause, and what working programs draw."""

import json
import re

import pytest

from harness.process import run

MISTAKES = [r"modify_qp 0x\w+ RESET->RTS: there is no such transition",
            r"post_recv 0x\w+: the QP is in RESET"]
PROBES = [r"create_cq: cqe is \d+, and must be", "create_qp: QP type 255 is not supported",
          "destroy_cq: it is still used by QP"]
RECALLED = "urnic: earlier, and perhaps harmless: "


@pytest.fixture
def in_run(urnic, host):
    return lambda script, **options: run(
        [*host.as_user(), urnic.cli, "run", "--", "sh", "-c", script], **options)


@pytest.fixture
def shared_daemon(urnic, host, scratch):
    """Gives the daemon, and the start of a command line that asks it for explanations."""
    (scratch / "urnicd.toml").write_text(
        'device = [{ addresses = ["127.0.100.1/24"] }, { addresses = ["127.0.100.2/24"] }]')
    socket = scratch / "control.sock"
    with urnic.serving(host.as_user(), socket, "--config", scratch / "urnicd.toml") as daemon:
        yield daemon, [*host.as_user(), "env", "URNIC_EXPLAIN=1",
                       urnic.cli, "exec", "--socket", socket, "--"]


def assert_lines(process, patterns):
    """Standard error has one line for each pattern, in any order, and no other."""
    lines = process.stderr.splitlines()
    matches = [sum(bool(re.search(pattern, line)) for line in lines) for pattern in patterns]
    assert matches == [1] * len(lines), repr(process)


def once_and_counted(times):
    return [f"{start}{mistake}" for mistake in MISTAKES
            for start in ("^urnic: ", f": {times} times in all: ")]


def test_a_run_prints_each_cause_once_and_events_has_all(urnic, in_run, steps):
    report = in_run(f"{steps} mistakes & {steps} mistakes & {steps} mistakes; wait; "
                    f"{urnic.cli} events --json")
    assert_lines(report, once_and_counted(12))
    assert len(json.loads(report.stdout)) == 24


def test_the_count_repeats_a_line_that_a_test_runner_captured(in_run, steps):
    report = in_run(f"{steps} mistakes send-astray send-astray 2>/dev/null")
    assert_lines(report, [*(f": 4 times in all: {mistake}" for mistake in MISTAKES),
                          ": 2 times in all: urnic0: QP 0x.* retries exhausted"])


def test_the_daemons_own_lines_are_counted_too(in_run, steps):
    assert_lines(in_run(f"{steps} datagram datagram; {steps} datagram"),
                 [r"urnic1: process \d+: QP 0x\w+ SEND dropped", "3 times in all: .*SEND dropped"])


def test_all_shows_everything_and_counts_nothing(in_run, steps):
    report = in_run(f"{steps} mistakes probe send-late", env={"URNIC_EXPLAIN": "all"})
    counts = [len(re.findall(pattern, report.stderr))
              for pattern in [*MISTAKES, *PROBES, "has been destroyed", "in all"]]
    assert counts == [4, 4, 3, 1, 1, 1, 0], repr(report)


def test_a_process_of_a_shared_daemon_keeps_its_own_count(shared_daemon, steps):
    daemon, launcher = shared_daemon
    for _ in range(2):
        assert_lines(run([*launcher, steps, "mistakes", "fork", "probe"]), once_and_counted(4))
    assert_lines(run([*launcher, steps, "probe", "fail"], 1),
                 ["^failed: fail", *(RECALLED + probe for probe in PROBES)])
    assert "RESET->RTS" in daemon.stderr and "create_" not in daemon.stderr


def test_probes_and_a_peer_that_closed_first_print_nothing(in_run, steps):
    assert in_run(f"{steps} probe send-late").stderr == ""


@pytest.mark.parametrize("script, status, own", [
    ("exec {} fail", 1, ["^failed: fail"]), ("{} fail; true", 0, ["^failed: fail"]),
    ("exec {} die", 137, []), ("{}; exit 2", 2, []),
])
def test_a_failure_brings_them_up_once(in_run, steps, script, status, own):
    report = in_run(script.format(f"{steps} probe send-late"), status=status)
    causes = [*PROBES, ".*that QP has been destroyed"]
    assert_lines(report, [*own, *(RECALLED + cause for cause in causes)])


def test_turned_off_they_stay_off_after_a_failure(in_run, steps):
    report = in_run(f"{steps} probe send-late mistakes fail", status=1, env={"URNIC_EXPLAIN": "0"})
    assert report.stderr == "failed: fail\n"


def test_the_end_of_a_run_is_no_news_to_a_program_that_outlives_it(urnic, host, steps):
    # cat ends only when the program does.
    script = f"{urnic.cli} run -- {steps} outlive | cat"
    report = run([*host.as_user(), "sh", "-c", script])
    assert (report.stdout, report.stderr) == ("outlived\n", "")
