"""Name the cause of an attempt's end, from what the ranks and Slurm have printed. This module is pure."""

import re
import signal
from itertools import pairwise, takewhile

from computeai_hpc.cluster.schedulers.slurm.queue import QueueEntry
from computeai_hpc.cluster.schedulers.slurm.states import translate
from computeai_hpc.common import files
from computeai_hpc.storage.workspace.records import Cause, RankExit

_TRACEBACK = "Traceback (most recent call last)"
_CHAINED = re.compile(r"The above exception was the direct cause|During handling of the above exception")
_LAST_LINES = 15
_MOST_LINES_AFTER_TRACEBACK = 60  # A script that prints more after a traceback has gone on.
# A rank prints these when another rank has died, and a wrapper when its child has.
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
_KILLED_CODES = (-signal.SIGKILL, 128 + signal.SIGKILL)
_SLURM_OUT_OF_MEMORY = re.compile(r"oom[-_]kill|Out Of Memory|[Ee]xceeded (job |step )?memory limit")
_SLURM_ENDING = re.compile(r"\*\*\* (?P<what>JOB|STEP) \S+ ON \S+ (?:CANCELLED|FAILED)(?P<reason>[^*]*)\*\*\*")
# srun ends the step itself when a launcher is killed. Only the first node says so, and only if it has tasks left.
_ENDED_BY_SRUN = re.compile("Terminating StepId|TASK FAILURE")
_SLURM_REASONS = {
    "PREEMPTION": Cause.PREEMPTED,
    "NODE FAILURE": Cause.NODE_FAILURE,
    "REQUEUE": Cause.REQUEUED,
    "TIME LIMIT": Cause.TIME_LIMIT,
}


def _split_lines(tail: str) -> list[str]:
    """Return the lines as a terminal would show them, with only the last state of each progress bar."""
    return [line.rpartition("\r")[2] for line in tail.replace("\r\n", "\n").rstrip().split("\n")]


def _split_tracebacks(lines: list[str]) -> list[list[str]]:
    """Return each traceback with the lines that follow it, up to the last that is the rank's own."""
    starts = [number for number, line in enumerate(lines) if _TRACEBACK in line]
    blocks = [lines[start:end] for start, end in pairwise([*starts, len(lines)])]
    own = [index for index, block in enumerate(blocks) if not _SECOND_HAND.search("\n".join(block))]
    if own:
        return blocks[: own[-1] + 1]
    return blocks


def _was_survived(traceback: list[str]) -> bool:
    after_last_frame = takewhile(lambda line: 'File "' not in line, reversed(traceback))
    # PyTorch's C++ frames are part of the error.
    return sum("frame #" not in line for line in after_last_frame) > _MOST_LINES_AFTER_TRACEBACK


def final_error(rank_exit: RankExit) -> str:
    """Return the error that ended a rank, with those that led to it. A rank that was told to stop may have none."""
    lines = _split_lines(rank_exit.tail)
    blocks = _split_tracebacks(lines)
    if not blocks or _was_survived(blocks[-1]):
        return "" if rank_exit.stopped else "\n".join(lines[-_LAST_LINES:])
    chain = blocks.pop()
    while blocks and _CHAINED.search("\n".join(blocks[-1][-3:])):
        chain = blocks.pop() + chain
    return "\n".join(chain)


