"""`urnic run --hosts` and `--fabric`: what each host is, what it reaches, and how it ends."""

import json
import re
import signal
from pathlib import Path

import pytest

from harness.cluster import Cluster
from harness.process import (AS_ORDINARY_USER, CHECKOUT, PYTHON, WITHOUT_ADMIN, is_alive,
                             needs_root, run, wait_until)

PINGPONG = """
urnic on host1 -- ibv_rc_pingpong -c -g 1 -n 50 -d urnic0 & await_port host1 18515
ibv_rc_pingpong -c -g 1 -n 50 -d urnic0 host1; wait $!
"""
RAILS = """
[[switch]]
name = "rail0"
hosts = ["left", "right", "small"]
uplinks = ["rail1"]

[[switch]]
name = "rail1"
hosts = ["left", "right"]
"""


def rping(client, server):
    """The server listens on every address of its host, and `server` is the name of one."""
    return f"""
        urnic on {server} -- rping -s -C 3 -V &
        eventually urnic on {server} -- sh -c 'rdma resource show cm_id | grep -q LISTEN'
        urnic on {client} -- rping -c -a {server} -C 3 -V; wait $!
    """


def carriers(counters):
    return [name for name in counters if counters[name]["rx_qp_packets"] != 0]


@pytest.fixture(params=["ordinary-user", pytest.param("root", marks=needs_root),
                        pytest.param("root-in-a-container", marks=needs_root)])
def anyones_cluster(request, urnic, scratch):
    launchers = {"root": [], "root-in-a-container": WITHOUT_ADMIN}
    return Cluster(urnic, scratch, launchers.get(request.param, AS_ORDINARY_USER))


def test_each_host_is_a_machine_of_its_own(anyones_cluster):
    describe = """echo $(hostname) $URNIC0_ADDR $(hostname -i) $(ls /sys/class/net) \
        $(cat /proc/sys/kernel/random/boot_id) $(hostid) $(readlink /proc/self/ns/ipc) \
        $(busybox cat /sys/class/infiniband/urnic0/node_guid) $(ls /dev/shm)"""
    process = anyones_cluster.run(f"""
        for host in $URNIC_HOSTS; do urnic on $host -- touch /dev/shm/of-$host; done
        for host in $URNIC_HOSTS; do urnic on $host -- sh -c '{describe}'; done""", "--hosts", 3)
    rows = [line.split() for line in process.stdout.splitlines()]
    assert len(rows) == 3 and process.stderr == ""
    for number, row in enumerate(rows):
        address = f"198.18.0.{number + 1}"
        assert row[:5] == [f"host{number}", address, address, "lo", "urnic0"]
        assert row[9:] == [f"of-host{number}"]
    assert all(len(set(values)) == 3 for values in zip(*(row[5:9] for row in rows)))
    assert not Path("/dev/shm/of-host0").exists()


def test_hosts_reach_each_other_by_name(anyones_cluster):
    _, counters = anyones_cluster.run_counted(PINGPONG + rping("host3", "host4"), "--hosts", 5,
                                              "--require-traffic")
    assert carriers(counters) == ["host0", "host1", "host3", "host4"]


def test_programs_see_their_hosts_device_and_operators_see_all(cluster):
    umad = ("import ctypes as c; names = c.create_string_buffer(20 * 4); "
            "print(c.CDLL('libibumad.so.3').umad_get_cas_names(names, 4), names.value.decode())")
    verbs, netlink, sysfs, umad, listed = cluster.run(f"""
        urnic on host1 -- ibv_devices | awk 'NR > 2 {{print $1}}' | xargs
        urnic on host1 -- rdma -j link
        urnic on host1 -- cat /sys/class/infiniband_{{verbs/uverbs*,mad/umad*}}/ibdev | xargs
        urnic on host1 -- {PYTHON} -c "{umad}"
        urnic on host1 -- urnic fault port host2 down
        urnic --json device | tr -d '\\n'""", "--hosts", 3).stdout.splitlines()
    assert (verbs, sysfs, umad) == ("urnic0", "urnic0 urnic0", "1 urnic0")
    assert [(link["ifname"], link["netdev"]) for link in json.loads(netlink)] == [("urnic0",) * 2]
    assert [(device["name"], device["state"]) for device in json.loads(listed)] == [
        ("host0", "active"), ("host1", "active"), ("host2", "down")]


