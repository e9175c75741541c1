"""Runs the commands of the manual's tutorials, and checks that they print what the pages show."""

import os
import re

from harness.podman import source_that_builds
from harness.process import AS_ORDINARY_USER, CHECKOUT, ENVIRONMENT, run
from harness.stacks import DOWNLOAD_SECONDS

NEXT_STEP = "== next step =="


def steps_of(page):
    """Each block of commands, with the lines that the page shows after it."""
    text = (CHECKOUT / "docs" / page).read_text()
    steps = re.findall(r"^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", text,
                       re.DOTALL | re.MULTILINE)
    assert len(steps) == text.count("```sh") > 0
    return steps


def paste(steps, launcher, **options):
    """Runs the steps in one shell. "..." in a shown line stands for any text."""
    script = f"echo {NEXT_STEP}\n".join(commands for commands, _ in steps)
    shell = run([*launcher, "sh", "-ec", f"exec 2>&1\n{script}"], timeout=DOWNLOAD_SECONDS,
                **options)
    for (_, shown), printed in zip(steps, shell.stdout.split(NEXT_STEP), strict=True):
        for line in shown.splitlines():
            assert re.search(re.escape(line).replace(r"\.\.\.", ".*"), printed), printed


def test_testing_your_program(urnic, host, scratch):
    env = {"PATH": f"{urnic.prefix}/bin:{ENVIRONMENT['PATH']}", "HOME": str(scratch)}
    paste(steps_of("tutorials/testing.md"), host.as_user(), env=env, cwd=scratch)


def test_the_tutorial(tarball, podman, scratch):
    (installing, _), *steps = steps_of("tutorials/first-test.md")
    installed = run([CHECKOUT / "scripts/install-packages", "--list", "build", "demo", "test"])
    assert set(installing.partition("--yes")[2].split()) <= set(installed.stdout.split())

    checkout = source_that_builds(tarball, scratch / "checkout")
    os.chmod(checkout, 0o777)
    on_host = [step for step in steps if "podman" not in step[0]]
    paste(on_host, AS_ORDINARY_USER, env={"HOME": str(scratch)}, cwd=checkout)
    paste(steps[len(on_host):], [], env={"PATH": podman.path}, cwd=scratch / "rdma-tutorial")
