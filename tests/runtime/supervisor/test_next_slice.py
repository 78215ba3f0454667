"""What a job with --time-min asks for after each slice, and when it stops asking."""

import pytest

from computeai_hpc.runtime.supervisor import slices
from computeai_hpc.runtime.supervisor.decision import AttemptCounts, DecisionRules, decide
from computeai_hpc.spec.arrays import Array
from computeai_hpc.spec.plan import Recovery, Resources
from computeai_hpc.storage.workspace.records import Cause, Ended, Outcome
from tests.runtime.supervisor.plans import make_plan


def plan_slices(total=240, max_attempts=100, **fields):
    """The plan for --time 4h --time-min 30m, with a total in minutes."""
    allocation = Resources(ranks=1, nodes=1, ranks_per_node=1, seconds=240 * 60, min_seconds=30 * 60)
    recovery = Recovery(slices=True, total_seconds=total * 60, max_attempts=max_attempts)
    return make_plan(allocation=allocation, recovery=recovery, **fields)


def ask_after(plan, minutes, in_vain=(), starts_over=False):
    """The next slice's --time and --time-min in minutes. `in_vain` has the positions of slices without progress."""
    endings = [
        Ended(cause=Cause.TIME_LIMIT, outcome=Outcome.AGAIN, time=0, seconds=length * 60, in_vain=position in in_vain)
        for position, length in enumerate(minutes)
    ]
    return tuple(seconds / 60 for seconds in slices.choose_next(plan, endings, starts_over))


@pytest.mark.parametrize(
    ("minutes", "in_vain", "wanted"),
    [
        ([28], [], (212, 30)),
        ([28.1, 28.1], [], (184, 30)),
        ([200, 28], [], (12, 12)),
        ([28], [0], (212, 60)),
        ([29.9], [0], (211, 64)),
        ([28, 58], [0], (154, 60)),
        ([28, 58], [0, 1], (154, 120)),
        ([28, 118], [0, 1], (94, 94)),
    ],
)
def test_the_next_slice_asks_for_what_is_left(minutes, in_vain, wanted):
    assert ask_after(plan_slices(), minutes, in_vain) == wanted


def test_with_a_total_time_no_slice_is_longer_than_time():
    assert ask_after(plan_slices(total=1000), [28]) == (240, 30)
    assert ask_after(plan_slices(total=1000), [198], in_vain=[0]) == (240, 240)
    assert ask_after(plan_slices(total=1000), [238] * 4) == (48, 30)


def test_a_script_that_starts_over_gets_the_rest_in_one_piece():
    assert ask_after(plan_slices(), [28], starts_over=True) == (212, 212)


def test_the_last_attempt_that_is_allowed_gets_the_rest_in_one_piece():
    assert ask_after(plan_slices(max_attempts=3), [28]) == (212, 30)
    assert ask_after(plan_slices(max_attempts=3), [28, 28]) == (184, 184)


def test_a_pack_asks_for_the_time_of_all_its_tasks():
    plan = plan_slices(array=Array(runs=[(0, 3, 1)], pack=3, seconds=720 * 60))
    assert ask_after(plan, [28]) == (720, 30)


@pytest.mark.parametrize(("minutes", "limit"), [(28, None), (238, "no-progress")])
def test_only_a_whole_slice_without_progress_ends_the_job(minutes, limit):
    plan = plan_slices(total=1000)
    seconds = minutes * 60
    counts = AttemptCounts([Cause.TIME_LIMIT], seconds, False, may_get_longer=slices.was_short(plan, seconds))
    assert decide(counts, plan.recovery, DecisionRules()).limit == limit
