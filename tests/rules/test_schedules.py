"""Random schedules, with arbitrary delays, and journals read at arbitrary moments as the processes go on."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.schedules import ROUNDS, layouts, running
from tests.support.simulation import findings_of


def readings(schedule):
    """Every wait looks a second old, so that nothing but the rules' logic stands in the way of a false proof."""
    while schedule.advance(schedule.chance.choice((0, 1, 3, 20))):
        yield findings_of(schedule.job.scene(after=1))
    yield findings_of(schedule.job.scene(after=1))


@settings(max_examples=60)
@given(layouts, st.integers(0, 1 << 32), st.booleans())
def test_a_healthy_schedule_never_gives_a_finding(layout, seed, is_async):
    with running(layout, seed, is_async) as schedule:
        assert not any(readings(schedule))
        assert {rank.recorder.step for rank in schedule.job.ranks} == {ROUNDS}


@settings(max_examples=40)
@given(layouts, st.integers(0, 1 << 32), st.booleans(), st.data())
def test_one_divergence_always_gives_the_right_first_operation(layout, seed, is_async, data):
    rank = data.draw(st.integers(0, layout["tp"] * layout["dp"] * layout["pp"] - 1))
    fault = (rank, data.draw(st.integers(1, ROUNDS)), data.draw(st.integers(0, 6)))
    with running(layout, seed, is_async, fault) as schedule:
        heads = [findings[0] for findings in readings(schedule) if findings]

    assert {(head.divergence.group, head.divergence.number) for head in heads} == {schedule.first_bad}
    assert all(f"rank{rank}" in head.culprits for head in heads)
