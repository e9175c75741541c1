"""Queue pairs that report what they receive, and a sender of hand-made frames."""

import contextlib
import json
from pathlib import Path

from harness.process import PYTHON, Process

# Passed as text, because the ordinary user may be unable to read the checkout.
PROGRAM = [PYTHON, "-c", Path(__file__).with_name("queues_program.py").read_text()]


class Receiver:
    def __init__(self, process):
        self.process = process
        self.qps = json.loads(process.first_line())

    def completions(self):
        lines = self.process.stdout.split("\n")[1:-1]
        return [(qp, tag, bytes.fromhex(data)) for qp, tag, data in map(json.loads, lines)]

    def wait_for(self, count):
        """Every (QP number, flow tag, bytes) so far, once there are at least `count`."""
        self.process.wait_until(lambda: len(self.completions()) >= count, f"{count} completions")
        return self.completions()


@contextlib.contextmanager
def receiving(endpoint, *kinds):
    """One queue pair for each of `kinds`, which queues_program.py describes."""
    with Process([*endpoint.launcher, *PROGRAM, endpoint.device, "receive", *kinds]) as process:
        yield Receiver(process)
        assert process.wait() == 0, repr(process)


def send(endpoint, *frames):
    endpoint.run(*PROGRAM, endpoint.device, "send", *(bytes(frame).hex() for frame in frames))


@contextlib.contextmanager
def streaming(endpoint, frame):
    """Sends `frame` about once a millisecond, ending in its serial number, during the block."""
    command = [*endpoint.launcher, *PROGRAM, endpoint.device, "stream", bytes(frame).hex()]
    with Process(command) as process:
        yield process
        assert process.wait() == 0, repr(process)
