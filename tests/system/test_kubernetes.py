"""The manifests of packaging/kubernetes, with podman in the kubelet's place on two nodes."""

import contextlib
import json
from dataclasses import replace

import pytest
import yaml

from harness.nic import Endpoint, run_pair
from harness.podman import new_machine
from harness.process import CHECKOUT, Process, run, wait_until

MANIFESTS = CHECKOUT / "packaging/kubernetes"
_, DAEMON_SET = yaml.safe_load_all((MANIFESTS / "daemonset.yaml").read_text())
DAEMON_POD = DAEMON_SET["spec"]["template"]["spec"]
EXAMPLE_POD = yaml.safe_load((MANIFESTS / "pod.yaml").read_text())["spec"]
PLUGINS = "/var/lib/kubelet/device-plugins"
KUBELET = CHECKOUT / "tests/system/harness/kubelet_program.py"


class Node:
    def __init__(self, machine, host, address):
        self.machine, self.host, self.address = machine, host, address
        run([*machine.as_admin, "mkdir", "-p", PLUGINS])

    def ask_device_plugin(self):
        return json.loads(self.machine.run(
            "run", "--rm", f"--volume={PLUGINS}:{PLUGINS}", f"--volume={KUBELET}:/kubelet.py:ro",
            "urnic-node", "python3", "/kubelet.py").stdout)

    def podman_arguments(self, pod, container):
        """Those that run a container of a pod. It makes the volumes' folders, as a kubelet does."""
        security = {**pod["securityContext"], **container["securityContext"]}
        assert security["seccompProfile"]["type"] == "RuntimeDefault"
        assert security["readOnlyRootFilesystem"] and not security["allowPrivilegeEscalation"]
        capabilities = security["capabilities"]
        words = ["--read-only", "--read-only-tmpfs=false", "--security-opt=no-new-privileges",
                 f"--name={container['name']}",
                 f"--user={security.get('runAsUser', 0)}:{security.get('runAsGroup', 0)}",
                 f"--network={'host' if pod.get('hostNetwork') else 'none'}",
                 *(f"--cap-drop={name}" for name in capabilities["drop"]),
                 *(f"--cap-add={name}" for name in capabilities.get("add", []))]

        fields = {"status.hostIP": self.address}
        for variable in container.get("env", []):
            source = variable.get("valueFrom")
            value = fields[source["fieldRef"]["fieldPath"]] if source else variable["value"]
            words.append(f"--env={variable['name']}={value}")

        if limits := container.get("resources", {}).get("limits"):
            offer = self.ask_device_plugin()
            assert limits == {offer["resource"]: 1} and set(offer["health"].values()) == {"Healthy"}
            words += [f"--env={name}={value}" for name, value in offer["env"].items()]
            words += [f"--volume={on_node}:{inside}:{'ro' if read_only else 'rw'}"
                      for inside, on_node, read_only in offer["mounts"]]

        volumes = {volume["name"]: volume["hostPath"] for volume in pod.get("volumes", [])}
        for mount in container.get("volumeMounts", []):
            volume = volumes[mount["name"]]
            if volume["type"] == "DirectoryOrCreate":
                run([*self.machine.as_admin, "mkdir", "-p", volume["path"]])
            mode = "ro" if mount.get("readOnly") else "rw"
            words.append(f"--volume={volume['path']}:{mount['mountPath']}:{mode}")
        return [*words, container["image"], *container["command"]]

    def start(self, pod):
        for container in pod.get("initContainers", []):
            self.machine.run("run", "--rm", *self.podman_arguments(pod, container))
        for container in pod["containers"]:
            self.machine.run("run", "--detach", *self.podman_arguments(pod, container))
            if probe := container.get("readinessProbe"):
                wait_until(lambda: self.is_ready(container["name"], probe), "the pod was ready")

    def stop(self, container):
        self.machine.run("stop", "--time=100", container)
        assert self.machine.run("wait", container).stdout == "0\n"
        self.machine.run("rm", container)

    def is_ready(self, name, probe):
        state = self.machine.run("inspect", "--format={{.State.Status}}", name).stdout.strip()
        assert state == "running", repr(self.machine.run("logs", name))
        return self.machine.run("exec", name, *probe["exec"]["command"], status=None).status == 0

    def ask(self, *command):
        return json.loads(self.machine.run("exec", "urnicd", "urnic", "--json", *command).stdout)

    def received_bytes(self):
        return self.ask("stats")[0]["counters"]["rx_bytes"]

    def with_cdi_device(self, *options):
        """A new container for each command."""
        launcher = [self.machine.podman, "run", "--rm", "--device=urnic/rdma=all", "--user=1000",
                    "--cap-drop=all", *options, "urnic"]
        return Endpoint(launcher, "urnic0", self.address, self.host.is_listening)

    def in_example_pod(self):
        return replace(self.with_cdi_device(), launcher=[self.machine.podman, "exec", "programs"])


@pytest.fixture(scope="module")
def images(podman):
    podman.build("urnic-node", MANIFESTS)
    return podman


@pytest.fixture
def nodes(images, hosts, scratch):
    with contextlib.ExitStack() as machines:
        yield [Node(machines.enter_context(new_machine(host, scratch / str(number), images)),
                    host, f"192.0.2.{number}") for number, host in enumerate(hosts, 1)]


def rping(server_node, server, client):
    before = server_node.received_bytes()
    options = ["-a", server.address, "-S", 60000, "-C", 10, "-V"]
    with Process([*server.launcher, "rping", "-s", *options]) as serving:
        serving.wait_until(lambda: "listening" in str(server_node.ask("connection")), "it listened")
        client.run("rping", "-c", *options)
        assert serving.wait() == 0, repr(serving)
    assert server_node.received_bytes() - before >= 10 * 60000


def test_containers_with_the_cdi_device_talk_between_nodes(nodes):
    for node in nodes:
        node.start(DAEMON_POD)
    # These programs meet over TCP, and the nodes have no network for pods.
    run_pair(*(node.with_cdi_device("--network=host") for node in nodes),
             "ibv_rc_pingpong -c -g 1 -n 100")
    assert all(node.received_bytes() >= 100 * 4096 for node in nodes)
    rping(nodes[0], *(node.with_cdi_device() for node in nodes))


def test_the_example_pods_talk_between_nodes_and_outlive_the_daemons_pod(nodes):
    for node in nodes:
        node.start(DAEMON_POD)
        node.start(EXAMPLE_POD)
    pods = [node.in_example_pod() for node in nodes]
    assert pods[0].run("printenv", "RDMA_ADDRESS").stdout == "192.0.2.1\n"
    rping(nodes[0], *pods)
    assert [read_only for *_, read_only in nodes[0].ask_device_plugin()["mounts"]] == [True] * 3

    nodes[0].stop("urnicd")
    assert set(nodes[0].ask_device_plugin()["health"].values()) == {"Unhealthy"}
    nodes[0].stop("device-plugin")
    nodes[0].start(DAEMON_POD)
    rping(nodes[0], *pods)


def test_a_node_whose_address_no_interface_has_says_so(nodes):
    node = nodes[0]
    node.address = "192.0.2.99"
    arguments = node.podman_arguments(DAEMON_POD, DAEMON_POD["containers"][0])
    done = node.machine.run("run", "--rm", *arguments, status=2)
    assert "no interface has the address 192.0.2.99, so name one" in done.stderr
