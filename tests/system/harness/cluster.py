"""Shell scripts in the clusters of `urnic run --hosts` and `urnic run --fabric`."""

import json

from harness.process import AS_ORDINARY_USER, Process, run

# What every script can use, besides `urnic` and `ssh`. A command that fails ends the script.
PRELUDE = r"""
set -eu
# eventually COMMAND...: runs it until it succeeds, for about a minute.
eventually() {
    for _ in $(seq 1200); do "$@" && return; sleep 0.05; done
    echo "gave up on: $*" >&2
    return 1
}
# await_port HOST PORT: waits until a program on that host listens on the TCP port.
await_port() {
    eventually urnic on "$1" -- \
        grep -qs ":$(printf %04X "$2") 0*:0000 0A" /proc/net/tcp /proc/net/tcp6
}
"""


class Cluster:
    """Each script runs under bash on the first host of a new cluster, in `folder`."""

    def __init__(self, urnic, folder, launcher=AS_ORDINARY_USER):
        self.urnic = urnic
        self.folder = folder
        self.launcher = launcher

    def command(self, script, *options):
        """`options` are those of `urnic run`, such as "--hosts", 4."""
        return [*self.launcher, self.urnic.cli, "run", *options, "--", "bash", "-c",
                PRELUDE + script]

    def _settings(self, env):
        return {"cwd": self.folder, "env": {"HOME": self.folder, **(env or {})}}

    def start(self, script, *options, env=None):
        return Process(self.command(script, *options), **self._settings(env))

    def run(self, script, *options, env=None, **expectations):
        """Takes `status` and `timeout` as harness.process.run does."""
        return run(self.command(script, *options), **self._settings(env), **expectations)

    def run_counted(self, script, *options, **others):
        """Also gives each device's counters at the end, by the device's name."""
        stats = self.folder / "stats.json"
        process = self.run(script, "--stats", stats, *options, **others)
        return process, {row["name"]: row["counters"] for row in json.loads(stats.read_text())}

    def write_fabric(self, text, name="fabric.toml"):
        """Returns the path to give to --fabric."""
        path = self.folder / name
        path.write_text(text)
        return path
