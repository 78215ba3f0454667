"""The bad nodes that the user's jobs avoid: listing them, clearing them, and keeping a new job off them."""

import msgspec

from computeai_hpc.cluster.schedulers.slurm import exclusion
from computeai_hpc.cluster.schedulers.slurm.directives import find_value
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.errors import InputError
from computeai_hpc.storage.workspace import bad_nodes
from computeai_hpc.storage.workspace.bad_nodes import BadNode
from computeai_hpc.storage.workspace.records import Fault

FAULTS = {
    Fault.GPU: "a GPU has failed",
    Fault.FILES: "files cannot be read or written",
    Fault.START: "a launcher never started",
    Fault.SILENT: "it stopped answering",
}


class AvoidedNode(BadNode, frozen=True, kw_only=True, omit_defaults=False, tag=False):
    """A report of a bad node, with its fault in words and the time until which jobs avoid the node."""

    problem: str
    until: float


def list_avoided(site: Site) -> list[AvoidedNode]:
    """Return the reports of the nodes that the user's jobs avoid."""
    return [
        AvoidedNode(
            **msgspec.structs.asdict(report), problem=FAULTS[report.fault], until=report.time + bad_nodes.AVOIDED_FOR
        )
        for report in bad_nodes.current(site.workspace)
    ]


def clear(site: Site, names: list[str]) -> list[str]:
    """Stop avoiding these nodes, or with no names all of them. Return those that were cleared."""
    reports = bad_nodes.current(site.workspace)
    avoided = sorted({report.node for report in reports})
    for name in names:
        if name not in avoided:
            detail = f"The avoided nodes are: {', '.join(avoided) or 'none'}."
            raise InputError(f'"{name}" is not avoided', detail, "computeai nodes")
    cleared = sorted(set(names)) or avoided
    bad_nodes.remove(site.workspace, [report for report in reports if report.node in cleared])
    return cleared


def list_to_avoid(site: Site) -> list[str]:
    """Return the bad nodes of the site's cluster, the latest first."""
    if not site.scheduler.has_compute_nodes:
        return []
    reports = bad_nodes.current(site.workspace)
    return list(dict.fromkeys(report.node for report in reports if report.cluster == site.cluster_name))


def choose_excluded(
    site: Site, nodes: list[str], excluded: str, script: str, flags: list[str]
) -> tuple[list[str], list[str]]:
    """Return those of `nodes` that the job of this sbatch file can do without, and notes for the user."""
    avoided = exclusion.choose_excludable(nodes, excluded, script, site.environ, flags)
    needed = [node for node in nodes if node not in avoided]
    reason = "where a job of yours met a fault. See: computeai nodes"
    notes = []
    if avoided:
        notes.append(f"It avoids {', '.join(avoided)}, {reason}")
    if needed:
        notes.append(f"It cannot do without {', '.join(needed)}, {reason}")
    return avoided, notes


def exclude_bad_nodes(site: Site, directives: list[str]) -> tuple[list[str], list[str]]:
    """Return a job's directives with the bad nodes excluded, and notes for the user."""
    nodes = list_to_avoid(site)
    if not nodes:
        return directives, []
    excluded = find_value(directives, "exclude")
    avoided, notes = choose_excluded(site, nodes, excluded, exclusion.make_test_script(directives), [])
    if not avoided:
        return directives, notes
    return with_exclusion(directives, exclusion.join_lists(excluded, *avoided)), notes


def with_exclusion(directives: list[str], nodes: str) -> list[str]:
    """Return a job's directives with these nodes as the ones to exclude."""
    exclude = f"--exclude={nodes}"
    lines = []
    for line in directives:
        if line == "hetjob":  # Each component of a heterogeneous job has a list of its own.
            lines.append(exclude)
        if not line.startswith("--exclude="):
            lines.append(line)
    return [*lines, exclude]
