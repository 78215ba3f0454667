"""Tell a node's faults from the script's, and see when one fault follows a job from node to node."""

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


def _find_evidence(symptom: re.Pattern[str], text: str) -> str | None:
    """Return the last line that shows the symptom."""
    lines = [line.strip() for line in text.splitlines() if symptom.search(line)]
    return lines[-1][:300] if lines else None


def find_in_output(failure: RankExit, node: str, has_gpus: bool) -> NodeFault | None:
    """Return the fault that a failed rank's output blames on its node, if any."""
    error = causes.final_error(failure)
    if has_gpus:
        # A script can hide its GPUs from itself, with CUDA_VISIBLE_DEVICES.
        symptom = _UNUSABLE_GPU if failure.has_its_gpus else _VANISHED_GPU
        evidence = _find_evidence(_BROKEN_GPU, failure.tail) or _find_evidence(symptom, error)
        if evidence:
            return NodeFault(kind=Fault.GPU, nodes=[node], evidence=evidence)
    evidence = _find_evidence(_BROKEN_MOUNT, error)
    if evidence:
        return NodeFault(kind=Fault.FILES, nodes=[node], evidence=evidence)
    return None


def find_in_srun_output(output: str, nodes: list[str]) -> NodeFault | None:
    """Return the fault of the nodes on which srun could start no launcher. If that is all, the job is to blame."""
    failed = {first or second for first, second in _NOT_LAUNCHED.findall(output)}
    if not failed or not failed < set(nodes):
        return None
    return NodeFault(kind=Fault.START, nodes=sorted(failed), evidence=_find_evidence(_NOT_LAUNCHED, output) or "")


def _has_run_soundly(attempt: EndedAttempt, kind: Fault, saves_checkpoints: bool) -> bool:
    """Return whether the attempt shows that faults of this kind do not follow the job."""
    has_run_long = attempt.seconds >= _SOUND_RUN
    if not saves_checkpoints:
        return attempt.fault is None or has_run_long
    # Nodes die for reasons of their own, so any progress clears the job of a node's death.
    return attempt.progressed and (kind is Fault.SILENT or has_run_long)


def count_in_a_row(attempts: Sequence[EndedAttempt], saves_checkpoints: bool = True) -> int:
    """Count the nodes that have failed a job as the last attempt's did, with no sound attempt in between.

    A job may be unable to leave its node, so the times that one node has failed it count too, if they are more.
    """
    last = attempts[-1].fault
    if last is None:
        return 0
    faults_by_nodes = Counter[tuple[str, ...]]()
    for attempt in reversed(attempts):
        if attempt.fault and attempt.fault.kind is last.kind:
            faults_by_nodes[tuple(attempt.fault.nodes)] += 1
        if _has_run_soundly(attempt, last.kind, saves_checkpoints):
            break
    return max(len(faults_by_nodes), *faults_by_nodes.values())
