"""`why` for a deployment's job."""

from msgspec.structs import replace

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.jobs.status.diagnosis import Explanation, Finding
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.serving.deployments import status
from computeai_hpc.storage.deployments.folder import DeploymentFolder


def explain(site: Site, address: JobRef, explanation: Explanation) -> Explanation:
    """Return the explanation led by the reason that the server gave, in place of its exit status and its log."""
    folder = DeploymentFolder.from_job(site.workspace, next(address.task_records()))
    if folder is None or not folder.spec.exists():
        return explanation
    now = status.report_deployment(site, folder)
    is_newest = folder.get_job(folder.revision(folder.revision_numbers()[0])).id == address.job.id
    if not now.problem:
        return explanation
    if not is_newest or "FAILED" not in (now.state, explanation.state):  # An update has failed, and not this job.
        return replace(explanation, warnings=[*now.warnings[:1], *explanation.warnings])
    cause, _, rest = now.problem.partition("\n")
    job = f"{explanation.name}/0" if explanation.tasks else explanation.name
    command = "start" if now.is_over else "update"
    return replace(
        explanation,
        summary=cause,
        findings=[Finding(f"All that it printed: computeai logs {job}", rest)],
        next=f"put that right, then computeai deployments {command} {now.name}",
    )
