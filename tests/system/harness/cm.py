"""Stock librdmacm programs between two devices."""

import contextlib
import json
import os
import re

from harness.process import PYTHON, Process, assert_quiet

LIST_IDS = """
import os, socket
control = socket.socket(socket.AF_UNIX)
control.connect(os.environ["URNIC_SOCKET"])
control.sendall(b'{"version": 1, "command": "connection.list"}\\n')
print(control.makefile().readline())
"""
# What the client prints once all of its data has gone through.
FINISHED = {
    "rping": r"ping data: rdma-ping-9: ",
    "ucmatose": r"data transfers complete(?s:.*)return status 0",
    "udaddy": r"data transfers complete(?s:.*)return status 0",
    "rdma_client": r"rdma_client: end 0",
    "rstream": r"custom\s+\S+\s+\d+\s+\d+",
    "ib_write_bw": r"#bytes.*\n\s*\d+\s+\d+\s+\d",
}


def start(endpoint, command):
    """Starts a program whose lines can be read as it prints them."""
    return Process([*endpoint.launcher, "stdbuf", "-oL", *command.split()])


def listens(endpoint, server):
    if endpoint.device == "rxe0":
        return "state LISTEN" in endpoint.run("rdma", "resource", "show", "cm_id").stdout
    reply = (endpoint.operator or endpoint).run(PYTHON, "-Sc", LIST_IDS).stdout
    for item in json.loads(reply)["result"]["items"]:
        with contextlib.suppress(ProcessLookupError):
            if item["state"] == "listening" and os.getsid(item["pid"]) == server.pid:
                return True
    return False


@contextlib.contextmanager
def listening(endpoint, command):
    """Starts a server and waits until it listens.

    Trying a client would not do. One that makes several requests may have only the first refused,
    and the server then fails on the others, which the client has withdrawn.
    """
    with start(endpoint, command) as server:
        server.wait_until(lambda: listens(endpoint, server), "it listened")
        yield server


def connect_pair(server, server_command, client, client_command):
    """Runs both to a clean end, and returns the client's report."""
    with listening(server, server_command) as serving:
        report = client.run(*client_command.split(), status=None, timeout=60)
        assert report.status == 0 and serving.wait(60) == 0, f"{report}\n{serving}"
    assert_quiet(serving, report)
    assert re.search(FINISHED[client_command.split()[0]], report.stdout), repr(report)
    return report.stdout


def rping(server, client, addresses=None, size=64):
    """Ten rounds of SEND, READ and WRITE with checked data. `addresses` is (server, client)."""
    target, source = addresses or (server.address, client.address)
    common = f"-a {target} -S {size} -C 10 -V"
    connect_pair(server, f"rping -s {common}", client, f"rping -c -v -I {source} {common}")


def udaddy(server, client):
    connect_pair(server, f"udaddy -b {server.address}",
                 client, f"udaddy -s {server.address} -b {client.address}")


def mckey(receiver, sender, group, sender_options=""):
    """The receiver ends only once it has all ten datagrams."""
    with start(receiver, f"mckey -m {group} -b {receiver.address}") as receiving:
        receiving.wait_until(lambda: "joined dgid" in receiving.stdout, "it joined")
        sender.run("mckey", "-m", group, "-b", sender.address, "-s", *sender_options.split())
        assert receiving.wait(30) == 0, repr(receiving)
    assert "data transfers complete" in receiving.stdout
