"""scripts/bench works. Nothing here depends on speed."""

import json

import pytest

from harness.process import CHECKOUT, run

BENCH = CHECKOUT / "scripts/bench"


@pytest.mark.usefixtures("host")  # it needs a network namespace
def test_a_row_is_measured_saved_and_shown(build_dir, scratch):
    path = scratch / "bench.json"
    printed = run([BENCH, "--build", build_dir, "--only", "^write_bw$", "--dma", "mapped",
                   "--rounds", "1", "--json", path]).stdout

    [result] = json.loads(path.read_text())["results"]
    assert (result["name"], result["dma"], result["at_least"]) == ("write_bw", "mapped", 2.2)
    [ours], [peer] = result["ours"], result["peer"]
    assert result["summary"] == {"ours": ours, "peer": peer, "ratio": ours / peer,
                                 "met": ours / peer >= 2.2}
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
