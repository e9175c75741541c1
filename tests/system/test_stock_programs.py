"""Debian's own pingpongs and perftest, and the VXLAN example, under `urnic run`."""

import re

import pytest

from harness.nic import run_pair
from harness.process import AS_ORDINARY_USER, assert_quiet, run

PINGPONGS = ["ibv_rc_pingpong", "ibv_rc_pingpong -e", "ibv_rc_pingpong -c", "ibv_rc_pingpong -N",
             "ibv_ud_pingpong", "ibv_uc_pingpong", "ibv_srq_pingpong", "ibv_xsrq_pingpong"]
PERFTESTS = [f"ib_{verb}_{kind}" for verb in ("send", "write", "read") for kind in ("bw", "lat")]


def test_devinfo_describes_a_roce_v2_port(devices):
    for endpoint in devices:
        process = endpoint.run("ibv_devinfo", "-v", "-d", endpoint.device)
        assert_quiet(process)
        text = process.stdout
        for line in (r"state:\s+PORT_ACTIVE", r"active_mtu:\s+4096", r"port_lid:\s+0\n",
                     r"link_layer:\s+Ethernet", r"GID\[\s*0\]:\s+fe80:.*RoCE v2",
                     rf"GID\[\s*1\]:\s+::ffff:{endpoint.address}, RoCE v2",
                     r"GID\[\s*2\]:\s+fd.*RoCE v2"):
            assert re.search(line, text), text


@pytest.mark.parametrize("gid", [0, 1, 2])
@pytest.mark.parametrize("program", PINGPONGS)
def test_pingpong(devices, program, gid):
    run_pair(*devices, f"{program} -g {gid}")


@pytest.mark.parametrize("program", PERFTESTS)
def test_perftest(devices, program):
    run_pair(*devices, f"{program} -F")


@pytest.mark.parametrize("operation", ["FETCH_AND_ADD", "CMP_AND_SWAP"])
@pytest.mark.parametrize("program", ["ib_atomic_bw", "ib_atomic_lat"])
def test_atomics(devices, program, operation):
    run_pair(*devices, f"{program} -F -x 1 -A {operation}")


@pytest.mark.parametrize("command", [
    "ib_send_bw -c UC", "ib_send_lat -c UC", "ib_write_bw -c UC", "ib_write_lat -c UC",
    "ib_send_bw -c UD", "ib_send_lat -c UD",
    "ib_send_bw -c XRC", "ib_send_lat -c XRC", "ib_write_bw -c XRC", "ib_read_bw -c XRC",
    "ib_atomic_bw -c XRC",
    "ib_send_bw --use-srq", "ib_send_lat --use-srq",
    "ib_send_bw -b", "ib_write_bw -b", "ib_read_bw -b",
    "ib_send_bw -e", "ib_send_lat -e", "ib_read_bw -e", "ib_read_lat -e",
    "ib_send_bw -q 64 -n 100", "ib_write_bw -q 64 -n 100", "ib_read_bw -q 64 -n 100",
    "ib_send_bw -a -n 20", "ib_write_bw -a -n 20", "ib_read_bw -a -n 20", "ib_write_lat -a -n 20",
])
def test_perftest_options(devices, command):
    run_pair(*devices, f"{command} -F -x 1")


@pytest.mark.parametrize("command", [
    "ibv_rc_pingpong -c -g 0", "ibv_rc_pingpong -c -g 1", "ibv_rc_pingpong -c -g 2",
    "ibv_ud_pingpong -g 1", *(f"{program} -F -x 1" for program in PERFTESTS),
])
def test_both_ends_on_one_device(devices, command):
    run_pair(devices[0], devices[0], command)


def test_vxlan_example_finds_its_tags(urnic):
    example = urnic.prefix / "bin/urnic-vxlan-example"
    assert "tag" in run([*AS_ORDINARY_USER, urnic.cli, "run", "--", example]).stdout
