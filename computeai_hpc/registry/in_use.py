"""Find the versions that unfinished jobs depend on."""

from collections import defaultdict

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.jobs.status import job_state
from computeai_hpc.storage.deployments.folder import DeploymentFolder
from computeai_hpc.storage.versions.records import Kind


def find_users(site: Site, kind: Kind) -> dict[str, list[str]]:
    """Return the names of the unfinished jobs that use each version, by NAME@VERSION."""
    users = defaultdict(list)
    for task in job_state.list_live_tasks(site):
        references = [str(pin) for pin in getattr(task.plan.inputs, kind, [])]
        if kind == "models" and (folder := DeploymentFolder.from_job(site.workspace, task)):
            references += _list_served_models(folder)
        for reference in references:
            users[reference].append(task.job.name)
    return users


def _list_served_models(folder: DeploymentFolder) -> list[str]:
    """Return the models that a deployment serves or is about to serve, with their bases."""
    ready = (server.revision for server in folder.read_servers() if server.is_ready)
    models = []
    for number in {*folder.usable_revisions()[:1], *ready}:
        revision = folder.revision(number)
        models += [revision.model, revision.base]
    return models
