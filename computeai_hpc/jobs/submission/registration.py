"""Register the models that jobs could not: a home may be read-only on the nodes, or a supervisor killed."""

import time
from contextlib import suppress

from computeai_hpc.cluster.queue_cache import Queue
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files, log
from computeai_hpc.jobs.status import job_state
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.runtime.registration import pending
from computeai_hpc.storage.workspace.history import DamagedJobError
from computeai_hpc.storage.workspace.layout import JobFolder
from computeai_hpc.storage.workspace.records import Catalogued

# A job is given this long to register its own model.
_REGISTRATION_SECONDS = 600


def catch_up(site: Site, patient: bool = False) -> None:
    """Register the model of each ended job that has yet to do so.

    If `patient`, a job that may be registering its model just now is left to finish.
    """
    queue = Queue(site)
    for job in map(site.workspace.job, files.names_in(site.workspace.uncatalogued)):
        # The marker is gone if another process has registered the model meanwhile.
        with log.on_error(f"cannot register the model of {job.id}", DamagedJobError), suppress(FileNotFoundError):
            marked_at = job.uncatalogued.stat().st_mtime
            if patient and _may_be_registering(job, marked_at):
                continue
            found = job_state.read_task_states(JobRef(job), queue, brief=True)
            if not any(now.is_live for _, now in found):
                first_task, _ = found[0]
                pending.register_model(first_task.records)


def supersede(job: JobFolder, model: str) -> None:
    """Record a model that was added by hand as the job's, if the job's own was left in place or refused."""
    record = files.read_if_whole(job.catalogued, Catalogued)
    if record and (record.in_place or record.refusal):
        files.replace(job.catalogued, Catalogued(model=model))


def _may_be_registering(job: JobFolder, marked_at: float) -> bool:
    if time.time() - marked_at >= _REGISTRATION_SECONDS:
        return False
    record = files.read_if_whole(job.catalogued, Catalogued)
    return record is None or not record.problem
