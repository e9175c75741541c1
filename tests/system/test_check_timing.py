"""--check=timing breaks programs that rely on a prompt NIC, and lets the others finish."""

import pytest

from harness.checker import MODES

SEEDS = [f"--check=timing --seed {seed}" for seed in range(3)]
PATTERN, FIRST_BYTE, STRAY_BYTE = "0xdb", "0x1", "0xfe"
LONGEST_HOLD_MS = 200


def printed(outcome):
    outcome.assert_clean()
    return outcome.process.stdout.split()


@pytest.mark.parametrize("variant", ["rc", "uc extended", "xrc last", "srq pages", "iova", "read",
                                     "read extended pages", "atomic"])
def test_a_buffer_has_its_bytes_only_after_the_poll(checker, variant):
    prompt, *awkward = checker.run_scenario(f"buffer_read_early channel {variant}", "--check",
                                            *SEEDS)
    assert printed(prompt) == [FIRST_BYTE]
    assert [printed(outcome) for outcome in awkward] == [[PATTERN]] * len(SEEDS)


def test_a_buffer_that_a_suppression_covers_gets_no_pattern(checker, scratch):
    suppressions = scratch / "early.supp"
    suppressions.write_text("receive-buffer-written:buffer_read_early\n")
    options = f"{SEEDS[0]} --suppressions {suppressions}"
    [covered] = checker.run_scenario("buffer_read_early channel", options)
    [other_kind] = checker.run_scenario("buffer_read_early channel read", options)
    assert (printed(covered), printed(other_kind)) == ([FIRST_BYTE], [PATTERN])


@pytest.mark.parametrize("variant", ["rc", "uc extended", "ud", "xrc extended", "raw", "pages"])
def test_a_send_buffer_is_read_late(checker, variant):
    for _ in range(20):
        [outcome] = checker.run_scenario(f"send_buffer_changed_after_sleep {variant}", SEEDS[0])
        assert outcome.kinds == ["send-buffer-changed"], repr(outcome)
        delivered, milliseconds = outcome.process.stdout.split()
        # On a busy machine, the program's sleep can outlast the hold.
        if int(milliseconds) < LONGEST_HOLD_MS:
            break
    assert delivered == STRAY_BYTE


@pytest.mark.parametrize("memory", ["", "pages"])
def test_the_last_byte_of_a_write_lands_last_unless_ordering_is_relaxed(checker, memory):
    [ordered] = checker.run_scenario(f"poll_on_last_byte {memory}", SEEDS[0])
    assert printed(ordered) == ["0"]
    [relaxed] = checker.run_scenario(f"poll_on_last_byte relaxed {memory}", SEEDS[0])
    assert printed(relaxed) != ["0"]


@pytest.mark.parametrize("variant", ["rc", "srq extended"])
def test_a_seed_delays_and_interleaves_completions_but_keeps_the_order_of_a_qp(checker, variant):
    qps, arrivals = 4, list(range(32))
    prompt, again, *seeded = map(printed, checker.run_scenario(
        f"order_of_completions {variant}", "--check", SEEDS[0], *SEEDS))
    assert prompt == [str(number) for number in arrivals]
    assert again == seeded[0] and len({tuple(polls) for polls in seeded}) == len(SEEDS)
    for polls in seeded:
        assert "-" in polls and "- - - -" not in " ".join(polls)
        order = [int(poll) for poll in polls if poll != "-"]
        assert order != arrivals
        for qp in range(qps):
            assert [number for number in order if number % qps == qp] == arrivals[qp::qps]


def test_the_fields_that_a_failed_completion_lacks_are_spoiled(checker):
    [outcome] = checker.run_scenario("fields_of_failed_completion", SEEDS[0])
    assert printed(outcome) == ["0xdbdbdbdb"] * 3


@pytest.mark.parametrize("scenario", ["never_polls", "sleeps_on_channel channel",
                                      "sleeps_on_channel channel extended", "waits_on_socket"])
def test_a_program_that_waits_without_polling_finishes(checker, scenario):
    for outcome in checker.run_scenario(scenario, *MODES):
        outcome.assert_clean()


@pytest.mark.parametrize("variant", ["srq", "srq extended"])
def test_completions_are_not_delayed_past_the_event_of_the_last_request(checker, variant):
    for outcome in checker.run_scenario(f"drains_after_last_request {variant}", *SEEDS):
        outcome.assert_clean()


@pytest.mark.parametrize("variant", ["rc", "srq extended pages"])
def test_the_pattern_does_not_undo_writes_into_the_buffer_of_a_receive(checker, variant):
    for outcome in checker.run_scenario(f"writes_fill_a_receive_buffer {variant}", *MODES):
        outcome.assert_clean()


def test_a_program_can_exit_from_a_signal_handler(checker):
    for _ in range(20):
        [outcome] = checker.run_scenario("exits_from_signal_handler", SEEDS[0])
        outcome.assert_clean(leaks=True)


def test_a_send_without_a_fence_overtakes_a_read(checker):
    [fenced] = checker.run_scenario("read_announced_by_send", SEEDS[0])
    assert printed(fenced) == [FIRST_BYTE]
    # On a busy machine, the program can be kept from its core for longer than the READ waits.
    assert any(printed(*checker.run_scenario("read_announced_by_send wrong", SEEDS[0]))
               == [STRAY_BYTE] for _ in range(20))


def test_a_program_that_fails_is_told_of_the_sends_that_it_did_not_wait_for(checker):
    # On a busy machine, the hold can run out first.
    outcomes = (checker.run_scenario("destroys_qp_before_its_send", SEEDS[0],
                                     env={"URNIC_EXPLAIN": "1"})[0] for _ in range(20))
    assert any("had not yet sent the QP's last requests" in outcome.process.stderr
               for outcome in outcomes)
