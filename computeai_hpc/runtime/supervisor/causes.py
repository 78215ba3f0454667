"""Why an attempt ended, from what the ranks and Slurm said. Pure."""

import re
import signal
from itertools import pairwise, takewhile

from computeai_hpc.cluster.schedulers.slurm.queue import QueueEntry
from computeai_hpc.cluster.schedulers.slurm.states import translate
from computeai_hpc.common import files
from computeai_hpc.storage.workspace.records import Cause, RankExit

_TRACEBACK = "Traceback (most recent call last)"
_LEADS_ON = re.compile(r"The above exception was the direct cause|During handling of the above exception")
_LAST_LINES = 15
_MOST_PARTING_LINES = 60  # A script that prints more after a traceback has gone on.
# What a rank says when another rank has died, or a wrapper when its child has.
_SECOND_HAND = re.compile(
    r"Connection (closed|reset) by (remote )?peer|remote process exited|NCCL communicator was aborted"
    r"|DistNetworkError|DistStoreError|Watchdog caught collective|ChildFailedError|SignalException"
    r"|gloo/transport/tcp|CalledProcessError"
)
_SYMPTOMS = {
    Cause.GPU_OUT_OF_MEMORY: r"(CUDA|HIP)( error:)? out of memory|CUDA_ERROR_OUT_OF_MEMORY|CUBLAS_STATUS_ALLOC_FAILED"
    r"|torch\.(cuda\.)?OutOfMemoryError|OOM when allocating.*device:GPU|RESOURCE_EXHAUSTED: Out of memory",
    Cause.OUT_OF_MEMORY: r"MemoryError\b|can't allocate memory|Cannot allocate memory|std::bad_alloc"
    r"|OOM when allocating",
    Cause.DISK_FULL: r"No space left on device|Disk quota exceeded",
}
_SLURM_OUT_OF_MEMORY = re.compile(r"oom[-_]kill|Out Of Memory|[Ee]xceeded (job |step )?memory limit")
_SLURM_ENDING = re.compile(r"\*\*\* (JOB|STEP) \S+ ON \S+ (?:CANCELLED|FAILED)([^*]*)\*\*\*")
_DUE_TO = {
    "PREEMPTION": Cause.PREEMPTED,
    "NODE FAILURE": Cause.NODE_FAILURE,
    "REQUEUE": Cause.REQUEUED,
    "TIME LIMIT": Cause.TIME_LIMIT,
}


def _lines(tail: str) -> list[str]:
    return [line.rpartition("\r")[2] for line in tail.replace("\r\n", "\n").rstrip().split("\n")]


def _tracebacks(lines: list[str]) -> list[list[str]]:
    """Return each traceback with the lines that follow it, up to the last that is the rank's own."""
    starts = [number for number, line in enumerate(lines) if _TRACEBACK in line]
    blocks = [lines[start:end] for start, end in pairwise([*starts, len(lines)])]
    own = [at for at, block in enumerate(blocks) if not _SECOND_HAND.search("\n".join(block))]
    return blocks[: own[-1] + 1] if own else blocks


def _was_survived(traceback: list[str]) -> bool:
    after = takewhile(lambda line: 'File "' not in line, reversed(traceback))
    return sum("frame #" not in line for line in after) > _MOST_PARTING_LINES


def final_error(end: RankExit) -> str:
    """Return the error that ended a rank, with those that led to it. One that we stopped may have none."""
    lines = _lines(end.tail)
    blocks = _tracebacks(lines)
    if not blocks or _was_survived(blocks[-1]):
        return "" if end.stopped else "\n".join(lines[-_LAST_LINES:])
    chain = blocks.pop()
    while blocks and _LEADS_ON.search("\n".join(blocks[-1][-3:])):
        chain = blocks.pop() + chain
    return "\n".join(chain)