def test_a_host_that_two_switches_name_has_two_nics(cluster):
    """The fabric's file is a pipe, which can be read only once."""
    script = ("echo $URNIC_HOSTS / $(hostname) $URNIC1_ADDR $(ls /sys/class/infiniband) / "
              "$(urnic on small -- sh -c 'echo ${URNIC1_ADDR-none}; ls /sys/class/infiniband')"
              + rping("left", "right_1") + "urnic --json stats >on-one-rail.json"
              + rping("small", "left_1"))
    piped = Cluster(cluster.urnic, cluster.folder, [
        *AS_ORDINARY_USER, "sh", "-c", 'cat "$0" | "$@"', cluster.write_fabric(RAILS)])
    process, counters = piped.run_counted(script, "--fabric", "/dev/stdin", "--hosts", 3)
    assert process.stdout.splitlines()[0] == (
        "left right small / left 198.18.1.1 urnic0 urnic1 / none urnic0")
    earlier = json.loads((cluster.folder / "on-one-rail.json").read_text())
    assert carriers({row["name"]: row["counters"] for row in earlier}) == ["left_1", "right_1"]
    assert carriers(counters) == ["left_1", "right_1", "small"]


@pytest.mark.parametrize("options", [[], ["--report", "report.html"]], ids=["switch", "fabric"])
def test_the_other_options_of_a_run_apply(cluster, options):
    folder = cluster.folder
    (folder / "rules").write_text("udp.dport=53 actions=drop\n")
    process, counters = cluster.run_counted(
        PINGPONG + "urnic on host1 -- cat /sys/class/net/urnic0/mtu; urnic flow list host1",
        "--hosts", 2, "--set", "device.host1.mtu=1500", "--loss", "2%", "--flows", "rules",
        "--capture", "all.pcapng", "--log", "log", "--require-traffic", *options)
    assert "\n1500\n" in process.stdout and "udp.dport=53" in process.stdout
    assert carriers(counters) == ["host0", "host1"] and "chance=2%" in process.stdout
    captured = run(["tshark", "-r", folder / "all.pcapng", "-T", "fields", "-e",
                    "frame.interface_name", "-Y", "infiniband"]).stdout.split()
    assert set(captured) == {"host0", "host1"}
    if options:
        assert "ibv_rc_pingpong" in json.loads((folder / "report.json").read_text())["title"]
        assert "host1" in (folder / "report.html").read_text()


def test_a_run_says_that_fabric_time_was_slowed(cluster):
    """No machine copies 1,600 Gb/s on one core."""
    fabric = cluster.write_fabric('[link]\nrate = "1600gbit"\ndelay = "10ns"\n' + RAILS)
    process = cluster.run("""
        urnic on right -- ib_write_bw -d urnic0 -n 200 & await_port right 18515
        ib_write_bw -d urnic0 -n 200 right; wait $!""", "--fabric", fabric, "--log", "log")
    assert re.search(r"^urnic: fabric time ran [\d.,]+ times slower", process.stderr, re.MULTILINE)


def test_a_report_is_written_after_a_failure_but_not_without_the_daemon(cluster):
    options = ["--hosts", 2, "--report", "report.html"]
    cluster.run("exit 3", *options, status=3)
    assert (cluster.folder / "report.html").exists()
    process = cluster.run("""
        kill -KILL $(cut -d ' ' -f 1 /proc/$PPID/task/$PPID/children)
        eventually eval '! urnic device 2>/dev/null'""", *options, status=125)
    assert "urnicd was killed" in process.stderr and "--report has nothing" in process.stderr
    assert not list(cluster.folder.iterdir())


def test_tcp_alone_is_no_traffic(cluster):
    process = cluster.run("""
        urnic on host1 -- busybox nc -l -p 5000 -e hostname & await_port host1 5000
        cat </dev/tcp/host1/5000""", "--hosts", 2, "--require-traffic", status=66)
    assert process.stdout == "host1\n" and "--netns" not in process.stderr


