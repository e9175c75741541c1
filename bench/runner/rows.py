"""What is measured, and against what. Rows that share a peer stand together."""

from . import cluster, crowded, footprint, guest, isolation, lcores, memory, ports, programs, stock
from .measure import Probe, Row
from .stock import ONE_SECOND

WRITE_64K = f"ib_write_bw -s 65536 {ONE_SECOND}"
LATENCY_ITERATIONS = 20000
UCX_SHM, LIBFABRIC_SHM = "UCX over shared memory", "libfabric over shared memory"


def perftest(command: str, *run_options: str) -> Probe:
    return Probe(lambda lab, dma: stock.perftest(lab, dma, command, run_options))


def latency(program: str, size: int = 64, iterations: int = LATENCY_ITERATIONS) -> Probe:
    return Probe(lambda lab, dma: stock.perftest_latency(lab, dma, program, size, iterations))


def tcp(size: int) -> Probe:
    return Probe(lambda *_: stock.tcp_bandwidth(size), depends_on_dma=False)


def ucx(test: str, size: int, iterations: int, transports: str = "tcp") -> Probe:
    return Probe(lambda lab, _: stock.ucx_perftest(lab, transports, test, size, iterations),
                 depends_on_dma=False)


def libfabric(size: int, iterations: int) -> Probe:
    return Probe(lambda lab, _: stock.libfabric_shared_memory(lab, size, iterations),
                 depends_on_dma=False)


def bandwidth_rows() -> list[Row]:
    kernel = (tcp(65536), "gbps")
    write = (perftest(WRITE_64K), "gbps")
    # The first second touches 128 MiB of buffers for the first time.
    many_qps = perftest("ib_write_bw -s 65536 -q 1024 -D 3 -f 1")
    one_large = perftest(f"ib_write_bw -s {1024 * 65536} -t 2 -Q 1 -D 3 -f 1")
    idle = Probe(lambda lab, dma: programs.beside_idle_qps(lab, dma, WRITE_64K))
    no_offloads = {verb: (perftest(f"ib_{verb}_bw -s 65536 {ONE_SECOND}",
                                   "--set", "device.offloads=false"), "gbps")
                   for verb in ("read", "write", "send")}
    limit = Probe(programs.machine_limit)
    return [
        Row("read_bw", "`ib_read_bw -s 65536`", "Gb/s",
            (perftest(f"ib_read_bw -s 65536 {ONE_SECOND}"), "gbps"),
            "kernel TCP", kernel),
        Row("write_bw", "`ib_write_bw -s 65536`", "Gb/s", write, "kernel TCP", kernel),
        Row("send_bw", "`ib_send_bw -s 65536`", "Gb/s",
            (perftest(f"ib_send_bw -s 65536 {ONE_SECOND}"), "gbps"), "kernel TCP", kernel),
        *(Row(f"no_offloads_{verb}_bw", f"`ib_{verb}_bw -s 65536` with offloads off", "Gb/s",
              ours, "kernel TCP", kernel) for verb, ours in no_offloads.items()),
        Row("shm_ucx_bw", "`ib_write_bw -s 65536`", "Gb/s", write,
            UCX_SHM, (ucx("tag_bw", 65536, 30000, "sm"), "gbps")),
        Row("shm_libfabric_bw", "`ib_write_bw -s 65536`", "Gb/s", write,
            LIBFABRIC_SHM, (libfabric(65536, 15000), "gbps")),
        Row("limit", "`ib_write_bw -s 65536`", "Gb/s", write, "the copies alone", (limit, "gbps")),
        Row("limit_no_offloads", "`ib_write_bw -s 65536` with offloads off", "Gb/s",
            no_offloads["write"], "the copies and ICRCs alone", (limit, "no_offloads")),
        Row("limit_many_qps", "`ib_write_bw` with 1,024 QPs", "Gb/s", (many_qps, "gbps"),
            "the copies alone, between as many buffers", (limit, "many_qps")),
        Row("loss", "`ib_write_bw` with 0.1% loss", "Gb/s",
            (perftest(WRITE_64K, "--loss", "0.1%"), "gbps"), "no loss", write),
        Row("many_qps", "`ib_write_bw` with 1,024 QPs", "Gb/s", (many_qps, "gbps"),
            "one QP", write),
        Row("many_qps_same_memory", "`ib_write_bw` with 1,024 QPs", "Gb/s", (many_qps, "gbps"),
            "one QP with as much memory", (one_large, "gbps")),
        Row("idle_qps", "`ib_write_bw` with 10,000 more QPs idle", "Gb/s", (idle, "gbps"),
            "none idle", (idle, "gbps_before")),
        Row("idle_qp_memory", "The daemon's memory for an idle QP", "KiB", (idle, "kib_per_qp")),
    ]


