"""Valgrind, the sanitizers and gdb accept a correct program, and still find a wrong one's bugs."""

import functools
import re
from dataclasses import replace

import pytest

from harness.applications import PROGRAMS, compile_program
from harness.nic import run_pair
from harness.process import Process, run

CORRECT = ["unrelated_threads", "transfers", "other_addresses", "changed_memory", "forks",
           "reused_queues", "unset_arguments", "handovers", "connections"]
REPORTED = 9
# librdmacm keeps its devices for good, by pointers into the middle of their blocks.
SUPPRESSIONS = """{
  librdmacm's devices
  Memcheck:Leak
  match-leak-kinds: possible
  fun:*alloc
  obj:*/librdmacm.so*
}
"""
SANITIZERS = ["gcc address", "gcc thread", "clang address", "clang thread"]


@pytest.fixture(scope="module")
def valgrind(workspace):
    suppressions = workspace / "librdmacm.supp"
    suppressions.write_text(SUPPRESSIONS)
    kinds = "definite,indirect,possible"
    return ["valgrind", "--quiet", f"--error-exitcode={REPORTED}", "--leak-check=full",
            f"--show-leak-kinds={kinds}", f"--errors-for-leak-kinds={kinds}",
            f"--suppressions={suppressions}"]


@pytest.fixture(scope="module")
def under(workspace, valgrind):
    """Gives the command that runs the test program under a tool."""
    @functools.cache
    def build(compiler, *options):
        folder = workspace / "".join(["tools-", compiler, *options])
        folder.mkdir()
        # Valgrind 3.19 cannot read all of DWARF 5.
        return compile_program("under_tools", folder, "-gdwarf-4", *options, "-lrdmacm",
                               "-libverbs", "-pthread", compiler=compiler)

    def command(tool):
        if tool == "valgrind":
            return [*valgrind, build("gcc")]
        if tool == "nothing":
            return [build("gcc")]
        compiler, sanitizer = tool.split()
        # Older sanitizers crash at random on kernels with more address randomization.
        return ["setarch", "--addr-no-randomize", build(compiler, f"-fsanitize={sanitizer}")]
    return command


@pytest.fixture
def urnic_run(urnic, host):
    return [*host.as_user(), urnic.cli, "run"]


def line_of(text):
    lines = (PROGRAMS / "under_tools.c").read_text().splitlines()
    [number] = [number for number, line in enumerate(lines, 1) if text in line]
    return number


@pytest.mark.parametrize("dma", ["mapped", "copy"])
@pytest.mark.parametrize("tool", ["valgrind", *SANITIZERS])
def test_a_correct_program_is_clean(urnic_run, under, tool, dma):
    report = run([*urnic_run, "--dma", dma, "--", *under(tool), *CORRECT])
    assert (report.stdout, report.stderr) == ("done\n", "")


@pytest.mark.parametrize("tool, bug, says, statement", [
    ("valgrind", "overflow", "Invalid write of size 1", "[kLarge] = 1"),
    ("gcc address", "overflow", "heap-buffer-overflow", "[kLarge] = 1"),
    ("valgrind", "use_after_free", "Invalid read of size 1", "block[kLarge / 2]"),
    ("gcc address", "use_after_free", "heap-use-after-free", "block[kLarge / 2]"),
    ("valgrind", "uninitialised", "depends on uninitialised value", 'puts("filled")'),
    ("gcc thread", "race", "data race", "++unguarded"),
    ("clang thread", "race", "data race", "++unguarded"),
])
def test_a_tool_still_finds_a_bug(urnic_run, under, tool, bug, says, statement):
    report = run([*urnic_run, "--", *under(tool), f"bug_{bug}"], status=None)
    assert report.status != 0 and says in report.stderr, repr(report)
    # Clang's runtime names lines only if LLVM's symbolizer is installed.
    if not tool.startswith("clang"):
        assert re.search(r"under_tools\.c:(\d+)", report.stderr)[1] == str(line_of(statement))


def test_a_program_that_leaves_verbs_alone_has_nothing_left_on_its_heap(urnic_run):
    report = run([*urnic_run, "--", "valgrind", "true"])
    assert "All heap blocks were freed" in report.stderr, repr(report)


@pytest.mark.parametrize("dma", ["mapped", "copy"])
def test_gdb_can_stop_a_program(urnic_run, under, scratch, dma):
    # The shim itself changes the start of munmap.
    commands = ["set breakpoint pending on", "break munmap", "break serve", "run", "delete 1",
                "continue", "backtrace", "shell sleep 0.3", "continue"]
    report = run([*urnic_run, "--dma", dma, "--", "gdb", "-nx", "-batch", "-return-child-result",
                  *(f"--eval-command={command}" for command in commands), "--args",
                  *under("nothing"), *CORRECT], env={"HOME": scratch})
    assert re.search(r"^#0 +serve .*^done$", report.stdout, re.DOTALL | re.MULTILINE), repr(report)
    assert "received signal" not in report.stdout


@pytest.mark.parametrize("allocator", ["", "libjemalloc.so.2", "libtcmalloc_minimal.so.4"])
def test_the_heap_hooks_show_a_watcher_each_block(urnic, scratch, allocator):
    program = compile_program("watch_heap", scratch, "-fno-builtin")
    preload = f"{urnic.shim.with_name('liburnic-heap.so')} {urnic.shim} {allocator}"
    assert run([program], env={"LD_PRELOAD": preload}).stderr == ""


@pytest.mark.parametrize("tool", ["valgrind", *SANITIZERS])
def test_the_heap_hooks_leave_a_tool_its_allocator(urnic, urnic_run, under, tool):
    script = f'LD_PRELOAD="{urnic.shim.with_name("liburnic-heap.so")} $LD_PRELOAD" exec "$@"'
    report = run([*urnic_run, "--", "sh", "-c", script, "sh", *under(tool), "changed_memory"])
    assert (report.stdout, report.stderr) == ("done\n", "")


@pytest.fixture
def devices_under_valgrind(devices, valgrind, scratch):
    """The stock programs leak blocks of their own, so only the shim's count."""
    options = ["--errors-for-leak-kinds=none", f"--log-file={scratch}/%p.log"]
    yield [replace(device, launcher=[*device.launcher, *valgrind, *options]) for device in devices]
    logs = [path.read_text() for path in scratch.glob("*.log")]
    assert len(logs) == 2 and not any(re.search("urnic|unhandled", log) for log in logs), logs


@pytest.mark.parametrize("command", ["ibv_rc_pingpong -c -e", "ibv_ud_pingpong -c -s 1000"])
def test_a_stock_pingpong_is_clean_under_valgrind(devices_under_valgrind, command):
    run_pair(*devices_under_valgrind, f"{command} -g 1 -n 50")


def test_rping_is_clean_under_valgrind(urnic, devices, devices_under_valgrind):
    server, client = devices_under_valgrind
    options = ["-a", server.address, "-C", 10, "-V"]
    with Process([*server.launcher, "rping", "-s", *options]) as serving:
        serving.wait_until(lambda: "listening" in str(urnic.ask(devices[0], "connection")),
                           "it listened")
        client.run("rping", "-c", *options)
        assert serving.wait() == 0, repr(serving)
