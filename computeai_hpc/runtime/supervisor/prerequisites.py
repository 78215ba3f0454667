"""--after. Slurm holds the job until the others have ended; whether they completed is judged here.

afterok would not do: it fails for good when one task is cancelled by a preemption and resubmitted.
"""

from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.runtime.channel import Signals
from computeai_hpc.runtime.supervisor.allocations import Allocation
from computeai_hpc.storage.workspace.history import DamagedJobError, JobRecords, TaskRecords
from computeai_hpc.storage.workspace.layout import Workspace
from computeai_hpc.storage.workspace.records import Handover, Outcome


def mark_of(reference: str) -> str:
    return reference.replace("/", "@")


def remaining(history: TaskRecords) -> list[str]:
    """Return what a job comes after, less the jobs that had completed when they were removed."""
    met = files.names_in(history.folder.met)
    return [reference for reference in history.plan.after if mark_of(reference) not in met]


def incomplete(workspace: Workspace, references: list[str]) -> list[TaskRecords]:
    histories: list[TaskRecords] = []
    for job_id, _, task in (reference.partition("/") for reference in references):
        records = JobRecords(workspace.job(job_id))
        histories += [TaskRecords(records, int(task))] if task else records.histories()
    return [history for history in histories if not history.ending or history.ending.outcome is not Outcome.DONE]


def _awaited(history: TaskRecords) -> list[TaskRecords]:
    try:
        return incomplete(history.folder.workspace, remaining(history))
    except DamagedJobError:  # It may have been removed just now.
        return incomplete(history.folder.workspace, remaining(history))


def are_met(history: TaskRecords, host: Allocation, signals: Signals) -> bool:
    """If not, the job has been sent back to wait, or barred."""
    cleared = history.folder.request(history.number, "cleared")  # so that a sweep's tasks do not each read them all
    while not cleared.exists():
        try:
            waiting = _awaited(history)
            alive = waiting and not any(other.recorded_ending for other in waiting) and host.alive(waiting)
            waiting = waiting if alive else _awaited(history)
        except ComputeAIError as error:
            host.hand_over(Handover(barred=True, detail=error.title))
            return False
        if not waiting:
            cleared.touch()
        elif not alive:
            host.hand_over(Handover(barred=True, detail=f"{waiting[0].name} did not complete"))
            return False
        elif host.slurm_id:
            host.resubmit("afterany:" + ":".join(alive))
            return False
        elif signals.wait_for_termination(0.5):
            return False
    return True
