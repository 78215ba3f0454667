"""Submit jobs, follow them and control them.

Each method imports what it needs, since a submit should not wait for the code that explains a failure.
"""

from __future__ import annotations

import os
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.common.rpc import remote
from computeai_hpc.errors import InputError
from computeai_hpc.spec.job import JobSpec

if TYPE_CHECKING:
    from computeai_hpc.jobs.report.job_report import JobReport
    from computeai_hpc.jobs.status.all_jobs import EncodedJobs
    from computeai_hpc.jobs.status.diagnosis import Explanation
    from computeai_hpc.jobs.status.job_refs import JobRef
    from computeai_hpc.jobs.status.logs import Log, LogMatch, LogPiece
    from computeai_hpc.jobs.status.reports import JobStatus
    from computeai_hpc.jobs.status.results import CheckpointReport, Curves, NodeUsage, TaskMetrics
    from computeai_hpc.jobs.submission.dispatch import Submitted
    from computeai_hpc.jobs.submission.remove import Removal
    from computeai_hpc.jobs.submission.update import Updated
    from computeai_hpc.runtime.metrics.merging import By as MetricsBy
    from computeai_hpc.runtime.metrics.sources import Kind
    from computeai_hpc.runtime.metrics.table import MetricsTable


class OriginalJob(NamedTuple):
    spec: JobSpec
    folder: str
    script: str  # This is the text of the sbatch file.


