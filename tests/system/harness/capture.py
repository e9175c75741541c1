"""Captures frames, and checks RoCE packets with tools that share no code with urnic."""

import contextlib
import signal
import struct
import uuid
import zlib

from scapy.contrib.roce import BTH
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6
from scapy.utils import rdpcap

from harness.process import PYTHON, Process, run

ROCE_PORT = 4791

# Broadcasts a text in a frame of the EtherType for local experiments.
SEND_MARKER = r"""
import socket, sys
frame = b"\xff" * 6 + b"\2\0\0\0\0\xfe" + b"\x88\xb5" + sys.argv[2].encode()
socket.socket(socket.AF_PACKET, socket.SOCK_RAW).sendto(frame.ljust(60), (sys.argv[1], 0))
"""


@contextlib.contextmanager
def capture(host, interface, path):
    """Writes to `path` every frame that crosses `interface` during the block."""
    command = ["dumpcap", "-q", "-P", "-B", "32", "-i", interface, "-w", "-"]
    with Process([*host.as_admin, *command]) as dumpcap:

        def catch_up():
            marker = uuid.uuid4().hex

            def marker_came_through():
                run([*host.as_admin, PYTHON, "-c", SEND_MARKER, interface, marker])
                return marker.encode() in dumpcap.stdout_bytes

            dumpcap.wait_until(marker_came_through, "the capture caught up")

        catch_up()
        yield
        catch_up()
    path.write_bytes(dumpcap.stdout_bytes)


@contextlib.contextmanager
def capturing(urnic, end, *options):
    """Runs `urnic capture` during the block."""
    with Process([*end.launcher, urnic.cli, "capture", *options]) as process:
        process.wait_until(lambda: "capturing" in process.stderr, "the capture had started")
        yield
        process.signal(signal.SIGINT)
        assert process.wait() == 0, repr(process)


def read_frames(path):
    return list(rdpcap(str(path)))


def icrc_of(datagram):
    """What the last four bytes of an IP datagram should be."""
    # The fields that routers may change count as all ones.
    masked = bytearray(datagram[:-4])
    if masked[0] >> 4 == 4:
        offsets = (1, 8, 10, 11, 26, 27, 32)  # TOS, TTL, both checksums, BTH byte 4
    else:
        masked[0] |= 0x0F
        offsets = (1, 2, 3, 7, 46, 47, 52)  # class, flow, hop limit, UDP checksum, BTH byte 4
    for offset in offsets:
        masked[offset] = 0xFF
    return struct.pack("<I", zlib.crc32(b"\xff" * 8 + masked))


def expected_icrc(frame):
    if IP in frame:
        rebuilt = IP(frame[IP].original[:frame[IP].len])
        rebuilt[BTH].icrc = None
        return bytes(rebuilt)[-4:]
    # Scapy has no ICRC for IPv6.
    return icrc_of(frame[IPv6].original[:40 + frame[IPv6].plen])


def checked_roce_frames(path):
    """The capture's RoCE frames, once each has passed the ICRC check and tshark's dissector."""
    frames = [frame for frame in read_frames(path)
              if UDP in frame and frame[UDP].dport == ROCE_PORT]
    assert frames
    for frame in frames:
        assert frame[UDP].original[:frame[UDP].len][-4:] == expected_icrc(frame), repr(frame)

    # The payloads are arbitrary bytes, so tshark must not guess at protocols inside them.
    decoded = run(["tshark", "-n", "-r", path, "-o", "ip.check_checksum:TRUE",
                   "-o", "infiniband.try_heuristic_first:FALSE", "--disable-protocol", "rpcordma",
                   "--disable-heuristic", "mellanox_eoib", "--disable-heuristic", "eth_over_ib",
                   "-Y", "infiniband.bth && !icmp && !icmpv6 && !_ws.malformed"
                         " && !(ip.checksum.status == 0)",
                   "-T", "fields", "-e", "infiniband.bth.opcode"])
    assert [int(line) for line in decoded.stdout.split()] == [f[BTH].opcode for f in frames]
    return frames
