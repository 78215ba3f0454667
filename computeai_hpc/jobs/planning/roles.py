"""Plan a job's roles: the program and the resources of each."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from computeai_hpc.cluster.site.profile import Flavor, Profile
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.problems import Problems
from computeai_hpc.common.units import MEGABYTE, Gpus, parse_gpus, parse_size, plural
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning import flavors
from computeai_hpc.jobs.planning.resources import ResourcePlanner
from computeai_hpc.spec import roles
from computeai_hpc.spec.job import JobSpec, flag
from computeai_hpc.spec.plan import Container, PlannedRole, Program, Resources
from computeai_hpc.spec.roles import Role

_OF_EACH_ROLE = (
    "flavor",
    "nodes",
    "gpus",
    "gpus_per_node",
    "ntasks",
    "ntasks_per_node",
    "cpus_per_task",
    "mem",
    "mem_per_cpu",
    "mem_per_gpu",
)
_TENSORFLOW = ("chief", "worker", "ps", "evaluator")
# bash where there is one, as scripts expect; an image may have only sh.
_SHELL = ["sh", "-c", 'exec "$(command -v bash || echo sh)" -c "$0"']


def check(given: JobSpec, spec: JobSpec) -> None:
    if not spec.roles:
        if spec.end_after and not (spec.end_after.isdecimal() and 0 < len(spec.end_after.lstrip("0")) < 9):
            raise InputError(f'--end-after "{spec.end_after}" is not a number of ranks, and the job has no roles')
        return
    problems = Problems("the job's roles cannot be used")
    roles.check(spec.roles, spec.end_after, problems)
    for name in (name for name in _OF_EACH_ROLE if getattr(given, name)):
        problems.add(flag(name), "each role has its own resources")
    for name in (
        name for name in ("sweep", "sweep_file", "array", "setup_once", "teardown", "command") if getattr(given, name)
    ):
        problems.add("arguments" if name == "command" else flag(name), "a job with roles cannot have that")
    for at, role in enumerate(spec.roles):
        if spec.launcher == "tensorflow" and role.name not in _TENSORFLOW:
            problems.add(role.field("name", at), f"TensorFlow knows only {', '.join(_TENSORFLOW)}")
        if given.resume_args and not role.command:
            problems.add(
                role.field("shell", at), "--resume-args cannot be added to it; use $COMPUTEAI_RESUME_CHECKPOINT"
            )
    problems.check()


def with_flavors(spec: JobSpec, profile: Profile) -> JobSpec:
    """A role's flavor is for each of its ranks."""

    def filled(role: Role) -> Role:
        if not role.flavor:
            return role
        flavor = flavors.named(role.flavor, profile)
        gpus = parse_gpus(str(flavor.gpus or int(bool(flavor.share))), "gpus")  # a share is of one GPU
        own = {"cpus": flavor.cpus or role.cpus, "mem": str(flavor.mem or role.mem)}
        return replace(role, **own, gpus=gpus.number, gpu_type=gpus.type or "")

    return replace(spec, roles=spec.roles and list(map(filled, spec.roles)))


def spec_of(spec: JobSpec, role: Role) -> JobSpec:
    """A job of one of its ranks."""
    return replace(
        replace(spec, **dict.fromkeys(_OF_EACH_ROLE)),
        command=role.command or [*_SHELL, role.shell],
        image=role.image or spec.image,
        roles=None,
    )


def _room(site: Site, one: Resources, megabytes: int) -> int:
    """How many such ranks the cluster could hold at once."""
    cluster, names = site.cluster(), (one.partition or "").split(",")
    partitions = [p for p in cluster.partitions if not one.partition or p.name in names]
    return sum(
        kind.count
        * min(
            kind.cpus // (one.cpus_per_task or 1),
            kind.memory_mb // megabytes if cluster.tracks_memory else kind.cpus,
            kind.gpus_of(one.gpu_type) // one.gpus if one.gpus and site.profile.gpu_request != "none" else kind.cpus,
        )
        for kind in cluster.nodes_in(partitions)
    )


