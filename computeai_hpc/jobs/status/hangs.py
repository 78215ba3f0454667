"""Compare the ranks of a silent attempt, and name those that the others wait for."""

from collections import defaultdict
from typing import NamedTuple

from computeai_hpc.common import files
from computeai_hpc.runtime.supervisor import stacks
from computeai_hpc.runtime.supervisor.stacks import Frame, Stack
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.workspace.attempts import AttemptRecords
from computeai_hpc.storage.workspace.records import RankExit

_MOST_PLACES = 4
_MOST_FRAMES = 6
_COMMUNICATION_MODULES = ("/torch/distributed/", "/jax/_src/distributed", "/multihost_utils")


class Hang(NamedTuple):
    verdict: str
    evidence: str


def explain(attempt: AttemptRecords, look: int) -> Hang | None:
    """Explain a silence by the stacks of one look. Return None if no rank answered, as without the probe."""
    by_rank = stacks.read_by_rank(attempt.folder, look)
    if not by_rank:
        return None
    evidence = []
    for ranks in _group_by_place(by_rank)[:_MOST_PLACES]:
        evidence += _format_stack(ranks, by_rank[ranks[0]])
    return Hang(_give_verdict(by_rank, _find_missing_ranks(attempt, by_rank)), "\n".join(evidence))


def _find_missing_ranks(attempt: AttemptRecords, by_rank: dict[int, Stack]) -> list[int]:
    """Return the ranks that did not answer, and that the others may be waiting for."""
    rank_count = max(stack.world_size or attempt.started.ranks for stack in by_rank.values())
    missing = [rank for rank in range(rank_count) if rank not in by_rank]
    if any(stack.world_size for stack in by_rank.values()):
        return missing
    # Without a process group, nobody waits for a rank that has exited.
    return [rank for rank in missing if not _has_exited_by_itself(attempt, rank)]


def _has_exited_by_itself(attempt: AttemptRecords, rank: int) -> bool:
    rank_exit = files.read_if_whole(attempt.folder.exit(rank), RankExit)
    return rank_exit is not None and not rank_exit.stopped


def _give_verdict(by_rank: dict[int, Stack], missing: list[int]) -> str:
    if missing:
        ranks = _name_ranks(missing)
        return f"The others may wait for {ranks}, which did not answer: stopped, or stuck outside Python."
    if mismatch := _describe_mismatch(by_rank):
        return f"The ranks wait for each other in different collective calls: {mismatch}."
    behind, call = _find_ranks_behind(by_rank)
    if behind:
        return f"The others wait in {call} for {_name_ranks_and_hosts(behind, by_rank)}."
    if odd := _find_odd_ranks(by_rank):
        return f"By their stacks, the others wait for {_name_ranks_and_hosts(odd, by_rank)}."
    if len(by_rank) == 1:
        return "This is where it stands."
    return "No rank stands out. Look at what they all wait for, such as the network or the file system."


def _name_ranks(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    return f"ranks {TaskSet.from_numbers(sorted(ranks))}"


def _name_ranks_and_hosts(ranks: list[int], by_rank: dict[int, Stack]) -> str:
    hosts = sorted({by_rank[rank].host for rank in ranks})
    return f"{_name_ranks(ranks)} on {', '.join(hosts[:_MOST_PLACES])}"


def _describe_mismatch(by_rank: dict[int, Stack]) -> str | None:
    """Describe a collective call that the ranks of one process group have made in different ways."""
    calls = defaultdict[tuple[str, int], dict[str, list[int]]](dict)
    for rank, stack in by_rank.items():
        for group, call in stack.collectives.items():
            calls[group, call.number].setdefault(call.name, []).append(rank)
    for ranks_by_name in calls.values():
        if len(ranks_by_name) > 1:
            return "; ".join(f"{name} on {_name_ranks(ranks)}" for name, ranks in ranks_by_name.items())
    return None


def _count_calls_by_group(by_rank: dict[int, Stack]) -> dict[str, dict[int, int]]:
    """Return for each process group how many collective calls each rank has made."""
    groups = defaultdict[str, dict[int, int]](dict)
    for rank, stack in by_rank.items():
        for group, call in stack.collectives.items():
            groups[group][rank] = call.number
    return groups


def _find_ranks_behind(by_rank: dict[int, Stack]) -> tuple[list[int], str]:
    """Return the ranks that have not made a collective call that others have made, and the name of that call."""
    missed_calls: dict[int, str] = {}
    ahead: set[int] = set()
    for group, counts in _count_calls_by_group(by_rank).items():
        lowest = min(counts.values())
        leaders = [rank for rank, count in counts.items() if count > lowest]
        if leaders:
            ahead.update(leaders)
            nearest_leader = min(leaders, key=counts.__getitem__)
            name = by_rank[nearest_leader].collectives[group].name
            missed_calls |= {rank: name for rank, count in counts.items() if count == lowest}
    if not missed_calls:
        return [], ""
    # A rank that is ahead in one group is behind in another only because it waits in the first.
    ranks = sorted(missed_calls.keys() - ahead or missed_calls)
    return ranks, missed_calls[ranks[0]]


def _group_by_place(by_rank: dict[int, Stack]) -> list[list[int]]:
    """Group the ranks whose stacks are the same, the smallest group first."""
    places = defaultdict[tuple[Frame, ...], list[int]](list)
    for rank in sorted(by_rank):
        places[tuple(by_rank[rank].frames)].append(rank)
    return sorted(places.values(), key=len)


def _is_communicating(stack: Stack) -> bool:
    return any(module in frame.file for frame in stack.frames[-3:] for module in _COMMUNICATION_MODULES)


def _find_odd_ranks(by_rank: dict[int, Stack]) -> list[int]:
    """Return the ranks that compute while others communicate, or else the minority that stands somewhere else."""
    computing = [rank for rank in sorted(by_rank) if not _is_communicating(by_rank[rank])]
    if 0 < len(computing) < len(by_rank):
        return computing
    places = _group_by_place(by_rank)
    if len(places) > 1 and len(places[0]) < len(places[1]):
        return places[0]
    return []


def _is_users_code(frame: Frame) -> bool:
    return "-packages/" not in frame.file and "/lib/python" not in frame.file


def _format_stack(ranks: list[int], stack: Stack) -> list[str]:
    """Return the lines that show the innermost calls, and the calls in the user's own code that led to them."""
    title = _name_ranks(ranks)
    calls = [f"{call.name} (call {call.number})" for call in stack.collectives.values() if call.number]
    if calls:
        title += f", whose last collective was {', '.join(calls[:3])}"
    frames = [*filter(_is_users_code, stack.frames[:-2]), *stack.frames[-2:]]
    lines = [f'  File "{frame.file}", line {frame.line} in {frame.function}' for frame in frames[-_MOST_FRAMES:]]
    return [f"{title}:", *lines]
