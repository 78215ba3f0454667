"""See to it that a job's model is catalogued: by its last supervisor if it can, and else by a client."""

from contextlib import suppress
from pathlib import Path

from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError, printable
from computeai_hpc.runtime.registration import winner
from computeai_hpc.storage.workspace.history import JobRecords, TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder, Workspace
from computeai_hpc.storage.workspace.records import Catalogued, Outcome


def mark_pending(history: TaskRecords) -> bool:
    """Mark the job before its completion is recorded, so that nobody sees one alone. Say whether that worked."""
    if history.plan.registry:
        try:
            history.folder.uncatalogued.parent.mkdir(exist_ok=True)
            history.folder.uncatalogued.touch()
        except OSError as error:
            files.report_unwritten(history.folder.uncatalogued, error)
            return False
    return True


def register_if_job_has_ended(job: JobFolder) -> None:
    if files.exists(job.uncatalogued):
        records = JobRecords(job)
        # From the end, where an unfinished task is soon met.
        last_first = (records.tasks[position] for position in reversed(range(len(records.tasks))))
        if all(TaskRecords(records, index).recorded_ending for index in last_first):
            carry_out(records)


def carry_out(records: JobRecords) -> None:
    """For a job that has ended. A failure is noted, and left for the next try."""
    job = records.folder
    try:
        completed = [h for h in records.histories() if h.ending and h.ending.outcome is Outcome.DONE]
        if (best := winner.best(completed)) and (registry := best[0].plan.registry):
            from computeai_hpc.runtime.registration import register
            from computeai_hpc.storage.versions.version_store import VersionStore, as_name

            shelf = VersionStore(Workspace(job.workspace.root, Path(registry.durable)), "models")
            version = register.add(shelf, as_name(records.job.name), *best, registry.copy_limit)
            files.replace(job.catalogued, Catalogued(model=str(version), in_place=version.linked))
        job.uncatalogued.unlink(missing_ok=True)
    except winner.NoWinnerError as error:
        with suppress(OSError):
            refusal = f"{error.title}. Try: {error.fix}" if error.fix else f"{error.title}."
            files.replace(job.catalogued, Catalogued(refusal=printable(refusal)))
            job.uncatalogued.unlink(missing_ok=True)
    except (OSError, ComputeAIError) as error:
        with suppress(OSError):
            problem = error.title if isinstance(error, ComputeAIError) else str(error)
            files.replace(job.catalogued, Catalogued(problem=printable(problem)))
