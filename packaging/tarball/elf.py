"""What a program or a shared library needs when it runs."""

import os
import re
import subprocess
from pathlib import Path

GLIBC_LIBRARY = re.compile(r"libc\.so\.6|libm\.so\.6|ld-linux.*")

Version = tuple[int, ...]


def output_of(*command: str | Path) -> str:
    """Runs a command that no variable of the caller can translate or lead to other libraries."""
    return subprocess.run(command, env={"PATH": os.environ["PATH"]}, stdout=subprocess.PIPE,
                          text=True, errors="surrogateescape", check=True).stdout


def libraries_beyond_glibc(file: Path) -> dict[str, Path]:
    """By name, where this machine has the libraries that the file needs, directly or not."""
    found = re.findall(r"^\t(\S+) => (.+) \(0x", output_of("ldd", file), re.MULTILINE)
    return {name: Path(path) for name, path in found if not GLIBC_LIBRARY.fullmatch(name)}


def glibc_needs(file: Path) -> dict[str, Version]:
    """The oldest glibc that has each thing that the file asks of it."""
    symbols = re.findall(r" UND (\w+)@GLIBC_([\d.]+)",
                         output_of("readelf", "--dyn-syms", "--wide", file))
    # A need such as GLIBC_ABI_DT_RELR has no symbol and no number. This machine's glibc meets it.
    own_version = str(os.confstr("CS_GNU_LIBC_VERSION")).split()[1]
    features = re.findall(r"Name: (GLIBC_[A-Z]\w+) +Flags",
                          output_of("readelf", "--version-info", file))
    needs = [*symbols, *((feature, own_version) for feature in features)]
    return {name: tuple(map(int, version.split("."))) for name, version in needs}
