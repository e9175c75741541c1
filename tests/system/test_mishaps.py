"""Stock programs whose daemon dies, and scripts/soak."""

import contextlib
import json
import os
import signal
import socket
import struct

import pytest

from harness.nic import PORTS
from harness.process import CHECKOUT, Process, run, wait_until

SOAK = CHECKOUT / "scripts/soak"
FLUSHED = "Work Request Flushed Error"
ENDLESS = {
    "ibv_rc_pingpong -g 1 -n 1000000000": FLUSHED,
    "ibv_rc_pingpong -g 1 -n 1000000000 -e": FLUSHED,
    "ibv_rc_pingpong -g 1 -n 1000000000 -t": FLUSHED,
    "ibv_srq_pingpong -g 1 -n 1000000000": FLUSHED,
    "ib_send_bw -x 1 -F -n 5000000": "Completion with error",
}


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "term"])
def test_stock_programs_fail_when_the_daemon_dies(urnic, host, ending):
    script = "echo $URNIC0_ADDR $URNIC_SOCKET $LD_PRELOAD; exec cat"
    with contextlib.ExitStack() as stack:
        session = stack.enter_context(
            Process([*host.as_user(), urnic.cli, "run", "--", "sh", "-c", script]))
        address, path, preload = session.first_line().split()
        control = stack.enter_context(socket.socket(socket.AF_UNIX))
        control.connect(path)
        stream = stack.enter_context(control.makefile("rw"))

        def listed(command):
            print(json.dumps({"command": command}), file=stream, flush=True)
            return json.loads(stream.readline())["result"]["items"]

        def start(command):
            return stack.enter_context(Process(
                [*host.as_user(), "env", f"URNIC_SOCKET={path}", f"LD_PRELOAD={preload}",
                 *command.split()]))

        # The threads of rping race to say what went wrong.
        expected = {start(f"rping -s -a {address}"): ""}
        servers = {f"{command} -p {port}": (words, port)
                   for (command, words), port in zip(ENDLESS.items(), PORTS)}
        expected |= {start(f"{command} -d urnic0"): words
                     for command, (words, _) in servers.items()}
        wait_until(lambda: listed("connection.list") and
                   all(host.is_listening(port) for _, port in servers.values()), "all listened")
        expected[start(f"rping -c -a {address}")] = ""
        expected |= {start(f"{command} -d urnic1 {address}"): words
                     for command, (words, _) in servers.items()}
        wait_until(lambda: len({qp["pid"] for qp in listed("qp.list") if qp["rx_packets"] > 4}) ==
                   len(expected), "all had traffic")

        pid, = struct.unpack("i", control.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))
        os.kill(pid, ending)
        for program, words in expected.items():
            # A daemon that stops in order may close one end of rping first. The other then hears
            # a disconnect, which rping takes for success.
            status = program.wait()
            is_disconnected = ending == signal.SIGTERM and "DISCONNECT EVENT" in program.stderr
            assert status > 0 or (status == 0 and is_disconnected), repr(program)
            assert words in program.stderr, repr(program)


@pytest.mark.parametrize("dma", ["copy", "mapped"])
def test_a_short_soak_passes(build_dir, dma):
    report = run([SOAK, "--build", build_dir, "--dma", dma, "--only", "traffic",
                  "--minutes", "0.02"], timeout=300).stdout
    assert "killed" in report and "mbufs 0" in report and report.endswith("passed\n")


@pytest.mark.parametrize("script, verdict", [
    ("exit 2", "wrong data"),
    ("kill -ABRT $$", "crash"),
    ("exit 3", "a failure that nothing explains"),
])
def test_the_soak_tells_what_it_did_not_cause(build_dir, scratch, script, verdict):
    client = scratch / "client"
    client.write_text(f"#!/bin/sh\nulimit -c 0\n{script}\n")
    client.chmod(0o755)
    assert f"FAILED: {verdict}" in run([SOAK, "--build", build_dir, "--client", client], 1).stderr
