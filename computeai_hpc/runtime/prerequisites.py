"""--after. Slurm holds the job until the others have ended; whether they completed is judged here.

afterok would not do: it fails for good when one task is cancelled by a preemption and resubmitted.
"""

from computeai_hpc.errors import ComputeAIError
from computeai_hpc.runtime.channel import Signals
from computeai_hpc.runtime.hosts import Host
from computeai_hpc.workspace.history import History, JobRecords
from computeai_hpc.workspace.layout import Workspace
from computeai_hpc.workspace.records import Handover, Outcome


def incomplete(workspace: Workspace, references: list[str]) -> list[History]:
    histories: list[History] = []
    for job_id, _, task in (reference.partition("/") for reference in references):
        records = JobRecords(workspace.job(job_id))
        histories += [History(records, int(task))] if task else records.histories()
    return [history for history in histories if not history.ending or history.ending.outcome is not Outcome.DONE]


def are_met(history: History, host: Host, signals: Signals) -> bool:
    """If not, the job has been sent back to wait, or barred."""
    cleared = history.folder.request(history.number, "cleared")  # so that a sweep's tasks do not each read them all
    while not cleared.exists():
        try:
            waiting = incomplete(history.folder.workspace, history.plan.after)
            alive = waiting and not any(other.recorded_ending for other in waiting) and host.alive(waiting)
            waiting = waiting if alive else incomplete(history.folder.workspace, history.plan.after)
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
