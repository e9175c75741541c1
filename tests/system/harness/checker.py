"""Running the scenarios of programs/check under the checker, and reading what it found."""

import contextlib
import functools
import json
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from harness.applications import PROGRAMS
from harness.process import AS_ORDINARY_USER, Process, run

SOURCES = PROGRAMS / "check"
MODES = ["--check", "--check=timing"]
REPORTED = 66


def mark_at(file, line):
    """The NAME of a scenario's line that ends with "// @NAME", or None."""
    if not file or not Path(file).is_relative_to(SOURCES):
        return None
    found = re.search(r"// @(\w+)$", Path(file).read_text().splitlines()[int(line) - 1])
    return found and found[1]


def marks_of(finding):
    """The innermost marked line of each of a finding's stacks."""
    return [next(filter(None, (mark_at(frame["file"], frame["line"])
                               for frame in stack["frames"])), None)
            for stack in finding["stacks"]]


@dataclass
class Outcome:
    process: Process
    found: dict  # the checker's JSON

    def __repr__(self):
        return repr(self.process)

    @property
    def kinds(self):
        return [finding["kind"] for finding in self.found["errors"]]

    def assert_clean(self, leaks=False):
        assert self.process.status == 0 and self.found["processes"] > 0, repr(self)
        assert self.found["errors"] == self.found["incomplete"] == [], repr(self)
        assert bool(self.found["not_destroyed"]) == leaks, repr(self)

    def assert_reported(self, kind, marks):
        """There is one finding, with those lines and with the request that the scenario printed."""
        assert (self.process.status, self.kinds) == (REPORTED, [kind]), repr(self)
        [finding] = self.found["errors"]
        assert (marks_of(finding), finding["count"]) == (marks.split(), 1), repr(self)
        subject = [int(str(finding[key] or 0), 0) for key in ("qp", "wr_id", "address", "length")]
        assert subject == [int(word) for word in self.process.stdout.split()], repr(self)


class Checker:
    """Runs each command under its own `urnic exec --check`, on daemons that they all share."""

    def __init__(self, urnic, folder, daemons: contextlib.ExitStack):
        self._cli = [*AS_ORDINARY_USER, urnic.cli]
        self._folder = folder
        self._daemons = daemons
        self.program = functools.cache(self._compile)
        self.daemon = functools.cache(self._start_daemon)

    def _compile(self, *options):
        output = self._folder / "".join(["scenarios", *options])
        # Valgrind 3.19 cannot read all of DWARF 5. libstdc++ has operator delete.
        run(["cc", "-gdwarf-4", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE", "-rdynamic",
             *options, "-o", output, *sorted(SOURCES.rglob("*.c")), "-libverbs", "-lstdc++",
             "-pthread"])
        return output

    def _start_daemon(self, dma):
        """Gives the daemon's socket and its process id."""
        session = self._daemons.enter_context(Process(
            [*self._cli, "run", "--dma", dma, "--", "sh", "-c", "echo $URNIC_SOCKET; exec cat"]))
        socket = session.first_line()
        return socket, run(["pgrep", "--parent", session.pid, "urnicd"]).stdout.strip()

    def run_all(self, runs, dma="mapped", env=None):
        """Runs each pair of the checker's options and a command, all at once."""
        socket, _ = self.daemon(dma)
        with tempfile.TemporaryDirectory(dir=self._folder) as name, contextlib.ExitStack() as stack:
            Path(name).chmod(0o777)
            reports = [Path(name, f"{number}.json") for number in range(len(runs))]
            processes = [
                stack.enter_context(Process(
                    [*self._cli, "exec", "--socket", socket, "--no-default-suppressions",
                     "--check-json", report, *options.split(), "--", *command], env=env))
                for report, (options, command) in zip(reports, runs)]
            for process, report in zip(processes, reports):
                process.wait()
                assert report.exists() and "ERROR: ld.so" not in process.stderr, repr(process)
            return [Outcome(process, json.loads(report.read_text()))
                    for process, report in zip(processes, reports)]

    def run_scenario(self, scenario, *modes, **options):
        """Gives an outcome for each of the checker's modes."""
        return self.run_all([(mode, [self.program(), scenario]) for mode in modes], **options)
