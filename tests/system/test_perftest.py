"""The system's perftest and Debian 13's, which choose their features by the device's part id."""

import dataclasses
import re

import pytest

from harness.applications import compile_program, counters, meet
from harness.hosts import new_host
from harness.nic import PORTS, run_pair
from harness.process import CHECKOUT, ENVIRONMENT, run
from harness.stacks import debian_13_perftest

README_EXAMPLE = re.search(r"^urnic run -- sh -c 'ib_write_bw .*$",
                           (CHECKOUT / "README.md").read_text(), re.M)[0]


@pytest.fixture(scope="module", params=["system", "debian-13"])
def path(request):
    newer = f"{debian_13_perftest()}:" if request.param == "debian-13" else ""
    return newer + ENVIRONMENT["PATH"]


@pytest.fixture(scope="module")
def ends(urnic, path):
    with new_host() as host, urnic.private_devices(host) as endpoints:
        yield [dataclasses.replace(end, launcher=[*end.launcher, f"PATH={path}"])
               for end in endpoints]


@pytest.fixture(scope="module")
def count_inline(workspace):
    return compile_program("count_inline", workspace, "-shared", "-fPIC")


def test_the_readmes_example(urnic, host, path):
    # The example waits a second for its server, which is too little on a busy machine.
    script = README_EXAMPLE.replace("sleep 1", "until ss -ltn | grep -q :18515; do sleep 0.1; done")
    script = script.removesuffix("'") + " && wait $! && urnic --json stats urnic0'"
    report = run([*host.as_user(), "sh", "-c", script], env={"PATH": f"{urnic.prefix}/bin:{path}"})
    size, messages = map(int, re.search(r"#bytes.*\n\s*(\d+)\s+(\d+)", report.stdout).groups())
    packets = int(re.search(r'"rx_roce_packets": ?(\d+)', report.stdout)[1])
    assert size == 65536 and packets >= messages * size // 4096
    assert re.search(r"Mtu +: 4096", report.stdout)


@pytest.mark.parametrize("program", [f"ib_{verb}_{kind}" for kind in ("bw", "lat")
                                     for verb in ("send", "write", "read", "atomic")])
def test_default_options(urnic, ends, program):
    before = counters(urnic, ends[0])["rx_roce_packets"]
    run_pair(*ends, program)
    assert counters(urnic, ends[0])["rx_roce_packets"] - before >= 1000


@pytest.mark.parametrize("command, limit", [
    ("ib_write_lat", 220), ("ib_send_lat", 236), ("ib_send_lat -c UD", 188),
    ("ib_write_bw -s 64 -I 64", 64),
])
def test_data_goes_inline_as_on_a_connectx(urnic, ends, count_inline, command, limit):
    server, client = ends
    port = next(PORTS)
    words = [f"LD_PRELOAD={count_inline}:{urnic.shim}", *command.split(), "-p", port, "-d"]
    report = meet(server, [*words, server.device],
                  client, [*words, client.device, server.address], port).stdout
    assert int(re.search(r"Max inline data : (\d+)", report)[1]) >= limit
    inlined, posted = map(int, re.search(r"(\d+) of (\d+) requests were inline", report).groups())
    assert inlined == posted >= 1000


def test_a_connectx_5s_part_id(urnic, host, configured, path):
    end = configured(host, "127.0.0.1", '[[device]]\naddresses = ["127.0.9.1/24"]\npart_id = 4119')
    version = run(["env", f"PATH={path}", "ib_write_lat", "--version"], status=None).stdout
    # Release 25.01 calls itself 6.24.
    is_release_25 = tuple(map(int, re.findall(r"\d+", version))) >= (6, 24)
    port = next(PORTS)
    command = ["env", f"PATH={path}", "ib_write_lat", "-p", port,
               *(["--use_old_post_send"] if is_release_25 else [])]
    report = meet(end, command, end, [*command, end.address], port)
    assert re.search(rf"ibv_wr\* API +: {'OFF' if is_release_25 else 'ON'}", report.stdout)
    assert urnic.counters(end)["rx_roce_packets"] >= 2000
