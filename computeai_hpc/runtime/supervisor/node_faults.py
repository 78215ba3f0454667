"""Tell a node's faults from the script's, and see when one fault follows a job from node to node. Pure."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from computeai_hpc.runtime.rank import usage
from computeai_hpc.runtime.supervisor import causes
from computeai_hpc.storage.workspace.records import Fault, NodeFault, RankExit

MOST_IN_A_ROW = 3
_SOUND_RUN = 3600  # A fault that comes after so many seconds of progress has not followed the job there.

# No script can bring these about. Xid 13, 31, 43 and 45 are left out, since a script can.
_BROKEN_GPU = re.compile(
    r"uncorrectable (ECC|NVLink) error|CUDA_ERROR_(ECC|NVLINK)_UNCORRECTABLE|cudaError(ECC|Nvlink)Uncorrectable"
    r"|fallen off the bus|GPU is lost|Unable to determine the device handle|HW Exception by GPU"
    r"|\b(?-i:Xid)(?: \([^)]*\):| error)? +(?!13\b|31\b|43\b|45\b)\d+",
    re.I,
)
# Libraries also print these in passing, so they count only as the error that ended a rank.
_UNUSABLE_GPU = re.compile(
    r"CUDA (error: )?unknown error|busy or unavailable|system not yet initialized|Driver/library version mismatch"
)
_VANISHED_GPU = re.compile(f"{usage.NO_GPUS}|{_UNUSABLE_GPU.pattern}")
_BROKEN_MOUNT = re.compile(
    r"Stale (NFS )?file handle|Input/output error|Remote I/O error|Cannot send after transport endpoint shutdown"
    r"|Transport endpoint is not connected: "
)
_NOT_LAUNCHED = re.compile(r"launch for \S+ failed on node ([^\s:]+):|error: ([^\s:]+): tasks? [\d,-]+: Exited")


class EndedAttempt(NamedTuple):
    """What this module needs to know of an attempt that has ended."""

    fault: NodeFault | None
    seconds: float
    progressed: bool


def _line_with(symptom: re.Pattern[str], text: str) -> str | None:
    lines = [line.strip() for line in text.splitlines() if symptom.search(line)]
    return lines[-1][:300] if lines else None


def in_output(failure: RankExit, node: str, has_gpus: bool) -> NodeFault | None:
    """Return the fault that a failed rank's last words blame on its node, if any."""
    error = causes.final_error(failure)
    # A script can hide its GPUs from itself, with CUDA_VISIBLE_DEVICES.
    as_its_error = _UNUSABLE_GPU if failure.has_its_gpus else _VANISHED_GPU
    if has_gpus and (line := _line_with(_BROKEN_GPU, failure.tail) or _line_with(as_its_error, error)):
        return NodeFault(kind=Fault.GPU, nodes=[node], evidence=line)
    if line := _line_with(_BROKEN_MOUNT, error):
        return NodeFault(kind=Fault.FILES, nodes=[node], evidence=line)
    return None


def in_launch(srun_said: str, nodes: list[str]) -> NodeFault | None:
    """Return the fault of the nodes on which srun could start no launcher. If that is all of them, it is the job's."""
    named = {first or second for first, second in _NOT_LAUNCHED.findall(srun_said)}
    if not named or not named < set(nodes):
        return None
    return NodeFault(kind=Fault.START, nodes=sorted(named), evidence=_line_with(_NOT_LAUNCHED, srun_said) or "")


def _is_sound(run: EndedAttempt, kind: Fault, is_service: bool) -> bool:
    if is_service:  # It saves no checkpoints.
        return run.fault is None or run.seconds >= _SOUND_RUN
    # Nodes die for reasons of their own, so any progress clears the job of a death.
    return run.progressed and (kind is Fault.SILENT or run.seconds >= _SOUND_RUN)


def in_a_row(runs: Sequence[EndedAttempt], is_service: bool = False) -> int:
    """Count the nodes that have failed a job as its last run's did, with no sound run in between.

    A job may be unable to leave its node, so the times that one node has failed it count too, if they are more.
    """
    last = runs[-1].fault
    if last is None:
        return 0
    found = Counter[tuple[str, ...]]()
    for run in reversed(runs):
        if run.fault and run.fault.kind is last.kind:
            found[tuple(run.fault.nodes)] += 1
        if _is_sound(run, last.kind, is_service):
            break
    return max(len(found), *found.values())
