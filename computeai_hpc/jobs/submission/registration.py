"""Catalogue the models that jobs could not: a home may be read-only on the nodes, or a supervisor killed."""

import time
from contextlib import suppress

from computeai_hpc.cluster.queue_cache import Queue
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.jobs.status import job_state
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.runtime.registration import pending
from computeai_hpc.storage.workspace.history import DamagedJobError
from computeai_hpc.storage.workspace.layout import JobFolder
from computeai_hpc.storage.workspace.records import Catalogued

_A_JOB_TAKES = 600


def catch_up(site: Site, patient: bool = False) -> None:
    """If `patient`, what a job may be at just now is left to it."""
    queue = Queue(site)
    for job in map(site.workspace.job, files.names_in(site.workspace.uncatalogued)):
        with suppress(DamagedJobError, FileNotFoundError):
            recent = time.time() - job.uncatalogued.stat().st_mtime < _A_JOB_TAKES
            if patient and recent and not (files.read_if_whole(job.catalogued, Catalogued) or Catalogued()).problem:
                continue
            found = job_state.standings(JobRef(job), queue, brief=True)
            if not any(now.state in ("PENDING", "RUNNING") for _, now in found):
                pending.carry_out(found[0][0].records)


def supersede(job: JobFolder, model: str) -> None:
    if (found := files.read_if_whole(job.catalogued, Catalogued)) and (found.in_place or found.refusal):
        files.replace(job.catalogued, Catalogued(model=model))
