"""--after. Slurm holds the job until the others have ended, and the job itself judges whether they completed.

afterok would not do: it fails for good when one task is cancelled by a preemption and resubmitted.
"""

from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.runtime.channel import Signals
from computeai_hpc.runtime.supervisor.allocations.base import Allocation
from computeai_hpc.storage.workspace.history import DamagedJobError, JobRecords, TaskRecords
from computeai_hpc.storage.workspace.layout import Workspace
from computeai_hpc.storage.workspace.records import Handover


def name_mark(reference: str) -> str:
    """Return the name of the file which says that this job or task had completed when it was removed."""
    return reference.replace("/", "@")


def remaining(history: TaskRecords) -> list[str]:
    """Return what a job comes after, less the jobs that had completed when they were removed."""
    met = files.names_in(history.folder.met)
    return [reference for reference in history.plan.after if name_mark(reference) not in met]


def incomplete(workspace: Workspace, references: list[str]) -> list[TaskRecords]:
    """Return the tasks that have not completed, among those that the references name as ID or ID/TASK."""
    histories: list[TaskRecords] = []
    for reference in references:
        job_id, _, task = reference.partition("/")
        records = JobRecords(workspace.job(job_id))
        named = [TaskRecords(records, int(task))] if task else list(records.task_records())
        # A search has done its work once one trial has completed and the others were stopped.
        is_any_complete = any(history.has_completed for history in named)
        histories += [history for history in named if not (is_any_complete and history.has_ended_well)]
    return histories


def wait_until_met(history: TaskRecords, allocation: Allocation, signals: Signals) -> bool:
    """Return whether the job may start. If it may not, it has been sent back to the queue, or barred for good."""
    # This file saves each task of a sweep from reading the records of all the other jobs.
    cleared = history.folder.request(history.number, "cleared")
    while not cleared.exists():
        try:
            awaited, unfinished = _check_awaited(history, allocation)
        except ComputeAIError as error:
            allocation.hand_over(Handover(barred=True, detail=error.title))
            return False
        if not awaited:
            cleared.touch()
        elif not unfinished:
            allocation.hand_over(Handover(barred=True, detail=f"{awaited[0].name} did not complete"))
            return False
        elif allocation.slurm_id:
            allocation.resubmit("afterany:" + ":".join(unfinished))
            return False
        elif signals.wait_for_termination(0.5):
            return False
    return True


def _check_awaited(history: TaskRecords, allocation: Allocation) -> tuple[list[TaskRecords], list[str]]:
    """Return the tasks that have not completed and, if all may yet, the scheduler's names for those that it has."""
    awaited = _read_awaited(history)
    # A stopped trial bars nothing while another of its sweep may yet complete.
    unstopped = [task for task in awaited if not task.is_stopped]
    if unstopped and not any(task.recorded_ending for task in unstopped):
        unfinished = allocation.find_unfinished(unstopped)
        if unfinished:
            return awaited, unfinished
    # The records are read again, since a task may have completed after they were first read.
    return _read_awaited(history), []


def _read_awaited(history: TaskRecords) -> list[TaskRecords]:
    try:
        return incomplete(history.folder.workspace, remaining(history))
    except DamagedJobError:
        # One of the jobs may have been removed just now, and is then marked as met.
        return incomplete(history.folder.workspace, remaining(history))
