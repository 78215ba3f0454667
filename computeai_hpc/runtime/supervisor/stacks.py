"""Read what each process of an attempt was doing when its launcher asked. The probe's stacks.py writes it."""

import msgspec

from computeai_hpc.common import files
from computeai_hpc.storage.workspace.layout import AttemptFolder

ANSWER_TAKES = 2.5  # The ranks need so many seconds to write their stacks.


class Frame(msgspec.Struct, frozen=True, array_like=True):
    file: str
    line: int
    function: str


class Collective(msgspec.Struct, frozen=True, array_like=True):
    number: int  # It is counted within its process group.
    name: str


class Stack(msgspec.Struct, frozen=True, kw_only=True):
    """Where one process stood."""

    look: int  # The supervisor numbers its requests for stacks, and this is the one that was answered.
    rank: int
    host: str
    pid: int
    frames: list[Frame]  # These are the main thread's, the outermost first.
    steps: int = 0
    world_size: int | None = None  # It is known once the process has joined a process group.
    is_helper: bool = False
    collectives: dict[str, Collective] = {}  # This has the last call in each of its process groups.


def read_by_rank(attempt: AttemptFolder, look: int) -> dict[int, Stack]:
    """Return the stack of each rank that answered this look or a later one."""
    answers = (files.read_if_whole(attempt.stacks / name, Stack) for name in files.names_in(attempt.stacks))
    stacks = [stack for stack in answers if stack and stack.look >= look]
    in_process_group = [stack for stack in stacks if stack.world_size]
    # A rank may have several Pythons, such as torchrun's and the script's. The likeliest to train comes last, and wins.
    ordered = sorted(in_process_group or stacks, key=lambda stack: (stack.steps > 0, not stack.is_helper, stack.pid))
    return {stack.rank: stack for stack in ordered}


def count_work(attempt: AttemptFolder, look: int) -> int:
    """Return a count that grows for as long as the ranks take optimizer steps or make collective calls."""
    work = 0
    for stack in read_by_rank(attempt, look).values():
        work += stack.steps
        work += sum(call.number for call in stack.collectives.values())
    return work
