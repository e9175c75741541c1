"""scripts/bench works. Nothing here depends on speed."""

import json

import pytest

from harness.process import CHECKOUT, run

BENCH = CHECKOUT / "scripts/bench"


@pytest.mark.usefixtures("host")  # it needs a network namespace
def test_a_row_is_measured_saved_and_shown(build_dir, scratch):
    path = scratch / "bench.json"
    printed = run([BENCH, "--build", build_dir, "--only", "^write_bw$", "--dma", "copy",
                   "--rounds", "1", "--json", path]).stdout

    [result] = json.loads(path.read_text())["results"]
    assert (result["name"], result["dma"], result["at_least"]) == ("write_bw", "copy", 1)
    [ours], [peer] = result["ours"], result["peer"]
    assert result["summary"] == {"ours": ours, "peer": peer, "ratio": ours / peer,
                                 "met": ours >= peer}
    assert run([BENCH, "--show", path]).stdout == printed
    assert "| `ib_write_bw -s 65536`, Gb/s | kernel TCP |" in run(
        [BENCH, "--show", path, "--markdown"]).stdout
