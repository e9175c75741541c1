"""scripts/install-packages, on pretended systems: its PATH has no real package manager."""

import re
import shutil

import pytest

from harness.process import CHECKOUT, run

SCRIPT = CHECKOUT / "scripts/install-packages"
PLAIN_TOOLS = ["awk", "bash", "cat", "dirname", "env", "grep", "paste", "sed"]


class System:
    """A folder of programs to be the script's PATH."""

    def __init__(self, folder):
        self.folder = folder
        for tool in PLAIN_TOOLS:
            (folder / tool).symlink_to(shutil.which(tool))

    def add_program(self, name, script=""):
        (self.folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.folder / name).chmod(0o755)

    def add_apt(self, *installed):
        """Takes the packages as (name, architecture, what it provides, state)."""
        (self.folder / "status").write_text("".join(
            f"Package: {name}\nStatus: install ok {state}\nArchitecture: {architecture}\n"
            f"Version: 1\nMaintainer: none\nDescription: none\n"
            + (f"Provides: {provides}\n\n" if provides else "\n")
            for name, architecture, provides, state in installed))
        self.add_program("dpkg-query", f'exec /usr/bin/dpkg-query --admindir {self.folder} "$@"')
        self.add_program("dpkg", "echo amd64")
        self.add_program("sudo", 'exec "$@"')
        self.add_program("apt-get", f'echo "$*" >>{self.folder}/apt-calls')
        (self.folder / "apt-calls").write_text("")

    def apt_calls(self):
        return (self.folder / "apt-calls").read_text().splitlines()

    def install(self, *groups, status=0):
        return run([SCRIPT, *groups], status=status, env={"PATH": str(self.folder)})

    def packages_asked_for(self, *groups):
        self.install(*groups)
        update, install = self.apt_calls()
        assert update == "update"
        return {word for word in install.split()[1:] if not word.startswith("-")}


@pytest.fixture
def system(scratch):
    return System(scratch)


def test_apt_is_left_alone_when_everything_is_installed(system):
    system.add_apt(("ibverbs-utils", "amd64", "", "installed"),
                   ("perftest", "amd64", "", "installed"), ("iproute2", "all", "", "installed"))
    assert system.install("demo").stdout == ""
    assert system.apt_calls() == []


def test_a_renamed_package_counts_by_the_name_that_it_provides(system):
    system.add_apt(("perftest-t64", "amd64", "other, perftest (= 1), iproute2-doc", "installed"))
    assert system.packages_asked_for("demo") == {"ibverbs-utils", "iproute2"}


def test_removed_and_foreign_packages_do_not_count(system):
    system.add_apt(("perftest", "arm64", "", "installed"),
                   ("iproute2", "amd64", "", "config-files"))
    assert system.packages_asked_for("demo") == {"ibverbs-utils", "perftest", "iproute2"}


def test_no_name_belongs_to_one_release(system):
    system.add_apt()
    groups = system.install(status=1).stderr.partition("groups: ")[2].split()
    assert {"build", "test"} < set(groups)
    names = system.packages_asked_for(*groups)
    assert [name for name in names if re.match(r"librte-.*\d$|.*t64$|linux-image", name)] == []


def test_the_debian_package_declares_what_the_build_needs(system):
    system.add_apt()
    declared = re.findall(r"^ ([\w.+-]+).*,$", (CHECKOUT / "debian/control").read_text(), re.M)
    # build-essential and meson bring these two.
    assert system.packages_asked_for("build") - set(declared) == {"g++", "ninja-build"}


def test_listing_installs_nothing(system):
    system.add_apt()
    assert system.install("--list", "demo").stdout == "ibverbs-utils\nperftest\niproute2\n"
    assert system.apt_calls() == []


def test_a_failure_of_apt_is_explained(system):
    system.add_apt()
    system.add_program("apt-get", '[ "$1" = update ]')
    assert "older than Debian 12" in system.install("demo", status=1).stderr


def test_a_wrong_group_installs_nothing(system):
    system.add_apt()
    refusal = system.install("demo", "tests", status=1).stderr
    assert re.search("no group 'tests'; the groups are: .*build.* test", refusal)
    assert system.apt_calls() == []


def test_without_apt_only_what_is_missing_is_named(system):
    for program in ("c++", "meson"):
        system.add_program(program)
    system.add_program("pkg-config", '[ "$2" != libdpdk ]')
    assert system.install("build", status=1).stderr.splitlines()[1:] == [
        "  Ninja (program ninja)",
        "  DPDK 22.11 or later and its drivers, with its development files"
        " (pkg-config module libdpdk)"]


def test_without_apt_the_build_may_go_on_when_its_needs_are_met(system):
    for program in ("c++", "meson", "ninja", "pkg-config"):
        (system.folder / program).symlink_to(shutil.which(program))
    assert system.install("build").stderr == ""


def test_without_apt_what_cannot_be_looked_for_is_listed(system):
    assert "what Debian calls: build-essential debhelper" in system.install("deb").stderr
