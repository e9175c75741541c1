"""The half of run.py that runs under `urnic run`: worker.py SUITE_FOLDER REGEX.

Prints a line of JSON for each test. Each has a process to itself, so a crash or a hang costs only
that test.
"""

import importlib
import json
import multiprocessing
import os
import re
import signal
import sys
import unittest

TIMEOUT_SECONDS = 60
VENDOR_MODULES = re.compile("mlx5|efa|cuda")


def load_tests(folder):
    sys.path[:0] = [folder, os.path.join(folder, "tests")]
    sys.argv[1:] = ["--dev", "urnic0", "--gid", "1"]
    importlib.import_module("args_parser").parser.parse_args()
    # By name, because a module also yields the test classes that it imports.
    return {test.id(): test
            for module in importlib.import_module("tests").__test_modules__
            if not VENDOR_MODULES.search(module.__name__)
            for group in unittest.defaultTestLoader.loadTestsFromModule(module)
            for test in group}


def run_here(test, connection):
    os.setpgid(0, 0)
    result = unittest.TestResult()
    test.run(result)
    if problems := result.errors + result.failures:
        connection.send(("fail", problems[0][1]))
    else:
        connection.send(("skip", str(result.skipped[0][1])) if result.skipped else ("pass", ""))


def run_isolated(test):
    reader, writer = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=run_here, args=(test, writer))
    process.start()
    os.setpgid(process.pid, process.pid)
    writer.close()
    try:
        if reader.poll(TIMEOUT_SECONDS):
            return reader.recv()
        return "fail", f"no result in {TIMEOUT_SECONDS} s"
    except EOFError:
        return "fail", "the test's process crashed"
    finally:
        # The group, because some tests fork workers.
        os.killpg(process.pid, signal.SIGKILL)
        process.join()


def main():
    folder, only = sys.argv[1:]
    # What the tests print goes to standard error, clear of the results.
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for name, test in load_tests(folder).items():
        if re.search(only, name):
            print(json.dumps([name, *run_isolated(test)]), file=results, flush=True)


if __name__ == "__main__":
    main()
