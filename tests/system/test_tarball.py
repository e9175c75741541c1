"""The tarball that scripts/build-tarball makes, on systems that have nothing of urnic's build.

test_pci.py runs it on an x86-64-v2 CPU, and on a PCI NIC.
"""

import contextlib
import os
import platform
import re
import shlex
import shutil
import tarfile
from pathlib import Path

import pytest

from harness.applications import counters
from harness.nic import Endpoint, Urnic, run_pair
from harness.process import CHECKOUT, run
from harness.roots import debian_13_root, glibc_2_34_root, ordinary_user_in

TWO_DEVICES = "".join(f'[[device]]\naddresses = ["127.0.9.{number}/24"]\n' for number in (1, 2))

# The client tries until the server listens.
UNPACK_AND_PINGPONG = """
mkdir "/tmp/with a space" && cd "/tmp/with a space" && tar -xzf "$1"
urnic-*/bin/urnic run --require-traffic -- sh -ec '
    ibv_rc_pingpong -c -g 1 -d urnic0 &
    for attempt in $(seq 1000); do
        ibv_rc_pingpong -c -g 1 -d urnic1 $URNIC0_ADDR && break
        sleep 0.1
    done
    wait $!'
"""

FIRST_DEVICE = """
#include <infiniband/verbs.h>
#include <stdio.h>
int main(void) { puts(ibv_get_device_name(ibv_get_device_list(NULL)[0])); }
"""

# From 2.38, glibc's headers send strtol and others to new symbols.
CAN_KEEP_THE_PROMISE = tuple(map(int, platform.libc_ver()[1].split("."))) < (2, 38)


@contextlib.contextmanager
def two_devices(urnic, host, scratch, user):
    """Runs urnicd by itself, and gives its devices through `urnic exec`."""
    (scratch / "two.toml").write_text(TWO_DEVICES)
    socket = scratch / "nic.sock"
    with urnic.serving(user, socket, "--config", scratch / "two.toml"):
        launcher = [*user, urnic.cli, "exec", "--socket", socket, "--"]
        yield [Endpoint(launcher, f"urnic{node}", f"127.0.9.{node + 1}", host.is_listening)
               for node in (0, 1)]


@pytest.fixture
def debian_13(host, workspace):
    """An ordinary user of a Debian 13 that has ibverbs-utils, and no DPDK."""
    root = debian_13_root("ibverbs-utils", "libstdc++6")
    assert not list(root.glob("usr/lib/*/librte*"))
    with ordinary_user_in(root, host, workspace) as user:
        yield user


@pytest.fixture(scope="module")
def unwinding(build_dir, workspace):
    return shutil.copy(build_dir / "tests/system/unwinding", workspace)


def test_it_is_one_small_folder_that_root_owns_and_anyone_can_read(tarball, unpacked):
    version = run([unpacked.cli, "--version"]).stdout.split()[1]
    name = f"urnic-{version}-{platform.machine()}"
    assert tarball.name == f"{name}.tar.gz" and tarball.stat().st_size < 15_000_000
    with tarfile.open(tarball) as archive:
        members = archive.getmembers()
    assert {member.name.split("/")[0] for member in members} == {name}
    assert {(member.uid, member.gid) for member in members} == {(0, 0)}
    assert {member.mode for member in members} == {0o644, 0o755}
    assert unpacked.shim == unpacked.prefix / "lib/liburnic.so.0"


def test_making_it_again_gives_the_same_bytes_and_says_what_glibc_it_needs(
        tarball, unpacked, build_dir, scratch):
    again = run(["sh", "-c", 'umask 077; exec "$@"', "sh", CHECKOUT / "scripts/build-tarball",
                 "other folder"], cwd=scratch,
                env={"URNIC_BUILD_DIR": build_dir, "TZ": "Asia/Tokyo", "PATH": os.environ["PATH"]})
    assert os.listdir(scratch / "other folder") == [tarball.name]
    assert (scratch / "other folder" / tarball.name).read_bytes() == tarball.read_bytes()

    code = [*unpacked.prefix.glob("bin/*"), *unpacked.prefix.glob("lib/**/*.so.*")]
    assert not any(os.fsencode(CHECKOUT) in file.read_bytes() for file in code)
    needs = re.findall(r"^ +0x\w+ 0x\w+ \d+ GLIBC_2\.(\d+)", run(["objdump", "-p", *code]).stdout,
                       re.MULTILINE)
    oldest = f"glibc 2.{max(map(int, needs))} or later"
    assert oldest in (unpacked.prefix / "REQUIREMENTS").read_text()
    if CAN_KEEP_THE_PROMISE:
        assert oldest == "glibc 2.34 or later" and again.stderr == ""
    else:
        assert re.search(f"warning: .* only on {oldest}.*__isoc23_.*Debian 12", again.stderr)


