"""Plan --after. The job itself judges whether the others completed: see runtime/prerequisites.py."""

from computeai_hpc.errors import InputError
from computeai_hpc.jobs import addresses, standing
from computeai_hpc.jobs.queue_cache import asked_now
from computeai_hpc.schedulers.slurm.states import State
from computeai_hpc.sites.site import Site


def resolve(site: Site, references: list[str]) -> tuple[list[str], list[str]]:
    """The ids of the jobs and tasks, and the Slurm jobs to wait for."""
    found = [addresses.find(site, reference) for reference in references]
    queue = asked_now(site, site.scheduler)
    slurm_ids: dict[str, None] = {}
    for address in found:
        for history in address.histories():
            now = standing.of_task(history, queue)
            if now.state not in (State.PENDING, State.RUNNING, State.COMPLETED):
                title = f"{history.name} has ended as {now.state}, so a job after it would never start"
                raise InputError(title, fix=f"computeai resume {history.name} first")
            for slurm_id in history.slurm_ids_of(history.number)[-1:] if now.state is not State.COMPLETED else []:
                slurm_ids[slurm_id if address.task is not None else slurm_id.partition("_")[0]] = None
    return [address.id for address in found], list(slurm_ids)
