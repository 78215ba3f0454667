"""Choose the nodes that a job can do without. One that excluded a node that it needs would never start."""

import re
from collections.abc import Mapping, Sequence

from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.errors import ComputeAIError

_LACKS_NODES = re.compile(
    r"node configuration is not available|Invalid node name|Node count specification invalid"
    r"|More processors requested|Required node not available|Requested nodes? not|overlap",
    re.I,
)


def joined(*lists: str) -> str:
    return ",".join(filter(None, lists))


def script_of(directives: list[str]) -> str:
    return "#!/bin/sh\n" + "".join(f"#SBATCH {line}\n" for line in directives)


def _can_do_without(nodes: str, script: str, flags: Sequence[str], environ: Mapping[str, str]) -> bool:
    # A flag reaches only the first part of a heterogeneous job.
    script = re.sub(r"^#SBATCH --exclude=.*\n", "", script, flags=re.M)
    script = script.replace("#SBATCH hetjob\n", f"#SBATCH hetjob\n#SBATCH --exclude={nodes}\n")
    try:
        commands.test_submit(script, [*flags, f"--exclude={nodes}"], environ)
    except commands.SlurmRefusal as refusal:
        return not _LACKS_NODES.search(refusal.detail)
    except ComputeAIError:
        # Sites that have no sbatch on their nodes are large, and have others to spare.
        return True
    return True


def spared(
    nodes: list[str], excluded: str, script: str, environ: Mapping[str, str], flags: Sequence[str] = ()
) -> list[str]:
    """Return those of `nodes` that the sbatch file `script` can do without, beside `excluded`. Earlier ones win."""
    if not nodes or _can_do_without(joined(excluded, *nodes), script, flags, environ):
        return nodes
    if len(nodes) == 1:
        return []
    half = len(nodes) // 2
    first = spared(nodes[:half], excluded, script, environ, flags)
    return first + spared(nodes[half:], joined(excluded, *first), script, environ, flags)
