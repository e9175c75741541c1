"""Has QEMU migrate a guest over `rdma:` while the guest keeps writing and checking its memory."""

import contextlib
import json
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from private_daemon import PATIENCE_SECONDS, Failure

GUEST_SOURCE = Path(__file__).parents[1] / "system/programs/sweeping_guest.c"
SWEPT_BYTES = 32 << 20
FIRST_PORT = 4444
# QEMU registers memory during its first pass. The guest then runs on for another.
PASSES_WHILE_RUNNING = 2


def build_guest(folder):
    subprocess.run(["cc", "-m32", "-O1", "-Wall", "-Werror", "-ffreestanding", "-fno-pie",
                    "-fno-stack-protector", "-nostdlib", "-static", "-Wl,-n,-Ttext=0x100000",
                    "-Wl,--build-id=none", "-o", folder / "guest", GUEST_SOURCE], check=True)
    return folder / "guest"


class Machine:
    """A QEMU process, and its monitor."""

    def __init__(self, name, daemon, guest, *options):
        self.name = name
        self.console = guest.with_name(name)
        self.console.write_text("")
        self.errors = tempfile.TemporaryFile("a+")
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.process = subprocess.Popen(
                ["/usr/bin/qemu-system-x86_64", "-accel", "tcg", "-m", "40", "-nodefaults",
                 "-display", "none", "-no-reboot", "-kernel", guest,
                 "-debugcon", f"file:{self.console}", "-mon", "monitor,mode=control",
                 "-chardev", f"socket,id=monitor,fd={theirs.fileno()}", *options],
                env=daemon.environment, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL,
                stdout=self.errors, stderr=self.errors)
            ours.settimeout(PATIENCE_SECONDS)
            self.monitor = ours.makefile("rw")

    def close(self):
        self.process.kill()
        self.process.wait()

    def failure(self, what):
        self.errors.seek(0)
        return Failure(f"{what}, in the migration's {self.name}\n{self.errors.read()}")

    def ask(self, command, **arguments):
        try:
            print(json.dumps({"execute": command, "arguments": arguments}), file=self.monitor,
                  flush=True)
            while not {"return", "error"} & set(reply := json.loads(self.monitor.readline())):
                pass
        except TimeoutError:
            raise self.failure(f"hang: QEMU did not answer {command}") from None
        except (OSError, ValueError):
            raise self.failure("crash: QEMU has gone") from None
        if "error" in reply:
            raise self.failure(f"QEMU refused {command}: {reply['error']['desc']}")
        return reply["return"]

    def sweeps(self):
        printed = self.console.read_text()
        if "X" in printed:
            raise self.failure("wrong data: the guest found a wrong word")
        return len(printed)

    def wait_until(self, condition, what):
        deadline = time.monotonic() + 2 * PATIENCE_SECONDS
        while not condition():
            if self.process.poll() is not None:
                raise self.failure(f"crash: QEMU ended before {what}")
            if time.monotonic() > deadline:
                raise self.failure(f"hang: gave up waiting until {what}")
            time.sleep(0.02)

    def progress(self):
        self.sweeps()
        report = self.ask("query-migrate")
        if report["status"] == "failed":
            raise self.failure(f"the migration failed: {report.get('error-desc')}")
        return report


def migrate(daemon, guest, port, pins_all):
    """With `pins_all` QEMU registers all of the guest's memory at once, and otherwise in chunks."""
    uri = f"rdma:{daemon.address}:{port}"
    with (contextlib.closing(Machine("source", daemon, guest)) as source,
          contextlib.closing(Machine("target", daemon, guest, "-incoming", "defer")) as target):
        for machine in (source, target):
            machine.ask("qmp_capabilities")
            machine.ask("migrate-set-capabilities",
                        capabilities=[{"capability": "rdma-pin-all", "state": pins_all}])
        target.ask("migrate-incoming", uri=uri)
        source.wait_until(lambda: source.sweeps() >= 2, "the guest had checked its memory")

        # QEMU stops the guest once it expects to send the rest within the limit.
        source.ask("migrate-set-parameters", **{"downtime-limit": 1, "max-bandwidth": 1 << 40})
        source.ask("migrate", uri=uri)

        def has_run_long_enough():
            report = source.progress()
            return (report["status"] == "completed"
                    or report.get("ram", {}).get("dirty-sync-count", 0) > PASSES_WHILE_RUNNING)

        source.wait_until(has_run_long_enough, "memory had been sent")
        source.ask("migrate-set-parameters", **{"downtime-limit": 1000 * PATIENCE_SECONDS})
        source.wait_until(lambda: source.progress()["status"] == "completed", "it had migrated")
        target.wait_until(lambda: target.sweeps() >= 2, "the guest had checked its memory")


def soak(options, daemon):
    with tempfile.TemporaryDirectory() as folder:
        guest = build_guest(Path(folder))
        start = daemon.counters()
        for number in range(options.migrations):
            before = daemon.counters()
            migrate(daemon, guest, FIRST_PORT + number, pins_all=number % 2 == 1)
            if (packets := (daemon.counters() - before)["rx_roce_packets"]) < SWEPT_BYTES // 4096:
                raise Failure(f"a guest migrated in only {packets} RoCE packets")
    carried = daemon.counters() - start
    print(f"migrations: {options.migrations},",
          ", ".join(f"{name} {count:,}" for name, count in carried.items()
                    if name == "rx_roce_packets" or name.startswith("dma_")), flush=True)
