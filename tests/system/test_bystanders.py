"""The shim's hooks do no harm to what programs do around them."""

import pytest

from harness.applications import compile_program
from harness.process import run


@pytest.fixture(scope="module")
def bystander(workspace):
    return compile_program("bystander", workspace, "-lrdmacm", "-pthread")


@pytest.mark.parametrize("check", ["first_calls", "cancelled_listing", "own_fork_handlers",
                                   "listing_without_descriptors", "descriptor_in_handler"])
def test_a_hook_does_not_show(devices, bystander, check):
    devices[0].run(bystander, check)


def test_devices_keep_their_types_in_a_mount_namespace(urnic, host):
    find = "find /dev -maxdepth 1 ! -name ptmx ( -type c -o -type b ) -print".split()
    outside = run([*host.as_user(), *find]).stdout.split()
    inside = run([*host.as_user(), urnic.cli, "run", "--netns", "--", *find]).stdout.split()
    assert "/dev/null" in inside and sorted(inside) == sorted(outside)
