"""With the checker, Valgrind and ASan stop at an access to the NIC's buffers, and at no other."""

import re

import pytest

from harness.checker import MODES, SOURCES, mark_at

STOPPED = 9
TWINS = [
    "send_buffer_changed middle", "send_buffer_changed ud extended", "unsignalled_buffer_changed",
    "buffer_reused_at_once", "receive_buffer_written srq last", "receive_buffer_written pages",
    "response_buffer_written read", "response_buffer_written atomic", "sends_share_a_buffer",
    "read_into_buffer_of_earlier_write", "write_with_immediate_into_its_receive",
    "fetched_data_sent_on read", "fetched_data_sent_on read inline", "send_loses_its_buffer free",
    "receive_loses_its_buffer free", "remote_key_used_after_free write",
    "error_state_then_free", "reset_and_reuse", "threads_post_and_poll_apart",
    "threads_post_and_poll_apart srq extended",
]


def under(checker, tool, *scenarios):
    if tool == "valgrind":
        return ["valgrind", "--quiet", f"--error-exitcode={STOPPED}", "--exit-on-first-error=yes",
                "--leak-check=full", "--fullpath-after=", checker.program(), *scenarios]
    # Older sanitizers crash at random on kernels with more address randomization.
    return ["setarch", "--addr-no-randomize", checker.program(f"-fsanitize={tool}"), *scenarios]


def assert_stopped_at(outcome, mark):
    assert outcome.process.status == STOPPED, repr(outcome)
    innermost = re.search(rf"({re.escape(str(SOURCES))}\S+\.c):(\d+)", outcome.process.stderr)
    assert innermost and mark_at(*innermost.groups()) == mark, repr(outcome)


@pytest.mark.parametrize("tool", ["valgrind", "address", "thread"])
def test_correct_programs_are_clean(checker, tool):
    for outcome in checker.run_all([(mode, under(checker, tool, *TWINS)) for mode in MODES]):
        outcome.assert_clean()
        assert outcome.process.stderr == ""


@pytest.mark.parametrize("tool", ["valgrind", "address"])
def test_a_tool_stops_at_the_access(checker, tool):
    cases = [("--check", "buffer_read_early channel", "load"),
             ("--check=timing", "buffer_read_early channel read pages", "load"),
             ("--check", "receive_buffer_written last wrong", "store"),
             ("--check --mark-send-buffers", "send_buffer_changed middle wrong", "store")]
    outcomes = checker.run_all([(options, under(checker, tool, scenario))
                                for options, scenario, _ in cases],
                               env={"ASAN_OPTIONS": f"exitcode={STOPPED}"})
    for outcome, (_, _, mark) in zip(outcomes, cases):
        assert_stopped_at(outcome, mark)


def test_valgrind_stops_at_a_field_that_a_failed_completion_lacks(checker):
    [outcome] = checker.run_all(
        [("--check", under(checker, "valgrind", "fields_of_failed_completion"))])
    assert_stopped_at(outcome, "load")


@pytest.mark.parametrize("tool", ["address", "thread"])
@pytest.mark.parametrize("scenario, kind, marks", [
    ("send_loses_its_buffer free", "freed-in-use", "loss post registration"),
    ("receive_loses_its_buffer free", "freed-in-use", "loss post registration"),
    ("remote_key_used_after_free write", "key-used-after-free", "post loss registration"),
])
def test_freeing_is_reported_under_a_sanitizer(checker, tool, scenario, kind, marks):
    [outcome] = checker.run_all([("--check", under(checker, tool, f"{scenario} wrong"))])
    outcome.assert_reported(kind, marks)


def test_a_freed_send_buffer_is_reported_under_valgrind(checker):
    [outcome] = checker.run_all(
        [("--check", under(checker, "valgrind", "send_loses_its_buffer free wrong"))])
    assert outcome.kinds == ["freed-in-use"], repr(outcome)


def test_the_summary_names_the_programs_line_and_not_the_sanitizers(checker):
    [outcome] = checker.run_all(
        [("--check", under(checker, "address", "send_loses_its_buffer free wrong"))])
    assert re.search(r"1 x freed-in-use in free_bytes \S*buffer\.c:", outcome.process.stderr)
