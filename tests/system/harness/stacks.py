"""RDMA software that is newer than the system's: conda-forge's, and Debian 13's perftest.

Each is downloaded once into /var/tmp, where the ordinary user can read it even if the checkout is
private. Delete the folder to get the latest releases.
"""

import contextlib
import fcntl
import functools
import os
import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from harness.process import CHECKOUT

CACHE = Path(f"/var/tmp/urnic-test-programs-{os.geteuid()}")
DOWNLOAD_SECONDS = 900
UNPACK_PACKAGES = CHECKOUT / "scripts/lib/unpack-packages"


def download(*command: object, **environment: str) -> str:
    """Unlike a test's commands, it inherits the environment, which may name a proxy."""
    words = [str(word) for word in command]
    done = subprocess.run(words, env={**os.environ, **environment}, text=True, check=False,
                          capture_output=True, timeout=DOWNLOAD_SECONDS, umask=0o022)
    assert done.returncode == 0, f"{shlex.join(words)}\n{done.stdout}{done.stderr}"
    return done.stdout


@contextlib.contextmanager
def locked_cache() -> Iterator[None]:
    CACHE.mkdir(exist_ok=True)
    assert CACHE.lstat().st_uid == os.geteuid(), f"{CACHE} belongs to another user"
    CACHE.chmod(0o755)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cached(name: str, install: Callable[[Path], None]) -> Path:
    """Installs in place, since conda writes the prefix into its files."""
    folder, stamp = CACHE / name, CACHE / f"{name}.complete"
    with locked_cache():
        if not (stamp.exists() and folder.exists()):
            stamp.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            install(folder)
            stamp.touch()
    return folder


def conda_forge(*packages: str) -> Path:
    """The prefix of an environment with those packages."""
    def install(prefix: Path) -> None:
        if not shutil.which("micromamba"):
            pytest.skip("micromamba is not on PATH, so conda-forge's programs cannot be installed")
        download("micromamba", "create", "--yes", "--quiet", "--prefix", prefix,
                 "--override-channels", "--channel", "conda-forge", *packages,
                 MAMBA_ROOT_PREFIX=str(CACHE / "micromamba"))

    return cached("+".join(packages), install)


conda_open_mpi = functools.partial(conda_forge, "rdma-core", "ucx", "libfabric", "openmpi")
conda_mpich = functools.partial(conda_forge, "rdma-core", "mpich")


def unpack_debian_13(root: Path, *packages: str) -> None:
    """Unpacks the packages and all that they depend on, leaving the system's apt as it is."""
    download(UNPACK_PACKAGES, "trixie", download("dpkg", "--print-architecture").strip(), root,
             *packages)


def debian_13_perftest() -> Path:
    """A folder for PATH, whose programs run with Debian 13's C library and rdma-core."""
    def install(root: Path) -> None:
        unpack_debian_13(root, "perftest")
        loader = next(root.glob("usr/lib/*/ld-linux*.so.?"))
        (root / "launchers").mkdir()
        (root / "launchers").chmod(0o755)
        for program in root.glob("usr/bin/ib_*"):
            launcher = root / "launchers" / program.name
            launcher.write_text(
                f'#!/bin/sh\nexec {loader} --library-path {loader.parent} {program} "$@"\n')
            launcher.chmod(0o755)
        root.chmod(0o755)

    return cached("debian-13-perftest", install) / "launchers"
