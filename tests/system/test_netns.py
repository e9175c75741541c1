"""`urnic run --netns`: its interfaces, its users, and what it says when it lacks something."""

import json
import shutil

import pytest

from harness.applications import compile_program
from harness.process import AS_ORDINARY_USER, BECOME_NOBODY, PYTHON, WITHOUT_ADMIN, needs_root, run

LENT_IDS = "daemon:100000:65536\nnobody:200000:65536\n"


@pytest.fixture
def in_namespace(urnic):
    attempt = run([*AS_ORDINARY_USER, "unshare", "--map-root-user", "--net", "true"], status=None)
    if attempt.status != 0:
        pytest.skip(f"cannot make a user namespace: {attempt.stderr.strip()}")
    return [*AS_ORDINARY_USER, urnic.cli, "run", "--netns"]


@pytest.fixture
def lending(scratch):
    """The start of a command line for `nobody`, on a machine whose /etc/subuid has that text."""
    def launcher(text, obstacle="true"):
        (scratch / "ids").write_text(text)
        script = ('mount --bind "$0" /etc/subuid && mount --bind "$0" /etc/subgid && '
                  f'{obstacle} && exec "$@"')
        return ["unshare", "--mount", "sh", "-c", script, scratch / "ids", *BECOME_NOBODY]

    return launcher


def test_netns_gives_each_device_an_interface_like_itself(urnic, in_namespace):
    script = ('echo $URNIC2_ADDR; ls /sys/class/infiniband/urnic2/device/net; ip -j address; '
              'ip route show default; "$0" --json device')
    process = run([*in_namespace, "--nodes", "3", "--", "sh", "-c", script, urnic.cli])
    exported, netdev, links, devices = process.stdout.split("\n", 3)
    assert (exported, netdev, process.stderr) == ("198.18.0.3", "urnic2", "")

    links = {link["ifname"]: link for link in json.loads(links)}
    assert "UP" in links["lo"]["flags"] and len(json.loads(devices)) == 3
    for device in json.loads(devices):
        link = links[device["name"]]
        assert (link["address"], link["mtu"]) == (device["mac"], device["mtu"])
        assert {"UP", "LOWER_UP"} <= set(link["flags"]) and device["port"] == "switch"
        link_local, ipv4, ipv6 = (gid["address"].removeprefix("::ffff:") for gid in device["gids"])
        assert [address["local"] for address in link["addr_info"]] == [ipv4, ipv6, link_local]


def test_netns_carries_a_connection_and_cleans_up(in_namespace, scratch):
    script = ("rping -s -a $URNIC1_ADDR -C 3 & "
              "for try in $(seq 100); do rping -c -v -a $URNIC1_ADDR -C 3 -V && exit 7; done")
    process = run([*in_namespace, "--", "sh", "-c", script], status=7, env={"TMPDIR": scratch})
    assert "rdma-ping-2" in process.stdout and not list(scratch.iterdir())


@pytest.mark.parametrize("obstacle, message", [
    ("echo 0 >/proc/sys/user/max_user_namespaces", "cannot make a user namespace"),
    ("echo 0 >/proc/sys/user/max_net_namespaces", "cannot make a network namespace"),
], ids=["no-user-namespaces", "no-network-namespaces"])
@pytest.mark.usefixtures("in_namespace")
def test_netns_says_what_it_lacks(urnic, obstacle, message):
    # The obstacle exists only in these outer namespaces.
    command = [*AS_ORDINARY_USER, "unshare", "--map-root-user", "--mount", "sh", "-c",
               f'{obstacle}; exec "$@" run --netns -- echo ran', "sh", *WITHOUT_ADMIN, urnic.cli]
    process = run(command, status=125)
    assert message in process.stderr and process.stdout == ""


@pytest.mark.usefixtures("in_namespace")
def test_netns_needs_no_ip_program(urnic):
    script = ('for ip in $(which -a ip); do mount --bind /dev/null "$ip"; done; '
              'exec "$@" run --netns -- cat /proc/net/dev')
    process = run([*AS_ORDINARY_USER, "unshare", "--map-root-user", "--mount", "sh", "-c", script,
                   "sh", *WITHOUT_ADMIN, urnic.cli])
    assert "urnic0:" in process.stdout and "urnic1:" in process.stdout


@needs_root
@pytest.mark.parametrize("who, owner", [
    ("root", 7), ("root in a container", 7), (LENT_IDS, 200006), ("65534:300000:65536", 300006),
], ids=["root", "container", "lent-by-name", "lent-by-number"])
def test_a_program_changes_user_and_still_has_rdma(urnic, lending, scratch, who, owner):
    launcher = {"root": [], "root in a container": WITHOUT_ADMIN}.get(who)
    if launcher is None:
        launcher = lending(who)
    hardened = compile_program("hardened", scratch, "-lrdmacm", "-libverbs", "-pthread")
    script = ('"$0" use setgid setuid use && setpriv --reuid=7 --regid=7 --groups=8 '
              """sh -c 'touch made && "$0" use && ls /sys/class/net/urnic0/mtu' "$0\"""")
    process = run([*launcher, urnic.cli, "run", "--netns", "--require-traffic", "--",
                   "sh", "-c", script, hardened], cwd=scratch)
    made = (scratch / "made").stat()
    assert (made.st_uid, made.st_gid, process.stderr) == (owner, owner, "")


@needs_root
@pytest.mark.parametrize("call", ["setuid(7)", "setgroups([])", "initgroups('lp', 7)"])
@pytest.mark.parametrize("ids, obstacle, reason", [
    ("nobody2:200000:65536\n", "true", "/etc/subuid lends no ids to nobody"),
    (LENT_IDS, f"mount --bind /dev/null {shutil.which('newuidmap')}", "install uidmap"),
    (LENT_IDS, f"mount --bind /bin/false {shutil.which('newuidmap')}", "exited with status 1"),
], ids=["no-range", "no-newuidmap", "newuidmap-fails"])
def test_a_program_is_told_why_there_is_no_other_user(urnic, lending, ids, obstacle, reason, call):
    start = [*lending(ids, obstacle), urnic.cli, "run", "--netns", "--", PYTHON, "-c"]
    assert run([*start, "import os; os.setuid(0)"]).stderr == ""
    said = run([*start, f"import os; os.{call}"], status=1).stderr.splitlines()[0]
    assert "this run has no user but root" in said and reason in said


@needs_root
def test_root_needs_no_user_namespace_and_its_mounts_stay_private(urnic):
    # Under systemd, every mount of the machine is shared.
    script = ("mount --make-rshared / && cat /proc/self/mountinfo && echo && "
              "readlink /proc/self/ns/user && "
              '"$0" run --netns -- sh -c "readlink /proc/self/ns/user; cat /proc/$$/mountinfo"')
    before, after = run(["unshare", "--mount", "sh", "-c", script, urnic.cli]).stdout.split("\n\n")
    outside, inside, *mounts = after.splitlines()
    assert outside == inside and mounts == before.splitlines()
