"""Read what each process of an attempt was doing when its launcher asked. The probe's stacks.py writes it."""

import msgspec

from computeai_hpc.common import files
from computeai_hpc.storage.workspace.layout import AttemptFolder

ANSWER_TAKES = 2.5


class Frame(msgspec.Struct, frozen=True, array_like=True):
    file: str
    line: int
    function: str


class Collective(msgspec.Struct, frozen=True, array_like=True):
    number: int  # It is counted within its process group.
    name: str


class Stack(msgspec.Struct, frozen=True, kw_only=True):
    look: int
    rank: int
    host: str
    pid: int
    frames: list[Frame]  # Those of its main thread, the outermost first.
    steps: int = 0
    world_size: int | None = None  # It is known once the process has joined a process group.
    is_helper: bool = False
    collectives: dict[str, Collective] = {}  # The last call in each of its process groups.


def by_rank(attempt: AttemptFolder, look: int) -> dict[int, Stack]:
    """Return the stack of each rank that answered this look or a later one."""
    answers = (files.read_if_whole(attempt.stacks / name, Stack) for name in files.names_in(attempt.stacks))
    stacks = [stack for stack in answers if stack and stack.look >= look]
    members = [stack for stack in stacks if stack.world_size]
    # A rank may have several Pythons, such as torchrun's and the script's. The last of them is the one that trains.
    ranked = sorted(members or stacks, key=lambda stack: (stack.steps > 0, not stack.is_helper, stack.pid))
    return {stack.rank: stack for stack in ranked}


def work_done(attempt: AttemptFolder, look: int) -> int:
    """Return a count that grows for as long as the ranks take optimizer steps or make collective calls."""
    stacks = by_rank(attempt, look).values()
    return sum(stack.steps + sum(call.number for call in stack.collectives.values()) for stack in stacks)
