"""Finding the devices in /sys and /dev, through the shim's hooks and as real files."""

import json
import os
import re
import signal

import pytest

from harness.applications import compile_program
from harness.guest import guest
from harness.hosts import new_host
from harness.process import BECOME_NOBODY, PYTHON, WITHOUT_ADMIN, run

CLASS = "/sys/class/infiniband"
ADAPTER = "/sys/devices/urnic/urnic.1"
DEVICE = f"{ADAPTER}/infiniband/urnic1"
PORT = f"{DEVICE}/ports/1"
WITHOUT_SHIM = ["env", "-u", "LD_PRELOAD"]

# Each script with what it prints, where NETDEV is urnic1's interface.
SCRIPTS = {
    "class link": (f"readlink {CLASS}/urnic1; realpath {CLASS}/urnic1 {CLASS}/urnic1/device",
                   f"../../devices/urnic/urnic.1/infiniband/urnic1 {DEVICE} {ADAPTER}"),
    "pattern": ("echo /sys/class/infinib*/*/ports/*/gids/1 /dev/infi*/uverbs*",
                f"{CLASS}/urnic0/ports/1/gids/1 {CLASS}/urnic1/ports/1/gids/1 "
                "/dev/infiniband/uverbs8192 /dev/infiniband/uverbs8193"),
    "listings": ("ls /sys/class /sys/class/misc /sys/devices /dev | grep -E 'infini|rdma|urnic'",
                 "infiniband infiniband infiniband_mad infiniband_verbs rdma_cm urnic"),
    "cd": (f"cd {CLASS}/urnic1/ports/1; cat link_layer; /bin/pwd -P; cd -P ..; ls; cat ../hca_type;"
           "cd -P ../../../../..; echo $PWD; ls -d system",
           f"Ethernet {PORT} 1 urnic /sys/devices system"),
    "from above": ("cd /; cat sys/class/infiniband/urnic1/node_desc; cd sys/class;"
                   "cd infiniband_verbs; cat uverbs8193/ibdev; ls -d ../net/lo",
                   "urnic1 urnic1 ../net/lo"),
    "find": ("find /sys/class -maxdepth 2 -type l -name 'u*[0-9]' -path '*infiniband*' | sort",
             f"{CLASS}/urnic0 {CLASS}/urnic1 {CLASS}_mad/umad62 {CLASS}_mad/umad63 "
             f"{CLASS}_verbs/uverbs8192 {CLASS}_verbs/uverbs8193"),
    "gid table": (f"cd {CLASS}/urnic1/ports/1; for n in $(ls gids | sort -n); do"
                  " grep -qs v2 gid_attrs/types/$n && echo $n $(cat gid_attrs/ndevs/$n); done; :",
                  "0 NETDEV 1 NETDEV 2 NETDEV"),
    "interface": (f"ls {CLASS}/urnic1/device/net; cat /sys/class/net/$(ls {ADAPTER}/net)/dev_port",
                  "NETDEV 0"),
    "uverbs": (f"cd {CLASS}/urnic1/device/infiniband_verbs/*; cat ibdev dev abi_version;"
               f"cat {CLASS}_verbs/abi_version; stat -c %F:%t:%T /dev/infiniband/$(basename $PWD)",
               "urnic1 231:2049 1 6 character special file:e7:801"),
    "umad": (f"cd {CLASS}_mad/umad62; cat ibdev port dev; stat -c %t:%T /dev/infiniband/umad62",
             "urnic1 1 231:1025 e7:401"),
    "rdma_cm": ("cd /sys/class/misc/rdma_cm; cat abi_version dev; realpath subsystem;"
                "stat -c %t:%T /dev/infiniband/rdma_cm", "4 231:1023 /sys/class/misc e7:3ff"),
    "refusals": (f"cat {PORT}/state/x {PORT}/absent {PORT}/gid_attrs/ndevs/9 2>&1 | sed 's/.*: //'",
                 "Not a directory No such file or directory Invalid argument"),
}

