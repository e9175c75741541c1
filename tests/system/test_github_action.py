"""action.yml: its steps as a runner would take them, and actionlint's verdict on it."""

import hashlib
import re
import shutil
from pathlib import Path

import pytest
import yaml

from harness.manual import blocks_of
from harness.podman import source_that_builds
from harness.process import CHECKOUT, ENVIRONMENT, PYTHON, Process, run
from harness.stacks import conda_forge

ACTION = yaml.safe_load((CHECKOUT / "action.yml").read_text())
SCRIPT_STEPS = [step for step in ACTION["runs"]["steps"] if "run" in step]
DESCRIBE_CACHE, INSTALL = SCRIPT_STEPS
APPARMOR_SWITCH = "apparmor_restrict_unprivileged_userns"
AWKWARD_NAME = 'a "b" $(touch c); d\\e.tar.gz'


class Job:
    """A runner's folders and files. Its kernel settings are files too."""

    def __init__(self, host, folder, action=CHECKOUT):
        self.host, self.action = host, action
        self.workspace, self.temp, self.sysctls = folder / "w s", folder / "t m p", folder / "sys"
        for path in (self.workspace, self.temp, self.sysctls):
            path.mkdir(parents=True)
        self.path_file, self.output_file = folder / "path", folder / "output"

    def take(self, step, inputs=None, status=0):
        values = {name: about["default"] for name, about in ACTION["inputs"].items()}
        values.update(inputs or {})
        env = {name: values[re.fullmatch(r"\${{ inputs\.(\S+) }}", expression)[1]]
               for name, expression in step.get("env", {}).items()}
        env.update(GITHUB_ACTION_PATH=self.action, GITHUB_PATH=self.path_file,
                   GITHUB_OUTPUT=self.output_file, RUNNER_TEMP=self.temp)
        with_sysctls = ["unshare", "--mount", "sh", "-ec",
                        'mount --bind "$0" /proc/sys/kernel; exec "$@"', self.sysctls]
        return run([*self.host.as_admin, *with_sysctls, "bash", "-ec", step["run"]], env=env,
                   cwd=self.workspace, status=status)

    def cache(self):
        self.take(DESCRIBE_CACHE)
        return dict(line.split("=", 1) for line in self.output_file.read_text().splitlines())

    def check_urnic_is_on_path(self):
        [folder] = self.path_file.read_text().splitlines()
        done = run([*self.host.as_user(), "sh", "-c", "urnic run -- ibv_devices"],
                   env={"PATH": f"{folder}:{ENVIRONMENT['PATH']}"})
        assert re.findall(r"urnic\d", done.stdout) == ["urnic0", "urnic1"]


@pytest.fixture
def job(host, scratch):
    return Job(host, scratch)


def test_a_tarball_in_the_workspace(job, tarball):
    shutil.copy(tarball, job.workspace / AWKWARD_NAME)
    checksum = hashlib.sha256(tarball.read_bytes()).hexdigest()
    job.take(INSTALL, {"tarball": AWKWARD_NAME, "sha256": checksum.upper()})
    job.check_urnic_is_on_path()
    assert [path.name for path in job.workspace.iterdir()] == [AWKWARD_NAME]


def test_a_tarball_at_a_url(job, host, tarball):
    with Process([*host.as_admin, PYTHON, "-m", "http.server", "--bind", "127.0.0.1", 8000],
                 cwd=tarball.parent) as server:
        server.wait_until(lambda: host.is_listening(8000), "it listened")
        missing = job.take(INSTALL, {"tarball": "http://127.0.0.1:8000/missing"}, status=1)
        assert "404" in missing.stderr and "check the URL" in missing.stderr
        job.take(INSTALL, {"tarball": f"http://127.0.0.1:8000/{tarball.name}"})
    job.check_urnic_is_on_path()


def test_a_build_is_cached_until_the_source_changes(host, scratch, tarball):
    source = source_that_builds(tarball, scratch / "the action")
    first, second = Job(host, scratch / "1", source), Job(host, scratch / "2", source)
    saved = first.cache()
    first.take(INSTALL)
    first.check_urnic_is_on_path()

    wanted = second.cache()
    assert wanted["key"] == saved["key"]
    shutil.copy(saved["path"], wanted["path"])
    (source / "scripts/build-tarball").write_text("#!/bin/sh\nexit 7\n")
    second.take(INSTALL)
    second.check_urnic_is_on_path()

    assert second.cache()["key"] != saved["key"]
    Path(wanted["path"]).unlink()
    second.take(INSTALL, status=7)


@pytest.mark.parametrize("allow, before, after", [
    ("false", ["1\n"], ["1\n"]), ("true", ["1\n"], ["0\n"]), ("true", [], [])])
def test_apparmor_is_changed_only_on_request(job, tarball, allow, before, after):
    for text in before:
        (job.sysctls / APPARMOR_SWITCH).write_text(text)
    job.take(INSTALL, {"tarball": str(tarball), "allow-user-namespaces": allow})
    assert [path.read_text() for path in job.sysctls.iterdir()] == after


@pytest.mark.parametrize("inputs, complaint", [
    ({"tarball": "missing"}, "missing is not a file"),
    ({"tarball": "junk"}, "the tarball has no urnic that runs on this"),
    ({"tarball": "junk", "sha256": "0" * 64}, hashlib.sha256(b"junk").hexdigest()),
    ({"sha256": "0" * 64}, "'sha256' has no tarball to check"),
    ({"allow-user-namespaces": "yes"}, "is 'yes'; use true or false"),
])
def test_a_bad_input_is_explained_and_installs_nothing(job, inputs, complaint):
    (job.workspace / "junk").write_text("junk")
    assert complaint in job.take(INSTALL, inputs, status=1).stderr
    assert not job.path_file.exists()


def test_inputs_reach_the_shell_only_as_variables():
    assert not any("${{" in step["run"] for step in SCRIPT_STEPS)


def test_actionlint_accepts_the_action_and_the_manuals_workflow(scratch):
    workflows, action = scratch / ".github/workflows", scratch / "third_party/urnic"
    for folder in (workflows, action, scratch / ".git"):
        folder.mkdir(parents=True)
    shutil.copy(CHECKOUT / "action.yml", action)
    [example] = [block for block in blocks_of("how-to/containers.md", "yaml") if "runs-on" in block]
    (workflows / "example.yml").write_text(example)
    # actionlint does not look into an action's steps, so they also become a workflow's.
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    (workflows / "steps.yml").write_text(yaml.safe_dump({
        "on": {"workflow_call": {"inputs": inputs}},
        "jobs": {"steps": {"runs-on": "ubuntu-24.04", "steps": ACTION["runs"]["steps"]}}}))
    done = run([conda_forge("actionlint") / "bin/actionlint", "-verbose"], cwd=scratch)
    assert "Found 0 errors in 2 files" in done.stderr
