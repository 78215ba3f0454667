"""What the jobs that have not ended depend on."""

from collections import defaultdict

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.jobs.status import job_state
from computeai_hpc.storage.deployments.folder import DeploymentFolder
from computeai_hpc.storage.versions.records import Kind


def users(site: Site, kind: Kind) -> dict[str, list[str]]:
    """The names of jobs, by NAME@VERSION."""
    found = defaultdict(list)
    for history in job_state.live_tasks(site):
        for pin in getattr(history.plan.inputs, kind, []):
            found[str(pin)].append(history.job.name)
        if kind == "models" and (folder := DeploymentFolder.from_job(site.workspace, history)):
            served = (server.revision for server in folder.read_servers() if server.is_ready)
            for number in {*folder.usable_revisions()[:1], *served}:
                for model in (folder.revision(number).model, folder.revision(number).base):
                    found[model].append(history.job.name)
    return found
