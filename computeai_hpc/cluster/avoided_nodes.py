"""The bad nodes that the user's jobs avoid: listing them, clearing them, and keeping a new job off them."""

import msgspec

from computeai_hpc.cluster.schedulers.slurm import exclusion
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.errors import InputError
from computeai_hpc.storage.workspace import bad_nodes
from computeai_hpc.storage.workspace.records import BadNode, Fault

FAULTS = {
    Fault.GPU: "a GPU has failed",
    Fault.FILES: "files cannot be read or written",
    Fault.START: "a launcher never started",
    Fault.SILENT: "it stopped answering",
}


class AvoidedNode(BadNode, frozen=True, kw_only=True, omit_defaults=False, tag=False):
    problem: str
    until: float


def listed(site: Site) -> list[AvoidedNode]:
    return [
        AvoidedNode(**msgspec.structs.asdict(one), problem=FAULTS[one.fault], until=one.time + bad_nodes.AVOIDED_FOR)
        for one in bad_nodes.current(site.workspace)
    ]


def clear(site: Site, names: list[str]) -> list[str]:
    """Stop avoiding these nodes, or with no names all of them. Return those that were cleared."""
    reports = bad_nodes.current(site.workspace)
    known = sorted({one.node for one in reports})
    if unknown := [name for name in names if name not in known]:
        raise InputError(
            f'"{unknown[0]}" is not avoided', f"These are: {', '.join(known) or 'none'}.", "computeai nodes"
        )
    cleared = sorted(set(names)) or known
    bad_nodes.remove(site.workspace, [one for one in reports if one.node in cleared])
    return cleared


def to_avoid(site: Site) -> list[str]:
    """Return the bad nodes of the site's cluster, the latest first."""
    reports = bad_nodes.current(site.workspace) if site.scheduler.has_compute_nodes else []
    return list(dict.fromkeys(one.node for one in reports if one.cluster == site.cluster_name))


def spared(site: Site, nodes: list[str], excluded: str, script: str, flags: list[str]) -> tuple[list[str], list[str]]:
    """Return those of `nodes` that the job of this sbatch file can do without, and notes for the user."""
    avoided = exclusion.spared(nodes, excluded, script, site.environ, flags)
    needed = [node for node in nodes if node not in avoided]
    notes = []
    if avoided:
        notes.append(f"It avoids {', '.join(avoided)}, where a job of yours met a fault. See: computeai nodes")
    if needed:
        notes.append(
            f"It cannot do without {', '.join(needed)}, where a job of yours met a fault. See: computeai nodes"
        )
    return avoided, notes


def kept_off(site: Site, directives: list[str]) -> tuple[list[str], list[str]]:
    """Return a job's directives with the bad nodes excluded, and notes for the user."""
    nodes = to_avoid(site)
    if not nodes:
        return directives, []
    own = [line.partition("=")[2].strip('"') for line in directives if line.startswith("--exclude=")]
    excluded = own[-1] if own else ""
    avoided, notes = spared(site, nodes, excluded, exclusion.script_of(directives), [])
    if not avoided:
        return directives, notes
    exclude = f"--exclude={exclusion.joined(excluded, *avoided)}"
    lines = []
    for line in directives:
        if line == "hetjob":  # Each part has a list of its own.
            lines.append(exclude)
        if not line.startswith("--exclude="):
            lines.append(line)
    return [*lines, exclude], notes
