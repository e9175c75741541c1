"""The launcher's side of --check: its options, reports, symbols, suppressions and JSON."""

import json
import os
import re
import shutil
import signal
import socket
from pathlib import Path

import pytest

from harness.applications import PROGRAMS, compile_program
from harness.process import AS_ORDINARY_USER, BECOME_NOBODY, CHECKOUT, Process, needs_root, run

SOURCE = PROGRAMS / "changed_buffer.c"
HEADLINE = "urnic: ERROR: send-buffer-changed: "
SHOW_VARIABLES = ["sh", "-c", "env | grep -e ^URNIC_CHECK -e ^LD_PRELOAD"]


def line_of(comment):
    lines = SOURCE.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"// {comment}"))


POSTING_FRAMES = [("post", line_of("the post")), ("write_and_change", line_of("the inlined call")),
                  ("main", line_of("the call in main"))]


def build(folder, *options, compiler="cc"):
    return compile_program("changed_buffer", folder, "-Wno-unused-function", *options, "-libverbs",
                           compiler=compiler)


def variables_of(process):
    return dict(line.split("=", 1) for line in process.stdout.splitlines())


def posting_frames(finding):
    """The functions and lines of a finding's first stack that are in the program's own source."""
    return [(frame["function"], frame["line"]) for frame in finding["stacks"][0]["frames"]
            if frame["file"] == str(SOURCE)]


@pytest.fixture(scope="module")
def program(workspace):
    return build(workspace, "-g")


@pytest.fixture(scope="module")
def scripted(build_dir, workspace):
    return shutil.copy(build_dir / "tests/system/scripted_findings", workspace)


@pytest.fixture(scope="module")
def daemon_socket(urnic, workspace):
    config, path = workspace / "checked.toml", workspace / "checked.sock"
    config.write_text('[access]\nmode = "0666"\n[[device]]\naddresses = ["127.0.9.1/24"]\n')
    with urnic.serving([], path, "--config", config):
        yield path


@pytest.fixture
def checking(urnic, daemon_socket):
    """The start of a command line, to which go more options, then "--" and a command."""
    return [urnic.cli, "exec", "--socket", daemon_socket, "--check"]


@pytest.fixture
def check(checking, scratch):
    """Runs a command under --check in `scratch`, and gives its standard error and its JSON."""

    def run_checked(*command, options=(), status=66, **settings):
        done = run([*checking, "--check-json", "found.json", *options, "--", *command],
                   status=status, cwd=scratch, **settings)
        return done.stderr, json.loads((scratch / "found.json").read_bytes().decode())

    return run_checked


@pytest.mark.parametrize("launcher", ["run", "exec"])
@pytest.mark.parametrize("options, message", [
    ("--check=timeing", "no mode 'timeing'; write --check or --check=timing"),
    ("--check timing", "'timing' is not an option"),
    ("--check --seed 1", "--seed requires .*--check=timing"),
    ("--check=timing --seed x", "--seed"),
    ("--suppressions mine", "--suppressions requires --check"),
    ("--no-default-suppressions", "--no-default-suppressions requires --check"),
    ("--check-json out", "--check-json requires --check"),
    ("--mark-send-buffers", "--mark-send-buffers requires --check"),
    ("--check --suppressions missing", "cannot read the suppressions file missing: No such"),
    ("--check --check-json missing/out", "--check-json: cannot write 'missing/out'"),
    ("--check --suppressions mine --check-json ./mine", "--suppressions and --check-json both"),
])
def test_a_wrong_option_is_refused_before_anything_starts(urnic, scratch, launcher, options,
                                                          message):
    (scratch / "mine").write_text("*:main\n")
    done = run([urnic.cli, launcher, *options.split(), "--", "echo"], status=125, cwd=scratch)
    assert re.search(message, done.stderr) and done.stdout == ""
    assert (scratch / "mine").read_text() == "*:main\n"


