"""rdma-core's own test suite, against the results in pyverbs/expected.tsv."""

import re
import shutil
from pathlib import Path

import pytest

from harness.process import AS_ORDINARY_USER, PYTHON, run


@pytest.mark.parametrize("dma", ["copy", "mapped"])
def test_rdma_core_suite_gives_the_expected_results(urnic, scratch, dma):
    attempt = run([*AS_ORDINARY_USER, "unshare", "--map-root-user", "--net", "true"], status=None)
    if attempt.status != 0:
        pytest.skip(f"cannot make a user namespace: {attempt.stderr.strip()}")
    # A copy, because the ordinary user may not be able to read the checkout.
    runner = shutil.copytree(Path(__file__).with_name("pyverbs"), scratch / "runner") / "run.py"
    process = run([*AS_ORDINARY_USER, PYTHON, runner, "--urnic", urnic.cli, "--dma", dma],
                  timeout=900)
    # rdma-core 44 has the fewest.
    assert int(re.search(r"^(\d+) tests:", process.stdout, re.M)[1]) >= 170
    # The suite makes mistakes on purpose, and also tries what the device lacks.
    explanations = re.findall("^urnic: .*", process.stderr, re.M)
    assert len(explanations) == len(set(explanations)), process.stderr
    assert not re.search("^urnic: .*not supported", process.stderr, re.M), process.stderr
