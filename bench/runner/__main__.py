"""Measures urnic beside its peers, in turns, and gives the ratio of each pair.

Exits 1 if a measurement fails.
"""

import argparse
import os
import re
import signal
import sys
import tempfile
from pathlib import Path

from . import guest
from .lab import CHECKOUT, MODES, Lab, enter_private_network
from .measure import Row, measure
from .plot import plot
from .process import Failure
from .report import as_markdown, as_text, comparison
from .results import Run, load_run, new_run
from .rows import row_groups


def parse_options() -> tuple[argparse.Namespace, list[list[Row]]]:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--list", action="store_true", help="name the rows, and exit")
    add("--only", metavar="REGEX", default="", help="run the rows whose names contain a match")
    add("--dma", choices=MODES, help="run in one mode (default: both)")
    add("--rounds", type=int, metavar="N", help="samples of each row (default: 3 of most rows)")
    add("--quick", action="store_true", help="cut the runs short, to check that they work")
    add("--build", type=Path, metavar="DIR", default=CHECKOUT / "build",
        help="use this build directory as it is; install and build nothing")
    add("--json", type=Path, metavar="FILE", help="where the results go (default: DIR/bench.json)")
    add("--show", type=Path, metavar="FILE", help="take the results from FILE; measure nothing")
    add("--compare", type=Path, metavar="OLD",
        help="with --show, print each row of FILE beside the same row of the run in OLD")
    add("--markdown", action="store_true", help="print the table in Markdown")
    add("--plot", type=Path, metavar="FILE", help="draw the sweep in FILE, as SVG")
    options = parser.parse_args()
    if options.compare and not options.show:
        parser.error("--compare needs two saved runs; name the newer one with --show")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    try:
        groups = [rows for group in row_groups()
                  if (rows := [row for row in group if re.search(options.only, row.name)])]
    except re.error as error:
        parser.error(f"--only {options.only} is not a regular expression: {error}")
    if not groups:
        parser.error(f"no row matches {options.only}; --list names them")
    return options, groups


def run_rows(options: argparse.Namespace, groups: list[list[Row]]) -> Run:
    if not (options.build / "build.ninja").exists():
        raise Failure(f"{options.build} is not a build directory; leave out --build to make one")
    path = options.json or options.build / "bench.json"
    if not os.access(path.parent, os.W_OK):
        raise Failure(f"cannot write to {path.parent}; give --json another place")
    if any(row.name.startswith("rxe") for rows in groups for row in rows):
        guest.fetch_kernel()
    run = new_run(options.quick)
    modes = [options.dma] if options.dma else MODES
    with tempfile.TemporaryDirectory(prefix="urnic-bench-", dir="/tmp") as scratch:
        lab = Lab(options.build.resolve(), Path(scratch), os.geteuid() == 0, options.quick)
        enter_private_network()
        for rows in groups:
            with lab.held:
                run.results += measure(lab, rows, modes, options.rounds)
            run.save(path)
    return run


def read_run(path: Path) -> Run:
    try:
        return load_run(path)
    except (ValueError, KeyError, TypeError) as error:
        raise Failure(f"{path} is not a file that --json wrote: {error!r}") from None


def main() -> int:
    options, groups = parse_options()
    if options.list:
        print("\n".join(f"{row.name:36}{row.work}" for rows in groups for row in rows))
        return 0
    run = read_run(options.show) if options.show else run_rows(options, groups)
    if options.compare:
        print(comparison(read_run(options.compare), run, options.markdown))
    else:
        print(as_markdown(run) if options.markdown else as_text(run))
    if options.plot:
        plot(run, options.plot)
    return int(any(result.error for result in run.results))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except (Failure, OSError) as problem:
        sys.exit(f"bench: {problem}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