def test_a_report_has_the_request_the_bytes_and_the_lines(urnic, program, scratch):
    said = run([*AS_ORDINARY_USER, urnic.cli, "run", "--check", "--log", scratch / "log", "--",
                program, 3], status=66, cwd=PROGRAMS).stderr
    report, summary = said.split("urnic: SUMMARY: ")
    assert report.startswith(HEADLINE) and said.count(HEADLINE) == 1
    assert re.search(r"\n  in changed_buffer \(pid \d+\), urnic0, QP 0x\w+, "
                     r"wr_id 0xfedcba9876543211, 1 byte at 0x\w+\n", report)
    frames = "".join(rf"    #\d {name} changed_buffer.c:{line}\n" for name, line in POSTING_FRAMES)
    assert re.search(frames + r"(?!    #)", report)
    assert summary.splitlines() == [
        "1 error; docs/reference/checker.md explains each kind",
        f"  3 x send-buffer-changed in post changed_buffer.c:{line_of('the post')}"]
    log = (scratch / "log").read_text()
    assert report.removeprefix("urnic: ") in log and summary in log


def test_a_clean_run_is_silent_unless_nothing_was_checked(check, program):
    said, found = check(program, 0, status=0)
    assert said == "" and found["passed"] and found["processes"] == 1
    said, found = check("true", status=0)
    assert said == ("urnic: --check: no process opened one of urnic's devices, so nothing was "
                    "checked\n")
    assert found["processes"] == 0


def test_processes_share_one_report_and_a_failing_command_keeps_its_status(check, program):
    said, found = check("sh", "-c", '"$0" 2 & "$0" 3; wait; exit 7', program, status=7)
    assert said.count(HEADLINE) == 1 and "5 x send-buffer-changed" in said
    [error] = found["errors"]
    assert (error["count"], error["processes"], error["wr_id"]) == (5, 2, "0xfedcba9876543211")
    assert (found["version"], found["passed"], found["command_status"]) == (1, False, 7)


def test_counts_outlast_sigkill(check, program):
    said, found = check(program, 4, "kill", status=128 + signal.SIGKILL)
    assert "4 x send-buffer-changed" in said and found["errors"][0]["count"] == 4


def test_a_report_comes_at_once_and_exec_forwards_signals(checking, program):
    with Process([*checking, "--", program, 2, "wait"]) as session:
        session.first_line()
        session.wait_until(lambda: HEADLINE in session.stderr, "it reported")
        session.signal(signal.SIGTERM)
        session.wait_until(lambda: "2 x send-buffer-changed" in session.stderr, "it summed up")
        assert session.wait() == 128 + signal.SIGTERM


def test_a_process_that_outlives_the_command_is_counted(checking, program):
    script = 'exec 3<&0; { "$0" 2 wait <&3 & } | head -n 1'
    with Process([*checking, "--", "sh", "-c", script, program]) as session:
        session.wait_until(lambda: session.status is not None, "it ended")
        assert session.status == 66 and "2 x send-buffer-changed" in session.stderr


def test_nothing_is_kept_of_processes_that_have_ended(checking, program):
    script = 'for _ in 1 2 3; do "$0" 1; done; echo ended; cat'
    with Process([*checking, "--", "sh", "-c", script, program]) as session:
        session.first_line()

        def is_rid_of_them():
            proc = Path(f"/proc/{session.pid}")
            held = run(["ls", "-l", proc / "fd"], status=None).stdout + (proc / "maps").read_text()
            return "memfd" not in held and program.name not in held and held.count("socket:") == 1

        session.wait_until(is_rid_of_them, "it let go of them")
        assert session.wait() == 66


def test_every_host_of_a_cluster_is_checked(cluster, program, scratch):
    done = cluster.run(f"urnic on host1 -- {program} 1; ssh host2 {program} 2\n"
                       f"mpirun -n 3 urnic exec -- {program} 4",
                       "--hosts", 3, "--check", "--check-json", "found.json", status=66)
    assert done.stderr.count(HEADLINE) == 1 and " on host1), urnic0" in done.stderr
    [error] = json.loads((scratch / "found.json").read_text())["errors"]
    assert (error["count"], error["processes"]) == (15, 5)
    assert posting_frames(error) == POSTING_FRAMES