def excerpt(tail: str, most: int = 60) -> str:
    """The traceback that ended a rank, or else its last lines."""
    lines = _lines(tail)
    chosen = (_tracebacks(lines) or [lines[-_LAST_LINES:]])[-1]
    if len(chosen) > most:
        chosen = [*chosen[: most // 2], "...", *chosen[-most // 2 :]]
    return "\n".join(chosen)


def first_failure(exits: list[RankExit]) -> RankExit | None:
    """Of exits in the order heard. A crashing rank can be slower to exit than the ranks that it takes down."""
    failed = [end for end in exits if end.code and (not end.stopped or _TRACEBACK in end.tail)]
    return min(failed, key=lambda end: (bool(_SECOND_HAND.search(excerpt(end.tail))), end.stopped), default=None)


def classify_failure(failure: RankExit, disk_full: bool) -> Cause:
    if not failure.started:
        return Cause.NOT_STARTED
    report = excerpt(failure.tail)
    killed = failure.code in (-signal.SIGKILL, 128 + signal.SIGKILL) or re.search("SIGKILL|Killed", failure.tail)
    if failure.oom_killed and killed:
        return Cause.OUT_OF_MEMORY
    named = next((cause for cause, symptom in _SYMPTOMS.items() if re.search(symptom, report)), None)
    # torch.save on a full disk says only that its position in the file is unexpected.
    return named or (Cause.DISK_FULL if disk_full or failure.disk_full else Cause.CRASHED)


def in_slurm_log(log: str) -> Cause | None:
    if _SLURM_OUT_OF_MEMORY.search(log):
        return Cause.OUT_OF_MEMORY
    endings = list(_SLURM_ENDING.finditer(log))
    ending = next((match for match in endings if match[1] == "JOB"), endings[0] if endings else None)
    # srun ends the step itself when a launcher is killed. Only the first node says so, and only if it has others left.
    own_doing = re.search("Terminating StepId|TASK FAILURE", log[: ending.end()] if ending else log)
    if ending is None:
        return Cause.LOST if own_doing else None
    if cause := next((cause for words, cause in _DUE_TO.items() if words in ending[2]), None):
        return cause
    return Cause.LOST if own_doing and ending[1] == "STEP" else Cause.CANCELLED


def ended_by_slurm(log: str) -> Cause | None:
    """Return why Slurm is ending the whole job, where its own line in the log gives the reason."""
    reasons = [match[2] for match in _SLURM_ENDING.finditer(log) if match[1] == "JOB"]
    return next((cause for words, cause in _DUE_TO.items() if reasons and words in reasons[0]), None)


def was_requeued(entry: QueueEntry | None, restarts: int) -> bool:
    return entry is not None and (entry.restarts > restarts or entry.state == "PENDING")


def classify_interruption(entry: QueueEntry | None, restarts: int, log: str) -> Cause | None:
    """What Slurm has done to the job, if anything. `entry` is None when the controller did not answer."""
    logged = in_slurm_log(log)
    # A step's line reads the same at the start of grace time as after an scancel.
    if entry is None and logged is Cause.CANCELLED and "*** JOB " not in log:
        return None
    if entry is None or logged is Cause.OUT_OF_MEMORY:
        return logged
    if ended := translate(entry.state)[1]:
        return ended
    if was_requeued(entry, restarts):
        if logged in (Cause.PREEMPTED, Cause.NODE_FAILURE):
            return logged
        return Cause.PREEMPTED if entry.preempt_time else Cause.REQUEUED
    if entry.state != "COMPLETING":
        return Cause.PREEMPTED if entry.preempt_time else logged
    # An scancel in grace time differs from the grace running out by its EndTime, but only to the second.
    if entry.preempt_time and entry.end_time == entry.preempt_time:
        return logged or Cause.PREEMPTED
    return logged or Cause.CANCELLED


def classify_failed_start(error: Exception) -> Cause:
    return Cause.DISK_FULL if isinstance(error, OSError) and error.errno in files.FULL else Cause.NOT_STARTED