PROBE = f"""
import ctypes, errno, glob, os, pathlib, subprocess
device = pathlib.Path("{CLASS}/urnic1")
assert device.is_symlink() and str(device.resolve()) == "{DEVICE}"
assert [path.name for path in device.glob("ports/*/pkeys/*")] == ["0"]
assert sorted(glob.glob("/sys/class/*/urnic*/ports")) == [
    "{CLASS}/urnic0/ports", "{CLASS}/urnic1/ports"]
walked = {{top: files for top, _, files in os.walk("/sys/devices/urnic")}}
assert "state" in walked["{PORT}"] and len(walked["{PORT}/gids"]) == 32
assert sorted(top for top, *_ in os.fwalk("/sys/devices/urnic")) == sorted(walked)
assert "infiniband" in os.listdir(os.open("/dev", os.O_RDONLY))

# Python starts this child with vfork(), and must not move with it.
assert subprocess.check_output(["cat", "link_layer"], cwd=device / "ports/1") == b"Ethernet\\n"
assert os.getcwd() == "/" and not os.path.exists("link_layer")

os.fchdir(os.open(device / "ports", os.O_RDONLY))
assert os.getcwd() == "{DEVICE}/ports" and os.listdir() == ["1"]
assert os.path.samefile(".", device / "ports") and os.path.samefile("..", device)
assert os.waitpid(os.posix_spawn("/bin/test", ["test", "-r", "1/state"], os.environ), 0)[1] == 0
libc = ctypes.CDLL(None, use_errno=True)
assert libc.getcwd(ctypes.create_string_buffer(8), 8) == 0 and ctypes.get_errno() == errno.ERANGE
for call, error in [(lambda: os.chdir("1/state"), errno.ENOTDIR),
                    (lambda: os.open(device, os.O_RDONLY | os.O_NOFOLLOW), errno.ELOOP),
                    (lambda: os.readlink("1"), errno.EINVAL)]:
    try:
        call()
    except OSError as raised:
        assert raised.errno == error, raised
    else:
        raise AssertionError(error)
os.chdir("/usr")
assert os.getcwd() == "/usr" and os.path.isdir("bin")
"""


@pytest.fixture
def under_run(urnic, host):
    """Runs a command as an ordinary user under `urnic run`, which must have nothing to say."""

    def start(options, *command, **more):
        if "--netns" in options and not os.access("/dev/fuse", os.R_OK | os.W_OK):
            pytest.skip("real files need access to /dev/fuse")
        process = run([*host.as_user(), urnic.cli, "run", *options, "--", *command], **more)
        assert process.stderr == "", repr(process)
        return process.stdout

    return start


both_ways = pytest.mark.parametrize("options", [[], ["--netns"]], ids=["plain", "netns"])


@pytest.mark.parametrize("options, shell, netdev", [
    ([], ["bash"], "lo"), ([], ["dash"], "lo"), (["--netns"], ["bash"], "urnic1"),
    (["--netns"], [*WITHOUT_SHIM, "busybox", "sh"], "urnic1"),
], ids=["bash", "dash", "netns", "static"])
def test_scripts_find_the_devices(under_run, options, shell, netdev):
    whole = "\n".join(f"echo $({script})" for script, _ in SCRIPTS.values())
    lines = under_run(options, *shell, "-c", whole).splitlines()
    assert dict(zip(SCRIPTS, lines)) == {
        name: printed.replace("NETDEV", netdev) for name, (_, printed) in SCRIPTS.items()}


@pytest.mark.parametrize("options, launcher", [
    ([], []), (["--netns"], []), (["--netns"], WITHOUT_SHIM)], ids=["plain", "netns", "no shim"])
def test_python_finds_the_devices(under_run, options, launcher):
    under_run(options, *launcher, PYTHON, "-c", PROBE)


def test_the_hooks_walk_as_the_c_library_walks_real_files(under_run, scratch):
    walker = compile_program("walk_files", scratch)
    roots = [CLASS, f"{CLASS}/urnic1", f"{ADAPTER}/infiniband_verbs", "/dev/infiniband",
             f"{CLASS}/absent", "ports"]
    command = ["sh", "-c", f'cd {DEVICE}; exec "$@"', "-", walker, *roots]
    hooked = under_run([], *command).splitlines()
    real = under_run(["--netns"], *WITHOUT_SHIM, *command).splitlines()
    assert sum("gids/31" in line for line in real) >= 4
    # A directory's order is the file system's own. The interface differs by name.
    assert sorted(line for line in hooked if "/net/" not in line) == sorted(
        line for line in real if "/net/" not in line)


def test_walks_from_above_reach_the_devices(under_run, scratch):
    found = under_run([], compile_program("walk_files", scratch), "/sys/class/misc")
    for way in ("glob", "scandirat", "nftw", "fts"):
        assert re.search(rf"^{way} .*\brdma_cm", found, re.MULTILINE), way