def small_message_rows() -> list[Row]:
    command = "ib_write_bw -s 64 -l 16 -Q 16"
    rate = (perftest(f"{command} {ONE_SECOND}"), "rate")
    rows = [Row("write_rate", f"`{command}`", "M/s", rate,
                "UCX over TCP", (ucx("tag_bw", 64, 300000), "rate")),
            Row("shm_ucx_rate", f"`{command}`", "M/s", rate,
                UCX_SHM, (ucx("tag_bw", 64, 2000000, "sm"), "rate"))]
    tag_lat = ucx("tag_lat", 64, LATENCY_ITERATIONS)
    read = latency("ib_read_lat")
    rows += [Row(f"read_lat_{figure}", f"`ib_read_lat -s 64`, {figure}", "µs", (read, figure),
                 "UCX over TCP, round trip", (tag_lat, f"{figure}_round_trip"))
             for figure in ("median", "mean")]
    rows += [Row(f"shm_{name}_lat", "`ib_read_lat -s 64`, mean", "µs", (read, "mean"),
                 f"{title}, round trip", (peer, "mean_round_trip"))
             for name, title, peer in (("ucx", UCX_SHM, ucx("tag_lat", 64, 200000, "sm")),
                                       ("libfabric", LIBFABRIC_SHM, libfabric(64, 100000)))]
    cores = Probe(lambda lab, _: programs.core_round_trip(lab), depends_on_dma=False)
    rows.append(Row("limit_lat", "`ib_read_lat -s 64`, median", "µs", (read, "median"),
                    "a round trip between two cores", (cores, "us")))
    for verb in ("write", "send"):
        probe = latency(f"ib_{verb}_lat")
        rows += [Row(f"{verb}_lat_{figure}", f"`ib_{verb}_lat -s 64`, {figure}", "µs",
                     (probe, figure), "UCX over TCP, one way", (tag_lat, figure))
                 for figure in ("median", "mean")]
    return rows


def allreduce_rows(ranks: int) -> list[Row]:
    ours = Probe(lambda lab, dma: crowded.allreduce_over_roce(lab, dma, ranks))
    peer = Probe(lambda lab, _: crowded.allreduce_over_tcp(lab, ranks), depends_on_dma=False)
    return [Row(f"allreduce_{ranks}_ranks_{size}", f"All-reduce of {label}, {ranks} ranks", "µs",
                (ours, f"us_{size}"), "Open MPI over TCP", (peer, f"us_{size}"))
            for label, size in crowded.ALLREDUCE_BYTES.items()]


def busy_machine_rows() -> list[Row]:
    work = "`ibv_rc_pingpong -s 64` beside a busy loop on each core"
    polling = (Probe(crowded.busy_pingpong), "us")
    events = Probe(lambda lab, dma: crowded.busy_pingpong(lab, dma, ["-e"]))
    kernel = Probe(lambda *_: crowded.busy_tcp_round_trip(), depends_on_dma=False)
    return [Row("busy_pingpong", work, "µs", polling, "kernel TCP there", (kernel, "us")),
            Row("busy_pingpong_events", work, "µs", polling, "the same with `-e`", (events, "us"))]


def steering_rows() -> list[Row]:
    udp = Probe(lambda lab, _: programs.udp_rate(lab), depends_on_dma=False)
    return [Row("vxlan", "VXLAN frames through 1,000 rules", "M/s",
                (Probe(programs.vxlan_rate), "rate"), "a kernel UDP socket", (udp, "rate"))]


def isolation_groups() -> list[list[Row]]:
    idle = Probe(isolation.beside_idle_contexts)
    churn = Probe(isolation.beside_churn)
    load = Probe(isolation.while_rules_load)
    gap = f"The longest gap in a stream while {isolation.RULES:,} rules load"
    return [
        [Row("idle_contexts",
             f"`ib_write_bw -s 64 -t 1` beside {isolation.IDLE_CONTEXTS} idle contexts", "M/s",
             (idle, "rate"), "none idle", (idle, "rate_before"), rounds=5)],
        [Row("churn", "64 KiB WRITEs while QPs and regions are made and destroyed", "Gb/s",
             (churn, "gbps"), "the stream alone", (churn, "gbps_alone")),
         Row("churn_rate", "A QP and a region made and destroyed beside that stream", "pairs/s",
             (churn, "rate"), "no stream", (churn, "rate_alone"))],
        [Row("rule_load_gap", f"{gap}, in the lcore's own time", "ms", (load, "own_ms"),
             "no rules loading", (load, "own_ms_quiet")),
         Row("rule_load_gap_elapsed", f"{gap}, in elapsed time", "ms", (load, "elapsed_ms"),
             "no rules loading", (load, "elapsed_ms_quiet"))],
    ]


