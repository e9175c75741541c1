"""scripts/bench works. Nothing here depends on speed."""

import json
import os

import pytest

from harness.process import CHECKOUT, run

BENCH = CHECKOUT / "scripts/bench"


@pytest.mark.usefixtures("host")  # it needs a network namespace
def test_a_row_is_measured_saved_and_shown(build_dir, scratch):
    path = scratch / "bench.json"
    printed = run([BENCH, "--build", build_dir, "--only", "^write_bw$", "--dma", "mapped",
                   "--rounds", "1", "--json", path]).stdout

    [result] = json.loads(path.read_text())["results"]
    assert (result["name"], result["dma"]) == ("write_bw", "mapped")
    [ours], [peer] = result["ours"], result["peer"]
    assert result["summary"] == {"ours": ours, "peer": peer, "ratio": ours / peer}
    assert run([BENCH, "--show", path]).stdout == printed
    assert "| `ib_write_bw -s 65536`, Gb/s | kernel TCP |" in run(
        [BENCH, "--show", path, "--markdown"]).stdout


@pytest.mark.usefixtures("host")
def test_the_memory_rows_are_measured_in_both_modes(build_dir, scratch):
    path = scratch / "bench.json"
    run([BENCH, "--build", build_dir, "--only", "^memory_.*(1m_touched|_registered)$", "--quick",
         "--rounds", "1", "--json", path])

    results = json.loads(path.read_text())["results"]
    names = ["register_1m_touched", "deregister_1m_touched", "extra_1m_touched",
             *(f"{work}_registered" for work in ("free_small", "free_large", "fork", "spawn"))]
    assert [(result["name"], result["dma"]) for result in results] == [
        (f"memory_{name}", dma) for name in names for dma in ("mapped", "copy")]
    assert all(result["summary"]["ratio"] > 0 for result in results if result["peer_title"])


def measure_quickly(build_dir, scratch, names):
    """Takes one short round of the named rows, and gives their medians by name."""
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("these rows need two cores")
    path = scratch / "bench.json"
    run([BENCH, "--build", build_dir, "--only", f"^({'|'.join(names)})$", "--dma", "mapped",
         "--quick", "--rounds", "1", "--json", path])
    medians = {each["name"]: each["summary"] for each in json.loads(path.read_text())["results"]}
    assert list(medians) == names
    return medians


@pytest.mark.usefixtures("host")
@pytest.mark.parametrize("name", ["idle_contexts", "lcores_read"])
def test_a_stream_is_measured_in_both_of_its_settings(build_dir, scratch, name):
    medians = measure_quickly(build_dir, scratch, [name])[name]

    assert medians["ours"] > 0 and medians["peer"] > 0


@pytest.mark.usefixtures("host")
def test_a_stream_and_the_churn_beside_it_both_make_progress(build_dir, scratch):
    for medians in measure_quickly(build_dir, scratch, ["churn", "churn_rate"]).values():
        assert medians["ours"] > 0 and medians["peer"] > 0


@pytest.mark.usefixtures("host")
def test_a_gap_in_the_lcores_own_time_is_no_longer_than_the_elapsed_one(build_dir, scratch):
    own, elapsed = measure_quickly(build_dir, scratch,
                                   ["rule_load_gap", "rule_load_gap_elapsed"]).values()

    assert 0 < own["ours"] <= elapsed["ours"]
    assert 0 < own["peer"] <= elapsed["peer"]


@pytest.mark.usefixtures("host")
def test_the_costs_of_a_packet_are_measured_at_each_end(build_dir, scratch):
    names = [f"lcore_{figure}_4096" for figure in ("send", "receive", "crossing")]
    send, receive, crossing = measure_quickly(build_dir, scratch, names).values()

    assert send["ours"] > 0 and receive["ours"] > 0
    # Acknowledgements cross too, so the extra time is spread over more frames than the requests.
    extra = send["ours"] + receive["ours"] - send["peer"]
    assert 0 < crossing["ours"] / extra < 1


@pytest.mark.usefixtures("host")
@pytest.mark.parametrize("names", [
    ["allreduce_4_ranks_8", "allreduce_4_ranks_1048576"],
    ["busy_pingpong", "busy_pingpong_events"],
    ["no_offloads_send_bw"],
    ["shm_ucx_bw", "shm_libfabric_bw", "shm_ucx_rate", "shm_ucx_lat", "shm_libfabric_lat"],
], ids=lambda names: names[0])
def test_stock_programs_are_measured_beside_their_peers(build_dir, scratch, names):
    for medians in measure_quickly(build_dir, scratch, names).values():
        assert medians["ours"] > 0 and medians["peer"] > 0


def saved_run(path, rows):
    """Writes what --json would for rows of (urnic's samples, the peer's samples), by name."""
    results = [{"name": name, "dma": "mapped", "work": name.title(), "unit": "Gb/s",
                "peer_title": "TCP" if peer else "", "message_bytes": None, "ours": ours,
                "peer": peer, "left_out": "", "error": "", "summary": {}}
               for name, (ours, peer) in rows.items()]
    path.write_text(json.dumps({"machine": "2 cores", "date": "2026-01-01", "is_quick": False,
                                "results": results}))
    return path


def table_in(output):
    return [line for line in output.splitlines() if line.startswith("| ")]


def test_the_table_has_medians_and_the_lowest_round(scratch):
    path = saved_run(scratch / "run.json", {"paired": ([40, 30, 38], [20, 20, 20]),
                                            "alone": ([-2, 5, 1], [])})

    assert table_in(run([BENCH, "--show", path, "--markdown"]).stdout) == [
        "| Work | Peer | Default / peer |",
        "| Paired, Gb/s | TCP | 38.0 / 20.0 = 1.90x (1.50-2.00) |",
        "| Alone, Gb/s |  | 1.00 (-2.00 to 5.00) |"]


def test_two_runs_are_compared_row_by_row(scratch):
    old = saved_run(scratch / "old.json", {"both": ([40], [20]), "zero": ([0], []),
                                           "gone": ([1], [])})
    new = saved_run(scratch / "new.json", {"both": ([30], [10]), "zero": ([0], []),
                                           "added": ([2], [])})
    command = [BENCH, "--show", new, "--compare", old]

    assert table_in(run([*command, "--markdown"]).stdout) == [
        "| row | dma | unit | old | new | new/old | old ratio | new ratio | new/old |",
        "| both | mapped | Gb/s | 40.0 | 30.0 | 0.750x | 2.00x | 3.00x | 1.50x |",
        "| zero | mapped | Gb/s | 0.00 | 0.00 |  |  |  |  |",
        "| gone | mapped | Gb/s | 1.00 | left out: not in this run |  |  |  |  |",
        "| added | mapped | Gb/s | left out: not in this run | 2.00 |  |  |  |  |"]
    assert run(command).stdout.splitlines()[3].split() == [
        "both", "mapped", "Gb/s", "40.0", "30.0", "0.750x", "2.00x", "3.00x", "1.50x"]
    assert "name the newer one with --show" in run([BENCH, "--compare", old], status=2).stderr


@pytest.mark.usefixtures("host")
def test_a_cluster_is_measured(build_dir, scratch):
    start, memory, peak, allreduce = (medians["ours"] for medians in measure_quickly(
        build_dir, scratch,
        ["cluster_start", "cluster_memory", "cluster_memory_peak", "cluster_allreduce_8"]).values())

    assert start > 0 and 0 < memory <= peak and allreduce > 0
