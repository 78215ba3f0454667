"""The job of a deployment or a session."""

from pathlib import Path
from typing import Any

import msgspec

from computeai_hpc.cluster.site.policy import measure
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.units import parse_duration, parse_gpus
from computeai_hpc.jobs.planning import flavors, plan
from computeai_hpc.spec.job import JobSpec, overlay, split_gres

_ENDING_TAKES = 30


def idle_seconds(text: str) -> int | None:
    return None if text.strip().lower() == "never" else parse_duration(text, "--idle-timeout")


def asks_for_gpus(spec: JobSpec) -> bool:
    asked = spec.gpus or spec.gpus_per_node or split_gres(spec.gres or "")[0]
    return asked is not None and parse_gpus(str(asked), "--gpus").number > 0


def job_spec(site: Site, given: JobSpec, folder: Path, name: str, on_recovery: dict[str, Any]) -> JobSpec:
    """One process on one node. Our own defaults give way to the user's and to the site's policy."""
    settings = plan.settings_for(site, folder, site.environ)
    known, policy, on_slurm = flavors.combined(settings, given), settings.policy, site.scheduler.has_compute_nodes
    has_gpus = asks_for_gpus(known)
    has_cpus = known.cpus_per_task or (known.flavor and flavors.named(known.flavor, site.profile).cpus)
    has_memory = known.mem or known.mem_per_cpu or known.mem_per_gpu or not site.profile.memory_flags
    shortest = min(
        parse_duration(text or "1h", option)
        for text, option in ((known.time, "--time"), (given.total_time, "--total-time"))
    )
    usual = {
        **(on_recovery if known.requeue is not False else {}),
        "save_time": f"{max(1, min(_ENDING_TAKES, shortest // 5))}s",
        # With GPUs, their share of the node is the default.
        "cpus_per_task": on_slurm and not has_gpus and not has_cpus and 2,
        "mem": on_slurm and not has_gpus and not has_memory and "4G",
    }
    allowed: dict[str, Any] = {
        key: value
        for key, value in usual.items()
        if value
        and not policy.lock_on(key)
        and key not in policy.disabled
        and all(bound.allows(measure(key, value)) for bound in policy.bounds if bound.key == key)
    }
    nodes = 1 if (known.nodes or 1) > 1 or has_gpus else None
    return msgspec.structs.replace(
        overlay(JobSpec(**allowed), given, same_flavor=True), command=["true"], name=name, nodes=nodes, launcher="none"
    )