def two_stream_row() -> Row:
    one = Probe(lambda lab, dma: lcores.two_read_streams(lab, dma, 1))
    two = Probe(lambda lab, dma: lcores.two_read_streams(lab, dma, 2))
    return Row("lcores_read", "Two `ib_read_bw -e -s 1048576` streams on two lcores", "Gb/s",
               (two, "gbps"), "one lcore", (one, "gbps"), rounds=5)


def lcore_cost_rows(packet_bytes: int, message_bytes: int) -> list[Row]:
    costs = Probe(lambda lab, dma: lcores.packet_costs(lab, dma, message_bytes))
    packet = f"{packet_bytes:,}-byte packet"
    rows = [Row(f"lcore_{figure}_{packet_bytes}", work, "ns", (costs, figure),
                "both ends on one lcore", (costs, "together"))
            for figure, work in (
                ("send", f"The sending lcore's time for a {packet}"),
                ("receive", f"The receiving lcore's time for a {packet}"),
                ("crossing", f"Extra time for a frame that crosses lcores, with {packet}s"))]
    checked = Probe(lambda lab, dma: lcores.packet_costs(lab, dma, message_bytes, offloads=False))
    return [*rows, Row(f"lcore_receive_{packet_bytes}_no_offloads",
                       f"The receiving lcore's time for a {packet}, with offloads off", "ns",
                       (checked, "receive"), "both ends on one lcore", (checked, "together"))]


def lcore_groups() -> list[list[Row]]:
    return [[two_stream_row()], lcore_cost_rows(4096, 65536), lcore_cost_rows(64, 64)]


def port_row(port: ports.Port) -> Row:
    ours = Probe(lambda lab, dma: ports.two_daemons(lab, dma, port, WRITE_64K))
    testpmd = Probe(lambda lab, _: ports.two_testpmds(lab, port), depends_on_dma=False)
    return Row(f"port_{port.driver}", f"Two daemons over {port.driver}, {port.frame_bytes:,} B",
               "M/s", (ours, "rate"), "`dpdk-testpmd`", (testpmd, "rate"))


def footprint_rows() -> list[Row]:
    start, rest = Probe(footprint.start_and_stop), Probe(footprint.at_rest)
    return [
        Row("start_time", "`urnic run -- true`", "s", (start, "seconds")),
        Row("start_memory", "`urnic run`, peak memory", "MiB", (rest, "mib")),
        Row("idle_cpu", "An idle daemon", "% of a core", (rest, "percent")),
    ]


def cluster_rows() -> list[Row]:
    hosts = f"{cluster.HOSTS} hosts"
    start, work = Probe(cluster.start_and_stop), Probe(cluster.allreduce)
    memory = f"The daemon's memory for each of {hosts}"
    return [
        Row("cluster_start", f"`urnic run --hosts {cluster.HOSTS} -- true`", "s",
            (start, "seconds")),
        Row("cluster_memory", memory, "MiB", (work, "mib_at_start"), rounds=1),
        Row("cluster_memory_peak", f"{memory}, at the peak of an all-reduce", "MiB",
            (work, "mib_at_peak"), rounds=1),
        *(Row(f"cluster_allreduce_{size}", f"All-reduce of {label} on {hosts}", "µs",
              (work, f"us_{size}"), rounds=1) for label, size in crowded.ALLREDUCE_BYTES.items()),
    ]


def fabric_rows() -> list[Row]:
    model = Probe(lambda lab, _: programs.fabric_model(lab), depends_on_dma=False)
    udp = Probe(lambda lab, _: programs.udp_rate(lab), depends_on_dma=False)
    stream = Probe(lambda lab, dma: cluster.stream_on_fabric(lab, dma, WRITE_64K))
    return [
        Row("fabric_model", "Packet-hops through the model, 4 KiB each", "M/s",
            (model, "rate"), "a kernel UDP socket", (udp, "rate")),
        Row("fabric_write_bw", f"`{WRITE_64K}` through a modelled switch, by the wall clock",
            "Gb/s", (stream, "gbps"), "kernel TCP", (tcp(65536), "gbps")),
    ]


