"""Child processes, each with a time limit that holds even if the runner is killed."""

import contextlib
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

Command = Sequence[object]
Environment = Mapping[str, str] | None

LIMIT_SECONDS = 60
TIMED_OUT = (124, 137)


class Failure(Exception):
    """A measurement went wrong."""


class Unavailable(Exception):
    """This machine or user cannot make a measurement."""


class Process:
    """Runs until it ends, its `with` block ends or its time is up."""

    def __init__(self, command: Command, env: Environment = None, limit: int = LIMIT_SECONDS):
        self.words = [str(word) for word in command]
        self._limit = limit
        self._log = tempfile.TemporaryFile("a+b")
        self._child = subprocess.Popen(["timeout", "--kill-after=3", str(limit), *self.words],
                                       env=env, stdin=subprocess.PIPE, stdout=self._log,
                                       stderr=self._log)

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self._child.terminate()
        self._child.communicate()
        self._log.close()

    @property
    def output(self) -> str:
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    @property
    def has_ended(self) -> bool:
        return self._child.poll() is not None

    def failure(self, what: str) -> Failure:
        return Failure(f"`{' '.join(self.words)}` {what}:\n{self.output[-2000:]}")

    def tell(self, line: str) -> None:
        assert self._child.stdin
        with contextlib.suppress(BrokenPipeError):  # the next wait reports why it ended
            os.write(self._child.stdin.fileno(), f"{line}\n".encode())

    def wait_until(self, is_ready: Callable[[], object], what: str) -> None:
        while True:
            has_ended = self.has_ended
            if is_ready():
                return
            if has_ended:
                raise self.failure(f"ended before {what}")
            time.sleep(0.01)

    def expect(self, pattern: str) -> re.Match[str]:
        self.wait_until(lambda: re.search(pattern, self.output), f"it printed /{pattern}/")
        match = re.search(pattern, self.output)
        assert match
        return match

    def finish(self) -> str:
        """Closes the input, waits for success and gives the output."""
        assert self._child.stdin
        self._child.stdin.close()
        self._child.stdin = None
        status = self._child.wait()
        if status in TIMED_OUT:
            raise self.failure(f"took more than {self._limit} s")
        if status != 0:
            raise self.failure(f"exited with status {status}")
        return self.output


def run(command: Command, env: Environment = None, limit: int = LIMIT_SECONDS) -> str:
    with Process(command, env, limit) as process:
        return process.finish()


def find_numbers(pattern: str, output: str) -> list[float]:
    """The groups of the last match."""
    matches = list(re.finditer(pattern, output, re.MULTILINE))
    if not matches:
        raise Failure(f"found no result like /{pattern}/ in:\n{output[-2000:]}")
    return [float(group) for group in matches[-1].groups()]


def is_listening(port: int) -> bool:
    rows = [line.split() for table in Path("/proc/self/net").glob("tcp*")
            for line in table.read_text().splitlines()]
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


def two_cpus() -> tuple[int, int]:
    """The first and the last CPU that the runner may use."""
    allowed = os.sched_getaffinity(0)
    if len(allowed) < 2:
        raise Unavailable("needs two cores")
    return min(allowed), max(allowed)


@contextlib.contextmanager
def on_cores(count: int) -> Iterator[None]:
    """Confines the runner, and the processes that start in the block, to its first CPUs."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
