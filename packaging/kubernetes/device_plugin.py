"""Usage: device_plugin.py SPEC

A Kubernetes device plugin. It offers the device of SPEC, which `urnic cdi` wrote, as a resource
that is named after the spec's kind.

It gives the kubelet the device's mounts and variables instead of its CDI name, because a runtime
that has CDI turned off would ignore the name and start the container without the device.
"""

import json
import signal
import socket
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc  # type: ignore

API = "v1beta1"
KUBELET_SOCKET = Path("/var/lib/kubelet/device-plugins/kubelet.sock")
PLUGIN_SOCKET = KUBELET_SOCKET.with_name("urnic.sock")
DAEMON_SOCKET = Path("/run/urnic/control.sock")
# The kubelet lets no two containers have one device, so the plugin lists this many copies.
COPIES = 256
POLL_SECONDS = 1
REGISTER_SECONDS = 60


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number: int, value: bytes | str | bool) -> bytes:
    """One field in the encoding of Protocol Buffers. A message is its fields, joined."""
    if isinstance(value, bool):
        return varint(number << 3) + varint(value)
    content = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(content)) + content


def count_fields(message: bytes) -> int:
    """For a message whose only field is a repeated message, with a number below 16."""
    count = position = 0
    while position < len(message):
        length = shift = 0
        while True:
            position += 1
            length |= (message[position] & 127) << shift
            shift += 7
            if message[position] < 128:
                break
        position += 1 + length
        count += 1
    return count


def container_response(edits: dict[str, Any]) -> bytes:
    """A ContainerAllocateResponse that makes a CDI device's edits."""
    response = b""
    for variable in edits["env"]:
        name, value = variable.split("=", 1)
        response += field(1, field(1, name) + field(2, value))
    for mount in edits["mounts"]:
        response += field(2, field(1, mount["containerPath"]) + field(2, mount["hostPath"]) +
                          field(3, "ro" in mount["options"]))
    return response


def is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as connection:
        return connection.connect_ex(str(path)) == 0


def list_and_watch(_request: bytes, call: Any) -> Iterator[bytes]:
    """Keeps the scheduler from sending pods here while urnicd is down."""
    reported = None
    while call.is_active():
        health = "Healthy" if is_listening(DAEMON_SOCKET) else "Unhealthy"
        if health != reported:
            reported = health
            yield b"".join(field(1, field(1, str(copy)) + field(2, health))
                           for copy in range(COPIES))
        time.sleep(POLL_SECONDS)


def start_server(edits: dict[str, Any]) -> Any:
    def allocate(request: bytes, _call: Any) -> bytes:
        return field(1, container_response(edits)) * count_fields(request)

    methods = grpc.method_handlers_generic_handler(f"{API}.DevicePlugin", {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(allocate),
    })
    server = grpc.server(ThreadPoolExecutor(), [methods])
    server.add_insecure_port(f"unix:{PLUGIN_SOCKET}")
    server.start()
    return server


def register(resource: str) -> None:
    request = field(1, API) + field(2, PLUGIN_SOCKET.name) + field(3, resource)
    # gRPC would send the socket's path as the host's name, which the kubelet refuses.
    options = [("grpc.default_authority", "localhost")]
    with grpc.insecure_channel(f"unix:{KUBELET_SOCKET}", options) as channel:
        channel.unary_unary(f"/{API}.Registration/Register")(request, timeout=REGISTER_SECONDS)
    print(f"offering {resource} to the kubelet", flush=True)


def main(spec_file: Path) -> None:
    spec = json.loads(spec_file.read_text())
    [device] = spec["devices"]
    # A container's first process ignores a signal for which it has no handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    # A kubelet that starts deletes the plugins' sockets, to have them register again.
    while True:
        print(f"waiting for the kubelet at {KUBELET_SOCKET}", flush=True)
        while not is_listening(KUBELET_SOCKET):
            time.sleep(POLL_SECONDS)
        server = start_server(device["containerEdits"])
        try:
            register(spec["kind"])
            while PLUGIN_SOCKET.exists():
                time.sleep(POLL_SECONDS)
        finally:
            server.stop(grace=None).wait()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