class JobsApi:
    """A job is given by its name, its Slurm id, its id or its deployment's name, and one task of a sweep as JOB/3."""

    def __init__(self, site: Site) -> None:
        self._site = site

    def _find(self, job: str) -> JobRef:
        from computeai_hpc.jobs.status import job_refs

        try:
            return job_refs.find(self._site, job)
        except InputError:
            name, slash, replica = job.partition("/")
            service_job = self._find_service_job(name)
            if service_job is None:
                raise
            return job_refs.find(self._site, service_job + slash + replica)

    def _find_service_job(self, name: str) -> str | None:
        if name not in files.names_in(self._site.workspace.deployment_names):
            return None
        from computeai_hpc.serving.deployments import folders, service_jobs

        status = service_jobs.find_current(self._site, folders.find(self._site.workspace, name)).status
        return status.name if status else None

    @remote()
    def namesake(self, job: str) -> str | None:
        """Return the job of a deployment that has the same name as this job."""
        name = job.partition("/")[0]
        if not self._site.workspace.named(name):
            return None
        service_job = self._find_service_job(name)
        return service_job if service_job != name else None

    @remote(once=True, uploads={"folder": "project"})
    def submit(
        self, spec: JobSpec, folder: str, job_id: str, dry_run: bool = False, labels: dict[str, list[str]] | None = None
    ) -> Submitted:
        """Submit a job from a folder. The caller makes `job_id`, so that a repeated call finds the same job."""
        from computeai_hpc.jobs.submission import submit

        return submit.submit(self._site, spec, Path(folder).resolve(), job_id, dry_run, labels=labels)

    @remote()
    def find_id(self, job: str) -> str:
        return self._find(job).id

    @remote()
    def names(self) -> list[str]:
        return sorted(files.names_in(self._site.workspace.names))

    @remote()
    def free_name(self, wanted: str) -> str:
        """Return the wanted name, or a name like it that no job has."""
        from computeai_hpc.jobs.submission import naming

        return naming.find_free_name(wanted, self._site.workspace)

    @remote()
    def lasting_ids(self, job: str) -> list[str]:
        """Return what each task finds in COMPUTEAI_JOB_ID."""
        return [history.lasting_id for history in self._find(job).task_records()]

    @remote()
    def all(self, active: bool = False, last: int | None = None, brief: bool = False) -> list[JobStatus]:
        """Return the jobs, newest first. Unfinished jobs are listed however old they are."""
        from computeai_hpc.jobs.status import all_jobs, reports
        from computeai_hpc.jobs.submission import registration

        registration.catch_up(self._site, patient=True)
        self._site.remember_facts()
        workspace = self._site.workspace
        if active:
            jobs = reports.report_jobs(self._site, workspace.unfinished_jobs(), brief)
            return [job for job in jobs if not job.is_over]
        if last:
            return reports.report_jobs(self._site, workspace.recent_jobs(last), brief)
        return all_jobs.report_all(self._site, brief)

    @remote()
    def all_as_json(self) -> EncodedJobs:
        """Return what `all` does, encoded already, which is much faster for a long history."""
        from computeai_hpc.jobs.status import all_jobs
        from computeai_hpc.jobs.submission import registration

        registration.catch_up(self._site, patient=True)
        self._site.remember_facts()
        return all_jobs.encode_all(self._site)

    @remote()
    def status(self, job: str, brief: bool = False) -> JobStatus:
        from computeai_hpc.jobs.status import reports
        from computeai_hpc.jobs.submission import registration

        registration.catch_up(self._site, patient=True)
        return reports.report_job(self._site, self._find(job), brief=brief)

    def _open_log(self, job: str, attempt: int, rank: int) -> Log:
        from computeai_hpc.jobs.status import logs

        if job.startswith("/"):
            return logs.Log(Path(job))
        return logs.open_log(self._find(job).single_task(), attempt, rank)

    @remote()
    def log(self, job: str, attempt: int, rank: int = 0, offset: int = 0, most: int = 2**20) -> LogPiece:
        """Return a piece of a log. For the user's other Slurm jobs, `job` is the full path of the log."""
        return self._open_log(job, attempt, rank).read(offset, most)

    @remote()
    def search_log(self, job: str, attempt: int, rank: int, text: str, offset: int, backwards: bool) -> LogMatch:
        return self._open_log(job, attempt, rank).search(text, offset, backwards)

    @remote(returns_folder="folder")
    def original(self, job: str) -> OriginalJob:
        """Return what the job was last submitted with, from which folder, and as which sbatch file."""
        history = next(self._find(job).task_records())
        spec = replace(history.submission.spec, command=list(map(os.fsdecode, history.submission.words)))
        script = files.read_text(history.folder.script)  # Only a job of the user's own sbatch script has this file.
        script = script or files.read_text(history.folder.request(history.number, "sbatch"))
        return OriginalJob(spec, history.job.folder, script)

    @remote()
    def curves(self, job: str, with_score: bool = False, most_tasks: int = 500) -> list[Curves]:
        """Return the metrics over time of each task that has started."""
        from computeai_hpc.jobs.status import results

        started = (history for history in self._find(job).task_records() if history.attempts)
        return [results.curves(history, with_score) for history in islice(started, most_tasks)]

    @remote()
    def cancel_foreign(self, slurm_id: str) -> None:
        """Cancel one of the user's Slurm jobs that computeai did not submit."""
        from computeai_hpc.jobs.submission import control

        control.cancel_foreign(self._site, slurm_id)

    @remote()
    def cancel(self, job: str) -> JobStatus:
        from computeai_hpc.jobs.submission import control

        return control.cancel(self._site, self._find(job))

    @remote(once=True)
    def requeue(self, job: str) -> JobStatus:
        from computeai_hpc.jobs.submission import control

        return control.requeue(self._site, self._find(job))

    @remote(once=True)
    def update(self, job: str, changes: JobSpec) -> Updated:
        """Change what a waiting job asks for, such that it keeps its place in the queue."""
        from computeai_hpc.jobs.submission import update

        return update.update(self._site, self._find(job), changes)

    @remote(once=True, uploads={"job": "project_of_job"})
    def resume(
        self,
        job: str,
        changes: JobSpec,
        fresh_code: bool = False,
        only_failed: bool = False,
        dry_run: bool = False,
        only_stopped: bool = False,
    ) -> Submitted:
        from computeai_hpc.jobs.submission import resume

        job_ref = self._find(job)
        return resume.resume(self._site, job_ref, changes, fresh_code, only_failed, dry_run, only_stopped=only_stopped)

    @remote(once=True, uploads={"job": "project_of_rerun"})
    def rerun(
        self,
        job: str,
        changes: JobSpec,
        job_id: str,
        same_code: bool = False,
        replace_args: bool = False,
        unset: list[str] | None = None,
        dry_run: bool = False,
    ) -> Submitted:
        """Submit a job, or one task of a sweep, again as a new job with the id `job_id`.

        `changes.command` holds arguments, which replace the script's own of the same names, or all of them with
        `replace_args`. `unset` names options to leave out.
        """
        from computeai_hpc.jobs.submission import rerun

        choices = rerun.RerunChoices(same_code, replace_args, unset or [])
        return rerun.rerun(self._site, self._find(job), changes, job_id, choices, dry_run)

    @remote(once=True)
    def remove(self, job: str, dry_run: bool = False) -> Removal:
        from computeai_hpc.jobs.submission import remove

        return remove.remove(self._site, self._find(job), dry_run)

    @remote()
    def why(self, job: str) -> Explanation:
        """Explain why a job waits or has failed."""
        from computeai_hpc.jobs.status import diagnosis

        job_ref = self._find(job)
        explanation = diagnosis.explain(self._site, job_ref)
        if not next(job_ref.task_records()).plan.kind.has_deployment:
            return explanation
        from computeai_hpc.serving.deployments import failures

        return failures.explain(self._site, job_ref, explanation)

    @remote()
    def report(self, job: str) -> JobReport:
        """Say where a job's time and resources went, and what to ask for next time."""
        from computeai_hpc.jobs.report import job_report

        return job_report.report_job(self._site, self._find(job))

    @remote()
    def checkpoints(self, job: str) -> list[CheckpointReport]:
        from computeai_hpc.jobs.status import results

        return results.checkpoints(self._find(job).single_task())

    @remote()
    def metrics(
        self, job: str, by: MetricsBy | None = None, metric: str | None = None, source: Kind | None = None
    ) -> MetricsTable:
        """Return the job's metrics. Of several sources, one that has `metric` is preferred."""
        from computeai_hpc.jobs.status import results

        return results.metrics(self._find(job).single_task(), by, metric, source)

    @remote()
    def scores(self, job: str) -> list[TaskMetrics]:
        """Return a summary of each task's metrics, by which a sweep's tasks are compared."""
        from computeai_hpc.jobs.status import results

        return list(map(results.score_task, self._find(job).task_records()))

    @remote()
    def usage(self, job: str) -> list[NodeUsage]:
        from computeai_hpc.jobs.status import results

        return results.usage(self._find(job).single_task())
