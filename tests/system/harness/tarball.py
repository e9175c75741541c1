"""Making the tarball and unpacking it."""

from pathlib import Path

from harness.process import CHECKOUT, run
from harness.stacks import download


def build_tarball(build_dir: Path, folder: Path) -> Path:
    printed = download(CHECKOUT / "scripts/build-tarball", folder, URNIC_BUILD_DIR=str(build_dir))
    return Path(printed.splitlines()[-1])


def unpack_tarball(tarball: Path, parent: Path) -> Path:
    """Gives the tarball's one folder, which it unpacks in `parent`."""
    parent.mkdir(parents=True, exist_ok=True)
    # tar would read escapes in the name of a --directory.
    run(["tar", "--extract", "--file", tarball], cwd=parent)
    return parent / tarball.name.removesuffix(".tar.gz")
