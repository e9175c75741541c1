"""The shim's sysfs under ordinary tools, and its descriptors under programs that close them."""

import contextlib

import pytest

from harness.process import PYTHON, Process, run

DEVICE = "/sys/class/infiniband/urnic0"
PORT = f"{DEVICE}/ports/1"

# Each starts with an rdma_cm file open. The shim's connection is among the numbers that it frees.
CLOSE_EVERYTHING = """
import os
os.open("/dev/infiniband/rdma_cm", os.O_RDWR)
{before}
os.closerange(3, 64)
pipes = [os.pipe() for _ in range(4)]
{after}
for reader, writer in pipes:
    os.write(writer, b"x")
    assert os.read(reader, 1) == b"x"
os.close(os.open("/dev/infiniband/rdma_cm", os.O_RDWR))
for reader, writer in pipes:
    os.fstat(reader), os.fstat(writer)
print("intact")
"""
OPEN_TWICE = """
import os, sys
print(os.open("/dev/infiniband/rdma_cm", os.O_RDWR))
sys.stdin.read()
os.open("/dev/infiniband/rdma_cm", os.O_RDWR)
"""
FORK = "if os.fork(): os._exit(os.waitstatus_to_exitcode(os.wait()[1]))"


def shell(endpoint, script, **options):
    return endpoint.run("bash", "-c", script, **options)


def test_the_gid_table_has_every_slot(devices):
    gids = shell(devices[0], f"cat {PORT}/gids/{{0..31}}").stdout.split()
    assert gids[0].startswith("fe80:") and gids[3:] == [":".join(["0000"] * 8)] * 29
    types = shell(devices[0], f"cat {PORT}/gid_attrs/types/*", status=1)
    assert types.stdout == "RoCE v2\n" * 3 and types.stderr.count("Invalid argument") == 29


def test_tools_can_walk_and_copy_it(devices, scratch):
    found = shell(devices[0], f"find {PORT}/counters -type f -printf '%f\\n'").stdout.split()
    listing = shell(devices[0], f"ls -l {PORT}/counters; cp -r {PORT}/counters {scratch}")
    assert "port_rcv_data" in found and listing.stderr == ""
    assert sorted(found) == sorted(path.name for path in (scratch / "counters").iterdir())
    assert (scratch / "counters/port_rcv_errors").read_text() == "0\n"
    assert shell(devices[0], f"realpath {PORT}/.././1//rate").stdout == (
        "/sys/devices/urnic/urnic.0/infiniband/urnic0/ports/1/rate\n")
    shell(devices[0], "test -c /dev/infiniband/uverbs8192 -a -w /dev/infiniband/uverbs8192")


@pytest.mark.parametrize("script, complaint", [
    (f"cat {DEVICE}/absent", "No such file"), (f"cat {DEVICE}/{'x' * 250}", "No such file"),
    (f"echo 1 > {PORT}/rate", "Permission denied"), (f"echo 1 > {PORT}", "Is a directory"),
    (f"URNIC_SOCKET=/nonexistent cat {PORT}/rate", "No such file"),
])
def test_refusals(devices, script, complaint):
    assert complaint in shell(devices[0], script, status=1).stderr


def test_listings_include_the_kernels_devices(urnic, host):
    script = f"""
        mount -t tmpfs none /sys/class && mkdir -p /sys/class/infiniband/real0 &&
        echo real > /sys/class/infiniband/real0/hca_type &&
        {urnic.cli} run -- sh -c 'grep . /sys/class/infiniband/*/hca_type'"""
    report = run([*host.as_admin, "unshare", "--mount", "sh", "-c", script]).stdout
    assert [line.split("/", 4)[4] for line in sorted(report.split())] == [
        "real0/hca_type:real", "urnic0/hca_type:urnic", "urnic1/hca_type:urnic"]


@pytest.mark.parametrize("before, after", [("", ""), (FORK, ""), ("", FORK), (FORK, FORK)],
                         ids=["alone", "in a child", "then forks", "as a daemon does"])
def test_a_number_that_the_program_took_back_is_left_alone(devices, before, after):
    script = CLOSE_EVERYTHING.format(before=before, after=after)
    assert devices[0].run(PYTHON, "-c", script).stdout == "intact\n"


def test_the_first_open_after_a_restart_reaches_the_new_daemon(urnic, host, scratch):
    socket, config = scratch / "control.sock", scratch / "urnicd.toml"
    config.write_text('[[device]]\naddresses = ["127.0.100.1/24"]\n')
    environment = {"URNIC_SOCKET": socket, "LD_PRELOAD": urnic.shim}
    with contextlib.ExitStack() as stack:
        with urnic.serving(host.as_user(), socket, "--config", config):
            program = stack.enter_context(
                Process([*host.as_user(), PYTHON, "-uc", OPEN_TWICE], env=environment))
            program.first_line()
        with urnic.serving(host.as_user(), socket, "--config", config):
            assert program.wait() == 0, repr(program)
