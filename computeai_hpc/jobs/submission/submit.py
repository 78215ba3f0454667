"""Submit a new job, such that it exists once or not at all, wherever we are killed."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.jobs.planning import environment, plan, planner
from computeai_hpc.jobs.submission import dispatch, job_files, naming
from computeai_hpc.jobs.submission.dispatch import Submitted
from computeai_hpc.spec.job import JobSpec


def submit(
    site: Site,
    spec: JobSpec,
    folder: Path,
    job_id: str,
    dry_run: bool,
    service: plan.Service | None = None,
    kept_environ: Mapping[str, str] | None = None,
    rerun: plan.Repeated | None = None,
    labels: Mapping[str, list[str]] | None = None,
) -> Submitted:
    """Plan a job, record it, and send it to the scheduler. A second call with the same id finds the same job.

    `kept_environ` has the variables of an earlier job whose place this job takes.
    `labels` has columns with a value for each task, which show as the parameters of a job that has none.
    """
    workspace = site.workspace
    environ = environment.for_job(site.environ) | dict(kept_environ or {})
    job = workspace.job(job_id)
    if job.path.exists():
        from computeai_hpc.jobs.submission import interrupted

        return interrupted.repeat_submit(site, job, service)
    if spec.name is None:
        spec = msgspec.structs.replace(spec, name=naming.make_up(spec.command or [], workspace))
    request = plan.JobRequest(spec, folder, job, environ, service=service, dry_run=dry_run, rerun=rerun)
    if rerun or spec.from_:
        from computeai_hpc.jobs.planning import ancestry

        request, planned = ancestry.make_plan(site, request)
    else:
        planned = planner.make_plan(site, request)
    if labels:
        from computeai_hpc.jobs.submission.labels import add_labels

        planned = add_labels(planned, labels)
    name = planned.plan.name
    holder = workspace.named(name)
    if holder:
        from computeai_hpc.jobs.submission import interrupted

        interrupted.reclaim_name(site, holder, name, dry_run)
    if dry_run:
        return dispatch.preview(site, request, planned, job_id)
    job_files.create_job(site, job, request.spec, planned, folder, environ)
    try:
        return dispatch.send(site, job, 1, planned, environ)
    except dispatch.MAY_BE_SUBMITTED:
        raise
    except (ComputeAIError, OSError):
        job_files.discard_job(job, name)
        raise
