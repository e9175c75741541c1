"""Draws the sweep over message sizes, with gnuplot."""

import statistics
from pathlib import Path

from .process import Failure, Process
from .results import Result, Run

STYLES = {"mapped": "lc '#0072b2' pt 7", "copy": "lc '#d55e00' pt 5",
          "peer": "lc '#666666' pt 9 dt 2"}

PREAMBLE = """
set encoding utf8
set terminal svg size 900,360 font 'sans-serif,13' background 'white' noenhanced
set output '{path}'
set multiplot layout 1,2
set logscale x 2
set xlabel 'Message size, bytes'
set xtics nomirror ('64' 64, '256' 256, '1K' 2**10, '4K' 2**12, '16K' 2**14, '64K' 2**16, \\
                    '256K' 2**18, '1M' 2**20)
set ytics nomirror
unset mytics
set border 3
set grid lc '#dddddd' dt 1
set key below Left reverse
"""


def panel(results: list[Result], settings: str) -> str:
    curves = {}
    for dma, title in (("mapped", "urnic"), ("copy", "urnic --dma copy")):
        curves[title, dma] = {result.message_bytes: result.ours
                              for result in results if result.dma == dma}
    curves[results[0].peer_title, "peer"] = {each.message_bytes: each.peer for each in results}
    curves = {key: points for key, points in curves.items() if points}
    lines = [settings, f"set ylabel '{results[0].unit}'", "plot " + ", ".join(
        f"'-' with linespoints lw 2 ps 0.6 {STYLES[style]} title '{title}'"
        for title, style in curves)]
    for points in curves.values():
        lines += [*(f"{size} {statistics.median(points[size])}" for size in points), "e"]
    return "\n".join(lines)


def plot(run: Run, path: Path) -> None:
    bandwidth, latency = ([result for result in run.results
                           if result.name.startswith(prefix) and result.ours]
                          for prefix in ("sweep_bw", "sweep_lat"))
    if not bandwidth or not latency:
        raise Failure("these results have no sweep to plot; measure it with --only sweep")
    with Process(["gnuplot"]) as gnuplot:
        gnuplot.tell("\n".join([
            PREAMBLE.format(path=str(path).replace("'", "''")),
            panel(bandwidth, "set title 'WRITE bandwidth'; set yrange [0:*]"),
            panel(latency, "set title 'READ latency, median'; set yrange [*:*]; set logscale y"),
            "unset multiplot"]))
        gnuplot.finish()
