"""Ask squeue and sacct about jobs, always for explicit fields."""

import os
import re
from collections.abc import Mapping

import msgspec

from computeai_hpc.schedulers.slurm import commands
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.spec.units import slurm_seconds

# The path is last, because it alone may hold the separator.
_FIELDS = (
    "JobArrayID", "State", "RestartCnt", "StartTime", "EndTime", "PreemptTime", "TimeLeft", "Partition",
    "Reason", "Command",
)  # fmt: skip
_SEPARATOR = "|~"
_SQUEUE = [
    "squeue",
    "--noheader",
    "--all",
    "--array",
    "--states=all",
    "--Format=" + ",".join(f"{f}:{_SEPARATOR}" for f in _FIELDS),
]


class QueueEntry(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    state: str
    restarts: int = 0
    start_time: int | None = None
    end_time: int | None = None
    preempt_time: int | None = None
    seconds_left: int | None = None
    partition: str = ""
    reason: str = ""
    script: str = ""


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


def parse(output: str) -> list[QueueEntry]:
    entries = []
    for line in output.split("\n"):
        values = line.removesuffix(_SEPARATOR).split(_SEPARATOR, len(_FIELDS) - 1)
        if len(values) == len(_FIELDS):
            job_id, state, restarts, start, end, preempt, left, partition, reason, script = values
            entry = QueueEntry(
                id=job_id,
                state=state,
                restarts=_number(restarts) or 0,
                start_time=_number(start),
                end_time=_number(end),
                preempt_time=_number(preempt),
                seconds_left=slurm_seconds(left),
                partition=partition,
                reason="" if reason == "None" else reason,
                script=script,
            )
            entries.append(entry)
    return entries


def my_jobs(environ: Mapping[str, str]) -> list[QueueEntry]:
    return parse(commands.run([*_SQUEUE, f"--user={os.getuid()}"], environ))


def one_job(slurm_id: str, environ: Mapping[str, str], timeout: float) -> QueueEntry | None:
    entries = parse(commands.run([*_SQUEUE, f"--jobs={slurm_id}"], environ, timeout))
    return next((entry for entry in entries if entry.id == slurm_id), None)


def accounted_states(slurm_ids: list[str], environ: Mapping[str, str]) -> dict[str, str]:
    """The state of each job's latest run. An array's own id stands for its elements."""
    command = ["sacct", "--noheader", "--parsable2", "--allocations", "--format=JobID,State"]
    states: dict[str, str] = {}
    for line in commands.run([*command, "--jobs=" + ",".join(slurm_ids)], environ, timeout=20).splitlines():
        slurm_id, _, state = line.partition("|")
        if unstarted := re.fullmatch(r"(\d+)_\[([\d,:-]+)(%\d+)?\]", slurm_id):
            states |= {f"{unstarted[1]}_{index}": state for index in TaskSet.parse(unstarted[2])}
        else:
            states[slurm_id] = state
    return states


def dependents(slurm_id: str, environ: Mapping[str, str]) -> dict[str, str]:
    """The user's waiting jobs that name this one, each with its --dependency."""
    fields = "--Format=ArrayJobID:|,Dependency:"
    lines = commands.run(["squeue", "--noheader", "--all", "--states=PD", f"--user={os.getuid()}", fields], environ)
    pairs = (re.sub(r"\(\w+\)|_\*", "", line).strip().partition("|")[::2] for line in lines.splitlines())
    return {job: text for job, text in pairs if slurm_id in re.split("[:,?+]", text)}