@needs_root
@pytest.mark.parametrize("options", [[], ["--netns"]])
def test_a_command_that_changes_user_is_checked(urnic, program, options):
    done = run([urnic.cli, "run", "--check", *options, "--", *BECOME_NOBODY, program, 1], status=66)
    assert "1 x send-buffer-changed in post " in done.stderr


@needs_root
def test_another_user_cannot_find_the_socket(checking):
    with Process([*checking, "--", "sh", "-c", "echo $URNIC_CHECK; cat"]) as session:
        path = Path(session.first_line())
        assert path.is_socket() and path.name not in Path("/proc/net/unix").read_text()
        for folder in (path.parent, path.parent / "private"):
            assert "Permission denied" in run([*BECOME_NOBODY, "ls", folder], status=2).stderr
        assert session.wait() == 0
    assert not path.parent.exists()


def test_what_a_command_inherits(urnic, checking):
    outer = [*checking, "--check=timing", "--seed", 9, "--mark-send-buffers", "--"]

    def inherited(*launcher):
        return variables_of(run([*outer, *launcher, *SHOW_VARIABLES],
                                env={"LD_PRELOAD": "libanl.so.1"}))

    hooks = urnic.shim.with_name("liburnic-heap.so")
    for nested in ([], [urnic.cli, "exec", "--"]):
        variables = inherited(*nested)
        assert variables["LD_PRELOAD"] == f"{hooks}:libanl.so.1:{urnic.shim}"
        assert (variables["URNIC_CHECK_SEED"], variables["URNIC_CHECK_MARK_SENDS"]) == ("9", "1")
    assert inherited(urnic.cli, "run", "--") == {"LD_PRELOAD": f"libanl.so.1:{urnic.shim}"}
    assert inherited(urnic.cli, "exec", "--check", "--").keys() == {"LD_PRELOAD", "URNIC_CHECK"}


def test_a_failure_under_timing_names_the_seed(check, program):
    said, found = check(program, 1, options=["--check=timing", "--seed", 5])
    assert "--check=timing --seed 5\n" in said and found["seed"] == 5


def test_objects_that_were_not_destroyed_do_not_fail_the_run(check, program, scripted):
    said, found = check(program, 0, "leak", status=0)
    assert re.search(r"\n  2 x .* made in open_end .*ends.h:\d+\n", said) and "ERROR" not in said
    assert found["passed"] and found["not_destroyed"]
    said, found = check(scripted, "leaks", status=0)
    assert said.splitlines() == [
        "urnic: object-not-destroyed: 28 objects were never destroyed, which is not an error",
        *(f"  {count} x QP made in (0x{count})" for count in (7, 6, 5, 4, 3)),
        "  and those of 2 more places, which --check-json lists"]
    assert [leak["count"] for leak in found["not_destroyed"]] == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("compiler, options", [
    ("cc", "-gdwarf-4 -O0"), ("cc", "-gdwarf-5 -O2 -no-pie"), ("cc", "-g -O2 -flto"),
    ("cc", "-g -gz"), ("clang", "-gdwarf-4 -no-pie"), ("clang", "-gdwarf-5 -O2"),
])
def test_lines_and_inlined_functions_from_each_compiler(check, scratch, compiler, options):
    _, found = check(build(scratch, *options.split(), compiler=compiler), 1)
    assert posting_frames(found["errors"][0]) == POSTING_FRAMES


def test_without_debug_information_there_are_symbols_and_offsets(check, program, scratch):
    run(["strip", "--strip-debug", "-o", scratch / "plain", program])
    said, _ = check("./plain", 1)
    assert re.search(r"#0 write_and_change \(plain\+0x\w+\)\n +#1 main \(plain\+0x\w+\)\n(?! +#)",
                     said)
    run(["strip", scratch / "plain"])
    with socket.create_server(("127.0.0.1", 0)) as server:
        said, _ = check("./plain", 1, env={
            "DEBUGINFOD_URLS": f"http://127.0.0.1:{server.getsockname()[1]}", "HOME": scratch,
            "DEBUGINFOD_TIMEOUT": "1"})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert re.search(r"#0 \(plain\+0x\w+\)\n +#1 \(plain\+0x\w+\)\n(?! +#)", said)