def test_an_ordinary_user_of_debian_13_unpacks_it_and_runs_a_pingpong(tarball, debian_13):
    done = run([*debian_13, "sh", "-ec", UNPACK_AND_PINGPONG, "sh", tarball])
    assert done.stdout.count("1000 iters in") == 2 and "invalid data" not in done.stdout


def test_on_glibc_2_34_with_no_other_library(unpacked, host, workspace, scratch):
    with ordinary_user_in(glibc_2_34_root(), host, workspace) as user:
        assert "version 2.34" in run([*user, "/lib64/libc.so.6"]).stdout
        if not CAN_KEEP_THE_PROMISE:
            assert "GLIBC_2.38' not found" in run([*user, unpacked.cli], status=1).stderr
            return
        assert "urnic1" in run([*user, unpacked.cli, "run", "--", "ibv_devices"]).stdout
        # This error is an exception on its way out.
        assert "/absent" in run([*user, unpacked.daemon, "--config", "/absent"], None).stderr
        with two_devices(unpacked, host, scratch, user) as ends:
            # The shim registers memory only if it has redirected the C library's own calls.
            run_pair(*ends, "ibv_rc_pingpong -c -g 1 -n 20 -s 1048576")
            assert counters(unpacked, ends[0])["dma_write_shared_bytes"] > 0


@pytest.mark.parametrize("name", ["a:b", "$ORIGIN ${LIB};", "größe 目录"])
def test_it_works_from_any_path_and_through_a_link(unpacked, host, scratch, debian_13, name):
    moved = Urnic(shutil.copytree(unpacked.prefix, scratch / name, True, copy_function=os.link))
    for program in ("cli", "daemon"):
        (scratch / program).symlink_to(getattr(moved, program))
        setattr(moved, program, scratch / program)
    listed = run([*debian_13, moved.cli, "run", "--", "sh", "-c", "ibv_devices"])
    assert "urnic1" in listed.stdout and listed.stderr == ""
    user = [*debian_13, "env", f"XDG_RUNTIME_DIR={scratch}"]
    with two_devices(moved, host, scratch, user) as ends:
        run_pair(*ends, "ibv_rc_pingpong -c -g 1 -n 20")


def test_exec_makes_no_link_in_a_folder_that_others_can_change(unpacked, host, scratch, debian_13):
    moved = Urnic(shutil.copytree(unpacked.prefix, scratch / "a:b", True, copy_function=os.link))
    run([*debian_13, "sh", "-c", 'mkdir -m 777 "$0/urnic-links-$(id -u)"', scratch])
    with two_devices(moved, host, scratch, debian_13) as (end, _):
        assert "set XDG_RUNTIME_DIR" in end.run("true", status=125).stderr
        refused = end.run("true", status=125, env={"XDG_RUNTIME_DIR": scratch})
        assert re.search("/urnic-links-.* only you", refused.stderr)


@pytest.mark.parametrize("system", ["this", "debian 13"])
@pytest.mark.parametrize("check", ["throw", "cancel", "refusal"])
def test_stacks_unwind_through_the_shim(unpacked, host, debian_13, unwinding, system, check):
    user = host.as_user() if system == "this" else debian_13
    run([*user, unpacked.cli, "run", "--", unwinding, check])


