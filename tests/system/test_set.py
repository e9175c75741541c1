"""--set, in `urnic run` and urnicd. tests/config/config_set_test.cpp covers its syntax."""

import json
import os
import re
import signal
import tomllib

import pytest

from harness.process import AS_ORDINARY_USER, run


@pytest.fixture
def urnic_run(urnic):
    def with_settings(*words, script="true", **options):
        """A word that starts with -- is an option, and any other is an argument of --set."""
        arguments = [word if word.startswith("--") else f"--set={word}" for word in words]
        return run([*AS_ORDINARY_USER, urnic.cli, "run", *arguments, "--",
                    "bash", "-ec", script, urnic.cli], **options)
    return with_settings


def test_programs_see_the_mtu_of_every_device_or_of_one(urnic_run):
    script = "ibv_devinfo | awk '/active_mtu/ { print $2 }'"
    done = urnic_run("--nodes=3", "device.mtu=1500", "device.urnic1.mtu=9000", script=script)
    assert (done.stdout.split(), done.stderr) == (["1024", "4096", "1024"], "")


def test_the_daemons_own_keys_reach_it(urnic_run):
    assert "is ready" in urnic_run("log_level=debug", "--lcores=2", "dataplane.lcores=2").stderr


def test_the_interfaces_and_variables_of_netns_follow_the_devices(urnic_run):
    done = urnic_run(
        "--netns", "device.urnic0.name=rocep59s0f0", "device.rocep59s0f0.mtu=1000",
        "device.urnic1.addresses=2001:db8::2/48,10.1.0.2/16", "device.urnic1.netdev=eth0.5",
        "device.urnic1.mac=02:00:00:00:00:42",
        script="echo $URNIC0_ADDR $URNIC1_ADDR; ls /sys/class/infiniband/urnic1/device/net;"
               "ip -json address")
    variables, netdev, listing = done.stdout.splitlines()
    assert (variables, netdev) == ("198.18.0.1 10.1.0.2", "eth0.5")
    links = {link["ifname"]: (link["address"], link["mtu"],
                              {f"{one['local']}/{one['prefixlen']}" for one in link["addr_info"]})
             for link in json.loads(listing)}
    assert links["rocep59s0f0"] == ("02:75:c6:12:00:01", 1000, {"198.18.0.1/24"})
    assert links["eth0.5"] == ("02:00:00:00:00:42", 4200,
                               {"10.1.0.2/16", "2001:db8::2/48", "fe80::ff:fe00:42/64"})


@pytest.mark.parametrize("settings, administrator", [
    (["device.urnic0.addresses=198.18.0.77/24"], "urnic0"),
    (["device.urnic0.addresses=10.0.0.1/8"], "urnic1"),
    (["device.urnic1.vlan=5", "device.urnic2.vlan=5"], "urnic1"),
    (["device.administrator=198.18.0.3"], "urnic2"),
])
def test_devices_that_reach_each_other_share_an_administrator(urnic_run, settings, administrator):
    done = urnic_run("--netns", "--nodes=3", *settings, script=f"""
        for device in urnic1 urnic2; do "$0" mcast join $device 239.1.2.3 >&2; done
        "$0" mcast list --json {administrator}""")
    members = {record["port"] for record in json.loads(done.stdout)["administrator"]}
    assert members == {"198.18.0.2", "198.18.0.3"}


def test_rules_from_a_pipe_a_list_and_loss_all_reach_a_renamed_device(urnic, scratch):
    done = run(["bash", "-ec", """
        "$0" run --loss 1% --set device.urnic1.name=right \\
            --set device.flow_file=<(echo 'udp.dport=1 actions=drop') \\
            --set 'device.right.flows=udp.dport=2 actions=tag:7,count' \\
            -- "$0" flow list --json right""", urnic.cli])
    rules = " ".join(rule["rule"] for rule in json.loads(done.stdout))
    for part in ("udp.dport=1 actions=drop", "udp.dport=2 actions=tag:7", "chance=1%"):
        assert part in rules


@pytest.mark.parametrize("words, message", [
    ("device.mut=1500", "--set device.mut=1500: unknown key; the nearest is device.mtu"),
    ("device.mtu=15000", "found 15000; the nearest is 9216"),
    ("dataplane.dma=maped", 'the nearest is "mapped"'),
    ("device.urnic2.mtu=1500", 'no device is called "urnic2"'),
    ("dataplane.cpu=1023", f"CPU 1023; the nearest is {max(os.sched_getaffinity(0))}"),
    ("device.flows=udp.dprot=1", "--set device.flows=udp.dprot=1: "),
    ("device.urnic1.addresses=[]", "urnic1 has no address"),
    ("socket=/tmp/a", "one private socket"),
    ("device.urnic0.socket=/tmp/a", "one private socket"),
    ("access.mode=0666", "serves only the run's command"),
    ("access={group=0}", "serves only the run's command"),
    ("device.urnic0={interface=no-such}", "private switch"),
    ("device.urnic0.dpdk=net_null0", "private switch"),
    ("device.urnic0.tap=tap0", "private switch"),
    ("device+={}", "use --nodes"),
    ("--dma=copy dataplane.dma=mapped", "conflicts with --dma copy"),
    ("dataplane={lcores=3} --lcores=2", "conflicts with --lcores 2"),
    ("--verbose log_level=off", "conflicts with --verbose"),
    ("--flows=/dev/null device.flow_file=/dev/null", "conflicts with --flows"),
    ("--netns device.netdev=eth0", "--set device.urnic1.netdev=NAME"),
    ("--netns device.urnic0.netdev=a#b", "--set device.urnic0.netdev=NAME"),
    ("--netns device.urnic0.name=sixteen-letters-", "--set device.sixteen-letters-.netdev=NAME"),
])
def test_a_mistake_gets_one_message_before_anything_starts(urnic_run, scratch, words, message):
    done = urnic_run(*words.split(), script="echo ran", status=125, env={"TMPDIR": scratch})
    [line] = done.stderr.splitlines()
    assert line.startswith("urnic: --") and message in line
    assert done.stdout == "" and not list(scratch.iterdir())


def test_check_prints_a_file_that_holds_what_was_set(urnic, scratch):
    (scratch / "a.toml").write_text("[[device]]\nmtu = 9000\n")
    check = [urnic.daemon, "--check", "--config"]
    listing = run([*check, scratch / "a.toml", "--set", "device.mtu=1500",
                   "--set", "access.mode=640", "--socket", "/run/it's"]).stdout
    settings = tomllib.loads(listing)
    assert (settings["device"][0]["mtu"], settings["access"]["mode"]) == (1500, "0640")
    assert settings["socket"] == "/run/it's"
    (scratch / "b.toml").write_text(listing)
    assert run([*check, scratch / "b.toml"]).stdout == listing


def test_what_was_set_survives_a_reload(urnic, scratch):
    config, socket = scratch / "a.toml", scratch / "control.sock"
    config.write_text("[[device]]\nflows = ['udp.dport=1 actions=drop']\n")
    with urnic.serving(AS_ORDINARY_USER, socket, "--config", config, "--set", "device.name=lab",
                       "--set", "device.flows+=udp.dport=2 actions=drop") as daemon:
        config.write_text("[[device]]\nflows = ['udp.dport=3 actions=drop']\n")
        daemon.signal(signal.SIGHUP)
        daemon.wait_until(lambda: "reloaded" in daemon.stderr, "the reload")
        rules = run([urnic.cli, "--socket", socket, "flow", "list", "lab"]).stdout
    assert sorted(re.findall(r"udp.dport=(\d+)", rules)) == ["2", "3"]
