"""Plays a kubelet that starts: waits for a device plugin to register, and prints what it offers."""

import json
import queue
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

FOLDER = Path("/var/lib/kubelet/device-plugins")


def decode(message):
    """Maps each field's number to the list of its values, which are numbers or bytes."""
    stream, fields = iter(message), {}

    def varint():
        byte = next(stream)
        return byte if byte < 128 else byte - 128 + 128 * varint()

    for tag in stream:
        value = varint() if tag & 7 == 0 else bytes(next(stream) for _ in range(varint()))
        fields.setdefault(tag >> 3, []).append(value)
    return fields


def values(message):
    return [value.decode() if isinstance(value, bytes) else value
            for _, [value] in sorted(decode(message).items())]


def await_registration():
    for socket in FOLDER.iterdir():
        socket.unlink()
    requests = queue.Queue()
    register = grpc.unary_unary_rpc_method_handler(lambda request, _: requests.put(request) or b"")
    server = grpc.server(ThreadPoolExecutor(), [
        grpc.method_handlers_generic_handler("v1beta1.Registration", {"Register": register})])
    server.add_insecure_port(f"unix:{FOLDER}/kubelet.sock")
    server.start()
    request = requests.get()
    server.stop(grace=60).wait()
    return values(request)


def main():
    version, endpoint, resource = await_registration()
    assert version == "v1beta1"
    with grpc.insecure_channel(f"unix:{FOLDER / endpoint}") as plugin:
        assert plugin.unary_unary("/v1beta1.DevicePlugin/GetDevicePluginOptions")(b"") == b""
        listing = next(plugin.unary_stream("/v1beta1.DevicePlugin/ListAndWatch")(b""))
        # One container asks for device 0 fifty times, which takes a length of two bytes. A second
        # asks for device 1.
        request = b"\x0a\x96\x01" + b"\x0a\x010" * 50 + b"\x0a\x03\x0a\x011"
        first, second = decode(plugin.unary_unary("/v1beta1.DevicePlugin/Allocate")(request))[1]
    assert first == second
    print(json.dumps({"resource": resource, "health": dict(map(values, decode(listing)[1])),
                      "env": dict(map(values, decode(first)[1])),
                      "mounts": list(map(values, decode(first)[2]))}))


if __name__ == "__main__":
    main()
