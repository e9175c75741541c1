"""The licences of what went into a build, found from the build's own records and from dpkg."""

import os
import platform
import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from subprocess import PIPE, run

from elf import output_of

COMMON_LICENCES = Path("/usr/share/common-licenses")

INDEX = """\
urnic's own licence is in ../LICENSE. Its programs and its shim also hold code or definitions from
the packages of {system} below. Each has its copyright file in this folder,
and common-licenses has the texts that those refer to.

The libraries in lib/urnic are unchanged copies, which you may replace. To get the source of a
package, run `apt-get source PACKAGE=VERSION` on that system.

"""


def included_headers(build: Path, targets: Iterable[str]) -> set[Path]:
    inputs = output_of("ninja", "-C", build, "-t", "inputs", *targets).splitlines()
    objects = [name for name in inputs if name.endswith(".o")]
    listing = output_of("ninja", "-C", build, "-t", "deps", *objects)
    return {Path(name) for name in re.findall(r"^    (/.+)", listing, re.MULTILINE)}


def linked_files(link_map: Path) -> set[Path]:
    """The archives that gave the link a member, and the objects that the compiler added."""
    text = link_map.read_text(errors="surrogateescape")
    return {Path(name) for pattern in (r"^(/.+?\.a)\(", r"^LOAD (/.+\.o)$")
            for name in re.findall(pattern, text, re.MULTILINE)}


def packages_of(files: set[Path]) -> set[str]:
    # Where /lib is a link to /usr/lib, dpkg may know a file by either name.
    names = {str(file): (str(file), str(file).removeprefix("/usr")) for file in files}
    listing = run(["dpkg-query", "--search", *(name for both in names.values() for name in both)],
                  env={**os.environ, "LC_ALL": "C"}, stdout=PIPE, stderr=PIPE, text=True).stdout
    owners = {name: package
              for package, name in re.findall(r"^([^ ,]+)(?:, \S+)*: (/.*)", listing, re.MULTILINE)}
    for file, both in sorted(names.items()):
        if not owners.keys() & both:
            sys.exit(f"build-tarball: the build used {file}, which belongs to no package, so its "
                     "licence is unknown; build with the distribution's own libraries")
    return set(owners.values())


def write_licences(files: set[Path], folder: Path) -> None:
    """Copies the copyright file of each source package that one of the files comes from."""
    listing = output_of("dpkg-query", "--show", "--showformat",
                        "${source:Package} ${source:Version} ${Package}\n", *packages_of(files))
    (folder / "common-licenses").mkdir(parents=True)
    sources = {}
    for source, version, package in sorted(map(str.split, listing.splitlines())):
        copyright_file = Path("/usr/share/doc", package, "copyright")
        if not copyright_file.exists():
            sys.exit(f"build-tarball: {copyright_file} is missing; let dpkg install copyright "
                     f"files, and reinstall {package}")
        sources[source] = version
        shutil.copyfile(copyright_file, folder / f"{source}.copyright")
        text = copyright_file.read_text(errors="replace")
        for name in re.findall(r"common-licenses/([\w.+-]*\w)", text):
            if (COMMON_LICENCES / name).exists():
                shutil.copyfile(COMMON_LICENCES / name, folder / "common-licenses" / name)
    system = platform.freedesktop_os_release()["PRETTY_NAME"]
    rows = [f"{source}={version}\n" for source, version in sources.items()]
    (folder / "README").write_text(INDEX.format(system=system) + "".join(rows))