def excerpt(tail: str, most: int = 60) -> str:
    """Return the traceback that ended a rank, or else its last lines."""
    lines = _split_lines(tail)
    tracebacks = _split_tracebacks(lines)
    chosen = tracebacks[-1] if tracebacks else lines[-_LAST_LINES:]
    if len(chosen) > most:
        chosen = [*chosen[: most // 2], "...", *chosen[-most // 2 :]]
    return "\n".join(chosen)


def first_failure(exits: list[RankExit]) -> RankExit | None:
    """Return the exit of the rank that failed first, given the exits in the order in which they were reported.

    A crashing rank can be slower to exit than the ranks that it takes down, so their errors are put last.
    """

    def has_failed(rank_exit: RankExit) -> bool:
        return rank_exit.code != 0 and (not rank_exit.stopped or _TRACEBACK in rank_exit.tail)

    def innocence(rank_exit: RankExit) -> tuple[bool, bool]:
        is_second_hand = bool(_SECOND_HAND.search(excerpt(rank_exit.tail)))
        return is_second_hand, rank_exit.stopped

    return min(filter(has_failed, exits), key=innocence, default=None)


def classify_failure(failure: RankExit, disk_full: bool) -> Cause:
    """Return the cause of a rank's failure. `disk_full` says that the task's folders can take no more."""
    if not failure.started:
        return Cause.NOT_STARTED
    was_killed = failure.code in _KILLED_CODES or re.search("SIGKILL|Killed", failure.tail)
    if failure.oom_killed and was_killed:
        return Cause.OUT_OF_MEMORY
    error = excerpt(failure.tail)
    for cause, symptom in _SYMPTOMS.items():
        if re.search(symptom, error):
            return cause
    # torch.save on a full disk says only that its position in the file is unexpected.
    if disk_full or failure.disk_full:
        return Cause.DISK_FULL
    return Cause.CRASHED


def classify_failed_start(error: Exception) -> Cause:
    if isinstance(error, OSError) and error.errno in files.FULL:
        return Cause.DISK_FULL
    return Cause.NOT_STARTED


def _find_job_ending(log: str) -> re.Match[str] | None:
    """Return Slurm's first line about the end of the whole job, as opposed to the end of a step."""
    return next((ending for ending in _SLURM_ENDING.finditer(log) if ending["what"] == "JOB"), None)


def _parse_reason(ending: re.Match[str]) -> Cause | None:
    return next((cause for words, cause in _SLURM_REASONS.items() if words in ending["reason"]), None)


def in_slurm_log(log: str) -> Cause | None:
    """Return why the job or its step has ended, if the scheduler's log shows that."""
    if _SLURM_OUT_OF_MEMORY.search(log):
        return Cause.OUT_OF_MEMORY
    ending = _find_job_ending(log) or _SLURM_ENDING.search(log)
    if ending is None:
        return Cause.LOST if _ENDED_BY_SRUN.search(log) else None
    reason = _parse_reason(ending)
    if reason:
        return reason
    if ending["what"] == "STEP" and _ENDED_BY_SRUN.search(log[: ending.end()]):
        return Cause.LOST
    return Cause.CANCELLED


def ended_by_slurm(log: str) -> Cause | None:
    """Return why Slurm is ending the whole job, where its own line in the log gives the reason."""
    ending = _find_job_ending(log)
    return _parse_reason(ending) if ending else None


def was_requeued(entry: QueueEntry | None, restarts: int) -> bool:
    """Return whether Slurm has requeued the job since it started with so many restarts."""
    return entry is not None and (entry.restarts > restarts or entry.state == "PENDING")


def classify_interruption(entry: QueueEntry | None, restarts: int, log: str) -> Cause | None:
    """Return what Slurm has done to the job, if anything. `entry` is None when the controller did not answer."""
    logged = in_slurm_log(log)
    if entry is None:
        # A step's line reads the same at the start of grace time as after an scancel.
        is_ambiguous = logged is Cause.CANCELLED and "*** JOB " not in log
        return None if is_ambiguous else logged
    if logged is Cause.OUT_OF_MEMORY:
        return logged
    _, final_cause = translate(entry.state)
    if final_cause:
        return final_cause
    if was_requeued(entry, restarts):
        return _classify_requeue(entry, logged)
    if entry.state == "COMPLETING":
        return logged or _classify_completing(entry)
    return Cause.PREEMPTED if entry.preempt_time else logged


def _classify_requeue(entry: QueueEntry, logged: Cause | None) -> Cause:
    if logged is Cause.NODE_FAILURE:
        return Cause.NODE_FAILURE
    if logged is Cause.PREEMPTED or entry.preempt_time:
        return Cause.PREEMPTED
    return Cause.REQUEUED


def _classify_completing(entry: QueueEntry) -> Cause:
    # An scancel in grace time differs from the grace running out by its EndTime, but only to the second.
    if entry.preempt_time and entry.end_time == entry.preempt_time:
        return Cause.PREEMPTED
    return Cause.CANCELLED
