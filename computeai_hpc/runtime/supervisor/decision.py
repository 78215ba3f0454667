"""After an attempt: done, failed, or again. Pure."""

from itertools import takewhile
from typing import NamedTuple

from computeai_hpc.runtime.supervisor.node_faults import MOST_IN_A_ROW
from computeai_hpc.spec.plan import Recovery
from computeai_hpc.storage.workspace.records import Cause, Limit, Outcome

# The cluster's doing, so they use up no retry.
INTERRUPTIONS = (Cause.PREEMPTED, Cause.REQUEUED, Cause.NODE_FAILURE, Cause.BAD_NODE)


class AttemptCounts(NamedTuple):
    """The attempts since the last `run` or `resume`, the one just ended last."""

    causes: list[Cause]
    seconds: float
    progressed: bool  # The last one went on from earlier work, and left a newer checkpoint.
    same_faults: int = 0  # So many nodes in a row have failed it in the same way.


def is_failure(cause: Cause) -> bool:
    harmless = (Cause.DRILL, Cause.TIME_LIMIT, Cause.HANDED_OVER, Cause.COMPLETED, Cause.CANCELLED)
    return cause not in (*INTERRUPTIONS, *harmless)


def decide(tally: AttemptCounts, recovery: Recovery) -> tuple[Outcome, Limit | None]:
    cause = tally.causes[-1]
    if cause is Cause.COMPLETED:
        return Outcome.DONE, None
    if cause is Cause.CANCELLED:
        return Outcome.CANCELLED, None
    if cause is Cause.DRILL:
        return Outcome.AGAIN, None
    # What is left must hold more than the time set aside for saving.
    spent = recovery.total_seconds is not None and recovery.total_seconds - tally.seconds <= recovery.save_seconds + 1
    if recovery.service and (spent or (cause is Cause.TIME_LIMIT and not recovery.slices)):
        return Outcome.DONE, Limit.TOTAL_TIME
    # A service may run for weeks, so only failures in a row count.
    failures = takewhile(is_failure, reversed(tally.causes)) if recovery.service else filter(is_failure, tally.causes)
    obstacles = {
        Limit.RECOVERY_OFF: not recovery.enabled,
        Limit.SAME_FAULT: tally.same_faults >= MOST_IN_A_ROW,
        Limit.RETRIES: is_failure(cause) and len(list(failures)) > recovery.retries,
        Limit.TOTAL_TIME: spent,
        Limit.NO_SLICES: cause is Cause.TIME_LIMIT and not recovery.slices,
        Limit.NO_PROGRESS: cause is Cause.TIME_LIMIT and not tally.progressed and not recovery.service,
        Limit.ATTEMPTS: len(tally.causes) >= recovery.max_attempts,
    }
    limit = next((limit for limit, applies in obstacles.items() if applies), None)
    return (Outcome.FAILED if limit else Outcome.AGAIN), limit
