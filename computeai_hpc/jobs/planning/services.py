"""The JobSpec of a deployment or a session: one process on one node, which runs a program of ours."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from computeai_hpc.cluster.site.policy import Policy, measure
from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.units import parse_duration, parse_gpus
from computeai_hpc.jobs.planning import flavors, plan
from computeai_hpc.jobs.planning.plan import Service
from computeai_hpc.spec.job import JobSpec, overlay, split_gres
from computeai_hpc.storage.workspace import runtime_bundle

_SECONDS_TO_SHUT_DOWN = 30
_CPUS_WITHOUT_GPUS = 2
_MEMORY_WITHOUT_GPUS = "4G"


def idle_seconds(text: str) -> int | None:
    """Read --idle-timeout, where "never" gives None."""
    if text.strip().lower() == "never":
        return None
    return parse_duration(text, "--idle-timeout")


def asks_for_gpus(spec: JobSpec) -> bool:
    """Return whether any of a job's options asks for a whole GPU."""
    asked = spec.gpus or spec.gpus_per_node or split_gres(spec.gres or "")[0]
    return asked is not None and parse_gpus(str(asked), "--gpus").number > 0


def make_command(site: Site, service: Service) -> list[str]:
    """Return the command that runs a service from a copy of the package as it is now."""
    bundle = runtime_bundle.locate(site.workspace)
    return [*runtime_bundle.command(bundle), "service", *service.words]


def make_job_spec(
    site: Site, service: Service, given: JobSpec, folder: Path, name: str, recovery_options: dict[str, Any]
) -> JobSpec:
    """Return the job that runs a service with the user's `given` options.

    Our own defaults, which include `recovery_options`, give way to the user's options and to the site's policy.
    """
    settings = plan.read_settings(site, folder, site.environ)
    combined = flavors.combine_options(settings, given)
    has_gpus = asks_for_gpus(combined)
    defaults: dict[str, Any] = {}
    if combined.requeue is not False:
        defaults |= recovery_options
    defaults["save_time"] = _choose_save_time(combined.time, given.total_time)
    # With GPUs, their share of the node is the default.
    if site.scheduler.has_compute_nodes and not has_gpus:
        defaults |= _choose_cpus_and_memory(combined, site.profile)
    allowed = {key: value for key, value in defaults.items() if value and _is_allowed(settings.policy, key, value)}
    may_get_several_nodes = has_gpus or (combined.nodes or 1) > 1
    return replace(
        overlay(JobSpec(**allowed), given, same_flavor=True),
        command=make_command(site, service),
        name=name,
        nodes=1 if may_get_several_nodes else None,
        launcher="none",
    )


def _choose_save_time(time: str | None, total_time: str | None) -> str:
    """Return the time that a service gets to shut down, which is at most a fifth of its shortest limit."""
    shortest = min(parse_duration(time or "1h", "--time"), parse_duration(total_time or "1h", "--total-time"))
    seconds = min(_SECONDS_TO_SHUT_DOWN, shortest // 5)
    return f"{max(1, seconds)}s"


def _choose_cpus_and_memory(spec: JobSpec, profile: Profile) -> dict[str, Any]:
    """Return our defaults for the CPUs and the memory that a job does not ask for."""
    defaults: dict[str, Any] = {}
    has_cpus = spec.cpus_per_task or (spec.flavor and flavors.find(spec.flavor, profile).cpus)
    if not has_cpus:
        defaults["cpus_per_task"] = _CPUS_WITHOUT_GPUS
    has_memory = spec.mem or spec.mem_per_cpu or spec.mem_per_gpu
    if profile.memory_flags and not has_memory:
        defaults["mem"] = _MEMORY_WITHOUT_GPUS
    return defaults


def _is_allowed(policy: Policy, key: str, value: object) -> bool:
    if policy.lock_on(key) or key in policy.disabled:
        return False
    return all(bound.allows(measure(key, value)) for bound in policy.bounds if bound.key == key)
