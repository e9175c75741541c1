"""Usage: assemble.py BUILD_FOLDER VERSION FOLDER

Fills FOLDER with what the tarball holds, and says which glibc that needs.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import elf
import licences

PROMISED_GLIBC = (2, 34)
CHECKOUT = Path(__file__).resolve().parents[2]
HERE = Path("packaging/tarball")
SHIM = HERE / "liburnic.so.0"
HEAP_HOOKS = Path("src/provider/liburnic-heap.so")
PROGRAMS = [HERE / "urnic", HERE / "urnicd"]
# Like any RDMA program, these use the machine's libibverbs and librdmacm.
EXAMPLES = [Path("examples/urnic-reconnect-example"), Path("examples/urnic-vxlan-example")]
# These must be linked statically: a shared DPDK loads the machine's drivers, and GCC's shared
# libraries need the glibc that they were built with.
NEVER_SHIPPED = ("librte_", "libstdc++", "libgcc_s")


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def shared_libraries(build: Path) -> dict[str, Path]:
    """The libraries to ship. What is preloaded may need none, since containers get it alone."""
    for preloaded in (SHIM, HEAP_HOOKS):
        if needed := elf.libraries_beyond_glibc(build / preloaded):
            sys.exit(f"build-tarball: {preloaded.name} needs {', '.join(needed)}, but may need "
                     "only glibc")
    libraries = {}
    for program in PROGRAMS:
        needed = elf.libraries_beyond_glibc(build / program)
        if any(name.startswith(NEVER_SHIPPED) for name in needed):
            sys.exit(f"build-tarball: {program.name} needs {', '.join(needed)}, but DPDK and C++ "
                     f"libraries must be static. {build / program}.map names the symbols; add "
                     f"them to meson.build or compiled_libraries.cpp in {HERE}")
        libraries.update(needed)
    return libraries


def add_code(build: Path, libraries: dict[str, Path], folder: Path) -> list[Path]:
    """Returns the programs and libraries that it added."""
    own = {folder / "bin" / program.name: program for program in PROGRAMS + EXAMPLES}
    own.update({folder / "lib" / library.name: library for library in (SHIM, HEAP_HOOKS)})
    for target, source in own.items():
        copy(build / source, target)
    # The symbols stay, for backtraces.
    subprocess.run(["strip", "--strip-debug", *own], check=True)
    others = {folder / "lib/urnic" / name: source for name, source in libraries.items()}
    for target, source in others.items():
        copy(source, target)
    return [*own, *others]


def add_pkg_config(version: str, folder: Path) -> None:
    (folder / "lib/liburnic.so").symlink_to(SHIM.name)
    (folder / "lib/pkgconfig").mkdir()
    template = (CHECKOUT / HERE / "urnic.pc.in").read_text()
    (folder / "lib/pkgconfig/urnic.pc").write_text(template.replace("@version@", version))


def add_manual(build: Path, folder: Path) -> None:
    documents = folder / "share/doc/urnic"
    for pattern in ("*.md", "LICENSE", "docs/**/*.*", "examples/*.c"):
        for file in CHECKOUT.glob(pattern):
            copy(file, documents / file.relative_to(CHECKOUT))
    for file in [*CHECKOUT.glob("config/*.toml"), CHECKOUT / "config/check.supp"]:
        copy(file, documents / "examples" / file.name)
    for page in (build / HERE).glob("*.[1-8]"):
        copy(page, folder / f"share/man/man{page.suffix[1:]}" / page.name)
    for script in (build / "packaging").glob("*.bash"):
        copy(script, folder / "share/bash-completion/completions" / script.name)


def add_licences(build: Path, libraries: dict[str, Path], folder: Path) -> None:
    used = licences.included_headers(build, map(str, [SHIM, HEAP_HOOKS, *PROGRAMS, *EXAMPLES]))
    used.update(libraries.values())
    for link_map in (build / HERE).glob("*.map"):
        used.update(licences.linked_files(link_map))
    resolved = {file.resolve() for file in used}
    foreign = {file for file in resolved
               if not file.is_relative_to(CHECKOUT) and not file.is_relative_to(build)}
    licences.write_licences(foreign, folder / "share/doc/urnic/licences")


def report_glibc(files: list[Path], folder: Path) -> None:
    needs = {name: version for file in files for name, version in elf.glibc_needs(file).items()}
    oldest = ".".join(map(str, max(PROMISED_GLIBC, *needs.values())))
    (folder / "REQUIREMENTS").write_text(f"Linux, with glibc {oldest} or later.\n")
    if too_new := sorted(name for name, version in needs.items() if version > PROMISED_GLIBC):
        print(f"build-tarball: warning: this tarball runs only on glibc {oldest} or later, because "
              f"it uses {', '.join(too_new)}. For one that runs on glibc "
              f"{'.'.join(map(str, PROMISED_GLIBC))}, build on Debian 12.", file=sys.stderr)
    else:
        print(f"It runs on glibc {oldest} or later.")


def assemble(build: Path, version: str, folder: Path) -> None:
    libraries = shared_libraries(build)
    code = add_code(build, libraries, folder)
    add_pkg_config(version, folder)
    add_manual(build, folder)
    add_licences(build, libraries, folder)
    report_glibc(code, folder)


if __name__ == "__main__":
    assemble(Path(sys.argv[1]).resolve(), sys.argv[2], Path(sys.argv[3]))
