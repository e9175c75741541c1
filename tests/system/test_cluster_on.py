"""`urnic on`, and the stand-in for ssh."""

import os
import signal

import pytest

from harness.process import AS_ORDINARY_USER, run
from harness.terminal import terminal


def test_a_command_keeps_its_streams_directory_environment_and_status(cluster):
    process = cluster.run("""
        mkdir 'a folder'; cd 'a folder'; umask 027
        echo input | WORD='a word' urnic on host1 -- urnic on host2 -- sh -c '
            echo "$(hostname) $(cat) $WORD $(pwd -P) $(umask) $1"; echo error >&2; echo third >&3
            exit 7' sh '$not; a script' 3>&1""", "--hosts", 3, status=7)
    assert process.stdout == f"host2 input a word {cluster.folder}/a folder 0027 $not; a script\n" \
                             "third\n"
    assert process.stderr == "error\n"


def test_signals_reach_a_command_on_another_host(cluster):
    process = cluster.run("""
        urnic on host1 -- sh -c 'trap "exit 9" USR1; touch ready; while :; do sleep 0.02; done' &
        eventually test -e ready; kill -USR1 $!; wait $! || echo $?
        urnic on host1 -- ibv_rc_pingpong -g 1 >/dev/null & await_port host1 18515
        kill -KILL $!; wait $! || echo $?
        urnic on host1 -- ss -Hltn""", "--hosts", 2)
    assert process.stdout.split() == ["9", "137"]


def test_a_signal_for_the_run_reaches_its_command(cluster):
    script = """exec urnic on host1 -- sh -c '
        trap "hostname; exit 5" TERM; echo ready; while :; do sleep 0.02; done'"""
    with cluster.start(script, "--hosts", 2) as session:
        session.first_line()
        os.kill(session.pid, signal.SIGTERM)
        assert session.wait() == 5 and session.stdout == "ready\nhost1\n"


def test_an_interactive_shell_has_the_terminal_and_gives_it_back(urnic):
    outer = '"$@" 2>&1; echo "ended $?"; read -r line; echo "then $line"'
    command = ["sh", "-c", outer, "sh", *AS_ORDINARY_USER, "env", r"PS1=\h> ", urnic.cli, "run",
               "--hosts", 2, "--", "urnic", "on", "host1", "--", "bash", "--norc"]
    with terminal(24, 100) as screen, screen.start(command) as session:
        def answer(line, keys):
            session.wait_until(lambda: line in screen.lines(), f"it showed {line!r}")
            screen.type(keys)

        # A shell ignores a Ctrl-C that comes just as its child ends, so the shell itself prints.
        answer("host1>", b"ssh host0 'echo $(stty size); exec sleep 600'\n")
        answer("24 100", b"\x03")
        answer("host1>", b"exit\n")
        answer(f"ended {128 + signal.SIGINT}", b"more\n")
        answer("then more", b"")


@pytest.mark.parametrize("command, status, message", [
    ("urnic on host2 -- echo ran", 125, "there is no host 'host2'; the cluster has host0, host1"),
    ("urnic on host1 echo ran", 125, "write: urnic on HOST -- COMMAND"),
    ("urnic on -- echo ran", 125, "HOST is required"),
    ("urnic on host1 -- no-such-program", 127, "cannot run 'no-such-program'"),
    ("unshare --pid --fork urnic on host1 -- echo ran", 125, "is not in the cluster"),
    ("ssh host2 echo ran", 255, "there is no host 'host2'"),
    ("ssh -L 80:host0:80 host1 echo ran", 255, "-L is not supported"),
    ("ssh -p", 255, "-p needs a value"),
    ("rsh", 255, "expected [OPTIONS] [USER@]HOST"),
])
def test_a_mistake_is_explained(cluster, command, status, message):
    process = cluster.run(command, "--hosts", 2, status=status)
    assert message in process.stderr and process.stdout == ""


@pytest.mark.parametrize("env, message", [({}, "within `urnic run --hosts N`"),
                                          ({"URNIC_CLUSTER": "/nonexistent"}, "while the run")])
def test_outside_a_cluster_there_is_no_host(urnic, env, message):
    process = run([*AS_ORDINARY_USER, urnic.cli, "on", "host0", "--", "true"], 125, env=env)
    assert message in process.stderr


def test_the_stand_in_behaves_as_ssh_does(cluster):
    process = cluster.run("""
        cd /
        ssh -xq -o BatchMode=yes -oPort=22 -p 22 -l me me@host1 -T -- echo '$(hostname)' 'a  b;' pwd
        rsh 198.18.0.3 -n 'cat; hostname' <<<unread
        ssh host2 <<<'ssh localhost hostname; ssh host0 hostname -s'
        ssh -n host1 cat <&-
        ssh host1 exit 3 || echo $?""", "--hosts", 3)
    assert process.stdout.splitlines() == [
        "host1 a b", str(cluster.folder), "host2", "host2", "host0", "3"]
