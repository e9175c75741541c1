"""Communication libraries and benchmarks between two devices."""

import re
from pathlib import Path

from harness.nic import PORTS
from harness.process import Process, assert_quiet, run

PROGRAMS = Path(__file__).resolve().parents[1] / "programs"
SUMS_IN_A_ROUND = 1 + 13 + 1021 + 100003


def compile_program(name, folder, *options, compiler="cc"):
    output = folder / name
    # Open MPI 5's mpicc does not start without a home.
    run([compiler, "-O1", "-Wall", "-Wextra", "-Werror", "-o", output, PROGRAMS / f"{name}.c",
         *options], env={"HOME": folder})
    return output


def meet(server, server_command, client, client_command, port, **options):
    """Runs two programs that meet on a TCP port, and returns the client once both have ended."""
    with Process([*server.launcher, *server_command], **options) as serving:
        serving.wait_until(lambda: server.is_listening(port), "it listened")
        report = client.run(*client_command, status=None, **options)
        assert report.status == 0 and serving.wait() == 0, f"{report}\n{serving}"
    assert_quiet(serving, report)
    return report


def ucx_perftest(server, client, transport, test, iterations=200):
    """A tag_ or ucp_ test goes through UCX's protocols, and any other straight to the transport."""
    port = next(PORTS)

    def command(end):
        words = ["ucx_perftest", "-p", port, "-n", iterations, "-w", 10, "-t", *test.split()]
        if not test.startswith(("tag_", "ucp_")):
            return [*words, "-x", transport, "-d", f"{end.device}:1"]
        return ["env", f"UCX_TLS={transport}", f"UCX_NET_DEVICES={end.device}:1", *words]

    # Debian 13's is built with MPI, and expects to be under mpirun unless it reads a terminal.
    with open("/dev/ptmx") as terminal:
        report = meet(server, command(server), client, [*command(client), server.address], port,
                      stdin=terminal)
    assert re.search(rf"Final:\s+{iterations}\s", report.stdout), repr(report)
    assert not re.search("UCX +(WARN|ERROR)", report.stdout + report.stderr), repr(report)


def fi_pingpong(server, client, provider, kind, largest):
    port = next(PORTS)
    command = ["fi_pingpong", "-c", "-p", provider, "-e", kind]
    report = meet(server, [*command, "-B", port],
                  client, [*command, "-P", port, server.address], port)
    assert re.search(rf"^64 +10 +=10 (?s:.*)^{largest} +10 +=10 ", report.stdout, re.M)


def check_allreduce(report, ranks, rounds):
    expected = [f"rank {rank} of {ranks}: {rounds * SUMS_IN_A_ROUND} sums, 0 wrong"
                for rank in range(ranks)]
    assert sorted(report.stdout.splitlines()) == expected, repr(report)


def counters(urnic, endpoint):
    """The sum over the daemon's devices."""
    devices = [device["counters"] for device in urnic.ask(endpoint, "stats")]
    return {name: sum(device[name] for device in devices) for name in devices[0]}
