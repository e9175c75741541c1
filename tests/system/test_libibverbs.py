"""Programs that bring their own libibverbs, of any release and by any route."""

import errno
import json
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import exports
from harness.applications import compile_program, counters
from harness.hosts import new_host
from harness.process import PYTHON, assert_quiet, run
from harness.stacks import conda_open_mpi

PACKETS_IN_A_WRITE = 10007 // 1024 + 1
# Those that the shim can leave to the library although they take one of its objects.
NEED_NO_DRIVER = {"ibv_ack_async_event", "ibv_ack_cq_events", "ibv_get_device_name"}

CALL_MAIN = "import ctypes, sys; sys.exit(ctypes.CDLL(sys.argv[1]).main())"
OPEN_COPIES = """
import ctypes, sys
from ctypes import c_void_p as pointer
copies = [ctypes.CDLL(path, use_errno=True) for path in sys.argv[1:]]
for verbs in copies:
    verbs.ibv_get_device_list.restype = ctypes.POINTER(pointer)
    verbs.ibv_get_device_name.restype = ctypes.c_char_p
    verbs.ibv_open_device.restype = pointer
count = ctypes.c_int()
lists = [verbs.ibv_get_device_list(ctypes.byref(count)) for verbs in copies]
devices = [[pointer(one) for one in listed[:count.value]] for listed in lists]
"""
USE_TWO_RELEASES = OPEN_COPIES + """
for verbs, listed in zip(copies, devices):
    context = pointer(verbs.ibv_open_device(listed[-1]))
    print(verbs.ibv_get_device_name(listed[-1]).decode(), verbs.ibv_alloc_pd(context) != 0,
          hasattr(verbs, "ibv_query_port_speed"), end=" ")
    if hasattr(verbs, "ibv_alloc_dmah"):
        print(verbs.ibv_alloc_dmah(context, None), ctypes.get_errno(), end=" ")
    print(verbs.ibv_close_device(context))
"""
USE_TWO_MOCKS = OPEN_COPIES + """
shim = ctypes.CDLL(None)
for verbs, listed, whole in zip(copies, devices, lists):
    print(*(verbs.ibv_get_device_name(one).decode() for one in listed), end=" ")
    context = pointer(verbs.ibv_open_device(listed[0]))
    print(shim.ibv_get_device_guid(listed[0]), shim.ibv_query_port_speed(context, 1, None), end=" ")
    references = ctypes.c_int.in_dll(verbs, "references")
    print(references.value, end=" ")
    verbs.ibv_free_device_list(whole)
    print(references.value)
"""
LIST_THROUGH_THE_SHIM_ALONE = r"""
#include <infiniband/verbs.h>
#include <stdio.h>
int main(void) {
  for (struct ibv_device** device = ibv_get_device_list(NULL); *device; ++device)
    puts((*device)->name);
}
"""


@dataclass
class Copy:
    library: Path
    include: Path

    def link_options(self):
        folder = self.library.parent
        return [f"-I{self.include}", f"-L{folder}", f"-Wl,-rpath,{folder}", self.library]


def debians_copy():
    return Copy(next(Path("/usr/lib").glob("*/libibverbs.so.1")), Path("/usr/include"))


def condas_copy():
    return Copy(conda_open_mpi() / "lib/libibverbs.so.1", conda_open_mpi() / "include")


@pytest.fixture(scope="module")
def renamed_copy(workspace):
    """As in a Python wheel, where the file and its SONAME both have a new name."""
    old, new = b"libibverbs.so.1\0", b"libverbs-1a2b.1\0"
    library = workspace / "wheel.libs" / new[:-1].decode()
    library.parent.mkdir()
    library.write_bytes(debians_copy().library.read_bytes().replace(old, new))
    return Copy(library, debians_copy().include)


@pytest.fixture(params=["debian", "conda-forge"])
def release(request):
    return debians_copy() if request.param == "debian" else condas_copy()


