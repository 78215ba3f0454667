"""Judge whether the ranks that have exited so far settle an attempt. This module is pure."""

from collections import Counter
from enum import Enum, auto

from computeai_hpc.spec.plan import Plan
from computeai_hpc.storage.workspace.records import RankExit


class Completion(Enum):
    SUCCEEDED = auto()
    FAILED = auto()
    UNDECIDED = auto()


def judge_after_exit(plan: Plan, exits: list[RankExit]) -> Completion:
    """Return whether the latest exit settles the attempt early. In a plain job, only a failure does."""
    if plan.roles or plan.end_after:
        return judge(plan, exits)
    if exits[-1].code:
        return Completion.FAILED
    return Completion.UNDECIDED


def judge(plan: Plan, exits: list[RankExit]) -> Completion:
    """Return what these exits mean for the attempt. A rank that was told to stop counts for nothing."""
    unprompted = [rank_exit for rank_exit in exits if not rank_exit.stopped]
    if plan.roles:
        return _judge_roles(plan, unprompted)
    if any(rank_exit.code for rank_exit in unprompted):
        return Completion.FAILED
    ranks = plan.allocation.ranks
    needed = min(plan.end_after or ranks, ranks)
    if len(unprompted) >= needed:
        return Completion.SUCCEEDED
    return Completion.UNDECIDED


def _judge_roles(plan: Plan, exits: list[RankExit]) -> Completion:
    succeeded, failed = _count_by_role(plan, exits)
    still_running = plan.allocation.ranks - len(exits)
    if any(0 < role.min_failed <= failed[role.name] for role in plan.roles):
        return Completion.FAILED
    if 0 < plan.end_after <= succeeded.total():
        return Completion.SUCCEEDED
    if any(0 < role.min_succeeded <= succeeded[role.name] for role in plan.roles):
        return Completion.SUCCEEDED
    if _is_hopeless(plan, failed, most_successes=succeeded.total() + still_running):
        return Completion.FAILED
    if still_running:
        return Completion.UNDECIDED
    return Completion.SUCCEEDED if succeeded else Completion.FAILED


def _count_by_role(plan: Plan, exits: list[RankExit]) -> tuple[Counter[str], Counter[str]]:
    """Return how many ranks of each role have succeeded, and how many have failed."""
    succeeded = Counter[str]()
    failed = Counter[str]()
    for rank_exit in exits:
        role, _ = plan.find_role(rank_exit.rank)
        if rank_exit.code == 0:
            succeeded[role.name] += 1
        else:
            failed[role.name] += 1
    return succeeded, failed


def _is_hopeless(plan: Plan, failed: Counter[str], most_successes: int) -> bool:
    """Return whether the job waits for successes that can no longer come, so that its servers would run for ever."""
    awaited = [role for role in plan.roles if role.min_succeeded]
    if not awaited and not plan.end_after:
        return False
    if any(role.ranks - failed[role.name] >= role.min_succeeded for role in awaited):
        return False
    return not plan.end_after or most_successes < plan.end_after
