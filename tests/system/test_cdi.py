"""`urnic cdi`, and containers that get a daemon's devices from podman by its spec."""

import json

import pytest

from harness.podman import new_machine
from harness.process import AS_ORDINARY_USER, CHECKOUT, run

CONFIG = """
access.mode = "0666"
device = [{addresses = ["127.0.100.1/24"]}, {addresses = ["127.0.100.2/24"]}]
"""
CONFINED = ["--user=1000:1000", "--cap-drop=all", "--read-only", "--security-opt=no-new-privileges"]


@pytest.fixture
def machine(podman, host, scratch):
    with new_machine(host, scratch / "machine", images_of=podman) as made:
        yield made


@pytest.fixture
def serving(unpacked, host, scratch):
    """Starts a daemon on a socket."""
    config = scratch / "urnicd.toml"
    config.write_text(CONFIG)
    return lambda socket: unpacked.serving(host.as_user(), socket, "--config", config)


def test_a_container_has_the_devices_across_a_restart_of_the_daemon(unpacked, machine, serving,
                                                                    scratch):
    socket = scratch / 'a "b", c:d/control.sock'

    def ping():
        machine.run("exec", "--env=URNIC0_ADDR=127.0.100.1", "user", "/run-pair",
                    *"ibv_rc_pingpong -c -g 1 -n 100".split())
        stats = run([unpacked.cli, "stats", "--json", "--socket", socket])
        assert all(one["counters"]["rx_bytes"] >= 100 * 4096 for one in json.loads(stats.stdout))

    with serving(socket):
        written = run([*machine.as_admin, unpacked.cli, "cdi", "--socket", socket])
        assert written.stdout == "urnic/rdma=all\n"
        # The image's own urnic is hidden.
        machine.run("run", "--detach", "--name=user", "--device=urnic/rdma=all", *CONFINED,
                    "--mount=type=tmpfs,destination=/opt,notmpcopyup",
                    f"--volume={CHECKOUT}/scripts/lib/run-pair:/run-pair:ro",
                    "urnic", "sleep", "infinity")
        ping()
    with serving(socket):
        ping()


def test_a_container_keeps_its_preload_and_cannot_change_the_hosts_files(unpacked, machine,
                                                                         serving, scratch):
    socket = scratch / "tenant/red.sock"
    script = """
        grep -o -e libanl.so.1 -e liburnic.so.0 /proc/self/maps | sort -u
        ibv_devices | grep -o 'urnic[0-9]'
        for path in /run/urnic /usr/lib/urnic/liburnic.so.0 /etc/ld.so.preload; do
            touch $path 2>&1 | grep -o Read-only
        done
    """
    with serving(socket):
        run([*machine.as_admin, unpacked.cli, "cdi", "--socket", socket, "--name=2nd",
             "--spec-dir=/run/cdi"])
        done = machine.run("run", "--rm", "--device=urnic/rdma=2nd", "--env=LD_PRELOAD=libanl.so.1",
                           "urnic", "sh", "-c", script)
    assert done.stdout.split() == ["libanl.so.1", "liburnic.so.0", "urnic0", "urnic1",
                                   *["Read-only"] * 3]


@pytest.mark.parametrize("options, complaint", [
    ("--socket shared/red.sock", "blue.sock too; give the socket a folder of its own"),
    ("--socket missing/red.sock", "missing: No such file or directory; start the daemon first"),
    ("--name ../red", '--name: "../red" cannot name a CDI device'),
    ("--name red-", '--name: "red-" cannot name a CDI device'),
    ("--spec-dir locked", "Permission denied; run as root, or choose another --spec-dir"),
])
def test_a_mistake_is_explained_and_writes_nothing(unpacked, scratch, options, complaint):
    for folder in ("own", "shared"):
        (scratch / folder).mkdir()
    (scratch / "locked").mkdir(mode=0o555)
    (scratch / "shared/blue.sock").touch()
    before = set(scratch.rglob("*"))
    spec_dir = [] if "--spec-dir" in options else ["--spec-dir", "specs"]
    done = run([*AS_ORDINARY_USER, unpacked.cli, "cdi", *spec_dir, *options.split()], status=1,
               cwd=scratch, env={"URNIC_SOCKET": "own/control.sock"})
    assert complaint in done.stderr and set(scratch.rglob("*")) == before
