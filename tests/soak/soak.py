"""Runs pairs of clients that check their data, while it disturbs them and their network. Then it
runs the model of pinned memory with many seeds, and migrates a QEMU guest many times.

It fails on a wrong byte, a crash, a hang, a failure that it did not cause, or a leak.
"""

import argparse
import collections
import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import memory
import migration
from private_daemon import DEVICES, PATIENCE_SECONDS, Daemon, Failure

KINDS = ["rc", "rc", "rc", "uc", "ud", "cm", "cm"]
DONE, UNEXPECTED, WRONG_DATA, NO_ANSWER, PEER_GONE = range(5)
# A client's QP gives up after a second. It must survive a port that is down for less than this.
HARMLESS_SECONDS = 0.4
# What the daemon may keep once every program has gone: its journal, its tables' spare slots and
# the allocator's caches.
KEPT_KIB = 4 << 10
# The rings between the lcores and the control thread have a fixed size, but their pages count only
# once frames have passed through them. Each lcore has an inbox, and each device an outbox.
INBOX_KIB, OUTBOX_KIB = 1024, 256
LOSSES = ["chance={}% actions=drop", "chance={}% actions=corrupt"]
NUISANCES = ["chance=5% actions=duplicate", "chance=5% actions=reorder:3", "chance=5% actions=ecn",
             "chance=2% actions=delay:2ms,jitter:1ms", "actions=delay:200us", "actions=rate:2gbit"]


class Pair:
    """An asker and an answerer, and what has been done to them on purpose."""

    def __init__(self, soak, kind):
        self.kind = kind
        self.devices = soak.random.choices(DEVICES, k=2)
        self.seed = soak.random.getrandbits(48)
        self.errors = tempfile.TemporaryFile("a+")
        self.reports, writer = os.pipe()
        os.set_blocking(self.reports, False)
        self.ends = []
        sockets = socket.socketpair(type=socket.SOCK_SEQPACKET)
        for side, device, end in zip(("ask", "answer"), self.devices, sockets):
            with end:
                self.ends.append(subprocess.Popen(
                    [soak.client, kind, side, device, str(self.seed)], stdin=end, stdout=writer,
                    stderr=self.errors, env=soak.daemon.environment))
        os.close(writer)
        self.has_worked = False
        self.progress_at = time.monotonic()
        self.victim = None
        self.is_stopping = False

    def __str__(self):
        self.errors.seek(0)
        return (f"{self.kind} from {' to '.join(self.devices)} with seed {self.seed}, statuses "
                f"{[end.poll() for end in self.ends]}\n{self.errors.read()}")

    def take_reports(self):
        """The bytes checked since the last call."""
        with contextlib.suppress(BlockingIOError):
            if text := os.read(self.reports, 1 << 16):
                self.has_worked, self.progress_at = True, time.monotonic()
                return sum(int(line) for line in text.splitlines() if line.isdigit())
        return 0

    def is_moving(self):
        return self.has_worked and time.monotonic() - self.progress_at < 0.5

    def as_seen_by(self, daemon):
        """The pair's connections and QPs, one to a line."""
        pids = [end.pid for end in self.ends]
        return "".join(f"{row}\n" for command in ("connection.list", "qp.list")
                       for row in daemon.ask(command)["items"] if row["pid"] in pids)

    def judge(self, daemon, outage_ends):
        """Why it has ended, or None if it has not."""
        statuses = [end.poll() for end in self.ends]
        others = {status for end, status in zip(self.ends, statuses)
                  if end is not self.victim or status != -signal.SIGKILL}
        if WRONG_DATA in statuses:
            raise Failure(f"wrong data: {self}")
        if any(status is not None and status < 0 for status in others):
            raise Failure(f"crash: {self}")
        if None in statuses:
            if time.monotonic() - self.progress_at > PATIENCE_SECONDS:
                raise Failure(f"hang: {self}{self.as_seen_by(daemon)}")
            return None
        if self.victim:
            return "killed"
        if self.is_stopping and others == {DONE}:
            return "finished"
        was_cut_off = any(outage_ends[device] > self.progress_at for device in self.devices)
        if was_cut_off and NO_ANSWER in others and others <= {NO_ANSWER, PEER_GONE}:
            return "cut off"
        raise Failure(f"a failure that nothing explains: {self}")

    def close(self):
        for end in self.ends:
            end.kill()
            end.wait()
        os.close(self.reports)
        self.errors.close()


