"""What Slurm has given a job, where the request left that open. It is read from the job's variables."""

from collections.abc import Mapping

from computeai_hpc.cluster.schedulers.slurm.discovery import host_names
from computeai_hpc.common import log
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.spec.granted import Granted
from computeai_hpc.spec.plan import Plan, Resources


def read(plan: Plan, environ: Mapping[str, str]) -> Granted | None:
    """Return what this attempt has got, or None if the job had only one type of GPU and one partition to get."""
    if len(plan.components) > 1:
        return None  # The variables describe only the first part of a heterogeneous job.
    asked = plan.allocation
    if not asked.gpu_types and "," not in (asked.partition or ""):
        return None
    return Granted(
        partition=environ.get("SLURM_JOB_PARTITION", ""),
        gpu_types=_find_gpu_types(asked, environ),
        cpus_per_task=asked.count_cpus_per_rank(environ),
    )


def _find_gpu_types(asked: Resources, environ: Mapping[str, str]) -> list[str]:
    if asked.gpu_type:
        return [asked.gpu_type]
    if len(asked.gpu_types) == 1:
        return asked.gpu_types
    with log.on_error("The type of the job's GPUs could not be found.", ComputeAIError):
        own = set(host_names(environ.get("SLURM_JOB_NODELIST", ""), environ))
        return [name for name, nodes in asked.nodes_by_type.items() if own.intersection(host_names(nodes, environ))]
    return []
