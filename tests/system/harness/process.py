"""Child processes that always have a deadline and never outlive their test."""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[3]
TIMEOUT_SECONDS = int(os.environ.get("URNIC_TEST_TIMEOUT", 120))
PYTHON = "/usr/bin/python3"
IS_ROOT = os.geteuid() == 0
BECOME_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
# Root as it is in a container.
WITHOUT_ADMIN = ["setpriv", "--bounding-set=-sys_admin"]
AS_ORDINARY_USER = BECOME_NOBODY if IS_ROOT else []
needs_root = pytest.mark.skipif(not IS_ROOT, reason="only root can act as several users")

# Nothing is inherited, and the default socket is one that cannot exist, so no test can reach a
# daemon that it did not start.
ENVIRONMENT = {
    "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
    "LANG": "C.UTF-8",
    "URNIC_SOCKET": "/nonexistent/urnic.sock",
}


def wait_until(condition, what):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.02)
    return value


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class Process:
    """A command in a session of its own. Leaving a `with` block ends its process group."""

    def __init__(self, command, env=None, cwd="/", stdin=subprocess.PIPE):
        self.command = [str(word) for word in command]
        self._stdout = tempfile.TemporaryFile("a+b")
        self._stderr = tempfile.TemporaryFile("a+b")
        self._child = subprocess.Popen(
            self.command, env={**ENVIRONMENT, **(env or {})}, cwd=cwd, stdin=stdin,
            stdout=self._stdout, stderr=self._stderr, start_new_session=True)
        self.pid = self._child.pid

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for ending in (signal.SIGTERM, signal.SIGKILL):
            if self.status is None:
                os.killpg(self.pid, ending)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._child.wait(10)
        self.close_input()

    def __repr__(self):
        return f"{shlex.join(self.command)}\nstatus {self.status}\n{self.stdout}{self.stderr}"

    @staticmethod
    def _read(file):
        return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)

    @property
    def stdout_bytes(self):
        return self._read(self._stdout)

    @property
    def stdout(self):
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self):
        return self._read(self._stderr).decode(errors="replace")

    @property
    def status(self):
        return self._child.poll()

    def close_input(self):
        if self._child.stdin:
            self._child.stdin.close()

    def signal(self, number):
        self._child.send_signal(number)

    def wait(self, timeout=TIMEOUT_SECONDS):
        """Closes the command's input and returns its status."""
        self.close_input()
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._child.wait(timeout)
        raise AssertionError(f"still running after {timeout} s: {self}")

    def wait_until(self, condition, what):
        """Fails as soon as the command ends without `condition` having come true."""
        wait_until(lambda: self.status is not None or condition(), what)
        assert self.status is None or condition(), f"ended before {what}: {self}"

    def first_line(self):
        self.wait_until(lambda: "\n" in self.stdout, "it printed a line")
        return self.stdout.splitlines()[0]


def assert_quiet(*processes):
    """The calls that a correct program makes, its probes among them, draw no explanation."""
    for process in processes:
        assert "urnic: " not in process.stderr, repr(process)


def run(command, status=0, timeout=TIMEOUT_SECONDS, **options):
    """Runs a command to its end, and checks its status unless `status` is None."""
    with Process(command, **options) as process:
        actual = process.wait(timeout)
    assert status is None or actual == status, repr(process)
    return process
