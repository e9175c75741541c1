"""A cluster as a job of an interactive shell."""

import os
import signal

import pytest

from harness.process import AS_ORDINARY_USER, wait_until
from harness.terminal import terminal


@pytest.fixture
def answer(urnic, scratch):
    """Waits until a shell's terminal shows a line that ends as given, and then types keys."""
    command = [*AS_ORDINARY_USER, "env", "-C", scratch, "PS1=outside> ", f"HOME={scratch}",
               f"PATH={urnic.cli.parent}:/usr/bin:/bin", "TERM=dumb",
               "sh", "-c", "exec bash --norc 2>&1"]
    with terminal(100, 200) as screen, screen.start(command) as session:
        def answer_line(ending, keys):
            wait_until(lambda: any(line.endswith(ending) for line in screen.lines()),
                       f"it showed {ending!r}")
            screen.type(keys.encode())

        yield answer_line
        # An interactive shell ignores SIGTERM.
        session.signal(signal.SIGHUP)


def test_a_shell_inside_can_give_the_terminal_back(answer):
    """As gdb does, dash names the group that had the terminal. It gives status 2 if that fails."""
    answer("outside>", "PS1='inside> ' urnic run --hosts 2 -- dash; echo ended $?\n")
    answer("inside>", "exit 3\n")
    answer("ended 3", "")


def test_the_job_stops_continues_and_is_interrupted(answer):
    answer("outside>", "urnic run --hosts 2 -- urnic on host1 -- sed 's/^/got /'\none\n")
    answer("got one", "\x1a")
    answer("Stopped                 urnic run --hosts 2 -- urnic on host1 -- sed 's/^/got /'",
           "bg; wait %1; echo stopped $?\n")
    answer(f"stopped {128 + signal.SIGTTIN}", "fg; echo ended $?\ntwo\n")
    answer("got two", "\x03")
    answer(f"ended {128 + signal.SIGINT}", "")


@pytest.mark.parametrize("rest", ["", "| cat"], ids=["alone", "in-a-pipeline"])
def test_ctrl_c_before_the_command_starts_ends_the_run(answer, scratch, rest):
    """The run waits for its capture's reader, once its hosts are up."""
    os.mkfifo(scratch / "pipe")
    (scratch / "pipe").chmod(0o666)
    answer("outside>", "(until test -e urnic-*/cluster/roster.json; do sleep 0.02; done;"
                       " echo hosts' are up') &\n"
                       f"TMPDIR=$PWD urnic run --hosts 2 --capture pipe -- touch ran {rest}\n")
    answer("hosts are up", "\x03")
    answer("^C", "")
    (scratch / "pipe").read_bytes()
    answer("outside>", "echo ended $((1 + 1))\n")
    answer("ended 2", "")
    assert not (scratch / "ran").exists()
