"""Runs the commands of docs/testing.md, and checks that they print what the page shows."""

import re

from harness.process import CHECKOUT, ENVIRONMENT, run

PAGE = (CHECKOUT / "docs/testing.md").read_text()


def test_the_commands_print_what_the_page_shows(urnic, host, scratch):
    steps = re.findall(r"```sh\n(.*?)```\n\n```text\n(.*?)```", PAGE, re.DOTALL)
    assert len(steps) == PAGE.count("```sh") > 0
    env = {"PATH": f"{urnic.prefix}/bin:{ENVIRONMENT['PATH']}", "HOME": str(scratch)}
    for script, shown in steps:
        printed = run([*host.as_user(), "sh", "-ec", f"exec 2>&1\n{script}"], env=env, cwd=scratch)
        for line in shown.splitlines():
            assert re.search(re.escape(line).replace(r"\.\.\.", ".*"), printed.stdout), printed
