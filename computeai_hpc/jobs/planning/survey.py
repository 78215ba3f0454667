"""Ask the cluster what first_free.py needs to know beyond the cached facts."""

from functools import partial

from computeai_hpc.cluster import query_cache
from computeai_hpc.cluster.schedulers.slurm import node_groups
from computeai_hpc.cluster.schedulers.slurm.node_groups import NodeGroup
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.jobs.planning import checks
from computeai_hpc.jobs.planning.first_free import Survey
from computeai_hpc.spec.job import JobSpec


def make_survey(site: Site, spec: JobSpec) -> Survey:
    """Return the means to list this site's nodes, and to check what the user's account may have there."""
    return Survey(
        list_groups=partial(_list_groups, site),
        check_access=lambda asked: checks.check_charging(site, spec, [asked]),
    )


def _list_groups(site: Site) -> list[NodeGroup]:
    return query_cache.answer(site, "node-groups", list[NodeGroup], partial(node_groups.query, site.environ))