class Soak:
    def __init__(self, options, daemon):
        self.daemon = daemon
        self.client = options.client or options.build / "tests/soak/soak_client"
        self.random = random.Random(options.seed)
        self.checked = collections.Counter()
        self.done = collections.Counter()
        self.endings = collections.Counter()
        # When each device's last long outage stopped being an excuse.
        self.outage_ends = dict.fromkeys(DEVICES, 0.0)
        self.is_ending = False
        self.pairs = []

    def tend(self):
        """Judges the pairs that have ended, and replaces them."""
        time.sleep(0.01)
        for pair in list(self.pairs):
            self.checked[pair.kind] += pair.take_reports()
            if ending := pair.judge(self.daemon, self.outage_ends):
                self.endings[ending] += 1
                self.pairs.remove(pair)
                pair.close()
                if not self.is_ending:
                    self.pairs.append(Pair(self, pair.kind))

    def tend_for(self, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.tend()

    def change_faults(self):
        choices = [self.random.choice(LOSSES).format(self.random.choice([0.1, 0.5, 2])),
                   *self.random.sample(NUISANCES, 2)]
        rules = [f"{self.random.choice(['', 'egress '])}bth "
                 f"seed={self.random.getrandbits(30)} {rule}"
                 for rule in choices if self.random.random() < 0.6]
        rules += [f"priority={port % 8} udp.dport={port} actions=drop"
                  for port in range(1, self.random.randrange(200))]
        self.daemon.ask("flow.load", device=self.random.choice(DEVICES), rules=rules)

    def change_rule(self):
        device = self.random.choice(DEVICES)
        rule = self.daemon.ask("flow.add", device=device, rule="bth actions=tag:7")
        self.tend()
        self.daemon.ask("flow.delete", device=device, id=rule["id"])

    def inspect(self):
        self.daemon.ask(self.random.choice(["qp.list", "mr.list", "connection.list", "events"]))

    def moving_pair(self):
        """A kill must not hide a hang, so those that are stuck are left alone."""
        pairs = [pair for pair in self.pairs if pair.is_moving() and not pair.victim]
        return self.random.choice(pairs) if pairs else None

    def kill(self):
        if pair := self.moving_pair():
            pair.victim = self.random.choice(pair.ends)
            pair.victim.kill()

    def suspend(self):
        if pair := self.moving_pair():
            end = self.random.choice(pair.ends)
            end.send_signal(signal.SIGSTOP)
            self.tend_for(0.1)
            end.send_signal(signal.SIGCONT)

    def flap(self, seconds=0.05):
        device = self.random.choice(DEVICES)
        start = time.monotonic()
        self.daemon.ask("fault.port", device=device, state="down")
        time.sleep(seconds)
        self.daemon.ask("fault.port", device=device, state="up")
        if time.monotonic() - start > HARMLESS_SECONDS:
            self.outage_ends[device] = time.monotonic() + 1
        # So that two flaps do not add up.
        self.tend_for(0.3)

    def outage(self):
        self.flap(1.5)

    def run(self, seconds):
        self.pairs = [Pair(self, kind) for kind in KINDS]
        while not all(self.checked[kind] for kind in KINDS):
            self.tend()
        start = time.monotonic()
        hand = []
        while hand or time.monotonic() - start < seconds:
            if not hand:
                hand = [self.change_faults, self.change_faults, self.change_faults, self.kill,
                        self.kill, self.change_rule, self.inspect, self.suspend, self.flap]
                hand += [self.outage] * (self.done["flap"] % 10 == 1)
                self.random.shuffle(hand)
            disturb = hand.pop()
            disturb()
            self.done[disturb.__name__.replace("_", " ")] += 1
            self.tend_for(self.random.uniform(0, 0.3))

        self.is_ending = True
        for device in DEVICES:
            self.daemon.ask("flow.load", device=device, rules=[])
        while self.pairs:
            for pair in self.pairs:
                # Until it has worked, it may not have its handler.
                if pair.has_worked and not pair.is_stopping:
                    pair.is_stopping = True
                    pair.ends[0].terminate()
            self.tend()


def listed(counts):
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


def await_holdings(daemon, before):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (now := daemon.holdings()) != before:
        if time.monotonic() > deadline:
            raise Failure("leak: " + ", ".join(f"{name} went from {before[name]} to {count}"
                                               for name, count in now.items()
                                               if count != before[name]))
        time.sleep(0.1)


def await_memory(daemon, before_kib, lcores):
    allowed_kib = KEPT_KIB + lcores * INBOX_KIB + len(DEVICES) * OUTBOX_KIB
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (now_kib := daemon.anonymous_kib()) > before_kib + allowed_kib:
        if time.monotonic() > deadline:
            raise Failure(f"leak: anonymous memory went from {before_kib:,} KiB to {now_kib:,}")
        time.sleep(0.1)


def soak_traffic(options, daemon):
    soak = Soak(options, daemon)
    try:
        soak.run(options.minutes * 60)
    finally:
        for pair in soak.pairs:
            pair.close()
        print("bytes checked:", listed(soak.checked))
        print("disturbances:", listed(soak.done))
        print("pairs:", listed(soak.endings))
    print("frames:", listed({name: count for name, count in daemon.counters().items()
                             if "fault" in name or name == "tx_packets"}))


PARTS = {"traffic": soak_traffic, "memory": memory.soak, "migration": migration.soak}


def soak_daemon(options, daemon):
    before, anonymous_kib = daemon.holdings(), daemon.anonymous_kib()
    for part in [options.only] if options.only else PARTS:
        PARTS[part](options, daemon)
    await_holdings(daemon, before)
    print("as at the start:", listed(before))
    # A sanitizer keeps freed memory, and its own records of it.
    if not daemon.has_sanitizer():
        await_memory(daemon, anonymous_kib, options.lcores)
    print(f"anonymous KiB: {anonymous_kib:,} at the start, {daemon.anonymous_kib():,} at the end")


def main():
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--dma", choices=["copy", "mapped"], default="mapped")
    parser.add_argument("--only", choices=PARTS, help="run one part")
    parser.add_argument("--minutes", type=float, default=10, help="of traffic; default: 10")
    parser.add_argument("--memory-seeds", type=int, default=100, help="default: 100")
    parser.add_argument("--migrations", type=int, default=20, help="default: 20")
    parser.add_argument("--lcores", type=int, default=2, help="default: 2")
    parser.add_argument("--seed", type=int, default=random.getrandbits(32))
    parser.add_argument("--build", type=Path, required=True, help="use this build as it is")
    parser.add_argument("--client", type=Path, help="a program to run in place of soak_client")
    options = parser.parse_args()
    print(f"soak: --dma {options.dma} --lcores {options.lcores} --seed {options.seed}", flush=True)
    daemon = None
    try:
        daemon = Daemon(options)
        soak_daemon(options, daemon)
        if daemon.stop() != 0 or "urnic: urnicd " in daemon.last_words():
            raise Failure("crash: the daemon did not stop cleanly")
    except Failure as failure:
        if daemon:
            daemon.stop()
            print(f"the daemon's last lines:\n{daemon.last_words()}", file=sys.stderr)
        sys.exit(f"FAILED: {failure}")
    print("passed")


if __name__ == "__main__":
    main()
