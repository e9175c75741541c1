"""The same seeded traffic with and without offloads. Nobody who looks can tell the two apart."""

import contextlib
import shutil
from dataclasses import dataclass

import pytest
from scapy.utils import RawPcapNgReader

from harness.capture import ROCE_PORT, capturing, checked_roce_frames, icrc_of

ETHERNET_BYTES, UDP_BYTES, BTH_BYTES, AETH_BYTES, ICRC_BYTES = 14, 8, 12, 4, 4
VXLAN_OVERHEAD = 50
VXLAN_PORT = 4789
UD, XRC = 3, 5
# The low five bits of an opcode.
WITH_KEY = {0x06, 0x0A, 0x0B, 0x13, 0x14}  # the first packet of a WRITE, and an atomic
READ_REQUEST, ACK = 0x0C, 0x11
READ_RESPONSE_MIDDLE = 0x0E
RESPONSES = range(0x0D, 0x13)

ON_THE_SWITCH = """
dataplane = {{ lcores = {lcores}, dma = "{dma}" }}
[[device]]
addresses = ["192.0.2.1/24", "2001:db8::1/64"]
offloads = {offloads[0]}
flows = {flows[0]}
[[device]]
addresses = ["192.0.2.2/24", "2001:db8::2/64"]
offloads = {offloads[1]}
flows = {flows[1]}
"""
OVERLAYS = """
[[device]]
name = "left"
addresses = ["10.9.0.1/24", "fd09::1/64"]
offloads = {offloads[0]}
vxlan = {{ underlay = "urnic0", vni = 7, remotes = ["192.0.2.2"] }}
[[device]]
name = "right"
addresses = ["10.9.0.2/24", "fd09::2/64"]
offloads = {offloads[1]}
vxlan = {{ underlay = "urnic1", vni = 7, remotes = ["192.0.2.1"] }}
"""


def udp_start(frame):
    return ETHERNET_BYTES + (20 if frame[12:14] == b"\x08\x00" else 40)


def is_to_port(frame, port):
    protocol = {b"\x08\x00": frame[23], b"\x86\xdd": frame[20]}.get(frame[12:14])
    return protocol == 17 and frame[udp_start(frame) + 2:][:2] == port.to_bytes(2, "big")


def has_right_icrc(frame):
    return frame[-ICRC_BYTES:] == icrc_of(frame[ETHERNET_BYTES:])


def essence(frame):
    """The frame without its ICRC, its random key and queue numbers, and what timing decides.

    Timing decides which packets ask for an ACK, which ACKs are sent, and where a READ is resumed.
    """
    bth = udp_start(frame) + UDP_BYTES
    service, code = frame[bth] >> 5, frame[bth] & 0x1F
    if code in (READ_REQUEST, ACK):
        return None
    if code in RESPONSES:
        data = bth + BTH_BYTES + (0 if code == READ_RESPONSE_MIDDLE else AETH_BYTES)
        source_port, psn = frame[udp_start(frame):][:2], frame[bth + 9:bth + BTH_BYTES]
        return source_port + psn + frame[data:-ICRC_BYTES]
    masked = bytearray(frame[:-ICRC_BYTES])
    masked[bth + 5:bth + 8] = bytes(3)
    masked[bth + 8] &= 0x7F
    if service == UD:
        masked[bth + BTH_BYTES + 5:bth + BTH_BYTES + 8] = bytes(3)
    if service == XRC:
        masked[bth + BTH_BYTES + 1:bth + BTH_BYTES + 4] = bytes(3)
    if code in WITH_KEY:
        key = bth + BTH_BYTES + (4 if service == XRC else 0) + 8
        masked[key:key + 4] = bytes(4)
    return bytes(masked)


@dataclass
class Outcome:
    results: list  # the completions, and the hashes of the memory
    frames: list  # the RoCE frames that the observer saw
    counters: dict  # by device

    def sound_packets(self):
        return {essence(frame) for frame in self.frames if has_right_icrc(frame)}

    def damaged_frames(self):
        return sum(not has_right_icrc(frame) for frame in self.frames)

    def offloaded(self, device):
        """The packets that came without an ICRC, and the bytes that were lent."""
        return tuple(self.counters[device][name]
                     for name in ("rx_offloaded_packets", "rx_lent_bytes"))


@pytest.fixture(scope="module")
def program(build_dir, workspace):
    return shutil.copy(build_dir / "tests/system/seeded_traffic", workspace)