def _culprit(error: InputError, role: Role) -> str | None:
    if error.title.startswith("no node") or "GPUs" in error.title:
        is_type = role.gpu_type and f"{role.gpus} {role.gpu_type}" not in error.title
        return (
            "mem" if "memory" in error.title else "cpus" if "CPUs" in error.title else "gpu_type" if is_type else "gpus"
        )
    return None


def allocations(
    site: Site, spec: JobSpec, resources: Callable[[JobSpec], ResourcePlanner]
) -> tuple[list[Resources], list[str]]:
    """And notes."""
    found, notes, problems = [], list[str](), Problems("this cluster cannot run the job's roles")
    for at, role in enumerate(spec.roles or []):
        flavor = site.profile.flavors.get(role.flavor, Flavor())
        whole_gpus = 0 if flavor.share else role.gpus
        gpus = str(Gpus(whole_gpus, role.gpu_type or None)) if whole_gpus else None
        mem, megabytes = role.mem if site.profile.memory_flags else None, math.ceil(parse_size(role.mem, "") / MEGABYTE)
        where = {name: getattr(flavor, name) or getattr(spec, name) for name in ("partition", "constraint", "qos")}
        try:
            asked = resources(
                replace(
                    spec_of(spec, role),
                    **where,
                    flavor=role.flavor or None,
                    launcher="none",
                    nodes=1,
                    gpus_per_node=gpus,
                    gres=flavor.share or spec.gres,
                    cpus_per_task=role.cpus,
                    mem=mem,
                )
            )
        except InputError as error:
            if (field := _culprit(error, role)) is None:
                raise
            problems.add(role.field(field, at), f"{error.title}. {error.detail}")
            continue
        one, notes = asked.allocation, notes + asked.notes
        is_known = site.cluster().nodes and site.cluster().partitions
        room = _room(site, one, megabytes) if is_known else 256 if not site.scheduler.has_compute_nodes else role.ranks
        if role.ranks > room:
            problems.add(
                role.field("ranks", at),
                f"{role.ranks:,} must start together, and there is room for {plural(room, 'such rank')}",
            )
        # Where GPUs or their shares cannot be asked for by the rank, each rank gets a node.
        by_node = bool(flavor.share or (role.gpus and site.profile.gpu_request in ("srun", "none")))
        found.append(
            replace(
                one,
                ranks=role.ranks,
                nodes=role.ranks if by_node else None,
                ranks_per_node=1 if by_node else None,
                gpus=whole_gpus * role.ranks,
                gpus_per_node=whole_gpus if by_node and whole_gpus else None,
                memory_mb=math.ceil(megabytes / role.cpus) if mem else None,
                memory_per="cpu",
            )
        )
    problems.check()
    return found, list(dict.fromkeys(notes))


def components(each: list[Resources]) -> list[Resources]:
    """One plain job where all ranks are alike; else a part of a heterogeneous job for each role."""
    shapes = [replace(one, ranks=1, gpus=one.gpus // one.ranks, nodes=one.nodes and 1) for one in each]
    if any(shape != shapes[0] for shape in shapes):
        return each
    ranks = sum(one.ranks for one in each)
    return [replace(each[0], ranks=ranks, gpus=shapes[0].gpus * ranks, nodes=each[0].nodes and ranks)]


def whole(parts: list[Resources]) -> Resources:
    """What is shown and bounded: the sums, and the most that a rank has."""
    if len(parts) == 1:
        return parts[0]
    seconds = min(filter(None, (one.seconds for one in parts)), default=None)
    cpus = max(one.cpus_per_task or 1 for one in parts)
    return Resources(
        ranks=sum(one.ranks for one in parts),
        nodes=None,
        ranks_per_node=None,
        gpus=sum(one.gpus for one in parts),
        seconds=seconds,
        cpus_per_task=cpus,
    )


def planned(spec: JobSpec, programs: list[Program], containers: list[Container | None]) -> list[PlannedRole]:
    return [
        PlannedRole(
            name=role.name,
            ranks=role.ranks,
            gpus=role.gpus,
            command=own.command,
            launcher=own.launcher,
            container=container,
            ports=role.ports,
            min_succeeded=role.ranks if spec.end_after == role.name else role.min_succeeded,
            min_failed=role.min_failed,
        )
        for role, own, container in zip(spec.roles or [], programs, containers, strict=False)
    ]
