"""urnic on a distribution's own kernel, which has RDMA: Debian's, in a virtual machine."""

import re
import shutil
from pathlib import Path

import pytest

from harness.applications import compile_program
from harness.guest import guest
from harness.hosts import new_host
from harness.process import BECOME_NOBODY, assert_quiet

# What udev does for the RDMA nodes.
LINK_NODES = """
mkdir /dev/char
for node in /dev/infiniband/*; do
    ln -s $node /dev/char/$(stat -c %Hr:%Lr $node)
    case $node in *umad*) ;; *) chmod 666 $node ;; esac
done
"""

# `serve PORT COMMAND...` starts a server and returns once it listens.
# `count FILE...` prints counters.
PRELUDE = """
serve() {
    port=$1; shift
    "$@" >/dev/null & server=$!
    until rdma resource show cm_id state LISTEN | grep -q ":$port "; do kill -0 $server; done
}
count() {
    printf counted
    for file; do read value </sys/class/infiniband/$file; printf ' %s' $value; done
    echo
}
urnic0=urnic0/ports/1/hw_counters/rx_roce_packets urnic1=urnic1/ports/1/hw_counters/rx_roce_packets
rxe0=rxe0/ports/1/hw_counters/rcvd_pkts
"""


@pytest.fixture(scope="module")
def machine():
    with new_host() as host:
        host.ip("tuntap add tap0 mode tap")
        with guest(host) as booted:
            yield booted


def arrange(machine, has_udev, has_rxe):
    machine.run("sh", "-ec", "\n".join([
        "rm -rf /dev/char; chmod 600 /dev/infiniband/*; rdma link delete rxe0 || true",
        "rdma link add rxe0 type rxe netdev eth0" if has_rxe else "",
        LINK_NODES if has_udev else ""]))


def under_urnic(urnic, machine, script):
    return machine.run(*BECOME_NOBODY, urnic.cli, "run", "--", "sh", "-ec", PRELUDE + script)


def growth(report):
    """By how much each counter grew from one `count` to the next."""
    rows = [[int(value) for value in row.split()] for row in re.findall(r"counted (.*)", report)]
    return [[after - before for before, after in zip(*pair)] for pair in zip(rows, rows[1:])]


@pytest.mark.parametrize("has_rxe", [False, True], ids=["alone", "beside-rxe"])
@pytest.mark.parametrize("has_udev", [False, True], ids=["no-udev", "udev"])
def test_stock_programs_reach_urnic(urnic, machine, has_udev, has_rxe):
    arrange(machine, has_udev, has_rxe)
    session = under_urnic(urnic, machine, """
        count $urnic0 $urnic1
        serve 7174 rping -s -a $URNIC0_ADDR -C 10 -V
        rping -c -a $URNIC0_ADDR -I $URNIC1_ADDR -C 10 -V
        wait $server; count $urnic0 $urnic1
        serve 7471 ucmatose
        ucmatose -s $URNIC0_ADDR -b $URNIC1_ADDR
        wait $server; count $urnic0 $urnic1
        serve 18515 ib_write_bw -R -F -d urnic0 -s 4096 -n 100
        ib_write_bw -R -F -d urnic0 -s 4096 -n 100 $URNIC0_ADDR
        wait $server; count $urnic0 $urnic1
        perfquery -C urnic1
        rdma link
        ibv_devices | sed 's/^/verbs/'
        echo sysfs $(ls /sys/class/infiniband)""")
    assert_quiet(session)
    report = session.stdout
    rping, ucmatose, perftest = growth(report)
    assert min(rping) >= 40 and min(ucmatose) >= 10 and perftest[0] >= 100, report
    assert int(re.search(r"PortRcvPkts:\.+(\d+)", report)[1]) >= rping[1] + ucmatose[1]

    expected = ["rxe0"] * has_rxe + ["urnic0", "urnic1"]
    assert re.findall(r"link (\w+)/1 state ACTIVE", report) == expected
    assert re.findall(r"verbs +(\w+\d)\s", report) == expected
    assert re.search(r"sysfs (.*)", report)[1].split() == expected


def test_a_wildcard_listener_hears_both_kinds_of_device(urnic, machine):
    arrange(machine, has_udev=True, has_rxe=True)
    report = under_urnic(urnic, machine, """
        serve 7174 rping -s -P -a 0.0.0.0 -C 5 -V
        count $rxe0 $urnic0
        rping -c -a 192.0.2.2 -C 5 -V; count $rxe0 $urnic0
        LD_PRELOAD= rping -c -a 192.0.2.2 -C 5 -V; count $rxe0 $urnic0
        rping -c -a $URNIC0_ADDR -C 5 -V; count $rxe0 $urnic0
        kill $server
        mckey -m 239.1.2.3 -b 192.0.2.2 -s -C 1""").stdout
    assert [[packets > 20 for packets in row] for row in growth(report)] == [
        [True, False], [True, False], [False, True]], report
    assert "joined dgid" in report and "return status 0" in report


