"""Each kind of the checker's reports has wrong programs, and correct twins that draw no report.

A case is a scenario of programs/check and the words of its variant. The headers there explain the
words. The tests themselves take "copy" for --dma copy, and "jemalloc" for that allocator.
"""

import pytest

from harness.checker import MODES, marks_of

SENDERS = ["rc", "uc", "ud", "xrc", "raw"]
RECEIVERS = [*SENDERS, "rc srq", "ud srq", "raw wq"]
MEMORY = ["pages", "pages copy", "iova", "zero-based", "on-demand", "pages on-demand"]
WAYS_TO_FREE = ["", "realloc", "delete", "jemalloc", "realloc jemalloc", "delete jemalloc", "pages",
                "pages copy", "pages mremap", "pages madvise"]
WITH_JEMALLOC = ["sh", "-c", 'LD_PRELOAD="$LD_PRELOAD libjemalloc.so.2" exec "$@"', "sh"]


def each(words, variants):
    return [f"{words} {variant}".strip() for variant in variants]


def on_both_interfaces(variants):
    return [*variants, *each("extended", variants)]


def scattered(variants):
    """Gives the variants the first, the middle and the last scatter entry in turn."""
    return [f"{variant} {('first', 'middle', 'last')[number % 3]}"
            for number, variant in enumerate(variants)]


# The kind, the marked lines of its stacks, the scenario and its variants.
WRONG = [
    ("send-buffer-changed", "post poll registration", "send_buffer_changed",
     [*scattered(on_both_interfaces(SENDERS)), *MEMORY, "write", "write xrc extended last",
      "write pages middle"]),
    ("send-buffer-changed", "post poll registration", "unsignalled_buffer_changed",
     ["rc", "ud extended last"]),
    ("send-buffer-changed", "post poll registration", "buffer_reused_at_once",
     on_both_interfaces(["rc", "ud"])),
    ("send-buffer-changed", "post end registration", "unpolled_buffer_changed",
     ["rc", "ud extended error", "reset"]),
    ("send-buffer-changed", "post registration", "unpolled_buffer_changed", ["exit"]),
    ("receive-buffer-written", "post end registration", "unpolled_buffer_changed",
     each("receive", ["rc", "srq", "ud error"])),
    ("receive-buffer-written", "post registration", "unpolled_buffer_changed", ["receive exit"]),
    ("send-buffer-changed", "post poll registration", "send_buffer_written_by_peer", ["rc"]),
    ("send-buffer-changed", "post poll registration", "send_in_batch_changed", ["rc", "extended"]),
    ("receive-buffer-written", "post poll registration", "receive_in_batch_written",
     ["rc", "srq extended"]),
    ("receive-buffer-written", "post poll registration", "receive_buffer_written_late", ["srq"]),
    ("receive-buffer-written", "post poll registration", "receive_buffer_written",
     [*scattered(RECEIVERS), *scattered(each("arrived extended", RECEIVERS)), *MEMORY,
      *each("arrived", MEMORY), "beyond", "beyond arrived last", "beyond pages", "beyond ud"]),
    ("read-buffer-written", "post poll registration", "response_buffer_written",
     ["read", "read xrc extended last", "read pages middle", "read pages copy", "atomic",
      "atomic extended", "read arrived channel first", "atomic arrived channel"]),
    ("buffer-posted-twice", "post earlier registration", "receive_posted_twice",
     [*scattered(RECEIVERS), "iova", "on-demand"]),
    ("buffer-posted-twice", "post earlier registration", "read_posted_twice",
     ["rc", "xrc extended"]),
    ("buffer-posted-twice", "post earlier registration", "receive_posted_over_send",
     ["rc", "ud extended"]),
    ("deregistered-in-use", "loss post registration", "send_loses_its_buffer",
     [*SENDERS, "extended write", "read", "rereg", "waiting", "waiting rereg", "on-demand"]),
    ("deregistered-in-use", "loss post registration", "receive_loses_its_buffer",
     [*RECEIVERS, "rereg", "zero-based"]),
    ("freed-in-use", "loss post registration", "send_loses_its_buffer",
     each("free", [*WAYS_TO_FREE, "ud extended", "read", "on-demand", "waiting pages copy"])),
    ("freed-in-use", "loss post registration", "receive_loses_its_buffer",
     each("free", [*RECEIVERS, "iova", "pages"])),
    ("key-used-after-free", "post loss registration", "local_key_used_after_free",
     ["rc", "ud extended", "realloc", "jemalloc", "iova", "pages", "pages madvise"]),
    ("key-used-after-free", "post loss registration", "remote_key_used_after_free",
     ["write", "read extended", "atomic xrc", "write iova", "write pages"]),
    ("key-used-after-free", "loss registration", "other_process_uses_freed_key",
     ["write", "read", "atomic", "write window", "write iova", "write pages", "read pages copy",
      "write jemalloc"]),
    ("missing-fence", "post earlier registration", "fetched_data_sent_on",
     [*on_both_interfaces(["read", "atomic", "read inline"]), "read xrc", "read between",
      "read pages"]),
    ("missing-fence", "post earlier", "read_bytes_changed",
     ["write", "atomic extended", "write xrc", "write elsewhere"]),
    ("cq-too-small", "creation post", "cq_too_small",
     ["rc", "ud extended", *each("receive", ["rc", "srq extended", "xrc", "raw wq"])]),
    ("no-signalled-request", "post creation", "no_signalled_request",
     ["rc", "uc extended", "ud", "xrc extended", "raw"]),
    ("capacity-exceeded", "post creation", "too_many_requests",
     [*on_both_interfaces(["rc", "refused"]), *each("receive", ["rc", "srq", "xrc", "raw wq"]),
      "receive refused"]),
    ("capacity-exceeded", "post creation", "too_many_entries",
     each("first", ["rc", "ud extended", "receive", "receive srq", "receive raw wq"])),
    ("capacity-exceeded", "post creation", "too_many_inline_bytes", ["rc", "ud extended"]),
    ("failed-completion-read", "read", "failed_completion_read", ["extended", "extended ud"]),
    ("event-not-acknowledged", "event end", "completion_event_not_acknowledged",
     ["channel", "channel close extended"]),
    ("event-not-acknowledged", "event", "completion_event_not_acknowledged", ["channel exit"]),
    ("event-not-acknowledged", "event", "asynchronous_event_not_acknowledged", ["srq"]),
]