@both_ways
def test_hwloc_lists_the_devices(under_run, options):
    report = under_run(options, "lstopo-no-graphics", "-v", "--only", "osdev")
    assert sorted(re.findall(r'OpenFabrics .*Port1State=4 .*"(\w+)"', report)) == [
        "urnic0", "urnic1"]


def test_real_files_follow_the_device(urnic, under_run):
    script = f"""
        cd {PORT}
        busybox cat state counters/port_rcv_packets
        rping -s -a $URNIC1_ADDR -C 3 >/dev/null 2>&1 &
        for try in $(seq 100); do rping -c -a $URNIC1_ADDR -I $URNIC0_ADDR -C 3 && break; done \\
            >/dev/null 2>&1
        wait
        {urnic.cli} fault port urnic1 down >/dev/null
        busybox cat state hw_counters/rx_packets
        {urnic.cli} --json stats urnic1"""
    *lines, stats = under_run(["--netns"], "sh", "-ec", script).split("\n", 4)
    received = json.loads(stats)[0]["counters"]["rx_packets"]
    assert lines == ["4: ACTIVE", "0", "1: DOWN", str(received)] and received > 3


def test_a_real_file_is_made_anew_for_each_read_from_its_start(urnic, under_run):
    script = f"""
import os
state = os.open("{PORT}/state", os.O_RDONLY)
start = os.read(state, 3)
os.system("{urnic.cli} fault port urnic1 down >/dev/null")
print(start + os.read(state, 99), os.pread(state, 99, 0))"""
    printed = under_run(["--netns"], *WITHOUT_SHIM, PYTHON, "-c", script)
    assert printed == "b'4: ACTIVE\\n' b'1: DOWN\\n'\n"


def test_netns_changes_only_the_interfaces_and_adds_the_devices(host, under_run):
    listing = "ls -d /dev/* /dev/shm/. /sys/*/ /sys/class/* /sys/devices/* /sys/fs/cgroup/*"
    outside = set(run([*host.as_user(), "sh", "-c", listing]).stdout.split())
    script = f"""{listing}; echo; ls /sys/class/net; echo; ip -brief link
                 {PYTHON} -c 'import os; assert os.isatty(os.openpty()[1])'; : >/dev/null"""
    inside, interfaces, links = under_run(["--netns"], *WITHOUT_SHIM, "sh", "-ec",
                                          script).split("\n\n")
    assert set(inside.split()) == outside | {
        "/dev/infiniband", CLASS, f"{CLASS}_mad", f"{CLASS}_verbs", "/sys/devices/urnic"}
    assert set(interfaces.split()) == set(re.findall(r"^[^@ ]+", links, re.MULTILINE))


@pytest.mark.parametrize("outer, inner, cat", [
    ([], "--netns", "busybox cat"), (["--netns"], "--netns", "busybox cat"),
    (["--netns"], "", "cat"),
])
def test_a_run_inside_another_shows_its_own_devices(urnic, under_run, outer, inner, cat):
    script = (f"{urnic.cli} run --nodes 1 {inner} -- sh -c "
              f"'{cat} {CLASS}/*/node_desc {CLASS}/urnic0/ports/1/gid_attrs/ndevs/1'")
    assert under_run(outer, "sh", "-c", script).split() == ["urnic0", "urnic0" if inner else "lo"]


def test_the_stock_library_passes_over_real_files(under_run):
    report = under_run(["--netns"], "ibv_devices", env={"IBV_SHOW_WARNINGS": "1"})
    assert re.findall(r"urnic\d", report) == ["urnic0", "urnic1"]


@pytest.mark.parametrize("obstacle, warning", [
    ("mount -t tmpfs none /dev && touch /dev/null", "cannot open /dev/fuse"),
    ("mount -t tmpfs none /sys/kernel", "cannot mount sysfs"),
], ids=["no-fuse", "masked-sysfs"])
def test_netns_runs_with_what_a_container_allows(urnic, host, obstacle, warning):
    script = (f"{obstacle} && {' '.join(WITHOUT_ADMIN)} {urnic.cli} run --netns -- "
              f"cat {PORT}/gid_attrs/ndevs/1")
    process = run([*host.as_admin, "unshare", "--mount", "sh", "-c", script])
    assert process.stdout == "urnic1\n" and warning in process.stderr


