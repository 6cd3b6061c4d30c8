import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.broker.admission import PRIORITIES
from gateway.workers.scheduler import Scheduler, SchedulerEntry


def always(entry):
    return True


def add(scheduler, now=0.0, lead_s=0.0, *, model="a", lane="standard", credit=10**9, **fields):
    entry = SchedulerEntry(model, lane, credit, **fields)
    scheduler.add(entry, lead_s, now)
    return entry


def record(scheduler, entry, now, *, tokens=0, audio_s=0.0):
    scheduler.record(entry, events=1, tokens=tokens, audio_s=audio_s, now=now)


@pytest.fixture
def scheduler():
    return Scheduler({"a": 16, "b": 16})


def test_a_stream_that_is_ahead_yields_to_one_that_has_made_no_sound(scheduler):
    ahead = add(scheduler, speaks=True)
    record(scheduler, ahead, 0.05, audio_s=3)
    silent = add(scheduler, 0.1, speaks=True)
    assert scheduler.pick(always, 0.1) == [silent, ahead]


def test_a_tick_goes_first_and_begins_with_the_caller_who_has_waited_longest(scheduler):
    overdue = add(scheduler, -9, lane="live")
    late, early = (add(scheduler, lane="live", ticking=True, heard_at=when) for when in (0.07, 0.01))
    assert scheduler.pick(always, 0.08) == [early, late, overdue]


def test_a_short_job_starts_within_a_step_of_a_long_silent_one(scheduler):
    long = add(scheduler)
    short = add(scheduler, 0.1, model="b")
    record(scheduler, long, 0.15)
    assert scheduler.pick(always, 0.15) == [short]


def test_a_listener_about_to_run_out_goes_before_silent_work(scheduler):
    record(scheduler, add(scheduler), 0.1)
    stream = add(scheduler, 0.1, lead_s=0.3, model="b", lane="ongoing", speaks=True)
    assert scheduler.pick(always, 0.1) == [stream]


def test_live_jobs_go_first_but_standard_ones_do_not_starve(scheduler):
    standard, live = add(scheduler), add(scheduler, model="b", lane="live")
    order = []
    for step in range(100):
        [entry] = scheduler.pick(always, step / 10)
        record(scheduler, entry, (step + 1) / 10)
        order.append(entry)
    assert order[0] is live
    assert 3 <= order.count(standard) <= 10


def test_a_job_out_of_credit_waits(scheduler):
    entry = add(scheduler, credit=1)
    record(scheduler, entry, 0.1, tokens=1)
    assert scheduler.pick(always, 0.1) == []


def test_standard_jobs_leave_room_for_ongoing_ones_and_both_for_live_ones(scheduler):
    held = []
    for lane in ("standard", "ongoing", "live"):
        while scheduler.has_room("a", lane):
            add(scheduler, lane=lane)
        held.append(scheduler.held("a"))
    assert held == [7, 14, 16]


@pytest.mark.parametrize("seed", range(5))
def test_at_five_times_capacity_the_streams_that_started_do_not_run_dry(seed):
    """One device makes 10 s of audio a second, unbatched, for 50 listeners who each want 10 s."""
    rng, scheduler, now = random.Random(seed), Scheduler({"a": 64}), 0.0
    left_s, runs_out, queued, gaps = {}, {}, 50, 0
    while queued or left_s:
        while queued and scheduler.has_room("a", "standard"):
            left_s[add(scheduler, now, speaks=True)] = 10.0
            queued -= 1
        entry, made_s = scheduler.pick(always, now)[0], rng.uniform(0.2, 0.6)
        now += made_s / 10
        gaps += now > runs_out.get(entry, now)
        runs_out[entry] = max(now, runs_out.get(entry, now)) + made_s
        record(scheduler, entry, now, audio_s=made_s)
        left_s[entry] -= made_s
        if left_s[entry] <= 0:
            scheduler.remove(entry)
            del left_s[entry]
    assert gaps == 0


JOBS = st.fixed_dictionaries(
    {
        "model": st.sampled_from("ab"),
        "lane": st.sampled_from(PRIORITIES),
        "speaks": st.booleans(),
        "alone": st.booleans(),
        "lead_s": st.floats(0, 10),
    }
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(JOBS, min_size=1, max_size=20), st.integers(1, 8), st.randoms(use_true_random=False))
def test_any_mix_of_jobs_finishes_within_its_places_in_proper_batches(jobs, places, rng):
    scheduler, now, steps_left = Scheduler({"a": places, "b": places}), 0.0, {}
    while jobs or steps_left:
        for job in list(jobs):
            if scheduler.has_room(job["model"], job["lane"]):
                jobs.remove(job)
                steps_left[add(scheduler, now, **job)] = rng.randint(1, 6)
        assert max(scheduler.held("a"), scheduler.held("b")) <= places
        batch = scheduler.pick(always, now)
        assert len({entry.model for entry in batch}) == 1
        assert len(batch) == 1 or not any(entry.alone for entry in batch)
        now += rng.uniform(0.001, 0.3)
        for entry in batch[: rng.randint(1, len(batch))]:
            record(scheduler, entry, now, **{"audio_s" if entry.speaks else "tokens": rng.randint(0, 2)})
            steps_left[entry] -= 1
            if not steps_left[entry]:
                scheduler.remove(entry)
                del steps_left[entry]
    assert scheduler.held("a") == scheduler.held("b") == 0


def test_a_key_with_one_new_stream_takes_turns_with_one_whose_many_streams_are_running_dry():
    scheduler = Scheduler({"a": 32})
    for _ in range(8):
        record(scheduler, add(scheduler, speaks=True, owner="busy"), 0, audio_s=0.1)
    own, other = (add(scheduler, speaks=True, owner=owner) for owner in ("busy", "modest"))
    leaders = [scheduler.pick(always, 1)[0] for _ in range(6)]
    assert leaders[1::2] == [other] * 3 and own not in leaders
    record(scheduler, other, 1, audio_s=3)
    assert other not in [scheduler.pick(always, 1)[0] for _ in range(6)]


def test_a_key_with_no_slot_gets_a_spare_one_and_no_job_passes_one_that_does_not_fit(scheduler):
    busy = [add(scheduler, owner="busy") for _ in range(15)]
    newcomer = add(scheduler, 1, owner="other")
    assert scheduler.admit([*busy, newcomer], always) == []
    assert [entry.admitted for entry in (*busy[-2:], newcomer)] == [True, False, True]
    large, small = add(scheduler, model="b"), add(scheduler, 1, model="b")
    assert scheduler.admit([small, large], lambda entry: entry is small) == [large]
    assert not small.admitted