CORRECT = [
    *each("sends_share_a_buffer", ["rc", "ud extended middle"]),
    *each("read_into_buffer_of_earlier_write", ["rc", "extended pages"]),
    *each("write_with_immediate_into_its_receive", ["rc", "uc extended", "srq pages", "iova"]),
    *each("registration_cache", ["", "jemalloc"]),
    *each("error_state_then_free", ["rc", "ud", "drained", "drained extended pages"]),
    *each("failure_then_free", ["rc", "extended pages"]),
    *each("srq_after_its_qp", ["srq", "srq ud", "srq reset"]),
    *each("reset_and_reuse", ["rc", "uc extended", "ud last", "pages"]),
    *each("fork_with_requests", ["rc", "pages", "pages copy"]),
    *each("threads_post_and_poll_apart", ["rc", "srq extended"]),
    "srq_buffer_reused_after_its_qp srq",
    "batch_aborted extended",
    "registered_library_unloaded",
    "event_acknowledged_during_destruction channel",
]


def run_in_both_modes(checker, *scenarios):
    words = scenarios[0].split()
    allocator = WITH_JEMALLOC if "jemalloc" in words else []
    return checker.run_all(
        [(mode, [*allocator, checker.program(), scenario])
         for scenario in scenarios for mode in MODES],
        dma="copy" if "copy" in words else "mapped")


@pytest.mark.parametrize("kind, marks, scenario", [
    pytest.param(kind, marks, scenario, id=f"{kind}: {scenario}")
    for kind, marks, name, variants in WRONG for scenario in each(name, variants)])
def test_a_wrong_program_is_reported_and_its_twin_is_not(checker, kind, marks, scenario):
    outcomes = run_in_both_modes(checker, f"{scenario} wrong", scenario)
    for wrong in outcomes[:len(MODES)]:
        wrong.assert_reported(kind, marks)
    for twin in outcomes[len(MODES):]:
        twin.assert_clean()


@pytest.mark.parametrize("scenario", CORRECT)
def test_a_correct_program_is_not_reported(checker, scenario):
    for outcome in run_in_both_modes(checker, scenario):
        outcome.assert_clean()


@pytest.mark.parametrize("memory", ["", "pages"])
def test_closing_a_context_ends_its_requests_but_leaks_its_objects(checker, memory):
    for outcome in checker.run_scenario(f"context_closed_with_requests {memory}", *MODES):
        outcome.assert_clean(leaks=True)


def test_a_receive_in_a_frame_that_the_exit_reuses_is_only_a_leak(checker):
    for outcome in checker.run_scenario("exits_with_receive_on_stack", *MODES):
        outcome.assert_clean(leaks=True)


def test_leaks_are_counted_by_line_and_do_not_fail_the_run(checker):
    [twin] = checker.run_scenario("domains_not_destroyed", "--check")
    twin.assert_clean()
    [wrong] = checker.run_scenario("domains_not_destroyed wrong", "--check")
    wrong.assert_clean(leaks=True)
    [leak] = wrong.found["not_destroyed"]
    assert (leak["kind"], leak["count"], marks_of(leak)) == ("object-not-destroyed", 3,
                                                             ["creation"])


@pytest.mark.parametrize("mode", MODES)
def test_memory_does_not_grow_with_requests_that_have_completed(checker, mode):
    _, daemon = checker.daemon("mapped")
    [outcome] = checker.run_scenario("many_requests", mode, env={"DAEMON_PID": daemon})
    outcome.assert_clean()
    early, late = (map(int, line.split()) for line in outcome.process.stdout.splitlines())
    # Eight bytes for each request would be more.
    assert all(after - before < 1 << 20 for before, after in zip(early, late)), repr(outcome)