@pytest.fixture(params=["debian", "conda-forge", "renamed"])
def copy(request, renamed_copy):
    return {"debian": debians_copy, "conda-forge": condas_copy,
            "renamed": lambda: renamed_copy}[request.param]()


@pytest.fixture(scope="module")
def device(urnic):
    with new_host() as host, urnic.private_devices(host) as endpoints:
        yield endpoints[0]


@pytest.fixture
def writes_through(urnic, device):
    """Runs a form of load_verbs, and checks that its data went by RoCE and through that library."""
    def check(library, *command):
        before = counters(urnic, device)["rx_roce_packets"]
        report = device.run(*command)
        assert_quiet(report)
        count, _, used = report.stdout.rstrip().partition(" bytes arrived through ")
        assert count == "10007" and os.path.samefile(used, library), repr(report)
        assert counters(urnic, device)["rx_roce_packets"] - before >= PACKETS_IN_A_WRITE

    return check


def test_the_shim_loads_no_libibverbs(device):
    loaded = device.run("cat", "/proc/self/maps").stdout
    assert "liburnic" in loaded and "libibverbs" not in loaded


def test_a_program_linked_to_its_own_copy(writes_through, copy, scratch):
    program = compile_program("load_verbs", scratch, "-DLINKED", *copy.link_options())
    writes_through(copy.library, program)


def test_a_python_extension_linked_to_its_own_copy(writes_through, copy, scratch):
    extension = compile_program("load_verbs", scratch, "-DLINKED", "-shared", "-fPIC",
                                *copy.link_options())
    writes_through(copy.library, PYTHON, "-c", CALL_MAIN, extension)


def test_a_copy_opened_by_path_or_through_the_callers_runpath(writes_through, copy, scratch):
    (scratch / "own").symlink_to(copy.library.parent)
    program = compile_program("load_verbs", scratch, "-Wl,--enable-new-dtags,-rpath,$ORIGIN/own")
    for name in (copy.library, copy.library.name, f"$ORIGIN/own/{copy.library.name}"):
        for lookup in ("dlvsym", "dlsym"):
            writes_through(copy.library, program, name, lookup)


def test_verbs_looked_up_through_a_library_that_needs_libibverbs(writes_through, scratch):
    program = compile_program("load_verbs", scratch)
    for name in ("librdmacm.so.1", "libibverbs.so"):
        writes_through(debians_copy().library, program, name, "dlsym")


@pytest.mark.parametrize("sanitizer", ["address -static-libasan", "thread"])
def test_a_sanitizer_can_start_through_the_shims_dlsym(writes_through, scratch, sanitizer):
    program = compile_program("load_verbs", scratch, *f"-fsanitize={sanitizer}".split())
    writes_through(debians_copy().library, "setarch", "--addr-no-randomize", program,
                   "libibverbs.so.1", "dlsym")


def test_two_releases_in_one_process(device, renamed_copy):
    expected = {renamed_copy.library: "urnic1 True False 0",
                condas_copy().library: f"urnic1 True True 0 {errno.EOPNOTSUPP} 0"}
    for order in (list(expected), list(expected)[::-1]):
        report = device.run(PYTHON, "-c", USE_TWO_RELEASES, *order)
        assert report.stdout.splitlines() == [expected[library] for library in order]


def mock_library(folder, name, guid):
    folder.mkdir()
    return compile_program("mock_verbs", folder, "-shared", "-fPIC", f'-DNAME="{name}"',
                           f"-DGUID={guid}")


def test_another_device_is_served_by_the_copy_that_listed_it(device, scratch):
    mocks = [mock_library(scratch / name, name, guid) for name, guid in (("a0", 11), ("b0", 22))]
    assert device.run(PYTHON, "-c", USE_TWO_MOCKS, *mocks).stdout.splitlines() == [
        f"a0 urnic0 urnic1 11 {errno.EOPNOTSUPP} 1 0",
        f"b0 urnic0 urnic1 22 {errno.EOPNOTSUPP} 1 0"]