def checker_rows(label: str, size: int, unit: str, figure: str) -> list[Row]:
    command = f"ib_send_bw -s {size}"
    checked = Probe(lambda lab, dma: programs.send_stream(lab, dma, size, ["--check"]))
    plain = Probe(lambda lab, dma: programs.send_stream(lab, dma, size, []))
    stream = f"{label} SENDs, each with its own buffers, under `--check`"
    return [
        Row(f"check_send_bw_{size}", f"`{command}` under `--check`", unit,
            (perftest(f"{command} {ONE_SECOND}", "--check"), figure),
            "the checker off", (perftest(f"{command} {ONE_SECOND}"), figure)),
        Row(f"check_stream_{size}", stream, unit, (checked, figure),
            "the checker off", (plain, figure)),
        Row(f"check_memory_{size}", f"Peak memory of those {label} SENDs", "MiB", (checked, "mib"),
            "the checker off", (plain, "mib")),
        Row(f"check_growth_{size}", f"Peak memory of those {label} SENDs", "MiB", (checked, "mib"),
            "after a twentieth of them", (checked, "early_mib")),
    ]


def registration_rows(label: str, size: int, state: str) -> list[Row]:
    probe = Probe(lambda lab, dma: memory.registration(lab, dma, size, state))
    name, work = f"{label[0]}{label[2].lower()}_{state}", f"{label}, {state}"
    rows = []
    for verb in ("register", "deregister"):
        rows.append(Row(f"memory_{verb}_{name}", f"{verb.capitalize()} {work}", "µs", (probe, verb),
                        "a copy to fresh pages", (probe, "copy_to_fresh")))
        if state == "touched":
            rows.append(Row(f"memory_{verb}_{name}_warm", f"{verb.capitalize()} {work}", "µs",
                            (probe, verb), "a copy to touched pages", (probe, "copy_to_touched")))
    return [*rows, Row(f"memory_extra_{name}", f"Peak extra memory for {work}", "MiB",
                       (probe, "extra_mib"))]


def process_rows(state: str) -> list[Row]:
    ours = Probe(lambda lab, dma: memory.process_costs(lab, dma, state))
    bare = Probe(lambda lab, _: memory.process_costs(lab, None, "unregistered"))
    return [Row(f"memory_{figure.removesuffix('_us')}_{state}", f"{work}, 64 MiB {state}", unit,
                (ours, figure), "no shim", (bare, figure))
            for figure, work, unit in (
                ("free_small", "`malloc` and `free` of 64 B", "ns"),
                ("free_large", "`malloc` and `free` of 1 MiB", "ns"),
                ("fork_us", "`fork` and `wait`", "µs"),
                ("spawn_us", "Starting `/bin/true`", "µs"))]


def memory_groups() -> list[list[Row]]:
    sizes = {"4 KiB": 4 << 10, "1 MiB": 1 << 20, "1 GiB": 1 << 30}
    return [*(registration_rows(label, size, state)
              for label, size in sizes.items() for state in ("touched", "untouched")),
            process_rows("unregistered"), process_rows("registered")]


def emulated_rows() -> list[Row]:
    command = "ib_write_bw -s 65536 -D 4 -f 1"
    ours = Probe(lambda lab, dma: guest.on_urnic(lab, dma, command))
    rxe = Probe(lambda lab, _: guest.on_rxe(lab, command), depends_on_dma=False)
    return [Row("rxe_emulated", "`ib_write_bw -s 65536`, under emulation", "Gb/s", (ours, "gbps"),
                "rxe in the same guest", (rxe, "gbps"))]


def sweep_rows(size: int) -> list[Row]:
    iterations = min(5000, (512 << 20) // size)
    return [
        Row(f"sweep_bw_{size}", f"`ib_write_bw -s {size}`", "Gb/s",
            (perftest(f"ib_write_bw -s {size} {ONE_SECOND}"), "gbps"),
            "kernel TCP", (tcp(size), "gbps"), message_bytes=size, rounds=1),
        Row(f"sweep_lat_{size}", f"`ib_read_lat -s {size}`, median", "µs",
            (latency("ib_read_lat", size, iterations), "median"), "UCX over TCP, round trip",
            (ucx("tag_lat", size, iterations), "median_round_trip"), message_bytes=size, rounds=1),
    ]


def row_groups() -> list[list[Row]]:
    """Each group finishes its rounds before the next begins."""
    return [bandwidth_rows(), small_message_rows(), allreduce_rows(4), allreduce_rows(8),
            busy_machine_rows(), steering_rows(),
            *isolation_groups(), *lcore_groups(),
            [port_row(port) for port in ports.PORTS], footprint_rows(), cluster_rows(),
            fabric_rows(), checker_rows("64 B", 64, "M/s", "rate"),
            checker_rows("64 KiB", 65536, "Gb/s", "gbps"), *memory_groups(),
            emulated_rows(), *(sweep_rows(4 ** power) for power in range(3, 11))]
