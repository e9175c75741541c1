"""Checks the manual's links, and that its tutorials' commands print what the pages show."""

import json
import os
import re
from collections import Counter
from urllib.parse import urlsplit

from harness.podman import source_that_builds
from harness.process import AS_ORDINARY_USER, CHECKOUT, ENVIRONMENT, run
from harness.stacks import DOWNLOAD_SECONDS

NEXT_STEP = "== next step =="
MANUAL = CHECKOUT / "docs"
PAGES = sorted(MANUAL.rglob("*.md"))


def prose_of(page):
    """The page without its fenced blocks, whose comments would look like headings."""
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links_of(page):
    """The file and the anchor, which may be empty, of each relative link and image."""
    for target in re.findall(r"\]\(([^)]+)\)", prose_of(page)):
        if not urlsplit(target).scheme:
            path, _, anchor = target.partition("#")
            yield (page.parent / (path or page.name)).resolve(), anchor


def anchors_of(page):
    """The anchors that GitHub gives the page's headings. It numbers those that repeat."""
    counts = Counter(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")
                     for heading in re.findall(r"^#+ (.+)$", prose_of(page), re.MULTILINE))
    return {f"{name}-{repeat}" if repeat else name
            for name, count in counts.items() for repeat in range(count)}


def steps_of(page):
    """Each block of commands, with the lines that the page shows after it."""
    text = (MANUAL / page).read_text()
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


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, file, anchor)
             for page in (CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *PAGES)
             for file, anchor in links_of(page)]
    assert any(anchor for _, _, anchor in links)
    assert [f"{page}: {file}#{anchor}" for page, file, anchor in links
            if not file.exists() or (anchor and anchor not in anchors_of(file))] == []


def test_the_index_lists_every_page():
    index = MANUAL / "README.md"
    listed = {file for file, _ in links_of(index)}
    assert [page for page in PAGES if page.resolve() not in listed] == [index]


def test_testing_your_program(urnic, host, scratch):
    env = {"PATH": f"{urnic.prefix}/bin:{ENVIRONMENT['PATH']}", "HOME": str(scratch)}
    paste(steps_of("tutorials/testing.md"), host.as_user(), env=env, cwd=scratch)


def test_reading_an_incast(urnic, host, scratch):
    env = {"PATH": f"{urnic.prefix}/bin:{ENVIRONMENT['PATH']}", "HOME": str(scratch)}
    paste(steps_of("tutorials/incast.md"), host.as_user(), env=env, cwd=scratch)
    assert json.loads((scratch / "cured.json").read_text())["victims"] == []


def test_the_tutorial(tarball, podman, scratch):
    (installing, _), *steps = steps_of("tutorials/first-test.md")
    installed = run([CHECKOUT / "scripts/install-packages", "--list", "build", "demo", "test"])
    assert set(installing.partition("--yes")[2].split()) <= set(installed.stdout.split())

    checkout = source_that_builds(tarball, scratch / "checkout")
    os.chmod(checkout, 0o777)
    on_host = [step for step in steps if "podman" not in step[0]]
    paste(on_host, AS_ORDINARY_USER, env={"HOME": str(scratch)}, cwd=checkout)
    paste(steps[len(on_host):], [], env={"PATH": podman.path}, cwd=scratch / "rdma-tutorial")


def test_running_on_a_cluster(urnic, scratch):
    env = {"PATH": f"{urnic.prefix}/bin:{ENVIRONMENT['PATH']}", "HOME": str(scratch)}
    paste(steps_of("how-to/cluster.md"), AS_ORDINARY_USER, env=env, cwd=scratch)
