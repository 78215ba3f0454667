"""What the jobs that have not ended depend on."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from computeai_hpc.gateway.records import DeploymentFolder
from computeai_hpc.jobs import status
from computeai_hpc.jobs.addresses import Address
from computeai_hpc.jobs.queue_cache import Queue
from computeai_hpc.sites.site import Site
from computeai_hpc.store.records import Kind
from computeai_hpc.workspace.history import DamagedJobError, History


def tasks(site: Site) -> Iterator[History]:
    """One for each submission."""
    queue = Queue(site, fresh=True)
    for job in site.workspace.unfinished_jobs():
        with suppress(DamagedJobError):
            found = status.standings(Address(job), queue, brief=True)
            # The ranks of a cancelled task may still be saving, but read nothing new.
            yield from {h.number: h for h, now in found if now.state in ("PENDING", "RUNNING")}.values()


def users(site: Site, kind: Kind) -> dict[str, list[str]]:
    """The names of jobs, by NAME@VERSION."""
    found = defaultdict(list)
    for history in tasks(site):
        for pin in getattr(history.plan.inputs, kind, []):
            found[str(pin)].append(history.job.name)
        if kind == "models" and history.plan.recovery.service == "deployment":
            folder = DeploymentFolder(site.workspace, history.folder.id)
            served = (server.revision for server in folder.read_servers() if server.is_ready)
            for number in {*folder.usable_revisions()[:1], *served}:
                for model in (folder.revision(number).model, folder.revision(number).base):
                    found[model].append(history.job.name)
    return found