def test_a_separate_debug_file_is_found(check, program, scratch):
    run(["objcopy", "--only-keep-debug", program, "lines.debug"], cwd=scratch)
    run(["objcopy", "--strip-all", "--add-gnu-debuglink=lines.debug", program, "linked"],
        cwd=scratch)
    assert posting_frames(check("./linked", 1)[1]["errors"][0]) == POSTING_FRAMES


def test_a_program_that_is_deleted_or_rebuilt_keeps_its_own_lines(check, program, scratch):
    script = ('cp "$0" test; ./test 1 leak; rm test; strip -o test "$0"; ./test 2; rm test\n'
              'cp "$0" gone; exec 3<gone; rm gone; /proc/self/fd/3 3')
    _, found = check("sh", "-c", script, program)
    assert [(error["count"], posting_frames(error)) for error in found["errors"]] == [
        (1, POSTING_FRAMES), (2, []), (3, POSTING_FRAMES)]
    assert all(posting_frames(leak) for leak in found["not_destroyed"])


def test_cxx_names_are_demangled_and_match_without_their_parameters(check, scripted, scratch):
    said, _ = check(scripted, "plain")
    assert re.search(r"#0 scripted::Script::make_finding\(unsigned int\) .*findings.cpp:\d+", said)
    (scratch / "mine").write_text("*:scripted::Script::make_finding")
    check(scripted, "plain", options=["--suppressions", "mine"], status=0)


@pytest.mark.parametrize("rule, matches", [
    ("send-buffer-changed:post", True), ("*:write_and_*", True), ("*:*", True),
    ("*:changed_buffer.c", True), ("*:*/programs/changed_buffer.c", True),
    (f"*:changed_buffer.c:{line_of('the call in main')}", True), ("*:changed_buffer", True),
    ("*:/tmp/*/changed_buffer", True),
    ("missing-fence:post", False), ("*:write", False), ("*:changed_buffer.c:1", False),
    ("*:libc.so*", False),
])
def test_what_a_suppression_matches(check, program, scratch, rule, matches):
    (scratch / "first").write_text("cq-too-small:other\n")
    (scratch / "mine").write_text(f"# Known.\n{rule}\n")
    said, found = check(program, 2, status=0 if matches else 66,
                        options=["--suppressions", "first", "--suppressions", "mine"])
    where = {"rule": rule, "file": "mine", "line": 2}
    assert found["suppressions"][1] == {**where, "count": 2 if matches else 0}
    if matches:
        assert said == f"urnic: --check suppressed 2 x {rule} (mine:2)\n"
        [finding] = found["suppressed"]
        assert finding["suppression"] == where and posting_frames(finding) == POSTING_FRAMES


@pytest.mark.parametrize("text", [
    "\ufeff*:post\r\n", "# Known.\r*:post", "\n\t * : post \t# Known.\n\n",
])
def test_suppressions_as_editors_save_them(check, program, scratch, text):
    (scratch / "mine").write_bytes(text.encode())
    _, found = check(program, 1, options=["--suppressions", "mine"], status=0)
    assert found["suppressed"][0]["suppression"]["rule"] == "*:post"


@pytest.mark.parametrize("content, message", [
    (b"\r\nsend-buffer:post\r\n", 'mine:2: there is no kind "send-buffer"; write * or one of '),
    (b"post\n", "mine:1: expected KIND:PATTERN"),
    (b"missing-fence: # why\n", "mine:1: the pattern is missing"),
    ("*:post\n".encode("utf-16"), "mine: it is UTF-16; save it as UTF-8"),
])
def test_a_wrong_suppression_is_refused(urnic, scratch, content, message):
    (scratch / "mine").write_bytes(content)
    done = run([urnic.cli, "run", "--check", "--suppressions", "mine", "--", "echo"], status=125,
               cwd=scratch)
    assert message in done.stderr and done.stdout == ""


