"""See to it that a job's model is registered: by its last supervisor if that can, and otherwise by a client."""

from pathlib import Path

from computeai_hpc.common import files, log
from computeai_hpc.errors import ComputeAIError, printable
from computeai_hpc.runtime.registration import winner
from computeai_hpc.spec.job_kinds import INFERS
from computeai_hpc.storage.workspace.history import JobRecords, TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder, Workspace
from computeai_hpc.storage.workspace.records import Catalogued


def mark_pending(history: TaskRecords) -> bool:
    """Mark the job as having a model to register, and return whether that worked.

    This comes before the job's completion is recorded, so that nobody sees the completion without the mark.
    """
    if not history.plan.registry:
        return True
    mark = history.folder.uncatalogued
    try:
        mark.parent.mkdir(exist_ok=True)
        mark.touch()
    except OSError as error:
        log.warning("The job could not be marked as having a model to register.", error=error)
        files.report_unwritten(mark, error)
        return False
    return True


def register_if_job_has_ended(job: JobFolder) -> None:
    """Register the model of a marked job, if none of its tasks is left to run."""
    if not files.exists(job.uncatalogued):
        return
    records = JobRecords(job)
    # The tasks are read from the end, where an unfinished task is met soonest.
    for position in reversed(range(len(records.tasks))):
        if not TaskRecords(records, records.tasks[position]).recorded_ending:
            return
    register_model(records)


def register_model(records: JobRecords) -> None:
    """Register the model of a job that has ended. A failure is recorded, and the mark stays for the next try."""
    job = records.folder
    try:
        if INFERS in records.first_plan.program.variables:
            _publish_answers(job)
        else:
            _register_best(records)
        job.uncatalogued.unlink(missing_ok=True)
    except winner.NoWinnerError as error:
        # Another try would not help, so the mark goes.
        refusal = f"{error.title}. Try: {error.fix}" if error.fix else f"{error.title}."
        with log.on_error("The reason for registering no model could not be recorded.", OSError):
            files.replace(job.catalogued, Catalogued(refusal=printable(refusal)))
            job.uncatalogued.unlink(missing_ok=True)
    except (OSError, ComputeAIError) as error:
        log.warning("The job's model could not be registered.", error=error)
        problem = error.title if isinstance(error, ComputeAIError) else str(error)
        with log.on_error("That failure could not be recorded.", OSError):
            files.replace(job.catalogued, Catalogued(problem=printable(problem)))


def _publish_answers(job: JobFolder) -> None:
    """Make the dataset of an `infer` job whose nodes could not write to durable storage."""
    from computeai_hpc.storage.inference import publish
    from computeai_hpc.storage.inference.records import InferenceFolder

    folder = InferenceFolder(job)
    publish.publish_if_finished(folder, folder.read_plan())
    job.catalogued.unlink(missing_ok=True)  # It holds the problem of an earlier try.


def _register_best(records: JobRecords) -> None:
    best = winner.choose_best([task for task in records.task_records() if task.attempts and task.has_ended_well])
    if best is None:
        return
    history, pick = best
    registry = history.plan.registry
    if registry is None:
        return
    from computeai_hpc.runtime.registration import register
    from computeai_hpc.storage.versions.version_store import VersionStore, as_name

    job = records.folder
    store = VersionStore(Workspace(job.workspace.root, Path(registry.durable)), "models")
    version = register.add(store, as_name(records.model_name), history, pick, registry.copy_limit)
    files.replace(job.catalogued, Catalogued(model=str(version), in_place=version.linked))
