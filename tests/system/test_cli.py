"""The command lines of `urnic` and `urnicd`, and the commands that talk to a running daemon."""

import ipaddress
import json
import shutil
import signal
import socket

import pytest

from harness.nic import run_pair
from harness.process import AS_ORDINARY_USER, TIMEOUT_SECONDS, Process, run


@pytest.fixture
def config(scratch):
    path = scratch / "urnicd.toml"
    path.write_text('[[device]]\nname = "lab0"\nmtu = 1500\naddresses = ["127.0.9.1/24"]\n')
    return path


@pytest.fixture
def control_socket(urnic, config, scratch):
    with urnic.serving(AS_ORDINARY_USER, scratch / "control.sock", "--config", config):
        yield scratch / "control.sock"


@pytest.mark.parametrize("command", ["", "run", "exec", "device", "stats"])
def test_help_at_every_level(urnic, command):
    assert f"Usage: urnic {command}" in run([urnic.cli, *command.split(), "--help"]).stdout


def test_both_programs_have_one_version(urnic):
    version = run([urnic.cli, "--version"]).stdout.split()[1]
    assert run([urnic.daemon, "--version"]).stdout == f"urnicd {version}\n"


@pytest.mark.parametrize("arguments, status, message", [
    ("", 2, "subcommand is required"),
    ("frobnicate", 2, "frobnicate"),
    ("device -- extra", 2, "extra"),
    ("run", 125, "no command to run"),
    ("run ls -l", 125, "urnic run [OPTIONS] -- COMMAND"),
    ("run --nodes 0 -- true", 125, "--nodes: Value 0 not in range"),
    ("run --frobnicate -- true", 125, "'--frobnicate' is not an option"),
    ("--json run -- true", 125, "--json does not apply"),
    ("device", 1, "cannot reach urnicd at /nonexistent/urnic.sock"),
    ("stats --socket /nonexistent/other", 1, "cannot reach urnicd at /nonexistent/other"),
    ("exec -- echo ran", 125, "start urnicd"),
])
def test_urnic_explains_mistakes(urnic, arguments, status, message):
    process = run([*AS_ORDINARY_USER, urnic.cli, *arguments.split()], status=status)
    assert message in process.stderr and process.stdout == ""


@pytest.mark.parametrize("arguments, status, message", [
    ("", 2, "--config FILE or --interface NAME"),
    ("--config a --interface b", 2, "excludes"),
    ("--config a --log-level loud", 2, "loud"),
    ("--config a --ready-fd 99", 2, "99 is not an open descriptor"),
    ("--config /nonexistent/a.toml", 1, "/nonexistent/a.toml: No such file"),
    ("--interface no-such", 1, "'no-such' does not exist"),
])
def test_urnicd_explains_mistakes(urnic, arguments, status, message):
    assert message in run([*AS_ORDINARY_USER, urnic.daemon, *arguments.split()], status).stderr


def test_check_prints_the_configuration_or_its_first_error(urnic, config):
    command = [*AS_ORDINARY_USER, urnic.daemon, "--config", config, "--check"]
    assert "lab0: switch mac 02:75:7f:00:09:01 mtu 1500" in run(command).stdout
    config.write_text("[[device]]\nmtu = 1\n")
    assert f"{config}:2: device.mtu: expected" in run(command, status=1).stderr


def test_sigint_stops_the_daemon_and_removes_its_socket(urnic, config, scratch):
    with urnic.serving(AS_ORDINARY_USER, scratch / "control.sock", "--config", config) as daemon:
        assert (scratch / "control.sock").is_socket()
        daemon.signal(signal.SIGINT)
        assert daemon.wait() == 0
    assert not (scratch / "control.sock").exists()


def test_exec_takes_a_relative_socket_and_passes_on_the_status(urnic, control_socket):
    process = run([*AS_ORDINARY_USER, urnic.cli, "exec", "--socket", control_socket.name, "--",
                   "sh", "-c", "cd /; ibv_devices; exit 9"], status=9, cwd=control_socket.parent)
    assert "lab0" in process.stdout


@pytest.mark.parametrize("name, links", [("with space", 0), ("with:colon", 1)])
def test_exec_from_an_awkward_prefix(urnic, control_socket, scratch, name, links):
    moved = shutil.copytree(urnic.prefix, scratch / name, symlinks=True)
    process = run([*AS_ORDINARY_USER, moved / "bin/urnic", "exec", "--", "ibv_devices"],
                  env={"URNIC_SOCKET": control_socket, "XDG_RUNTIME_DIR": scratch})
    assert "lab0" in process.stdout and len(list(scratch.glob("urnic-links-*/*"))) == links


def test_device_lists_what_run_made(urnic, devices):
    listed = urnic.ask(devices[0], "device")
    text = devices[0].run(urnic.cli, "device").stdout
    assert [device["name"] for device in listed] == ["urnic0", "urnic1"]
    for device, endpoint in zip(listed, devices):
        assert (device["port"], device["mtu"], device["active_mtu"]) == ("switch", 4200, 4096)
        link_local, ipv4, ipv6 = (gid["address"] for gid in device["gids"])
        assert ipaddress.ip_address(link_local).is_link_local
        assert ipv4.removeprefix("::ffff:") == endpoint.address
        assert ipv6.startswith("fd")
        assert f"{endpoint.device}: state active port switch mtu 4200" in text
        assert f"gid 2 {ipv6}" in text


def test_stats_count_traffic_and_hide_zeros(urnic, devices):
    run_pair(*devices, "ibv_rc_pingpong -g 1 -n 50")
    [stats] = urnic.ask(devices[0], "stats", "urnic1")
    assert stats["name"] == "urnic1" and stats["counters"]["rx_packets"] >= 50

    def shown(*options):
        return set(devices[0].run(urnic.cli, "stats", "urnic1", *options).stdout.split())

    zeros = {name for name, count in stats["counters"].items() if count == 0}
    assert zeros and not zeros & shown() and "rx_packets" in shown()
    assert zeros <= shown("--all")


def test_stats_names_an_unknown_device(urnic, devices):
    assert "urnic7" in devices[0].run(urnic.cli, "stats", "urnic7", status=1).stderr


@pytest.mark.parametrize("reply, message", [
    (b"", "hung up without answering"),
    (b"hello\n", "not version 1 of the control protocol"),
    (b'{"version":2,"ok":true,"result":[]}\n', "not version 1 of the control protocol"),
    (b'{"version":1,"ok":false,"error":{"code":"EPERM","message":"not you"}}\n', "urnic: not you"),
])
def test_a_bad_reply_is_explained(urnic, scratch, reply, message):
    with socket.create_server(str(scratch / "mock.sock"), family=socket.AF_UNIX) as server:
        server.settimeout(TIMEOUT_SECONDS)
        with Process([urnic.cli, "--socket", scratch / "mock.sock", "device"]) as process:
            with server.accept()[0] as connection:
                assert json.loads(connection.recv(4096)) == {"version": 1, "command": "device.list"}
                connection.sendall(reply)
            assert process.wait() == 1 and message in process.stderr


def test_without_a_daemon_the_shim_says_so_once_and_lists_no_device(urnic):
    process = run([*AS_ORDINARY_USER, "env", f"LD_PRELOAD={urnic.shim}", "ibv_devices"], None)
    assert process.status in (0, 1) and "urnic" not in process.stdout
    [line] = [line for line in process.stderr.splitlines() if "urnic" in line]
    assert "/nonexistent/urnic.sock" in line
