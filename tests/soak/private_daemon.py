"""The daemon that every part of the soak runs against."""

import collections
import contextlib
import json
import os
import re
import socket
import struct
import subprocess
import tempfile
from pathlib import Path

DEVICES = ["urnic0", "urnic1", "urnic2"]
# A lost CM message is sent again after 4.6 s, and a refused connection is remembered for 13 s.
PATIENCE_SECONDS = 60


class Failure(Exception):
    pass


class Daemon:
    """The daemon of an `urnic run`, whose command only waits."""

    def __init__(self, options):
        self.log = tempfile.TemporaryFile("a+")
        self.run = subprocess.Popen(
            [options.build / "src/cli/urnic", "run", f"--nodes={len(DEVICES)}",
             f"--lcores={options.lcores}", f"--dma={options.dma}", "--", "sh", "-c",
             'echo "$URNIC_SOCKET"; echo "$LD_PRELOAD"; echo "$URNIC0_ADDR"; exec cat'],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.log, text=True)
        path, preload, self.address = (self.run.stdout.readline().strip() for _ in range(3))
        if not path:
            raise Failure(f"the daemon did not start:\n{self.last_words()}")
        self.environment = {"URNIC_SOCKET": path, "LD_PRELOAD": preload, "URNIC_EXPLAIN": "1"}
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(PATIENCE_SECONDS)
        connection.connect(path)
        pid, = struct.unpack("i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))
        self.process = Path(f"/proc/{pid}")
        self.stream = connection.makefile("rw")

    def last_words(self):
        self.log.seek(0)
        return "".join(self.log.readlines()[-20:])

    def ask(self, command, **members):
        try:
            print(json.dumps({"command": command, **members}), file=self.stream, flush=True)
            reply = json.loads(self.stream.readline())
        except TimeoutError:
            raise Failure(f"hang: the daemon did not answer {command}") from None
        except (OSError, ValueError):
            raise Failure("crash: the daemon has gone") from None
        if not reply["ok"]:
            raise Failure(f"the daemon refused {command}: {reply['error']['message']}")
        return reply["result"]

    def counters(self):
        """The sum over the devices."""
        return sum((collections.Counter(device["counters"]) for device in self.ask("stats")),
                   collections.Counter())

    def working_threads(self):
        """DPDK keeps an lcore's first thread after another has replaced it."""
        names = []
        for thread in (self.process / "task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
                names.append((thread / "comm").read_text())
        return len(names) - names.count("retired\n")

    def holdings(self):
        return {**self.ask("usage"),
                "descriptors": len(os.listdir(self.process / "fd")),
                "threads": self.working_threads(),
                "mappings": (self.process / "maps").read_text().count("/memfd:")}

    def anonymous_kib(self):
        """The resident heap and stacks. The rest of the resident size is code and the fixed pool of
        packet buffers, whose pages count from when they are first used."""
        return int(re.search(r"RssAnon:\s*(\d+)", (self.process / "status").read_text())[1])

    def has_sanitizer(self):
        program = (self.process / "exe").read_bytes()
        return b"__asan_init" in program or b"__tsan_init" in program

    def stop(self):
        self.run.stdin.close()
        return self.run.wait(PATIENCE_SECONDS)