def test_the_shipped_suppressions_apply_unless_they_are_turned_off(urnic, check):
    text = (CHECKOUT / "config/check.supp").read_text()
    assert (urnic.prefix / "share/doc/urnic/examples/check.supp").read_text() == text
    numbers = [number for number, line in enumerate(text.splitlines(), 1)
               if line.strip() and not line.startswith("#")]
    assert [rule["line"] for rule in check("true", status=0)[1]["suppressions"]] == numbers
    assert check("true", options=["--no-default-suppressions"], status=0)[1]["suppressions"] == []


def test_a_peers_access_is_reported_while_the_process_runs(checking, scripted):
    with Process([*checking, "--", scripted, "peer-access"]) as session:
        session.wait_until(lambda: "ERROR" in session.stderr, "it reported")
        assert session.wait() == 66
    assert re.findall("ERROR: (.*\n.*)", session.stderr) == [
        "key-used-after-free: finding 1, for a READ\n"
        "  in scripted_findings (pid 42), QP 0x12, 64 bytes at 0x1000"]
    assert "3 x key-used-after-free" in session.stderr


@pytest.mark.parametrize("script, message", [
    ("other-version", "of different versions"), ("small-tally", "too small"),
    ("unsealed-tally", "not sealed"), ("wrong-size", "the wrong size"),
    ("wrong-kind", "an unknown kind"), ("wrong-index", "a wrong index"),
    ("wrong-stacks", "too many stacks"), ("wrong-frames", "too many frames"),
    ("wrong-module", "an unknown module"), ("too-many", "more than 32768 different findings"),
])
def test_a_process_that_cannot_be_checked_fails_the_run(check, scripted, script, message):
    said, found = check(scripted, script)
    assert re.match(f"urnic: ERROR: --check: .*{message}", said)
    assert message in found["incomplete"][0] and not found["passed"] and found["errors"] == []


def test_any_bytes_stay_text_and_only_regular_files_are_opened(check, scripted, scratch):
    pipe = scratch / os.fsdecode(b"pipe\n\xff")
    os.mkfifo(pipe)
    said, found = check(scripted, "odd-text", pipe)
    assert r"key-used-after-free: {} %s \x1b[2J\n\xff café..." in said
    assert rf"in pipe\n\xff (pid 42), {'d' * 64}" + "\n" in said and r"#0 (pipe\n\xff+0x" in said
    assert found["errors"][0]["program"] == f"{scratch}/pipe\n\ufffd"


def test_the_tarball_checks_from_a_path_with_a_space(unpacked, program, daemon_socket):
    for launcher in (["run"], ["exec", "--socket", daemon_socket]):
        done = run([unpacked.cli, *launcher, "--check", "--", program, 1], status=66)
        assert done.stderr.startswith(HEADLINE) and f"post {SOURCE}:" in done.stderr
    libraries = run(["ldd", unpacked.cli]).stdout
    assert re.search(r"libdw.so.1 => .*/lib/urnic/", libraries)
    assert (unpacked.prefix / "share/doc/urnic/examples/check.supp").exists()


@pytest.mark.parametrize("page", ["README.md", "docs/reference/check-reports.md"])
def test_the_manual_shows_a_real_report(checking, program, page):
    def without_details(text):
        return re.sub(r"0x\w{5,}|pid \d+|QP 0x\w+|verbs\.h:\d+", "", text).splitlines()

    shown = re.search(r"^urnic: ERROR.*?(?=^```)", (CHECKOUT / page).read_text(), re.S | re.M)[0]
    printed = run([*checking, "--", program, 3], status=66, cwd=PROGRAMS).stderr
    assert set(without_details(shown)) - {"  ..."} <= set(without_details(printed))
