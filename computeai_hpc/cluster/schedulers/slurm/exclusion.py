"""Choose the nodes that a job can do without. A job that excluded a node that it needs would never start."""

import re
from collections.abc import Mapping, Sequence

from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.cluster.schedulers.slurm.directives import render_lines
from computeai_hpc.common import log
from computeai_hpc.errors import ComputeAIError

_LACKS_NODES = re.compile(
    r"node configuration is not available|Invalid node name|Node count specification invalid"
    r"|More processors requested|Required node not available|Requested nodes? not|overlap",
    re.I,
)


def join_lists(*lists: str) -> str:
    """Join lists of nodes into one, leaving out the empty lists."""
    return ",".join(filter(None, lists))


def make_test_script(directives: list[str]) -> str:
    """Return an sbatch file that has these directives and no command, for `sbatch --test-only`."""
    return "#!/bin/sh\n" + render_lines(directives)


def _can_do_without(nodes: str, script: str, flags: Sequence[str], environ: Mapping[str, str]) -> bool:
    script = re.sub(r"^#SBATCH --exclude=.*\n", "", script, flags=re.M)
    # A flag reaches only the first component of a heterogeneous job, so the others get a directive.
    script = script.replace("#SBATCH hetjob\n", f"#SBATCH hetjob\n#SBATCH --exclude={nodes}\n")
    try:
        commands.test_submit(script, [*flags, f"--exclude={nodes}"], environ)
    except commands.SlurmRefusal as refusal:
        return not _LACKS_NODES.search(refusal.detail)
    except ComputeAIError as error:
        # Sites that have no sbatch on their nodes are large, and have other nodes to spare.
        log.warning("cannot ask whether the job can do without %s: %s", nodes, error.title)
    return True


def choose_excludable(
    nodes: list[str], excluded: str, script: str, environ: Mapping[str, str], flags: Sequence[str] = ()
) -> list[str]:
    """Return those of `nodes` that the sbatch file `script` can do without, beside the list `excluded`.

    If the job cannot do without all of them, the earlier nodes are preferred.
    """
    if not nodes or _can_do_without(join_lists(excluded, *nodes), script, flags, environ):
        return nodes
    if len(nodes) == 1:
        return []
    half = len(nodes) // 2
    first = choose_excludable(nodes[:half], excluded, script, environ, flags)
    return first + choose_excludable(nodes[half:], join_lists(excluded, *first), script, environ, flags)
