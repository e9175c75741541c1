"""Where explanations go, and who may read what. tests/verbs has the mistakes themselves."""

import json
import signal

import pytest

from harness.nic import PORTS
from harness.process import IS_ROOT, Process, run

ORDERED = "reg_mr: it failed on command"
TOO_SMALL = "holds 100 bytes, and the message has at least 1000"


def fail_a_registration(urnic):
    return ["sh", "-c", f"{urnic.cli} fault verb urnic0 reg_mr && ibv_rc_pingpong -d urnic0 -g 1"]


def send_too_much(server, client):
    """Gives both pingpongs once they have failed."""
    port = next(PORTS)
    pingpong = ["ibv_rc_pingpong", "-g", 1, "-p", port]
    with Process([*server.launcher, *pingpong, "-d", server.device, "-s", 100]) as serving:
        serving.wait_until(lambda: server.is_listening(port), "it listened")
        sender = client.run(*pingpong, "-d", client.device, "-s", 1000, server.address, status=1)
        assert serving.wait() == 1
    return serving, sender


def test_the_reason_comes_once_and_before_the_complaint(urnic, host):
    lines = run([*host.as_user(), urnic.cli, "run", "--", *fail_a_registration(urnic)],
                status=1).stderr.splitlines()
    assert len(lines) == 2 and ORDERED in lines[0] and "Couldn't register MR" in lines[1], lines


@pytest.mark.parametrize("options, env", [(["--no-explain"], {}), ([], {"URNIC_EXPLAIN": "0"})])
def test_they_can_be_turned_off(urnic, host, options, env):
    command = [*host.as_user(), urnic.cli, "run", *options, "--", *fail_a_registration(urnic)]
    assert run(command, status=1, env=env).stderr == "Couldn't register MR\n"


def test_both_programs_and_a_follower_are_told(urnic, devices):
    with Process([*devices[0].launcher, urnic.cli, "events", "--follow", "--json"]) as follower:
        for process in send_too_much(*devices):
            reason, complaint = process.stderr.splitlines()[:2]
            assert TOO_SMALL in reason and "Failed status" in complaint, repr(process)
        follower.wait_until(lambda: follower.stdout.count("\n") >= 2, "it had shown both")
    events = [json.loads(line) for line in follower.stdout.splitlines()]
    assert events == urnic.ask(devices[0], "events")
    assert [(event["kind"], event["device"], event["qp"]) for event in events] == [
        ("error", "urnic0", 0x11), ("error", "urnic1", 0x11)]


def test_the_run_shows_what_no_program_asks_for(urnic, host):
    """The server waits for its client, and neither polls nor reads events."""
    script = ("ibv_rc_pingpong -d urnic0 -g 1 & "
              f"until {urnic.cli} fault qp urnic0 0x11 2>/dev/null; do sleep 0.05; done; "
              "cat; kill $!")
    with Process([*host.as_user(), urnic.cli, "run", "--", "sh", "-c", script]) as session:
        session.wait_until(lambda: "on command" in session.stderr, "the daemon had logged it")
        assert session.wait() == 0 and session.stderr.count("\n") == 1, repr(session)


def test_a_killed_program_is_not_blamed_for_its_memory(urnic, devices):
    server, client = devices
    port = next(PORTS)
    perftest = ["ib_write_bw", "-F", "-D", 100, "-p", port, "-d"]
    with Process([*server.launcher, *perftest, server.device]) as serving:
        serving.wait_until(lambda: server.is_listening(port), "it listened")
        with Process([*client.launcher, *perftest, client.device, server.address]) as sending:
            sending.wait_until(lambda: urnic.counters(server)["rx_write_requests"], "data flowed")
            serving.signal(signal.SIGKILL)
            assert sending.wait() != 0
    assert "program has ended" in sending.stderr or "has no QP" in sending.stderr, repr(sending)
    assert [event["device"] for event in urnic.ask(client, "events")] == [client.device]


@pytest.mark.skipif(not IS_ROOT, reason="only root can become another user")
def test_a_stranger_learns_less_than_the_log(urnic, host, scratch):
    (scratch / "urnicd.toml").write_text('[[device]]\nname = "urnic0"\n'
                                         'addresses = ["127.0.100.1/24"]\n')
    socket = scratch / "control.sock"
    with urnic.serving(host.as_admin, socket, "--config", scratch / "urnicd.toml") as daemon:
        socket.chmod(0o666)
        operator, stranger = (urnic.endpoint(host, socket, "127.0.100.1") for _ in range(2))
        stranger.launcher = [*host.as_user(), "env", "URNIC_EXPLAIN=1",
                             *stranger.launcher[len(host.as_admin):]]
        serving, sender = send_too_much(operator, stranger)
        assert "the message is longer than the receive" in sender.stderr
        assert "100 bytes" not in sender.stderr and "urnic: " not in serving.stderr
        daemon.wait_until(lambda: daemon.stderr.count(TOO_SMALL) == 2, "it had logged both ends")
        for command in (["events"], ["fault", "fatal", "urnic0"]):
            assert "operator" in stranger.run(urnic.cli, *command, status=1).stderr
