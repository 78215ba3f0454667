"""--clusters: choose among the clusters that share a login node and an accounting database."""

from collections.abc import Callable
from contextlib import suppress

from computeai_hpc.cluster.schedulers.slurm import commands, limits
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.errors import InputError, UnreachableError, nearest


def _known(site: Site) -> list[str]:
    if not site.on(None).cluster().accounting:
        detail = "Slurm finds other clusters in its accounting database, and this one has none."
        raise InputError("there are no other clusters here", detail, "leave out --clusters, and unset SLURM_CLUSTERS")
    return [row[0] for row in limits.show(site.environ, "cluster", "format=Cluster")]


def _checked(site: Site, name: str) -> Site:
    there = site.on(name)
    try:
        there.cluster()
    except commands.SlurmRefusal:
        known = _known(site)
        if name in known:
            raise
        fix = f"--clusters {nearest(name, known) or known[0]}"
        raise InputError(f'there is no cluster "{name}"', f"There are: {', '.join(known)}.", fix) from None
    return there


def named(site: Site, asked: str) -> list[Site]:
    """Return the sites of the clusters that `asked` names. Of several, those that do not answer are left out."""
    names = [name.strip().lower() for name in asked.split(",") if name.strip()]
    if not names:
        raise InputError(f'--clusters "{asked}" names no cluster', fix="--clusters NAME")
    sites = []
    errors = []
    for name in _known(site) if "all" in names else names:
        try:
            sites.append(_checked(site, name))
        except (commands.SlurmRefusal, UnreachableError) as error:
            errors.append(error)
    if not sites:
        raise errors[0]
    return sites


def soonest(sites: list[Site], flags_on: Callable[[Site], list[str]]) -> Site:
    """Return the site whose cluster expects to start the job first.

    `flags_on` gives sbatch's flags for the job on a cluster, and raises InputError if it cannot run there.
    """
    starts = {}
    for there in sites:
        with suppress(InputError, UnreachableError, commands.SlurmRefusal):
            starts[there] = commands.estimate_start(flags_on(there), there.environ) or float("inf")
    # If none can run it, planning for the first says why.
    return min(starts, key=starts.__getitem__, default=sites[0])
