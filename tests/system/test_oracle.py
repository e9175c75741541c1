"""The verbs and rdma_cm suites on Linux's rxe, against oracle/differences.toml.

The suites say what we believe of verbs. Here an implementation that we did not write checks that.
"""

import contextlib
import re
import shutil
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path

from harness import gtest
from harness.guest import build_guest, guest

ORACLE = Path(__file__).with_name("oracle")
# The folder's other programs are about urnic's daemon, or about what rxe lacks.
PROGRAMS = ["verbs_test", "cm_test", "explanation_test"]
ON_RXE = ["env", "URNIC_TEST_DEVICE0=rxe0", "URNIC_TEST_DEVICE1=rxe1", "URNIC_CLI=true",
          "URNIC0_ADDR=198.51.100.1", "URNIC1_ADDR=198.51.100.2"]


def read_differences():
    kinds = tomllib.loads((ORACLE / "differences.toml").read_text())
    return [entry for entries in kinds.values() for entry in entries]


def differences_on(linux, differences):
    """On a kernel that no entry names, those for particular kernels may hold or not."""
    if any(entry.get("linux") == linux for entry in differences):
        return [entry for entry in differences if entry.get("linux", linux) == linux]
    return [{**entry, "is_optional": "linux" in entry} for entry in differences]


def surprises(differences, failures):
    """The failures that no entry lists, and the listed ones that did not happen."""
    messages = [(name, " ".join(text.split())) for name in failures for text in failures[name]]
    listed, missing = set(), []
    for entry in differences:
        for pattern in entry["tests"] if "fails_with" in entry else []:
            found = {(name, text) for name, text in messages
                     if fnmatchcase(name, pattern) and re.search(entry["fails_with"], text)}
            listed |= found
            if not found and not entry.get("is_optional"):
                missing.append(f"{pattern} did not fail with {entry['fails_with']}")
    return [f"{name}: {text}" for name, text in sorted(set(messages) - listed)] + missing


def test_rxe_differs_only_as_listed(build_dir, host, scratch):
    differences = differences_on(build_guest(), read_differences())
    left_out = [pattern for entry in differences if "not_run" in entry
                for pattern in entry["tests"]]
    # Copies, because the guest may not be able to read the checkout.
    setup = shutil.copy(ORACLE / "two-devices", scratch)
    programs = [shutil.copy(build_dir / "tests/verbs" / name, scratch) for name in PROGRAMS]
    shutil.copy(build_dir / "tests/verbs/libbuffer_library.so", scratch)
    tests = {program: gtest.list_tests(program) for program in programs}
    for pattern in left_out:
        assert any(fnmatchcase(name, pattern) for names in tests.values() for name in names), (
            f"no test is called {pattern}")
    tests = {program: [name for name in names
                       if not any(fnmatchcase(name, pattern) for pattern in left_out)]
             for program, names in tests.items()}

    @contextlib.contextmanager
    def machine():
        with guest(host) as rxe:
            rxe.run(setup)
            yield [*rxe.launcher, *ON_RXE]

    host.ip("tuntap add tap0 mode tap")
    failures = gtest.run_tests(machine, tests)
    print(f"{len(failures)} tests ran, and {sum(map(bool, failures.values()))} differ")
    assert not (found := surprises(differences, failures)), "\n".join(found)


def test_an_entry_holds_for_the_kernel_that_it_names():
    differences = [{"tests": ["A.Old"], "fails_with": "wrong", "linux": "6.1"},
                   {"tests": ["A.New"], "fails_with": "wrong", "linux": "6.12"},
                   {"tests": ["A.Always"], "fails_with": "wrong"}]
    failures = {"A.Old": ["wrong"], "A.New": [], "A.Always": []}
    always = "A.Always did not fail with wrong"
    assert surprises(differences_on("6.1", differences), failures) == [always]
    assert surprises(differences_on("6.8", differences), failures) == [always]
    assert surprises(differences_on("6.12", differences), failures) == [
        "A.Old: wrong", "A.New did not fail with wrong", always]


def test_a_crash_hides_no_other_result(scratch):
    program = scratch / "suite"
    program.write_text("""#!/bin/bash
        for name in $(tr : ' ' <<<"${1#*=}"); do
            echo "[ RUN      ] $name"
            case $name in
            A.Crashes) kill -KILL $$ ;;
            A.Fails) printf 'a.cpp:1: Failure\\nwrong\\n[  FAILED  ] A.Fails (1 ms)\\n' ;;
            *) echo "[       OK ] $name (1 ms)" ;;
            esac
        done""")
    program.chmod(0o755)
    failures = gtest.run_tests(lambda: contextlib.nullcontext([]),
                               {program: ["A.Crashes", "A.Fails", "A.Passes"]})
    assert list(failures) == ["A.Crashes", "A.Fails", "A.Passes"]
    assert surprises([{"tests": ["A.Fails", "A.Passes"], "fails_with": "wrong"}], failures) == [
        "A.Crashes: It did not finish: its process ended with status -9",
        "A.Passes did not fail with wrong"]
