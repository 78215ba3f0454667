"""--clusters: choose among the clusters that share a login node and an accounting database."""

import math
from collections.abc import Callable

from computeai_hpc.cluster.schedulers.slurm import commands, limits
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import log
from computeai_hpc.errors import InputError, UnreachableError, nearest


def _list_clusters(site: Site) -> list[str]:
    if not site.on(None).cluster().accounting:
        detail = "Slurm finds other clusters in its accounting database, and this one has none."
        raise InputError("there are no other clusters here", detail, "leave out --clusters, and unset SLURM_CLUSTERS")
    return [row[0] for row in limits.show(site.environ, "cluster", "format=Cluster")]


def _reach(site: Site, name: str) -> Site:
    """Return the site of a cluster, once that has answered."""
    there = site.on(name)
    try:
        there.cluster()
    except commands.SlurmRefusal:
        known = _list_clusters(site)
        if name in known:
            raise
        fix = f"--clusters {nearest(name, known) or known[0]}"
        raise InputError(f'there is no cluster "{name}"', f"There are: {', '.join(known)}.", fix) from None
    return there


def find_sites(site: Site, asked: str) -> list[Site]:
    """Return the sites of the clusters that `asked` names. Of several, those that do not answer are left out."""
    names = [name.strip().lower() for name in asked.split(",") if name.strip()]
    if not names:
        raise InputError(f'--clusters "{asked}" names no cluster', fix="--clusters NAME")
    if "all" in names:
        names = _list_clusters(site)
    sites = []
    errors = []
    for name in names:
        try:
            sites.append(_reach(site, name))
        except (commands.SlurmRefusal, UnreachableError) as error:
            log.debug("the cluster %s is left out: %s", name, error.title)
            errors.append(error)
    if not sites:
        raise errors[0]
    return sites


def choose_soonest(sites: list[Site], make_flags: Callable[[Site], list[str]]) -> Site:
    """Return the site whose cluster expects to start the job first.

    `make_flags` gives sbatch's flags for the job on a cluster, and raises InputError if the job cannot run there.
    """
    starts = {}
    for site in sites:
        try:
            starts[site] = commands.estimate_start(make_flags(site), site.environ) or math.inf
        except (InputError, UnreachableError, commands.SlurmRefusal) as error:
            log.debug("the cluster %s cannot take the job: %s", site.cluster_name, error.title)
    # If no cluster can run the job, planning for the first says why.
    return min(starts, key=starts.__getitem__, default=sites[0])
