import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.broker.messages import FRAME_BYTES, FRAME_S, MAX_BURST_FRAMES
from gateway.workers.ticker import MOST_PATIENT_TICKS, PATIENT_TICKS, JitterBuffer, TickClock

LOUD = 1000


def frame(level):
    return level.to_bytes(2, "little") * (FRAME_BYTES // 2)


def played(bursts):
    """The levels that come out, when a burst of levels goes in before each tick."""
    buffer, levels = JitterBuffer(), []
    for burst in bursts:
        buffer.push(b"".join(map(frame, burst)))
        levels.append(int.from_bytes(buffer.pop()[:2], "little"))
    return levels


def numbered(counts, first=LOUD):
    levels = iter(range(first, 30_000))
    return [[next(levels) for _ in range(count)] for count in counts]


@pytest.mark.parametrize("size", [1, 2, 5, MAX_BURST_FRAMES])
def test_regular_bursts_come_out_whole_and_without_gaps(size):
    assert played(numbered(([size] + [0] * (size - 1)) * 50, first=1)) == list(range(1, 1 + 50 * size))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(0, 20), max_size=40))
def test_whatever_came_before_order_is_kept_and_a_steady_caller_ends_up_with_no_delay(counts):
    bursts = numbered(counts + [1] * (MOST_PATIENT_TICKS + MAX_BURST_FRAMES))
    levels = played(bursts)
    heard = [level for level in levels if level]
    assert heard == sorted(set(heard))
    assert levels[-1] == bursts[-1][0]


def test_delay_is_shed_in_a_pause_rather_than_in_speech():
    speech = numbered([3] + [1] * (PATIENT_TICKS + 5))
    levels = played([*speech, *[[1]] * 5, [LOUD]])
    assert levels == [level for burst in speech for level in burst] + [1] * 3 + [LOUD]


def test_late_ticks_are_made_up_for_until_they_are_too_late():
    clock = TickClock(0)
    assert clock.begin_tick(0)
    assert clock.end_tick(0.01) == 0
    assert not clock.begin_tick(0.07)
    assert clock.begin_tick(0.08)
    assert clock.end_tick(0.25) == 1
    assert [clock.begin_tick(0.25) for _ in range(3)] == [True, True, False]
    assert clock.begin_tick(0.33)
    assert clock.end_tick(2.01) == 22
    assert 2.01 < clock.next_at <= 2.01 + FRAME_S


def test_other_steps_run_only_where_they_fit_except_straight_after_a_tick():
    clock = TickClock(0)
    clock.begin_tick(0)
    assert clock.has_time(0.5, now=0.01)
    assert clock.has_time(0.02, now=0.05)
    assert not clock.has_time(0.02, now=0.07)
