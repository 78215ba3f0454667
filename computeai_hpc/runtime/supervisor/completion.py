"""Whether the ranks that have ended so far settle an attempt. Pure."""

from collections import Counter

from computeai_hpc.spec.plan import Plan
from computeai_hpc.storage.workspace.records import RankExit


def verdict(plan: Plan, exits: list[RankExit]) -> bool | None:
    """True for success. Ranks that were told to stop say nothing."""
    own = [end for end in exits if not end.stopped]
    if not plan.roles:
        if any(end.code for end in own):
            return False
        return len(own) >= min(plan.end_after or plan.allocation.ranks, plan.allocation.ranks) or None
    return _of_roles(plan, own)


def _of_roles(plan: Plan, own: list[RankExit]) -> bool | None:
    tally = Counter((plan.role_of(end.rank)[0].name, end.code == 0) for end in own)
    if any(0 < role.min_failed <= tally[role.name, False] for role in plan.roles):
        return False
    succeeded = sum(count for (_, is_good), count in tally.items() if is_good)
    if 0 < plan.end_after <= succeeded or any(0 < role.min_succeeded <= tally[role.name, True] for role in plan.roles):
        return True
    # A role that the job waits for, and that can no longer succeed, would leave its servers running for ever.
    awaited = [role for role in plan.roles if role.min_succeeded]
    is_hopeless = all(role.ranks - tally[role.name, False] < role.min_succeeded for role in awaited)
    is_out_of_reach = not plan.end_after or succeeded + plan.allocation.ranks - len(own) < plan.end_after
    if (awaited or plan.end_after) and is_hopeless and is_out_of_reach:
        return False
    return succeeded > 0 if len(own) == plan.allocation.ranks else None
