"""How long a forward pass counts as work, with the default 5 s for a stall and 60 s for a hang."""

import pytest

from stallscope.model.snapshot import Identity, Process, Step
from stallscope.sources.passes import PassHistory, Sign

DECODE, PREFILL = (32, 32), (8192, 1)
NEVER = float("-inf")


def in_step(*sizes, at=100.0, **config):
    """A process that has stood still since `at` in the last of these steps, each given as tokens and requests."""
    steps = [Step(serial, "real", tokens, requests, 0, at) for serial, (tokens, requests) in enumerate(sizes, 1)]
    return Process("rank0", Identity("key", config=config), progress=at, steps=steps)


def allowed(history, process, sign, after=1.0, marked_at=NEVER):
    return history.deadline(process, sign, marked_at, process.progress + after) - process.progress


@pytest.mark.parametrize(
    ("sizes", "sign", "seconds"),
    [
        ((DECODE, PREFILL), Sign.MEMORY_ACTIVE, 300),
        ((PREFILL, PREFILL), Sign.MEMORY_ACTIVE, 60),
        ((DECODE, PREFILL), Sign.UNKNOWN, 60),
        ((PREFILL, PREFILL), Sign.UNKNOWN, 5),
        ((DECODE, PREFILL), Sign.SPINNING, 0),
        ((PREFILL, DECODE), Sign.MEMORY_ACTIVE, 9),
        ((DECODE, DECODE), Sign.UNKNOWN, 5),
        ((DECODE, DECODE), Sign.SPINNING, 0),
    ],
)
def test_a_first_long_pass_is_judged_by_its_size_and_the_gpus_signs(sizes, sign, seconds):
    assert allowed(PassHistory(5, 60), in_step(*sizes), sign) == pytest.approx(seconds)


def test_chunks_that_grow_slower_stay_work_even_without_a_sign_of_it():
    history = PassHistory(5, 60)
    for chunk in range(1, 40):
        seconds = 2.0 * chunk
        process = in_step(PREFILL, PREFILL, at=80.0 * chunk)
        assert max(5, allowed(history, process, Sign.SPINNING, after=seconds)) > seconds


@pytest.mark.parametrize(
    ("size", "at", "seconds"), [(PREFILL, 200, 24), ((2048, 1), 200, 6), (DECODE, 200, 0), (PREFILL, 4000, 0)]
)
def test_a_long_prefill_excuses_only_recent_passes_of_its_kind_and_size(size, at, seconds):
    history = PassHistory(5, 60)
    allowed(history, in_step(PREFILL), Sign.MEMORY_ACTIVE, after=8)

    assert allowed(history, in_step(size, at=at), Sign.SPINNING) == pytest.approx(seconds)


def test_no_history_lets_a_decode_step_last_10_s():
    history = PassHistory(5, 60)
    allowed(history, in_step(DECODE), Sign.SPINNING, after=50)

    assert allowed(history, in_step(DECODE, at=200), Sign.SPINNING) == pytest.approx(9)


def test_a_pass_that_something_else_held_up_teaches_nothing():
    history = PassHistory(5, 60)
    allowed(history, in_step(PREFILL), Sign.SPINNING, after=50)
    history.forget_current()

    assert allowed(history, in_step(PREFILL, at=200), Sign.SPINNING) == 0


def test_draft_tokens_do_not_make_a_prefill_of_a_decode_step():
    assert allowed(PassHistory(5, 60), in_step((128, 32), spec_tokens=3), Sign.MEMORY_ACTIVE) == pytest.approx(9)


def test_under_async_scheduling_the_gpu_is_on_the_step_before_until_it_finishes_a_mark():
    history, process = PassHistory(5, 60), in_step(PREFILL, DECODE, async_scheduling=True)

    assert allowed(history, process, Sign.MEMORY_ACTIVE) == 300
    assert allowed(history, process, Sign.MEMORY_ACTIVE, after=21, marked_at=120) == pytest.approx(20 + 9)
