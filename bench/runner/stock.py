"""The stock benchmarks: perftest, qperf, ucx_perftest and fi_pingpong."""

import os

from .lab import TCP_PORTS, Endpoint, Lab
from .process import (Command, Environment, Process, find_numbers, is_listening, on_cores, run,
                      two_cpus)

# A probe's figures, by name.
Figures = dict[str, float]

NUMBER = r"([\d.]+)"
# perftest counts the completions of one second.
ONE_SECOND = "-D 1 -f 0"
# Debian 13's ucx_perftest expects to be under mpirun unless its input is a terminal.
ON_A_TERMINAL = ["sh", "-c", 'exec "$@" </dev/ptmx', "sh"]


def run_pair(port: int, server: Command, client: Command, server_env: Environment,
             client_env: Environment) -> str:
    with Process(server, server_env) as serving:
        serving.wait_until(lambda: is_listening(port), "it listened")
        report = run(client, client_env)
        serving.finish()
    return report


def perftest_words(command: str) -> list[str]:
    return [*command.split(), "-x", "1", "-F"]


def perftest_figures(report: str) -> Figures:
    def columns(count: int) -> list[float]:
        return find_numbers(r"#bytes.*\n" + count * rf"\s*{NUMBER}\s", report)

    if "t_typical" in report:
        *_, median, mean = columns(6)
        return {"median": median, "mean": mean}
    # The rate, in millions a second, is printed with more digits than the bandwidth.
    size, *_, rate = columns(5)
    return {"gbps": rate * size * 8e-3, "rate": rate}


def perftest_commands(server: Endpoint, client: Endpoint,
                      command: str) -> tuple[int, Command, Command]:
    """A new TCP port, and the server's and the client's command lines for it."""
    port = next(TCP_PORTS)
    words = [*perftest_words(command), "-p", port]
    return port, [*words, "-d", server.device], [*words, "-d", client.device, server.address]


def perftest_between(server: Endpoint, client: Endpoint, command: str) -> Figures:
    port, server_command, client_command = perftest_commands(server, client, command)
    return perftest_figures(run_pair(port, server_command, client_command, server.env, client.env))


def perftest(lab: Lab, dma: str, command: str, run_options: Command = ()) -> Figures:
    with lab.devices(dma, run_options) as (server, client):
        return perftest_between(server, client, command)


def perftest_latency(lab: Lab, dma: str, program: str, size: int, iterations: int) -> Figures:
    with on_cores(2):
        return perftest(lab, dma, f"{program} -s {size} -n {lab.iterations(iterations)}")


def qperf(test: str, size: int) -> str:
    port = next(TCP_PORTS)
    words = ["qperf", "--listen_port", port]
    with Process(words) as server:
        server.wait_until(lambda: is_listening(port), "it listened")
        return run([*words, "127.0.0.1", "--time", 1, "--unify_units", "--precision", 5,
                    "--msg_size", size, test])


def tcp_bandwidth(size: int) -> Figures:
    report = qperf("tcp_bw", size)
    return {"gbps": find_numbers(rf"bw\s*=\s*{NUMBER} bytes/sec", report)[0] * 8e-9}


def tcp_round_trip(size: int) -> Figures:
    report = qperf("tcp_lat", size)
    return {"us": find_numbers(rf"latency\s*=\s*{NUMBER} ns", report)[0] * 2e-3}


def on_a_core_each() -> tuple[Command, Command]:
    """For two ends that spin, which would be far slower if the scheduler let them share a core."""
    cpus = sorted(os.sched_getaffinity(0))[:2]
    return ["taskset", "-c", cpus[0]], ["taskset", "-c", cpus[-1]]


def ucx_perftest(lab: Lab, transports: str, test: str, size: int, iterations: int) -> Figures:
    port = next(TCP_PORTS)
    env = {**os.environ, "UCX_TLS": transports, "UCX_NET_DEVICES": "lo"}
    server, client = ([*ON_A_TERMINAL, *pinned, "ucx_perftest", "-p", port]
                      for pinned in on_a_core_each())
    count = lab.iterations(iterations)
    report = run_pair(port, server, [*client, "127.0.0.1", "-t", test, "-s", size, "-n", count,
                                     "-w", count // 10, "-f", "-v"], env, env)
    # The "overall" columns cover the whole run. Latencies are half a round trip.
    _, median, _, mean, _, _, _, rate = find_numbers(",".join(8 * [r"([\d.]+|inf)"]), report)
    return {"median": median, "mean": mean, "median_round_trip": 2 * median,
            "mean_round_trip": 2 * mean, "rate": rate / 1e6, "gbps": rate * size * 8e-9}


def libfabric_shared_memory(lab: Lab, size: int, iterations: int) -> Figures:
    two_cpus()  # it never yields, so on one core each message would take a time slice
    port = next(TCP_PORTS)
    server, client = ([*pinned, "fi_pingpong", "-p", "shm", "-e", "rdm", "-S", size,
                       "-I", lab.iterations(iterations)] for pinned in on_a_core_each())
    report = run_pair(port, [*server, "-B", port], [*client, "-P", port, "127.0.0.1"], None, None)
    # The columns are MB/sec, usec/xfer and Mxfers/sec. A transfer is half a round trip.
    megabytes, one_way, _ = find_numbers(rf"s +{NUMBER} +{NUMBER} +{NUMBER}$", report)
    return {"gbps": megabytes * 8e-3, "mean_round_trip": 2 * one_way}
