"""Fixtures for the system tests, which use urnic as installed from $URNIC_BUILD_DIR."""

import contextlib
import itertools
import os
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness.applications import compile_program  # noqa: E402
from harness.checker import Checker  # noqa: E402
from harness.cluster import Cluster  # noqa: E402
from harness.hosts import new_host  # noqa: E402
from harness.nic import Urnic  # noqa: E402
from harness.podman import machine_with_images  # noqa: E402
from harness.process import CHECKOUT, run  # noqa: E402
from harness.tarball import build_tarball, unpack_tarball  # noqa: E402


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    report = (yield).get_result()
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"CI=true does not allow a skip: {report.longrepr}"


@pytest.fixture(scope="session")
def workspace():
    """A folder with a short path, which the ordinary user can read."""
    os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="system-", dir="/tmp") as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture
def scratch(workspace):
    """An empty folder that the ordinary user can write to."""
    path = Path(tempfile.mkdtemp(dir=workspace))
    path.chmod(0o777)
    return path


@pytest.fixture(scope="session")
def build_dir():
    path = CHECKOUT / os.environ.get("URNIC_BUILD_DIR", "build-test")
    if not (path / "build.ninja").exists():
        pytest.exit(f"{path} has no build; run scripts/test, or set URNIC_BUILD_DIR", 1)
    return path


@pytest.fixture(scope="session")
def urnic(build_dir, workspace):
    root = workspace / "root"
    run(["meson", "install", "-C", build_dir, "--no-rebuild", "--destdir", root])
    return Urnic(next(root.rglob("bin/urnic")).parents[1])


@pytest.fixture(scope="session")
def tarball(build_dir, workspace):
    """The path of urnic-VERSION-ARCH.tar.gz, linked from the build's objects."""
    return build_tarball(build_dir, workspace / "tarball")


@pytest.fixture(scope="session")
def unpacked(tarball, workspace):
    """The tarball's folder, under a path with a space."""
    return Urnic(unpack_tarball(tarball, workspace / "my tools"))


@pytest.fixture(scope="session")
def podman(tarball, workspace):
    """A machine with podman, and the images debian:13-slim and urnic."""
    with machine_with_images(tarball, workspace / "podman") as machine:
        yield machine


@pytest.fixture(scope="session")
def steps(workspace):
    return compile_program("steps", workspace, "-libverbs", "-pthread")


@pytest.fixture(scope="session")
def checker(urnic, workspace):
    """Runs the scenarios of programs/check under the checker."""
    with contextlib.ExitStack() as daemons:
        yield Checker(urnic, workspace, daemons)


@pytest.fixture
def cluster(urnic, scratch):
    """Runs shell scripts in clusters of hosts, as an ordinary user, in the folder `scratch`."""
    return Cluster(urnic, scratch)


@pytest.fixture
def host():
    with new_host() as made:
        yield made


@pytest.fixture
def hosts(host):
    """Stations 1 and 2, joined by a veth pair whose ends are both called wire."""
    with new_host(beside=host) as right:
        host.ip(f"link add wire type veth peer name wire netns {right.pid}")
        host.bring_up("wire", 1)
        right.bring_up("wire", 2)
        yield host, right


@pytest.fixture
def configured(urnic, scratch):
    """Starts a daemon with full rights from a configuration's text, and gives its urnic0."""
    names = itertools.count()
    with contextlib.ExitStack() as daemons:

        def start(host, address, text):
            path = scratch / f"{next(names)}.toml"
            path.write_text(text)
            socket = path.with_suffix(".sock")
            daemons.enter_context(urnic.serving(host.as_admin, socket, "--config", path))
            return urnic.endpoint(host, socket, address)

        yield start


@pytest.fixture
def devices(urnic, host):
    """urnic0 and urnic1 of a fresh `urnic run`."""
    with urnic.private_devices(host) as endpoints:
        yield endpoints
