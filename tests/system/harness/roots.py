"""Other systems' root folders, and running commands in them."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from harness.hosts import Host
from harness.process import IS_ROOT, Process
from harness.stacks import cached, conda_forge, conda_mpich, unpack_debian_13

# Builds a root on a tmpfs, so that the cached one stays as it is, and holds it until its input
# closes. Unlike chroot, pivot_root leaves the programs there able to make user namespaces.
HOLD_ROOT = """
source=$1 shared=$2
mount -t tmpfs -o mode=755 root /mnt
cd /mnt
mkdir -p dev proc sys hidden/old ".$shared"
chmod 700 hidden
chmod 1777 tmp
for entry in "$source"/*; do
    name=${entry##*/}
    if [ -L "$entry" ]; then
        cp -P "$entry" .
    elif [ -d "$entry" ] && [ ! -e "$name" ]; then
        mkdir "$name"
        mount --bind -o ro "$entry" "$name"
    fi
done
for folder in /dev /proc /sys "$shared"; do mount --rbind "$folder" ".$folder"; done
pivot_root . hidden/old
echo ready
read -r _ || true
"""


def debian_13_root(*packages: str) -> Path:
    """Debian 13 with a shell, the basic tools and those packages: unpacked, but not configured."""
    def install(root: Path) -> None:
        unpack_debian_13(root, "base-files", "dash", "coreutils", "tar", "gzip", *packages)
        root.chmod(0o755)

    return cached("+".join(["debian-13", *packages]), install)


def glibc_2_34_root() -> Path:
    """conda-forge's rdma-core, on its copy of Enterprise Linux 9's glibc. It has no shell.

    The dynamic linker searches /lib64, which holds glibc alone. conda-forge's programs find their
    other libraries by paths of their own.
    """
    sysroot = conda_forge("sysroot_linux-64=2.34") / "x86_64-conda-linux-gnu/sysroot"
    programs = conda_mpich()

    def install(root: Path) -> None:
        for source in (sysroot / "lib64", programs / "bin", programs / "lib"):
            shutil.copytree(source, root / source.name, symlinks=True, copy_function=os.link)
        root.chmod(0o755)

    return cached("glibc-2.34", install)


@contextlib.contextmanager
def ordinary_user_in(root: Path, host: Host, shared: Path) -> Iterator[list]:
    """Gives the start of a command line that runs in `root`, on the network of `host`.

    The root is read-only but for /tmp. `shared`, a folder under /tmp, keeps its path there.
    """
    with Process([*host.as_admin, "unshare", "--mount", "sh", "-ec", HOLD_ROOT, "sh", root,
                  shared]) as holder:
        holder.first_line()
        user = ["--setuid=65534", "--setgid=65534"] if IS_ROOT else []
        yield [*Host(holder.pid).as_admin, "--mount", *user]