def test_the_checker_follows_urnic_and_leaves_rxe_alone(urnic, machine, scratch):
    arrange(machine, has_udev=True, has_rxe=True)
    program = compile_program("changed_buffer", scratch, "-g", "-Wno-unused-function", "-libverbs")
    session = machine.run(*BECOME_NOBODY, urnic.cli, "run", "--check=timing", "--", "sh", "-ec",
                          PRELUDE + """
        serve 7174 rping -s -a $URNIC0_ADDR -C 3 -V
        rping -c -a $URNIC0_ADDR -I $URNIC1_ADDR -C 3 -V
        wait $server
        serve 7174 rping -s -a 192.0.2.2 -C 3 -V
        rping -c -a 192.0.2.2 -C 3 -V
        wait $server""")
    assert_quiet(session)
    arrange(machine, has_udev=True, has_rxe=False)
    session = machine.run(*BECOME_NOBODY, urnic.cli, "run", "--check", "--", program, 2, status=66)
    assert re.findall(r"^  (\d+ x \S+) in", session.stderr, re.M) == ["2 x send-buffer-changed"]


def test_a_clusters_hosts_have_none_of_the_machines_devices(urnic, machine, scratch):
    arrange(machine, has_udev=True, has_rxe=True)
    machine.run("chmod", "666", "/dev/fuse")
    fabric = scratch / "fabric.toml"
    fabric.write_text('[[switch]]\nname = "s"\nhosts = ["host0", "host1"]\npfc = true\n')
    session = machine.run(*BECOME_NOBODY, urnic.cli, "run", "--fabric", fabric, "--", "sh", "-ec",
                          PRELUDE + """
        count $urnic0
        serve 7174 rping -s -a 0.0.0.0 -C 10 -V
        urnic on host1 -- rping -c -a host0 -C 10 -V
        wait $server; count $urnic0
        rdma link; ibv_devices
        LD_PRELOAD= ls /sys/class/infiniband* /dev/infiniband""")
    assert growth(session.stdout)[0][0] >= 40
    assert len(re.findall(r"^(link | +)?urnic0\b", session.stdout, re.M)) == 3, repr(session)
    assert not re.search(r"rxe0|uverbs0|umad0", session.stdout), repr(session)


@pytest.mark.parametrize("dma", ["copy", "mapped"])
def test_huge_pages_and_a_drivers_dmabuf(urnic, machine, build_dir, scratch, dma):
    program = shutil.copy(build_dir / "tests/verbs/guest_memory_test", scratch)
    folder = f"/run/huge-{dma}"
    machine.run("sh", "-ec", f"""
        echo 8 >/proc/sys/vm/nr_hugepages
        mkdir {folder}; busybox mount -t hugetlbfs -o mode=1777 none {folder}
        chmod 666 /dev/dri/card0""")
    report = machine.run(*BECOME_NOBODY, urnic.cli, "run", "--dma", dma, "--", "env",
                         f"URNIC_TEST_HUGETLBFS={folder}", program, timeout=300).stdout
    assert re.search(r"PASSED  \] [1-9]", report), report


def test_the_rdma_cm_suite_passes_on_the_kernels_devices_through_the_shim(urnic, machine, build_dir,
                                                                          scratch):
    """This replaces the guest's rxe0, so it comes after the tests that use it."""
    arrange(machine, has_udev=False, has_rxe=True)
    machine.run(shutil.copy(Path(__file__).with_name("oracle") / "two-devices", scratch))
    for name, tests in (
            ("cm_test", "CmConnection.*:*.AnIdBelongsToItsChannel:*.AProgramWritesEvents*"),
            ("verbs_test", "*Descriptor*")):
        program = shutil.copy(build_dir / "tests/verbs" / name, scratch)
        report = machine.run(
            urnic.cli, "run", "--", "env", "URNIC_TEST_DEVICE0=rxe0", "URNIC_TEST_DEVICE1=rxe1",
            "URNIC0_ADDR=198.51.100.1", "URNIC1_ADDR=198.51.100.2", program,
            f"--gtest_filter={tests}").stdout
        assert re.search(r"PASSED  \] [1-9]", report), report


def test_rdma_works_under_yama(urnic, machine, scratch):
    """Scope 3 cannot be left, so this comes last."""
    hardened = compile_program("hardened", scratch, "-lrdmacm", "-libverbs", "-pthread")
    # The slot of PR_SET_PTRACER is free, taken from the daemon, and taken before it is asked for.
    with_tracers = ["use choose_tracer use be_traced", "choose_tracer use be_traced"]
    for scope, runs in ((1, ["use"]), (1, with_tracers), (2, ["use"]), (3, ["use"])):
        machine.run("sh", "-c", f"echo {scope} >/proc/sys/kernel/yama/ptrace_scope")
        script = PRELUDE + "".join(f"count $urnic1; {hardened} {steps}\n" for steps in runs)
        session = machine.run(*BECOME_NOBODY, urnic.cli, "run", "--dma", "copy", "--verbose", "--",
                              "sh", "-ec", script + "count $urnic1")
        assert [packets >= 10 for packets, in growth(session.stdout)] == [True] * len(runs)
        has_pid = (scope, runs) == (1, ["use"])
        assert ("through /proc/self/mem" not in session.stderr) == has_pid, repr(session)
