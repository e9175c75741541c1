"""Machines with podman. Each keeps its images, containers and files in namespaces of its own."""

import contextlib
import resource
import shlex
import shutil
from pathlib import Path

import pytest

from harness.hosts import new_host
from harness.process import CHECKOUT, ENVIRONMENT, IS_ROOT, Process, run
from harness.stacks import DOWNLOAD_SECONDS, cached, download

BASE_IMAGE = "debian:13-slim"

# Puts every folder that podman or a container writes to in memory. crun refuses a mix of cgroup
# versions, so it sees only version 2, read-only. The first process reaps podman's helpers, and its
# end kills them.
BOOT = """
set -e
folder=$1
mount -t tmpfs none "$folder/private"
cd "$folder/private"
mkdir etc work images
cp -r --dereference /etc/hosts /etc/resolv.conf "$folder/containers" etc
if [ "$2" = shared ]; then
    mount --bind /var/lib/containers/storage images
else
    mount -t cgroup2 none /sys/fs/cgroup
    mount -o remount,bind,ro /sys/fs/cgroup
fi
mount -t overlay -o lowerdir=/etc,upperdir=etc,workdir=work none /etc
for path in /run /dev/shm /var/lib /var/cache; do mount -t tmpfs -o mode=755 none $path; done
echo ready
exec catatonit -- cat
"""

# podman would raise the limits, which root may not be allowed to do.
CONTAINERS_CONF = """
[containers]
cgroups = "disabled"
netns = "none"
default_ulimits = ["nofile={files}:{files}", "nproc={processes}:{processes}"]
log_driver = "k8s-file"

[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
runtime = "crun"
"""

STORAGE_CONF = """
[storage]
driver = "overlay"
graphroot = "/var/lib/containers/storage"
runroot = "/run/containers/storage"

[storage.options]
additionalimagestores = [{images}]
"""

# Only a build is on the real network, where apt finds its mirror. No image is ever pulled.
PODMAN = """#!/bin/sh
if [ "$1" = build ]; then
    shift
    exec {enter_files} env --chdir="$PWD" /usr/bin/podman build \\
        --isolation chroot --network host --pull-never "$@"
fi
exec {enter_files} --net env --chdir="$PWD" /usr/bin/podman "$@"
"""


class Machine:
    """Its containers have only loopback, unless `--network host` puts them on its test host."""

    def __init__(self, pid, folder):
        self.pid = pid
        self.enter_files = ["nsenter", f"--target={pid}", "--mount", "--pid", "--cgroup"]
        self.as_admin = [*self.enter_files, "--net"]
        self.podman = folder / "bin/podman"
        self.podman.parent.mkdir()
        self.podman.write_text(PODMAN.format(enter_files=shlex.join(self.enter_files)))
        self.podman.chmod(0o755)
        # For a script that calls podman by name.
        self.path = f"{self.podman.parent}:{ENVIRONMENT['PATH']}"

    def run(self, *arguments, **options):
        """Runs a podman command."""
        return run([self.podman, *arguments], **options)

    def import_root(self, root, name):
        script = 'tar -C "$1" -c . | "$2" import --change "ENV PATH=$3" - "$4"'
        run(["bash", "-o", "pipefail", "-c", script, "-", root, self.podman,
             f"/usr/local/sbin:/usr/local/bin:{ENVIRONMENT['PATH']}", name],
            timeout=DOWNLOAD_SECONDS)

    def build(self, name, context, *options):
        download(self.podman, "build", "--tag", name, *options, context)


@contextlib.contextmanager
def new_machine(host, folder, images_of=None):
    """A machine on `host`. It can run the images of another, and build on them."""
    if not IS_ROOT:
        pytest.skip("the tests run podman only as root")
    (folder / "private").mkdir(parents=True)
    (folder / "containers").mkdir()
    (folder / "containers/containers.conf").write_text(CONTAINERS_CONF.format(
        files=resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        processes=resource.getrlimit(resource.RLIMIT_NPROC)[1]))
    (folder / "containers/storage.conf").write_text(
        STORAGE_CONF.format(images=f'"{folder}/private/images"' if images_of else ""))

    enter = ["nsenter", f"--net=/proc/{host.pid}/ns/net"]
    if images_of:
        enter.append(f"--mount=/proc/{images_of.pid}/ns/mnt")
    unshare = ["unshare", "--mount", "--pid", "--cgroup", "--fork", "--kill-child", "--mount-proc"]
    boot = ["sh", "-c", BOOT, "-", folder, "shared" if images_of else "own"]
    with Process([*enter, *unshare, *boot]) as holder:
        holder.first_line()
        yield Machine(int(run(["pgrep", "--parent", holder.pid]).stdout), folder)
        assert holder.wait() == 0, repr(holder)


def debian_13_base() -> Path:
    """A root with a working apt, like the image debian:13-slim."""
    def install(root):
        mirror = download("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian")
        download("unshare", "--mount", "/usr/sbin/debootstrap", "--variant=minbase", "trixie", root,
                 mirror.split()[0])
        for unneeded in ("var/cache/apt", "usr/share/doc", "usr/share/locale", "usr/share/man"):
            shutil.rmtree(root / unneeded)

    return cached("debian-13-base", install)


def source_that_builds(tarball, folder):
    """A copy of the checkout, whose scripts/build-tarball gives `tarball` without compiling."""
    shutil.copytree(CHECKOUT, folder, ignore=lambda parent, names: [
        name for name in names if parent == str(CHECKOUT) and name.startswith((".git", "build"))])
    shutil.copy(tarball, folder)
    (folder / "scripts/build-tarball").write_text(
        f'#!/bin/sh\ninstall -D -t "${{1:-build-tarball}}" {tarball.name}\n')
    return folder


@contextlib.contextmanager
def machine_with_images(tarball, folder):
    """A machine that has BASE_IMAGE, and the Dockerfile's image under the name urnic."""
    with new_host() as host, new_machine(host, folder / "machine") as machine:
        machine.import_root(debian_13_base(), BASE_IMAGE)
        machine.build("urnic", source_that_builds(tarball, folder / "source"),
                      f"--build-arg=BUILD_IMAGE={BASE_IMAGE}")
        yield machine
