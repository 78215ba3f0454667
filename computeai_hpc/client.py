"""The one door for every front end. It never prompts or prints, and takes and returns plain values.

Each method imports what it needs, since a submit should not wait for the code that explains a failure.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from computeai_hpc.sites.site import Site
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.workspace import files

if TYPE_CHECKING:
    from computeai_hpc.jobs.diagnosis import Explanation
    from computeai_hpc.jobs.doctor import Examination
    from computeai_hpc.jobs.logs import LogPiece
    from computeai_hpc.jobs.remove import Removal
    from computeai_hpc.jobs.results import CheckpointReport, NodeUsage
    from computeai_hpc.jobs.status import JobStatus
    from computeai_hpc.jobs.submit import Submitted
    from computeai_hpc.runtime.metrics.lines import Row
    from computeai_hpc.workspace.layout import JobFolder


class Client:
    def __init__(self, environ: Mapping[str, str]) -> None:
        site = Site(environ)
        self.jobs = Jobs(site)
        self.cluster = Cluster(site)


class Jobs:
    """A job is given by its name, its Slurm id or its id."""

    def __init__(self, site: Site) -> None:
        self._site = site

    def _find(self, job: str) -> JobFolder:
        from computeai_hpc.jobs import status

        return status.find(self._site, job)

    def submit(self, spec: JobSpec, folder: str, job_id: str, dry_run: bool = False) -> Submitted:
        from computeai_hpc.jobs import submit

        return submit.submit(self._site, spec, Path(folder).resolve(), job_id, dry_run)

    def names(self) -> list[str]:
        return sorted(files.names_in(self._site.workspace.names))

    def all(self, active: bool = False) -> list[JobStatus]:
        """Newest first."""
        from computeai_hpc.jobs import status

        workspace = self._site.workspace
        folders = workspace.unfinished_jobs() if active else workspace.all_jobs()
        self._site.remember_facts()
        return [job for job in status.of_jobs(self._site, folders) if not (active and job.is_over)]

    def status(self, job: str) -> JobStatus:
        from computeai_hpc.jobs import status

        return status.of_jobs(self._site, [self._find(job)])[0]

    def log(self, job: str, attempt: int, rank: int = 0, offset: int = 0) -> LogPiece:
        from computeai_hpc.jobs import logs

        return logs.read(self._find(job), attempt, rank, offset)

    def cancel(self, job: str) -> JobStatus:
        from computeai_hpc.jobs import control

        return control.cancel(self._site, self._find(job))

    def requeue(self, job: str) -> JobStatus:
        from computeai_hpc.jobs import control

        return control.requeue(self._site, self._find(job))

    def resume(self, job: str, changes: JobSpec, fresh_code: bool = False, dry_run: bool = False) -> Submitted:
        from computeai_hpc.jobs import control

        return control.resume(self._site, self._find(job), changes, fresh_code, dry_run)

    def remove(self, job: str, dry_run: bool = False) -> Removal:
        from computeai_hpc.jobs import remove

        return remove.remove(self._site, self._find(job), dry_run)

    def why(self, job: str) -> Explanation:
        from computeai_hpc.jobs import diagnosis

        return diagnosis.explain(self._site, self._find(job))

    def checkpoints(self, job: str) -> list[CheckpointReport]:
        from computeai_hpc.jobs import results

        return results.checkpoints(self._find(job))

    def metrics(self, job: str, by: Literal["epoch", "step"] | None = None) -> list[Row]:
        from computeai_hpc.jobs import results

        return results.metrics(self._find(job), by)

    def usage(self, job: str) -> list[NodeUsage]:
        from computeai_hpc.jobs import results

        return results.usage(self._find(job))


class Cluster:
    def __init__(self, site: Site) -> None:
        self._site = site

    def examine(self, folder: str) -> Examination:
        from computeai_hpc.jobs import doctor

        return doctor.examine(self._site, Path(folder).resolve())

    def submit_proof(self, changes: JobSpec, job_id: str) -> Submitted:
        from computeai_hpc.jobs import doctor, submit

        empty = self._site.settle().cache / "doctor"
        empty.mkdir(exist_ok=True)
        return submit.submit(self._site, doctor.proof(changes), empty, job_id, dry_run=False)
