"""The table that decides, after an attempt, whether the task is done, has failed, or runs again. It is pure."""

from itertools import takewhile
from typing import NamedTuple

from computeai_hpc.runtime.supervisor.node_faults import MOST_IN_A_ROW
from computeai_hpc.spec.plan import Recovery
from computeai_hpc.storage.workspace.records import Cause, Limit, Outcome

# These are the cluster's doing, so they use up no retry.
INTERRUPTIONS = (Cause.PREEMPTED, Cause.REQUEUED, Cause.NODE_FAILURE, Cause.BAD_NODE)
STOPS = (Cause.STOPPED_EARLY, Cause.BUDGET)  # A search ends a trial on purpose.
_HARMLESS = (Cause.DRILL, Cause.TIME_LIMIT, Cause.HANDED_OVER, Cause.COMPLETED, Cause.CANCELLED, *STOPS)
_REGARDLESS_OF_LIMITS = {
    Cause.COMPLETED: Outcome.DONE,
    Cause.CANCELLED: Outcome.CANCELLED,
    Cause.DRILL: Outcome.AGAIN,
    Cause.IDLE_GPUS: Outcome.FAILED,
    Cause.STOPPED_EARLY: Outcome.STOPPED,
    Cause.BUDGET: Outcome.STOPPED,
}


class AttemptCounts(NamedTuple):
    """The attempts since the last `run` or `resume`."""

    causes: list[Cause]  # The attempt that has just ended comes last.
    seconds: float
    progressed: bool  # The last attempt went on from earlier work, and left a newer checkpoint.
    same_faults: int = 0  # So many nodes in a row have failed the task in the same way.
    may_get_longer: bool = False  # The last attempt was a short slice, and the next can ask for a longer one.


class DecisionRules(NamedTuple):
    """How the table differs by the kind of job. Each lifecycle has its rules, and the defaults are for training."""

    saves_checkpoints: bool = True  # Only then can an attempt be expected to show progress.
    is_done_when_time_is_up: bool = False
    counts_failures_in_a_row: bool = False  # In a job that runs for weeks, old failures use up no retry.


class Decision(NamedTuple):
    outcome: Outcome
    limit: Limit | None = None  # This kept the task from going on.


def is_failure(cause: Cause) -> bool:
    """Return whether an attempt that ends for this cause uses up a retry."""
    return cause not in INTERRUPTIONS and cause not in _HARMLESS


def decide(counts: AttemptCounts, recovery: Recovery, rules: DecisionRules) -> Decision:
    """Return what follows the attempt that has just ended."""
    cause = counts.causes[-1]
    if cause in _REGARDLESS_OF_LIMITS:
        return Decision(_REGARDLESS_OF_LIMITS[cause])
    is_time_limit = cause is Cause.TIME_LIMIT
    is_stuck = rules.saves_checkpoints and not counts.progressed and not counts.may_get_longer
    # The first limit that applies is the one that is reported.
    applies = {
        Limit.RECOVERY_OFF: not recovery.enabled,
        Limit.SAME_FAULT: counts.same_faults >= MOST_IN_A_ROW,
        Limit.RETRIES: is_failure(cause) and _count_failures(counts.causes, rules) > recovery.retries,
        Limit.TOTAL_TIME: _is_total_time_spent(counts.seconds, recovery),
        Limit.NO_SLICES: is_time_limit and not recovery.slices,
        Limit.NO_PROGRESS: is_time_limit and is_stuck,
        Limit.ATTEMPTS: len(counts.causes) >= recovery.max_attempts,
    }
    if rules.is_done_when_time_is_up and (applies[Limit.TOTAL_TIME] or applies[Limit.NO_SLICES]):
        return Decision(Outcome.DONE, Limit.TOTAL_TIME)
    limit = next(filter(applies.get, applies), None)
    if limit:
        return Decision(Outcome.FAILED, limit)
    return Decision(Outcome.AGAIN)


def _count_failures(causes: list[Cause], rules: DecisionRules) -> int:
    if rules.counts_failures_in_a_row:
        return len(list(takewhile(is_failure, reversed(causes))))
    return sum(map(is_failure, causes))


def _is_total_time_spent(seconds: float, recovery: Recovery) -> bool:
    if recovery.total_seconds is None:
        return False
    # Another attempt needs more time than is set aside for saving.
    return recovery.total_seconds - seconds <= recovery.save_seconds + 1
