"""What MPI's launchers use in place of ssh, so that an ordinary user can start ranks on test hosts.

    remote_shell.py FOLDER serve ADDRESS      on each host
    remote_shell.py FOLDER [-x] ADDRESS WORD...
"""

import socket
import subprocess
import sys
import threading


def run_command(connection: socket.socket) -> None:
    with connection:
        command, streams, _, _ = socket.recv_fds(connection, 65536, 3)
        with open(streams[0]) as stdin, open(streams[1]) as stdout, open(streams[2]) as stderr:
            status = subprocess.call(["sh", "-c", command], stdin=stdin, stdout=stdout,
                                     stderr=stderr)
        connection.send(b"%d" % status)


def main() -> int:
    folder, *words = sys.argv[1:]
    first, *rest = words[1:] if words[0] == "-x" else words
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as channel:
        if first != "serve":
            channel.connect(f"{folder}/{first}")
            socket.send_fds(channel, [" ".join(rest).encode()], [0, 1, 2])
            return int(channel.recv(16))
        channel.bind(f"{folder}/{rest[0]}")
        channel.listen()
        print("ready", flush=True)
        while True:
            threading.Thread(target=run_command, args=(channel.accept()[0],)).start()


if __name__ == "__main__":
    sys.exit(main())