@pytest.mark.parametrize("options", [[], ["--log", "/dev/stderr"]], ids=["printed", "logged"])
def test_explanations_name_the_host(cluster, options):
    process = cluster.run("""
        urnic on host1 -- ibv_rc_pingpong -g 1 -r 10000000 || true
        urnic on host2 -- ibv_rc_pingpong -g 1 & await_port host2 18515
        urnic flow add host2 'bth actions=drop'
        ! urnic on host1 -- ibv_rc_pingpong -g 1 host2""", "--hosts", 3, *options)
    assert re.search(r"host1: .*create_cq: cqe is 10000001", process.stderr), repr(process)
    assert re.search(r"host1: .*retries exhausted", process.stderr), repr(process)
    assert not re.search("urnic0|host1: .*host1: |urnicd has stopped", process.stderr)


@pytest.mark.parametrize("options, message", [
    ("--hosts 0", "--hosts: Value 0 not in range"),
    ("--hosts 65", "--hosts: Value 65 not in range"),
    ("--hosts 2 --nodes 2", "excludes"),
    ("--fabric fabric.toml --nodes 2", "excludes"),
    ("--fabric fabric.toml --hosts 2", "--hosts 2 disagrees with fabric.toml, which names 3"),
    ("--fabric fabric.toml --lcores 2", "a fabric runs on one lcore"),
    ("--hosts 2 --report r.html --set dataplane.lcores=2", "a fabric runs on one lcore"),
    ("--fabric absent.toml", "absent.toml"),
    ("--report r.html", "add --hosts N or --fabric FILE"),
    ("--hosts 2 --report /nonexistent/r.html", "--report: cannot write"),
    ("--hosts 2 --report r.html --stats r.json", "--stats and --report both name 'r.json'"),
    ("--fabric fabric.toml --log fabric.toml", "--fabric and --log both name"),
    ("--set fabric=fabric.toml", "use --fabric FILE"),
    ("--hosts 2 --set device.host1.name=other", "named after their hosts"),
    ("--hosts 2 --set device.urnic0.mtu=1500", "host0"),
    ("--fabric fabric.toml --set device.verbs_name=mlx5_0", "already know left as mlx5_0"),
])
def test_a_conflict_is_explained(cluster, options, message):
    fabric = cluster.write_fabric(RAILS)
    process = cluster.run("echo ran", *options.split(), status=125)
    assert message in process.stderr and process.stdout == "" and fabric.read_text() == RAILS


@pytest.mark.parametrize("obstacle, message", [
    ("echo 0 >/proc/sys/user/max_user_namespaces", "user namespace: .*; allow namespaces .* root"),
    ("echo 0 >/proc/sys/user/max_pid_namespaces", "user.max_pid_namespaces"),
    ("echo 2 >/proc/sys/user/max_net_namespaces", r"start host\d: .*user.max_net_namespaces"),
    ("mount --bind /dev/null /proc/uptime", "systempaths=unconfined"),
], ids=["user-namespaces", "pid-namespaces", "network-namespaces", "masked-proc"])
def test_a_machine_that_forbids_a_namespace_is_told_the_way_out(urnic, scratch, obstacle, message):
    # The obstacle exists only in these outer namespaces.
    launcher = [*AS_ORDINARY_USER, "unshare", "--map-root-user", "--mount", "sh", "-c",
                f'{obstacle}; exec "$@"', "sh", *WITHOUT_ADMIN]
    process = Cluster(urnic, scratch, launcher).run("echo ran", "--hosts", 2, status=125,
                                                    env={"TMPDIR": scratch})
    assert re.search(message, process.stderr) and process.stdout == "", repr(process)
    assert not list(scratch.iterdir())


def descendants(pid):
    children = [int(word) for file in Path(f"/proc/{pid}/task").glob("*/children")
                for word in file.read_text().split()]
    return children + [below for child in children for below in descendants(child)]


@pytest.mark.parametrize("ending, status", [(None, 0), (signal.SIGTERM, 143),
                                            (signal.SIGKILL, -signal.SIGKILL)])
