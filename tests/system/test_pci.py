"""DPDK's drivers for PCI NICs, on the NICs that QEMU emulates. The tests share one guest."""

import contextlib
import dataclasses
from pathlib import Path
from tempfile import mkdtemp

import pytest

from harness.guest import guest
from harness.hosts import new_host
from harness.nic import run_pair
from harness.process import Process, run, wait_until


@dataclasses.dataclass
class Nic:
    """NIC n of the guest is 10.0.n.2, and is cabled to the host's tap at 10.0.n.1."""

    model: str
    mtu: int
    driver: str
    from_tarball: bool = False  # whether the tarball's daemon drives it


# DPDK's e1000 fills only 4,096 or 8,192 bytes of a buffer, so its full frames come in chains.
NICS = [Nic("e1000", 4200, "e1000_em"), Nic("e1000e", 9000, "e1000_em"),
        Nic("virtio-net-pci", 4200, "virtio"),
        # The guest's CPU is a Nehalem, which has x86-64-v2 and neither PCLMULQDQ nor AVX.
        Nic("e1000", 4200, "e1000_em", from_tarball=True)]


def pci_address(index):
    return f"0000:00:1{index}.0"


@pytest.fixture(scope="module")
def lab(urnic, workspace):
    """The host, the guest with its NICs not yet bound, and a folder that both can use."""
    shared = Path(mkdtemp(dir=workspace))
    with new_host() as host:
        host.ip("tuntap add tap0 mode tap")
        options = ["--share", shared]
        for index, nic in enumerate(NICS):
            host.ip(f"tuntap add wire{index} mode tap")
            host.ip(f"link set wire{index} mtu {nic.mtu} up")
            host.ip(f"address add 10.0.{index}.1/24 dev wire{index}")
            options += ["--nic", f"{nic.model}:wire{index}"]
        with guest(host, *options) as machine:
            machine.run("sh", "-c", "echo 200 >/proc/sys/vm/nr_hugepages")
            yield host, machine, shared


@contextlib.contextmanager
def guest_devices(urnic, lab, indices):
    """Runs a daemon in the guest, and gives its device on each of those NICs, by index."""
    _, machine, shared = lab
    config, socket = shared / f"guest{indices[0]}.toml", f"/run/nic{indices[0]}.sock"
    config.write_text("".join(
        f'[[device]]\nname = "urnic{index}"\ndpdk = "{pci_address(index)}"\n'
        f'mtu = {NICS[index].mtu}\ntap = "side{index}"\naddresses = ["10.0.{index}.2/24"]\n'
        for index in indices))
    with Process([*machine.launcher, urnic.daemon, "--socket", socket, "--config", config]) as nic:
        nic.wait_until(lambda: "is ready" in nic.stderr, "the daemon was ready")
        assert "huge pages" in nic.stderr
        launcher = [*machine.launcher, urnic.cli, "exec", "--socket", socket, "--"]
        yield {index: dataclasses.replace(machine, launcher=launcher, device=f"urnic{index}",
                                          address=f"10.0.{index}.2") for index in indices}


@pytest.fixture(scope="module")
def pairs(urnic, unpacked, lab):
    """For each NIC, the device on the host's end of its cable and the device on the NIC."""
    host, machine, shared = lab
    (shared / "host.toml").write_text("".join(
        f'[[device]]\ninterface = "wire{index}"\n' for index in range(len(NICS))))
    machine.run("sh", "-ec", f"""
        cd /sys/bus/pci
        for address in {" ".join(map(pci_address, range(len(NICS))))}; do
            [ ! -e devices/$address/driver ] || echo $address >devices/$address/driver/unbind
            echo uio_pci_generic >devices/$address/driver_override
            echo $address >drivers_probe
        done""")

    with contextlib.ExitStack() as daemons:
        daemons.enter_context(urnic.serving(host.as_admin, shared / "host.sock",
                                            "--config", shared / "host.toml"))
        inside = {}
        for build in (urnic, unpacked):
            indices = [index for index, nic in enumerate(NICS)
                       if nic.from_tarball == (build is unpacked)]
            inside |= daemons.enter_context(guest_devices(build, lab, indices))
        yield [(urnic.endpoint(host, shared / "host.sock", f"10.0.{index}.1", f"urnic{index}"),
                inside[index]) for index in range(len(NICS))]


def test_a_nic_that_is_not_bound_for_dpdk_names_the_fix(urnic, lab):
    _, machine, shared = lab
    # This is the guest's own interface.
    found = machine.run("sh", "-c", "basename $(realpath /sys/class/net/eth0/device/..)")
    address = found.stdout.strip()
    machine.run("sh", "-c", f"echo {address} >/sys/bus/pci/drivers/virtio-pci/unbind")
    (shared / "unbound.toml").write_text(f'[[device]]\ndpdk = "{address}"\n')
    attempt = machine.run(urnic.daemon, "--config", shared / "unbound.toml",
                          "--socket", "/run/unbound.sock", status=1)
    assert "it is bound to no driver" in attempt.stderr


@pytest.mark.parametrize("index", range(len(NICS)),
                         ids=[nic.model + "-tarball" * nic.from_tarball for nic in NICS])
def test_a_ping_and_a_write_at_full_mtu(urnic, lab, pairs, index):
    host, nic, (outside, inside) = lab[0], NICS[index], pairs[index]

    def described_if_active():
        [device] = [one for one in urnic.ask(inside, "device") if one["name"] == inside.device]
        return device["state"] == "active" and device

    described = wait_until(described_if_active, "the link was up")
    assert (described["port"], described["active_mtu"]) == (nic.driver, 4096)

    # ping reports a reply whose bytes are wrong, but still exits 0.
    ping = run([*host.as_admin, "ping", "-c", 1, "-M", "do", "-s", nic.mtu - 28, inside.address])
    assert "wrong data" not in ping.stdout
    # Both ends write. An emulated CPU needs a longer ACK timeout than perftest's 67 ms.
    writes, packets_each = 10, 4
    run_pair(outside, inside,
             f"ib_write_bw -F -x 1 -b -u 20 -m 4096 -s {packets_each * 4096} -n {writes}")

    for end in (outside, inside):
        counters = urnic.counters(end)
        assert counters["rx_write_requests"] >= writes
        assert counters["rx_roce_packets"] >= writes * packets_each
        assert counters["drop_too_long"] == counters["drop_bad_icrc"] == 0