@pytest.fixture
def traffic(urnic, host, configured, scratch, program):
    """Runs seeded_traffic.cpp on a fresh daemon."""

    def run_traffic(offloads, seed, ends=("urnic0", "urnic1"), observer=(), lcores=1, dma="mapped",
                    flows=([], [])):
        text = ON_THE_SWITCH + (OVERLAYS if "left" in ends else "")
        daemon = configured(host, "", text.format(
            offloads=[str(is_on).lower() for is_on in offloads], lcores=lcores, dma=dma,
            flows=flows))
        is_captured = "capture" in observer
        path = scratch / "capture.pcapng"
        with capturing(urnic, daemon, observer[1], "-w", path) if is_captured \
                else contextlib.nullcontext():
            lines = daemon.run(program, *ends, seed, *(() if is_captured else observer)).stdout
        frames = [bytes.fromhex(line.split()[1]) for line in lines.splitlines() if "frame" in line]
        if is_captured:
            with contextlib.closing(RawPcapNgReader(str(path))) as reader:
                frames = [frame for frame, _ in reader]
        frames = [frame[VXLAN_OVERHEAD:] if is_to_port(frame, VXLAN_PORT) else frame
                  for frame in frames]
        return Outcome([line for line in lines.splitlines() if "frame" not in line],
                       [frame for frame in frames if is_to_port(frame, ROCE_PORT)],
                       {item["name"]: item["counters"] for item in urnic.ask(daemon, "stats")})

    return run_traffic


@pytest.fixture
def compared(traffic):
    """Checks that the offloads change nothing, and gives the outcomes with and without them."""

    def compare(seed, offloads=(True, True), **options):
        without = traffic((False, False), seed, **options)
        offloaded = traffic(offloads, seed, **options)
        assert offloaded.results == without.results and len(without.results) > 1000
        assert {without.offloaded(device) for device in without.counters} == {(0, 0)}
        differing = offloaded.sound_packets() ^ without.sound_packets()
        assert not differing
        assert len(without.sound_packets()) > 1000 or "observer" not in options
        return offloaded, without

    return compare


@pytest.mark.parametrize("seed, options", [
    (1, {}),
    (2, {"ends": ("urnic1", "urnic1")}),
    (3, {"ends": ("left", "left")}),
    (4, {"lcores": 3}),
    (5, {"dma": "copy"}),
])
def test_memory_and_completions_are_the_same(compared, seed, options):
    offloaded, _ = compared(seed, **options)
    for device in options.get("ends", ("urnic0", "urnic1")):
        packets, lent_bytes = offloaded.offloaded(device)
        assert packets > 100 and offloaded.counters[device]["drop_bad_icrc"] == 0
        if "lcores" not in options:
            assert (lent_bytes > 0) == ("dma" not in options)


@pytest.mark.parametrize("offloads", [(True, False), (False, True)])
def test_a_device_without_offloads_does_all_the_work_in_both_directions(compared, offloads):
    outcome, _ = compared(6, offloads)
    assert outcome.offloaded("urnic0") == outcome.offloaded("urnic1") == (0, 0)


@pytest.mark.parametrize("seed, options", [
    (7, {"observer": ("capture", "urnic0")}),
    (8, {"observer": ("capture", "urnic1")}),
    (9, {"observer": ("sniffer", "urnic0")}),
    (10, {"observer": ("sniffer", "urnic1")}),
    (11, {"observer": ("rule", "urnic1")}),
    (12, {"observer": ("rule", "urnic1"), "lcores": 3}),
    (13, {"observer": ("rule", "urnic0"), "ends": ("urnic0", "urnic0")}),
    # To an overlay, its underlay is a link that leaves the daemon.
    (14, {"observer": ("capture", "urnic1"), "ends": ("left", "right")}),
])
def test_an_observer_sees_the_same_bytes(compared, seed, options):
    for outcome in compared(seed, **options):
        assert outcome.damaged_frames() == 0


def test_other_dissectors_accept_frames_that_were_finished_late(traffic, scratch):
    outcome = traffic((True, True), 15, observer=("capture", "urnic1"))
    assert len(checked_roce_frames(scratch / "capture.pcapng")) == len(outcome.frames) > 1000


@pytest.mark.parametrize("way, device", [("egress", 0), ("", 1)])
def test_fault_rules_act_on_the_same_bytes(compared, way, device):
    flows = [[], []]
    # Only RC and XRC make up for a loss.
    flows[device] = [f"{way} bth.opcode={service}/0xe0 chance=2% actions={action}"
                     for service in (0, XRC << 5)
                     for action in ("corrupt", "duplicate", "delay:1ms", "reorder", "drop")]
    for outcome in compared(16, observer=("sniffer", "urnic1"), flows=flows):
        counters = outcome.counters[f"urnic{device}"]
        assert all(counters[name] > 0 for name in (
            "fault_corrupted", "fault_duplicated", "fault_delayed", "fault_reordered",
            "drop_by_fault"))
        # A frame that is both corrupted and duplicated arrives twice.
        assert outcome.damaged_frames() >= counters["fault_corrupted"]


@pytest.mark.parametrize("way", ["egress", ""])
def test_a_corrupted_frame_is_refused_when_nothing_else_looks_at_it(compared, way):
    rule = f"{way} bth.opcode=0/0xe0 chance=5% actions=corrupt"
    offloaded, _ = compared(17, flows=([rule], [rule]))
    corrupted, refused = (sum(counters[name] for counters in offloaded.counters.values())
                          for name in ("fault_corrupted", "drop_bad_icrc"))
    assert corrupted == refused > 0 and offloaded.offloaded("urnic1")[1] > 0
