#!/usr/bin/python3
"""Runs rdma-core's vendor-neutral tests, unedited, on urnic0 and compares with expected.tsv.

The suite comes from Debian's python3-pyverbs. It runs under `urnic run --netns`, so the connection
tests find an interface, and the tests that ask for root give the same result for everyone.

expected.tsv says which releases of rdma-core have each test. In a release that it does not name,
tests may come and go, but a new one must not fail.
"""

import argparse
import collections
import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import typing
from pathlib import Path

HERE = Path(__file__).resolve().parent
EXPECTED = HERE / "expected.tsv"
PACKAGE = "python3-pyverbs"
SUITE_IN_PACKAGE = "usr/share/doc/rdma-core/tests"


def unpack_suite(folder):
    """Makes `folder`/tests. Slim images drop /usr/share/doc, so it may have to be downloaded."""
    source = Path("/", SUITE_IN_PACKAGE)
    if not (source / "__init__.py").exists():
        if subprocess.run(["apt-get", "download", PACKAGE], cwd=folder, timeout=300).returncode:
            sys.exit(f"{source} is missing and {PACKAGE} did not download; run apt-get update")
        subprocess.run(["dpkg", "-x", next(folder.glob("*.deb")), folder / "package"], check=True)
        source = folder / "package" / SUITE_IN_PACKAGE
    for packed in list(shutil.copytree(source, folder / "tests").glob("*.gz")):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))


def run_suite(urnic, dma, only):
    """Yields each test's name, result and details."""
    with tempfile.TemporaryDirectory() as folder:
        unpack_suite(Path(folder))
        command = [urnic, "run", "--netns", "--dma", dma, "--",
                   sys.executable, HERE / "worker.py", folder, only]
        # The connection tests run `ip`, which an ordinary user's PATH may lack.
        env = {**os.environ, "PATH": os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin"}
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as worker:
            yield from map(json.loads, worker.stdout)
        if worker.returncode != 0:
            sys.exit(f"the suite stopped with status {worker.returncode}")


def installed_release():
    """The major version of rdma-core."""
    query = ["dpkg-query", "--show", "--showformat=${Version}", PACKAGE]
    return subprocess.check_output(query, text=True).partition(".")[0]


class Expectation(typing.NamedTuple):
    releases: set[str]
    result: str
    reason: str = ""


def read_expected():
    rows = (line.split("\t") for line in EXPECTED.read_text().splitlines()[1:])
    return {name: Expectation(set(releases.split()), *rest) for name, releases, *rest in rows}


def write_expected(expected):
    rows = [["test", "rdma-core", "result", "reason"]]
    rows += [[name, " ".join(sorted(releases)), result, reason]
             for name, (releases, result, reason) in sorted(expected.items()) if releases]
    EXPECTED.write_text("".join("\t".join(row).rstrip() + "\n" for row in rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--urnic", default="urnic", help="the urnic program (default: from PATH)")
    parser.add_argument("--dma", default="copy", help="as for `urnic run` (default: copy)")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the tests that match")
    parser.add_argument("--update", action="store_true", help="write the results to expected.tsv")
    options = parser.parse_args()

    expected, release = read_expected(), installed_release()
    listed = {name for name in expected if release in expected[name].releases}
    actual, surprises = {}, 0
    for name, result, details in run_suite(options.urnic, options.dma, options.only):
        wanted = expected.get(name, Expectation(set(), "nothing"))
        reason = " ".join(details.strip().rpartition("\n")[2].split())
        actual[name] = Expectation(wanted.releases | {release}, result, reason)
        may_be_new = not listed and name not in expected and result != "fail"
        if result != wanted.result and not may_be_new:
            surprises += 1
            print(f"{name}: {result}, expected {wanted.result}\n{details}".rstrip(), flush=True)
    if not actual:
        sys.exit(f"no test matches '{options.only}'")
    if not options.only:
        for name in sorted(listed - actual.keys()):
            surprises += 1
            expected[name].releases.remove(release)
            print(f"{name}: listed, but not in the suite")

    counts = collections.Counter(outcome.result for outcome in actual.values())
    print(f"{len(actual)} tests: {counts['pass']} pass, {counts['skip']} skip, "
          f"{counts['fail']} fail; {surprises} unexpected")
    if options.update:
        write_expected(expected | actual)
    elif surprises:
        sys.exit(f"the results differ from {EXPECTED.name}; if they are right, use --update")


if __name__ == "__main__":
    main()
