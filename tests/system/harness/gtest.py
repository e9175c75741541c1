"""Runs GoogleTest programs where a test may hang, or take the machine down with it."""

import re
import time

from harness.process import TIMEOUT_SECONDS, Process, run

STARTED = re.compile(r"^\[ RUN      \] (\S+)\n", re.MULTILINE)
ENDED = re.compile(r"^\[ +(OK|FAILED|SKIPPED) +\] .* \(\d+ ms\)$", re.MULTILINE)
FAILURE = re.compile(r"^(?=.*: Failure$)", re.MULTILINE)


def list_tests(program):
    names, suite = [], ""
    for line in run([program, "--gtest_list_tests"]).stdout.splitlines():
        word = line.split()[0]
        if line.startswith(" "):
            names.append(suite + word)
        else:
            suite = word
    return names


def output_until_silent(command):
    """What a command prints until it ends, or has printed nothing for too long."""
    with Process(command) as process:
        output, deadline = None, None
        while process.status is None:
            if (now := process.stdout) != output:
                output, deadline = now, time.monotonic() + TIMEOUT_SECONDS
            elif time.monotonic() > deadline:
                return output, "it hung"
            time.sleep(0.2)
        return process.stdout, f"its process ended with status {process.status}\n{process.stderr}"


def run_program(launcher, program, names):
    """Gives the failure messages of each test that started, and whether the last one finished."""
    output, ending = output_until_silent([*launcher, program, "--gtest_filter=" + ":".join(names)])
    parts = STARTED.split(output)[1:]
    assert parts, f"{program} started no test: {ending}\n{output}"
    failures, end = {}, None
    for name, text in zip(parts[::2], parts[1::2]):
        end = ENDED.search(text)
        failures[name] = FAILURE.split(text[:end.start()] if end else text)[1:]
        if not end:
            failures[name].append(f"It did not finish: {ending}")
        elif end[1] == "SKIPPED":
            failures[name].append(f"It was skipped: {text}")
    return failures, end is not None


def run_tests(machine, tests):
    """Runs {program: names}, and gives each test's failure messages. One that passes has none.

    `machine()` is a context that gives the start of a command line. After a test that does not
    finish, the rest run on a fresh machine.
    """
    failures = {}

    def waiting():
        return [(program, left) for program, names in tests.items()
                if (left := [name for name in names if name not in failures])]

    while waiting():
        with machine() as launcher:
            for program, names in waiting():
                results, has_finished = run_program(launcher, program, names)
                failures.update(results)
                if not has_finished:
                    break
    return failures
