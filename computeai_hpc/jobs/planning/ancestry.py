"""Plan a job that comes from another: a rerun, a fork, or both. The usual submit does not import this."""

from msgspec.structs import replace

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.jobs.planning import planner, shared_outputs
from computeai_hpc.jobs.planning.plan import JobRequest, Planned


def make_plan(site: Site, request: JobRequest) -> tuple[JobRequest, Planned]:
    """Return the request with what it takes over from the other job, and its plan."""
    planned = planner.make_plan(site, request)
    rerun = request.rerun
    if rerun:
        shared_outputs.refuse(rerun.tasks, request.spec, planned.plan)
        plan = replace(planned.plan, ancestry=rerun.ancestry, notes=[*planned.plan.notes, *rerun.notes])
        planned = planned._replace(plan=plan, copies=rerun.copies)
    return request, planned