def test_a_program_linked_to_the_shim_alone_sees_other_devices(urnic, device, scratch):
    mock_library(scratch / "system", "a0", 11).rename(scratch / "system/libibverbs.so.1")
    (scratch / "list.c").write_text(LIST_THROUGH_THE_SHIM_ALONE)
    run(["cc", "-o", scratch / "list", scratch / "list.c", urnic.shim])
    report = device.run("env", "--unset=LD_PRELOAD",
                        f"LD_LIBRARY_PATH={scratch}/system:{urnic.shim.parent}", scratch / "list")
    assert report.stdout.split() == ["a0", "urnic0", "urnic1"]


def test_every_export_that_the_shim_lacks_works_or_is_refused(urnic, device, release, scratch):
    exported = exports.public_exports(release.library)
    has_two_versions = {one.name for one in exported if one.is_default}
    lacking = [one for one in exported - exports.public_exports(urnic.shim)
               if one.is_default or one.name not in has_two_versions]
    prototypes = exports.prototypes(release.include, scratch)
    header = (release.include / "infiniband/verbs.h").read_text()
    calls = {one.name: exports.write_call(one, *prototypes[one.name], header)
             for one in sorted(lacking, key=lambda one: one.name)}
    (scratch / "calls.c").write_text(exports.write_program(list(calls.values())))
    run(["cc", "-o", scratch / "calls", scratch / "calls.c", *release.link_options(),
         *(["-DHAS_BUFFERS"] if "ibv_alloc_buf" in prototypes else [])])

    lines = [line.split() for line in device.run(scratch / "calls").stdout.splitlines()]
    assert [name for name, _, _ in lines] == list(calls) and NEED_NO_DRIVER <= set(calls)
    for name, result, error in lines:
        result_type = prototypes[name][0]
        if calls[name].takes_object and name not in NEED_NO_DRIVER and result_type != "void":
            failure = 0 if "*" in result_type else -1
            assert errno.EOPNOTSUPP == (int(error) if int(result) == failure else int(result)), name


def test_the_old_version_of_every_verb_works(device, release, scratch):
    exported = exports.public_exports(release.library)
    old = {one.name for one in exported if one.version == "IBVERBS_1.0" and not one.is_default}
    report = device.run(compile_program("old_verbs", scratch, *release.link_options()))
    assert set(report.stdout.split()) == old
    assert_quiet(report)


def test_vendors_libraries_refuse_the_device(device, release, scratch):
    program = compile_program("vendor_probes", scratch, *release.link_options(), "-lmlx5", "-lefa")
    answers = dict(line.split(": ") for line in device.run(program).stdout.splitlines())
    assert answers == dict.fromkeys(answers, os.strerror(errno.EOPNOTSUPP)) and len(answers) == 10


def test_verbs_that_came_after_rdma_core_44(urnic, device, scratch):
    program = compile_program("recent_verbs", scratch, *condas_copy().link_options())
    before = counters(urnic, device)["rx_roce_packets"]
    speed = device.run(program).stdout.strip()
    assert device.run("cat", "/sys/class/infiniband/urnic0/ports/1/rate").stdout.startswith(speed)
    assert counters(urnic, device)["rx_roce_packets"] - before >= 2 * PACKETS_IN_A_WRITE


def test_the_shim_compiles_with_current_headers(build_dir, scratch):
    for folder in ("infiniband", "rdma"):
        (scratch / folder).symlink_to(condas_copy().include / folder)
    steps = [step for step in json.loads((build_dir / "compile_commands.json").read_text())
             if "/liburnic.so" in step["output"]]
    assert steps
    for step in steps:
        flags = [word for word in shlex.split(step["command"])
                 if word.startswith(("-I", "-D", "-std", "-W"))]
        run(["c++", "-fsyntax-only", "-Werror", "-isystem", scratch, *flags, step["file"]],
            cwd=step["directory"])