def test_the_daemon_loads_only_glibc_and_its_own_libraries(unpacked, host, scratch):
    """This machine has DPDK's drivers where the linked DPDK would look for them."""
    assert list(Path("/usr/lib").glob("*/dpdk/pmds-*/librte_net_*"))
    (scratch / "two.toml").write_text(TWO_DEVICES)
    with unpacked.serving(host.as_user(), scratch / "sock", "--config",
                          scratch / "two.toml") as daemon:
        maps = run([*host.as_admin, "cat", f"/proc/{daemon.pid}/maps"]).stdout
    loaded = {Path(name) for name in re.findall(r" (/.*\.so.*)", maps)}
    assert {file.name for file in loaded if not file.is_relative_to(unpacked.prefix)} == {
        "ld-linux-x86-64.so.2", "libc.so.6", "libm.so.6"}


@pytest.mark.parametrize("driver, arguments", [
    ("af_packet", "iface=wire"), ("pcap", "iface=wire"), ("tap", "iface=side"),
    ("memif", "role=server,socket={scratch}/memif,socket-abstract=no"),
    ("vhost", "iface={scratch}/vhost"),
])
def test_it_has_the_driver(unpacked, hosts, scratch, driver, arguments):
    (scratch / "port.toml").write_text(
        f'[[device]]\ndpdk = "net_{driver}0,{arguments.format(scratch=scratch)}"\n'
        'mac = "02:00:00:00:01:01"\n')
    with unpacked.serving(hosts[0].as_admin, scratch / "sock", "--config", scratch / "port.toml"):
        [device] = unpacked.ask(unpacked.endpoint(hosts[0], scratch / "sock", None), "device")
    assert device["port"] == driver


def test_it_lists_its_drivers_when_it_lacks_one(unpacked, hosts, scratch):
    (scratch / "port.toml").write_text('[[device]]\ndpdk = "net_af_xdp0,iface=wire"\n')
    said = run([*hosts[0].as_admin, unpacked.daemon, "--socket", scratch / "nic.sock", "--config",
                scratch / "port.toml"], status=1).stderr
    assert re.search(r"net_af_xdp0.*\(af_packet, .*ixgbe.*Debian package", said)
    assert "librte" not in said


def test_it_has_the_licences_of_what_it_links_and_includes(unpacked):
    folder = unpacked.prefix / "share/doc/urnic/licences"
    sources = dict(re.findall(r"^(\S+)=(\S+)$", (folder / "README").read_text(), re.MULTILINE))
    assert {"cli11", "dpdk", "elfutils", "fmtlib", "fuse3", "libnl3", "libpcap", "nlohmann-json3",
            "numactl", "rdma-core", "spdlog", "tomlplusplus", "valgrind", "zlib"} <= sources.keys()
    # These two have their versions in their names.
    assert any(source.startswith("gcc-") for source in sources)
    assert any(source.startswith("boost") for source in sources)
    assert sources["libnl3"] == run(["dpkg-query", "--show", "--showformat=${source:Version}",
                                     "libnl-3-dev"]).stdout
    assert all((folder / f"{source}.copyright").stat().st_size > 0 for source in sources)
    assert "LESSER GENERAL PUBLIC" in (folder / "common-licenses/LGPL-2.1").read_text()
    assert (folder.parent / "LICENSE").read_bytes() == (CHECKOUT / "LICENSE").read_bytes()


def test_it_has_the_manual_and_the_examples(unpacked, host):
    documents = unpacked.prefix / "share/doc/urnic"
    for link in re.findall(r"\]\(([^)#]+)", (documents / "README.md").read_text()):
        assert (documents / link).exists(), link
    # man finds the pages beside a folder on PATH.
    path = {"PATH": f"{unpacked.prefix}/bin:/usr/bin"}
    assert "--netns" in run(["man", "urnic"], env=path).stdout
    run([*host.as_user(), unpacked.cli, "run", "--", unpacked.prefix / "bin/urnic-vxlan-example"])


def test_pkg_config_finds_the_shim_wherever_it_is(unpacked, host, scratch):
    flags = run(["pkg-config", "--cflags", "--libs", "urnic"],
                env={"PKG_CONFIG_PATH": unpacked.prefix / "lib/pkgconfig"}).stdout
    (scratch / "first.c").write_text(FIRST_DEVICE)
    run(["cc", "-o", scratch / "first", scratch / "first.c", *shlex.split(flags)])
    listed = run([*host.as_user(), unpacked.cli, "run", "--", "env", "--unset=LD_PRELOAD",
                  scratch / "first"])
    assert listed.stdout == "urnic0\n"