def test_a_working_directory_leaves_nothing_and_leads_to_nobodys_files(urnic, host):
    script = f"""
        mount -t tmpfs none /dev/shm && touch /dev/shm/1 &&
        {urnic.cli} run -- sh -c 'cd {PORT} && ! rm -f ../* && ! touch new' && ls -A /dev/shm"""
    assert run([*host.as_admin, "unshare", "--mount", "sh", "-c", script]).stdout == "1\n"


def test_other_paths_are_safe_in_a_signal_handler(under_run, scratch):
    printed = under_run([], compile_program("other_paths", scratch), cwd=scratch)
    assert printed == "27 calls, 0 failures, 0 allocations\n"


def test_listings_are_the_kernels_without_a_daemon(urnic):
    command = ["ls", "-lU", "/sys/class", "/sys/class/misc", "/sys/devices"]
    hooked, plain = run(command, env={"LD_PRELOAD": urnic.shim}), run(command)
    assert sorted(hooked.stdout.splitlines()) == sorted(plain.stdout.splitlines())


def test_listing_dev_does_not_wait_for_the_daemon(urnic, host, scratch):
    socket, config = scratch / "control.sock", scratch / "urnicd.toml"
    config.write_text('[[device]]\naddresses = ["127.0.100.1/24"]\n')
    with urnic.serving(host.as_user(), socket, "--config", config) as daemon:
        daemon.signal(signal.SIGSTOP)
        try:
            listing = run(["sh", "-c", "echo /dev/*"],
                          env={"LD_PRELOAD": urnic.shim, "URNIC_SOCKET": socket})
        finally:
            daemon.signal(signal.SIGCONT)
    assert "/dev/infiniband" in listing.stdout.split()


@pytest.fixture(scope="module")
def beside_rxe(urnic):
    """Runs a script under an ordinary user's `urnic run`, on a kernel that has rxe0."""
    with new_host() as host:
        host.ip("tuntap add tap0 mode tap")
        host.bring_up("tap0", 1)
        with guest(host) as machine:
            # What udev would do.
            machine.run("sh", "-c", "chmod 666 /dev/fuse /dev/infiniband/uverbs*")

            def start(options, script):
                process = machine.run(*BECOME_NOBODY, urnic.cli, "run", *options, "--",
                                      "env", "IBV_SHOW_WARNINGS=1", "sh", "-ec", script)
                assert process.stderr == "", repr(process)
                return process.stdout

            yield start


def test_the_tree_has_what_the_kernels_has(beside_rxe):
    def files(*folders):
        return "; ".join(f"find {folder}/ -mindepth 1 -printf '{number} %y %P\\n'"
                         for number, folder in enumerate(folders))

    theirs = files(f"{CLASS}/rxe0", f"{CLASS}_verbs/uverbs0", f"{CLASS}_mad/umad0")
    ours = files(f"{CLASS}/urnic0", f"{CLASS}_verbs/uverbs8192", f"{CLASS}_mad/umad63")
    kernel, shim = (set(listing.splitlines())
                    for listing in beside_rxe([], f"{theirs}; echo; {ours}").split("\n\n"))
    # rxe's own files, its longer tables, power management, and the counters of the kernel's CM.
    apart = r" (parent|power.*|ports/1/(cm_.*|hw_counters/.*|.*/(3[2-9]|[4-9]\d|\d{3,})))$"
    assert "0 f ports/1/gid_attrs/ndevs/31" in kernel
    assert [line for line in kernel - shim if not re.search(apart, line)] == []


@both_ways
def test_the_kernels_device_stays_visible_and_usable(beside_rxe, options):
    lister = "busybox ls" if options else "ls"
    script = f"""
        echo $({lister} {CLASS}) $({lister} /dev/infiniband | grep uverbs)
        echo $(ibv_devices | awk 'NR > 2 {{ print $1 }}')
        cd {CLASS}; echo $(cat */ports/1/link_layer rxe0/ports/1/gid_attrs/ndevs/1)
        ibv_rc_pingpong -d rxe0 -g 1 -n 5 & server=$!
        until ss -Hltn sport 18515 | grep -q .; do kill -0 $server; sleep 0.1; done
        ibv_rc_pingpong -d rxe0 -g 1 -n 5 127.0.0.1 && wait $server"""
    printed = beside_rxe(options, script)
    assert printed.splitlines()[:3] == [
        "rxe0 urnic0 urnic1 uverbs0 uverbs8192 uverbs8193", "rxe0 urnic0 urnic1",
        "Ethernet Ethernet Ethernet eth0"]
    assert printed.count("5 iters in") == 2
