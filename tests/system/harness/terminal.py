"""A program on a pseudo-terminal, whose screen pyte emulates."""

import contextlib
import fcntl
import os
import select
import struct
import termios

import pyte

from harness.process import Process


class Terminal:
    def __init__(self, rows, columns):
        self.master, self.slave = os.openpty()
        self.screen = pyte.Screen(columns, rows)
        self.stream = pyte.ByteStream(self.screen)
        self.output = b""
        self.resize(rows, columns)

    def resize(self, rows, columns):
        self.screen.resize(rows, columns)
        self.screen.erase_in_display(2)
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def modes(self):
        return termios.tcgetattr(self.slave)

    def type(self, keys):
        os.write(self.master, keys)

    def lines(self):
        while select.select([self.master], [], [], 0)[0]:
            self.output += (data := os.read(self.master, 65536))
            self.stream.feed(data)
        return [line.rstrip() for line in self.screen.display]

    def start(self, command):
        """The session's leader takes the first terminal that it opens for its own."""
        script = f'exec "$@" <>{os.ttyname(self.slave)} >&0'
        return Process(["sh", "-c", script, "sh", *command])


@contextlib.contextmanager
def terminal(rows, columns):
    made = Terminal(rows, columns)
    try:
        yield made
    finally:
        os.close(made.master)
        os.close(made.slave)
