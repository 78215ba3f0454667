"""Slurm, as a Scheduler."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from computeai_hpc.cluster.schedulers.base import (
    ClusterAccess,
    Scheduler,
    SubmissionPart,
    TaskObservation,
    is_being_submitted,
)
from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.common import log
from computeai_hpc.errors import ComputeAIError, UnreachableError
from computeai_hpc.storage.workspace.layout import JobFolder
from computeai_hpc.storage.workspace.records import Receipt

if TYPE_CHECKING:
    from computeai_hpc.cluster.schedulers.snapshot import QueueSnapshot
    from computeai_hpc.storage.workspace.history import JobRecords, TaskRecords


class SlurmScheduler(Scheduler):
    """Submits a job's sbatch file, and finds the job in the queue by the path of that file."""

    name = "slurm"
    has_queue = True
    has_compute_nodes = True
    has_accounts = True

    def submit(self, site: ClusterAccess, part: SubmissionPart, receipt: Receipt) -> str:
        """Raise SlurmRefusal if Slurm does not take the part, and NoAnswer if that is unknown."""
        script = part.job.request(part.request, "sbatch")
        flags = [f"--{name}={value}" for name, value in part.flags.items()]
        try:
            slurm_id, message = commands.sbatch(script, part.environ, *flags, part=part.number)
        except commands.NoAnswer as error:
            found = _find_new_job(site, str(script), receipt.slurm_ids)
            if found is None:
                advice = "The job may yet appear. It will not run twice, even if you repeat this command."
                detail = f"{error.detail}\n{advice}".strip()
                raise commands.NoAnswer(error.title, detail, f"computeai status {part.name}") from None
            receipt.slurm_ids.append(found)
            return ""
        receipt.slurm_ids.append(slurm_id)
        return message

    def cancel(self, site: ClusterAccess, queue: QueueSnapshot, tasks: list[TaskRecords], is_whole_job: bool) -> None:
        self.snapshot(queue)
        live_ids = queue.list_live_ids(tasks[0].folder)
        if is_whole_job:
            arguments = list(dict.fromkeys(slurm_id.partition("_")[0] for slurm_id in live_ids))
        else:
            arguments = _scancel_arguments_for_task(tasks[0], live_ids)
        if arguments:
            with log.on_error("scancel was refused, as it is for a job that has just ended", commands.SlurmRefusal):
                commands.run(["scancel", *arguments], site.environ)

    def requeue(self, site: ClusterAccess, tasks: list[TaskRecords]) -> None:
        if tasks:
            # Tasks that run side by side share a Slurm job.
            slurm_ids = ",".join(dict.fromkeys(task.slurm_ids[-1] for task in tasks))
            commands.run(["scontrol", "requeue", slurm_ids], site.environ)

    def snapshot(self, queue: QueueSnapshot) -> None:
        if queue.view.error:
            raise UnreachableError("Slurm cannot be reached", queue.view.error, "again in a few minutes")

    def observe(self, task: TaskRecords, queue: QueueSnapshot) -> TaskObservation:
        # It is imported here to keep it out of a submit's start-up.
        from computeai_hpc.cluster.schedulers.slurm.observation import observe_task

        return observe_task(task, queue)

    def is_unconfirmed(self, records: JobRecords, request: int) -> bool:
        array = records.submissions[request].plan.array
        parts = array.parts if array else 1
        return len(records.receipt(request).slurm_ids) < parts and not is_being_submitted(records, request)

    def list_resume_conditions(self, tasks: list[TaskRecords], queue: QueueSnapshot) -> list[str]:
        if not queue.is_loaded:
            return []
        live_ids = set(queue.list_live_ids(tasks[0].folder))
        # The ranks of a cancelled job may still be saving.
        last_ids = {slurm_id for task in _with_open_attempt(tasks) for slurm_id in task.slurm_ids[-1:]}
        ending_ids = last_ids & live_ids
        array = tasks[0].plan.array
        if array and array.max_parallel and live_ids - ending_ids:
            # The new array waits for the sweep's other arrays, so that --max-parallel holds.
            return ["singleton"]
        if ending_ids:
            return [f"afterany:{':'.join(sorted(ending_ids))}"]
        return []

    def wait_before_resume(self, tasks: list[TaskRecords]) -> None:
        """Do nothing, since Slurm holds the new submission until its dependencies are met."""

    def wait_until_stopped(self, site: ClusterAccess, queue: QueueSnapshot, tasks: list[TaskRecords]) -> None:
        ending = _with_open_attempt(tasks)
        if not ending or not self.has_job(tasks[0].folder, queue):
            return
        deadline = time.monotonic() + site.cluster().kill_wait + 5
        while ending and time.monotonic() < deadline:
            time.sleep(0.2)
            ending = [task for task in ending if not task.again().attempts[-1].ended]
        if ending and self.has_job(tasks[0].folder, queue.again()):
            raise ComputeAIError(f"{tasks[0].job.name} is still ending", fix="again in a moment")

    def has_job(self, job: JobFolder, queue: QueueSnapshot) -> bool:
        self.snapshot(queue)
        return bool(queue.list_live_ids(job))

    def suggest_stopping(self, site: ClusterAccess, queue: QueueSnapshot, job: JobFolder) -> str:
        return " ".join(["scancel", *commands.cluster_flags(site.environ), *queue.list_live_ids(job)[:10]])


def _find_new_job(site: ClusterAccess, script: str, known_ids: list[str]) -> str | None:
    """Return the id of a job that runs this sbatch file and is not among the known ones."""
    with log.on_error("cannot look in the queue for a job whose sbatch got no answer", UnreachableError):
        for entry in site.queries.my_jobs(site.environ):
            if entry.script == script and entry.array_id not in known_ids:
                return entry.array_id
    return None


def _scancel_arguments_for_task(task: TaskRecords, live_ids: list[str]) -> list[str]:
    """Return the arguments with which scancel stops one task of a sweep, or none if it has nothing to do."""
    slurm_ids = [slurm_id for slurm_id in task.again().slurm_ids if slurm_id in live_ids]
    array = task.plan.array
    if array is None or array.pack <= 1:
        return slurm_ids
    # The supervisor has other tasks to run, so it is only told to read the job's requests again.
    # A job that has not started is left alone, because scancel would wait for it.
    if slurm_ids and _with_open_attempt([task]):
        return ["--batch", "--signal=USR2", "--state=RUNNING", *slurm_ids]
    return []


def _with_open_attempt(tasks: list[TaskRecords]) -> list[TaskRecords]:
    """Return the tasks whose last attempt has recorded no ending."""
    return [task for task in tasks if task.last and not task.last.ended]