def test_everything_ends_with_the_run(cluster, ending, status):
    script = """
        sleep 600 &
        urnic on host1 -- setsid --fork sh -c 'trap "" TERM HUP; exec sleep 600'
        ssh -f host2 ibv_rc_pingpong -g 1; await_port host2 18515
        echo ready; exec cat"""
    with cluster.start(script, "--hosts", 3, env={"TMPDIR": cluster.folder}) as session:
        session.wait_until(lambda: "ready" in session.stdout, "it had started its programs")
        started = descendants(session.pid)
        names = [Path(f"/proc/{pid}/comm").read_text().strip() for pid in started]
        assert names.count("sleep") == 2 and {"urnicd", "ibv_rc_pingpong"} <= set(names)
        if ending:
            session.signal(ending)
            wait_until(lambda: session.status is not None, "the run had ended")
        assert session.wait() == status
    if ending == signal.SIGKILL:
        wait_until(lambda: not any(map(is_alive, started)), "every process had ended")
    assert not any(map(is_alive, started)) and not list(cluster.folder.iterdir())


def test_a_run_in_shared_memory_keeps_its_folders_and_can_nest(cluster):
    """The inner run has its temporary folder and its working directory below /dev/shm."""
    process = cluster.run("""
        mkdir /dev/shm/work; cd /dev/shm/work; echo kept >file
        TMPDIR=/dev/shm urnic run --hosts 3 -- sh -c '
            echo $(cat $HYDRA_HOST_FILE) $(urnic on host2 -- sh -c "pwd -P; cat file; hostname -i")
            urnic on host2 -- ibv_devices'""", "--hosts", 2)
    assert process.stdout.startswith("host0 host1 host2 /dev/shm/work kept 198.18.0.3\n")
    assert "urnic0" in process.stdout


def test_a_home_and_an_installation_in_shared_memory_stay(cluster):
    process = cluster.run(f"""
        mkdir /dev/shm/home; echo kept >/dev/shm/home/file
        cp -r {cluster.urnic.prefix} /dev/shm/tools
        HOME=/dev/shm/home /dev/shm/tools/bin/urnic run --hosts 2 -- \\
            ssh host1 'cat file; ibv_devinfo -l'""", "--hosts", 1)
    assert process.stdout.split() == ["kept", "1", "HCA", "found:", "urnic0"]
    assert process.stderr == ""


@needs_root
def test_a_service_that_changes_user_keeps_its_hosts_device(urnic, scratch):
    process = Cluster(urnic, scratch, []).run(
        "urnic on host1 -- setpriv --reuid=7 --regid=7 --clear-groups sh -c "
        "'ibv_devinfo -v; getent hosts host0; urnic on host0 -- true'", "--hosts", 2, status=125)
    assert "::ffff:198.18.0.2" in process.stdout and "198.18.0.1 " in process.stdout
    assert "only the run's root can change host" in process.stderr


def test_the_tarball_makes_a_cluster(unpacked, scratch):
    fabric = next(unpacked.prefix.rglob("fabric-single-switch.toml"))
    process = Cluster(unpacked, scratch).run(PINGPONG + "ssh host1 hostname", "--fabric", fabric,
                                             "--report", "report.html", "--require-traffic")
    assert process.stdout.endswith("host1\n") and (scratch / "report.html").exists()


def test_qemu_migrates_a_running_guest_to_another_host(cluster):
    """The guest prints a character for each check of its 32 MiB, which is X for a wrong word."""
    run(["cc", "-m32", "-O1", "-ffreestanding", "-fno-pie", "-fno-stack-protector", "-nostdlib",
         "-static", "-Wl,-n,-Ttext=0x100000", "-Wl,--build-id=none", "-o", cluster.folder / "guest",
         CHECKOUT / "tests/system/programs/sweeping_guest.c"])
    _, counters = cluster.run_counted("""
        qemu='qemu-system-x86_64 -accel tcg -m 40 -nodefaults -display none -kernel guest'
        urnic on host1 -- $qemu -debugcon file:target -incoming rdma:host1:4444 &
        eventually urnic on host1 -- sh -c 'rdma resource show cm_id | grep -q LISTEN'
        {
            eventually grep -qs .. source
            echo migrate_set_parameter downtime-limit 60000
            echo migrate rdma:host1:4444
            eventually grep -qs .. target
            echo quit
        } | $qemu -debugcon file:source -monitor stdio""", "--hosts", 2)
    checks = (cluster.folder / "target").read_text()
    assert len(checks) >= 2 and "X" not in checks
    assert counters["host1"]["rx_roce_packets"] >= (32 << 20) // 4096
