"""The Dockerfile's image under podman, and `urnic run` in a container without privileges."""

import json

import pytest
import yaml

from harness.manual import blocks_of
from harness.process import CHECKOUT

RUN_PAIR = ["--volume", f"{CHECKOUT}/scripts/lib/run-pair:/run-pair:ro"]
PINGPONG = "/run-pair ibv_rc_pingpong -c -g 1 -n 100"


@pytest.mark.parametrize("options", [
    "",
    "--user 1000:1000",
    "--user 1000:1000 --cap-drop all --read-only --security-opt no-new-privileges",
])
def test_urnic_run_needs_no_privilege(podman, options):
    script = f"""
        grep -q '^Seccomp:.2' /proc/self/status
        urnic run -- sh -ec '{PINGPONG} >/dev/null; urnic stats --json'
    """
    done = podman.run("run", "--rm", *options.split(), *RUN_PAIR, "urnic", "sh", "-lec", script)
    assert done.stderr == ""
    received = [device["counters"]["rx_bytes"] for device in json.loads(done.stdout)]
    assert len(received) == 2 and min(received) >= 100 * 4096


@pytest.mark.parametrize("options, warnings", [
    ("", 2), ("--device /dev/fuse --security-opt unmask=all", 0)])
def test_netns_works_and_says_what_the_container_denies_it(podman, options, warnings):
    done = podman.run("run", "--rm", *options.split(), *RUN_PAIR, "urnic",
                      *f"urnic run --netns --require-traffic -- {PINGPONG}".split())
    assert done.stderr.count("urnic: --netns: ") == len(done.stderr.splitlines()) == warnings


def test_another_image_can_copy_urnic(podman, scratch):
    [dockerfile] = blocks_of("how-to/containers.md", "dockerfile")
    (scratch / "Dockerfile").write_text(dockerfile)
    podman.build("copied", scratch)
    devices = podman.run("run", "--rm", "copied", *"urnic run -- urnic device --json".split())
    assert [device["name"] for device in json.loads(devices.stdout)] == ["urnic0", "urnic1"]


@pytest.mark.parametrize("tests, status", [(PINGPONG, 0), ("true", 66)])
def test_the_gitlab_job_passes_only_if_its_tests_use_rdma(podman, scratch, tests, status):
    [job] = [yaml.safe_load(block)["rdma"] for block in blocks_of("how-to/containers.md", "yaml")
             if "CI_REGISTRY_IMAGE" in block]
    (scratch / "run-tests").write_text(f"#!/bin/sh\n{tests}\n")
    (scratch / "run-tests").chmod(0o755)
    podman.run("run", "--rm", *RUN_PAIR, f"--volume={scratch}:/builds", "--workdir=/builds",
               "urnic", "sh", "-ec", "\n".join(job["script"]), status=status)
    assert all((scratch / path).is_file() for path in job["artifacts"]["paths"])
