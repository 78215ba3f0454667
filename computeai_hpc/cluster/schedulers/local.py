"""Without Slurm, a supervisor is a detached process on this machine: one for each part of a submission."""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from computeai_hpc.cluster.schedulers.base import (
    ClusterAccess,
    Presence,
    Scheduler,
    SubmissionPart,
    TaskObservation,
    is_being_submitted,
)
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.storage.workspace.history import JobRecords, TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder
from computeai_hpc.storage.workspace.records import LocalProcess, Receipt

if TYPE_CHECKING:
    from computeai_hpc.cluster.schedulers.snapshot import QueueSnapshot

_MAX_STOP_SECONDS = 40  # The ranks of a cancelled task have a while to save.


class LocalScheduler(Scheduler):
    """Starts each supervisor at once, controls it by signals, and knows that it lives by the lock that it holds."""

    name = "local"
    has_queue = False
    has_compute_nodes = False
    has_accounts = False

    def submit(self, site: ClusterAccess, part: SubmissionPart, receipt: Receipt) -> str:
        job = part.job
        # The supervisor inherits the lock, which ends when it does. A pid could be given to another process.
        with _lock_file(job, part.request, part.number).open("wb") as lock, job.scheduler_log(None).open("ab") as log:
            fcntl.flock(lock, fcntl.LOCK_EX)
            supervisor = subprocess.Popen(
                [*part.supervisor, str(part.number)],
                cwd=job.path,
                env=part.environ,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
        receipt.processes.append(LocalProcess(os.uname().nodename, supervisor.pid))
        return ""

    def cancel(self, site: ClusterAccess, queue: QueueSnapshot, tasks: list[TaskRecords], is_whole_job: bool) -> None:
        array = tasks[0].plan.array
        has_other_tasks = not is_whole_job and array and array.pack > 1
        # A supervisor that has other tasks to run is only told to read the job's requests again.
        signal_number = signal.SIGUSR2 if has_other_tasks else signal.SIGTERM
        for request, part in {(task.number, task.part(task.number)) for task in tasks}:
            _send_signal(tasks[0].records, request, part, signal_number)

    def requeue(self, site: ClusterAccess, tasks: list[TaskRecords]) -> None:
        for request, part in {(task.number, task.part(task.number)) for task in tasks}:
            _send_signal(tasks[0].records, request, part, signal.SIGUSR1)

    def snapshot(self, queue: QueueSnapshot) -> None:
        """Do nothing, since a supervisor's lock always shows its present state."""

    def observe(self, task: TaskRecords, queue: QueueSnapshot) -> TaskObservation:
        part = task.part(task.number)
        if is_alive(task.folder, task.number, part):
            return TaskObservation(Presence.RUNNING if task.last else Presence.NO_NEWS)
        if task.last or part < len(task.records.receipt(task.number).processes):
            return TaskObservation(Presence.JUST_ENDED if task.again().recorded_ending else Presence.GONE)
        if is_being_submitted(task.records, task.number):
            return TaskObservation(Presence.NO_NEWS)
        return TaskObservation(Presence.NOT_SUBMITTED)

    def is_unconfirmed(self, records: JobRecords, request: int) -> bool:
        """Return False, since a supervisor is found by its lock even if the receipt lacks it."""
        return False

    def list_resume_conditions(self, tasks: list[TaskRecords], queue: QueueSnapshot) -> list[str]:
        """Return no dependency, since there is no queue to hold the new submission in."""
        return []

    def wait_before_resume(self, tasks: list[TaskRecords]) -> None:
        _wait_for_tasks(tasks)

    def wait_until_stopped(self, site: ClusterAccess, queue: QueueSnapshot, tasks: list[TaskRecords]) -> None:
        _wait_for_tasks(tasks)

    def has_job(self, job: JobFolder, queue: QueueSnapshot) -> bool:
        return any(map(_is_locked, job.requests.glob("*.lock")))

    def suggest_stopping(self, site: ClusterAccess, queue: QueueSnapshot, job: JobFolder) -> str:
        return "again once it has ended"


def is_alive(job: JobFolder, request: int, part: int) -> bool:
    """Return whether the supervisor of this part of a submission is running."""
    return _is_locked(_lock_file(job, request, part))


def _lock_file(job: JobFolder, request: int, part: int) -> Path:
    return job.request(request, f"{part}.lock")


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    return False


def _send_signal(records: JobRecords, request: int, part: int, signal_number: int) -> None:
    processes = records.receipt(request).processes
    if part >= len(processes):
        return
    supervisor = processes[part]
    if supervisor.host != os.uname().nodename:
        raise ComputeAIError(f"this job runs on {supervisor.host}", fix=f"the same command on {supervisor.host}")
    if is_alive(records.folder, request, part):
        with suppress(ProcessLookupError):
            os.kill(supervisor.pid, signal_number)


def _wait_for_tasks(tasks: list[TaskRecords]) -> None:
    deadline = time.monotonic() + _MAX_STOP_SECONDS
    for task in tasks:
        # In a sweep the supervisor may go on with other tasks, so only the task's own attempt is waited for.
        is_in_sweep = len(task.records.tasks) > 1
        if is_in_sweep and (not task.last or task.last.ended):
            continue
        while is_alive(task.folder, task.number, task.part(task.number)):
            if is_in_sweep and task.again().attempts[-1].ended:
                break
            if time.monotonic() > deadline:
                raise ComputeAIError(f"{task.name} is still ending", fix="again in a moment")
            time.sleep(0.05)
