"""Compare the ranks of a silent attempt, and name those that the others wait for."""

from collections import defaultdict
from typing import NamedTuple

from computeai_hpc.common import files
from computeai_hpc.runtime.supervisor import stacks
from computeai_hpc.runtime.supervisor.stacks import Frame, Stack
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.workspace.history import AttemptRecords
from computeai_hpc.storage.workspace.records import RankExit

_MOST_PLACES = 4
_MOST_FRAMES = 6
_WAITS_FOR_OTHERS = ("/torch/distributed/", "/jax/_src/distributed", "/multihost_utils")


class Hang(NamedTuple):
    verdict: str
    evidence: str


def _named(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {TaskSet.from_numbers(sorted(ranks))}"


def _behind_in_collectives(found: dict[int, Stack]) -> tuple[list[int], str]:
    """Return the ranks that have not made a call that others have made, and the name of that call."""
    groups = defaultdict[str, dict[int, int]](dict)
    for rank, stack in found.items():
        for group, call in stack.collectives.items():
            groups[group][rank] = call.number
    behind: dict[int, str] = {}
    ahead: set[int] = set()
    for group, numbers in groups.items():
        lowest = min(numbers.values())
        leaders = [rank for rank, number in numbers.items() if number > lowest]
        if leaders:
            ahead.update(leaders)
            name = found[min(leaders, key=numbers.__getitem__)].collectives[group].name
            behind |= {rank: name for rank, number in numbers.items() if number == lowest}
    # A rank that is ahead in one group is behind in another only because it waits in the first.
    ranks = sorted(behind.keys() - ahead or behind)
    return ranks, behind[ranks[0]] if ranks else ""


def _mismatch(found: dict[int, Stack]) -> str | None:
    """Describe a call that the ranks of one group have made in different ways."""
    calls = defaultdict[tuple[str, int], dict[str, list[int]]](dict)
    for rank, stack in found.items():
        for group, call in stack.collectives.items():
            calls[group, call.number].setdefault(call.name, []).append(rank)
    for names in calls.values():
        if len(names) > 1:
            return "; ".join(f"{name} on {_named(ranks)}" for name, ranks in names.items())
    return None


def _places(found: dict[int, Stack]) -> list[list[int]]:
    """Group the ranks that stand at the same place, the smallest group first."""
    places = defaultdict[tuple[Frame, ...], list[int]](list)
    for rank in sorted(found):
        places[tuple(found[rank].frames)].append(rank)
    return sorted(places.values(), key=len)


def _odd_by_stack(found: dict[int, Stack]) -> list[int]:
    def waits(rank: int) -> bool:
        return any(part in frame.file for frame in found[rank].frames[-3:] for part in _WAITS_FOR_OTHERS)

    elsewhere = [rank for rank in sorted(found) if not waits(rank)]
    if 0 < len(elsewhere) < len(found):
        return elsewhere
    places = _places(found)
    return places[0] if len(places) > 1 and len(places[0]) < len(places[1]) else []


def _verdict(found: dict[int, Stack], missing: list[int]) -> str:
    def on_hosts(ranks: list[int]) -> str:
        return f"{_named(ranks)} on {', '.join(sorted({found[rank].host for rank in ranks})[:_MOST_PLACES])}"

    if missing:
        return f"The others may wait for {_named(missing)}, which did not answer: stopped, or stuck outside Python."
    if mismatch := _mismatch(found):
        return f"The ranks wait for each other in different collective calls: {mismatch}."
    behind, call = _behind_in_collectives(found)
    if behind:
        return f"The others wait in {call} for {on_hosts(behind)}."
    if odd := _odd_by_stack(found):
        return f"By their stacks, the others wait for {on_hosts(odd)}."
    if len(found) == 1:
        return "This is where it stands."
    return "No rank stands out. Look at what they all wait for, such as the network or the file system."


def _shown(ranks: list[int], stack: Stack) -> list[str]:
    """Show the innermost calls, and those of the user's own code that led to them."""
    calls = [f"{call.name} (call {call.number})" for call in stack.collectives.values() if call.number]
    title = _named(ranks) + (f", whose last collective was {', '.join(calls[:3])}" if calls else "")
    own = [frame for frame in stack.frames[:-2] if "-packages/" not in frame.file and "/lib/python" not in frame.file]
    frames = [*own, *stack.frames[-2:]][-_MOST_FRAMES:]
    return [f"{title}:", *(f'  File "{frame.file}", line {frame.line} in {frame.function}' for frame in frames)]


def explain(attempt: AttemptRecords, look: int) -> Hang | None:
    """Return None where no rank answered, as without the probe."""
    found = stacks.by_rank(attempt.folder, look)
    if not found:
        return None
    ranks = max(stack.world_size or attempt.started.ranks for stack in found.values())
    is_distributed = any(stack.world_size for stack in found.values())
    # Ranks that have ended are waited for by nobody, unless they have left a process group.
    missing = [rank for rank in range(ranks) if rank not in found and (is_distributed or not _had_ended(attempt, rank))]
    lines = [line for group in _places(found)[:_MOST_PLACES] for line in _shown(group, found[group[0]])]
    return Hang(_verdict(found, missing), "\n".join(lines))


def _had_ended(attempt: AttemptRecords, rank: int) -> bool:
    ended = files.read_if_whole(attempt.folder.exit(rank), RankExit)
    return ended is not None and not ended.stopped
