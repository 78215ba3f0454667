"""Check a job's roles, and plan what each runs. role_resources.py chooses their resources."""

from msgspec.structs import replace

from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.common.problems import Problems
from computeai_hpc.common.units import Gpus, parse_gpus
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning import flavors
from computeai_hpc.spec import roles
from computeai_hpc.spec.job import JobSpec, flag
from computeai_hpc.spec.launchers import LAUNCHERS
from computeai_hpc.spec.plan import Container, PlannedRole, Program
from computeai_hpc.spec.roles import Role
from computeai_hpc.spec.shell_words import RUNS_A_LINE

_SET_BY_EACH_ROLE = (
    "flavor", "nodes", "gpus", "gpus_per_node", "ntasks", "ntasks_per_node", "cpus_per_task",
    "mem", "mem_per_cpu", "mem_per_gpu",
)  # fmt: skip
_NOT_WITH_ROLES = ("sweep", "sweep_file", "array", "setup_once", "teardown")


def check(given: JobSpec, spec: JobSpec) -> None:
    """Refuse roles that cannot be used. `given` has the user's own options, and `spec` the defaults too."""
    if not spec.roles:
        _check_end_after(spec.end_after)
        return
    problems = Problems("the job's roles cannot be used")
    roles.check(spec.roles, spec.end_after, problems)
    _check_options(given, problems)
    allowed_names = LAUNCHERS[spec.launcher].role_names if spec.launcher in LAUNCHERS else ()
    for position, role in enumerate(spec.roles):
        if allowed_names and role.name not in allowed_names:
            problem = f"--launcher {spec.launcher} knows only {', '.join(allowed_names)}"
            problems.add(role.field("name", position), problem)
        if given.gpu_types and role.gpu_type:
            problems.add(role.field("gpu_type", position), "--gpu-types names the types for all roles")
        if given.resume_args and not role.command:
            problem = "--resume-args cannot be added to a shell line; use $COMPUTEAI_RESUME_CHECKPOINT"
            problems.add(role.field("shell", position), problem)
    problems.check()


def _check_end_after(text: str | None) -> None:
    if text and not (text.isdecimal() and 0 < len(text.lstrip("0")) < 9):
        raise InputError(f'--end-after "{text}" is not a number of ranks, and the job has no roles')


def _check_options(given: JobSpec, problems: Problems) -> None:
    for name in _SET_BY_EACH_ROLE:
        if getattr(given, name):
            problems.add(flag(name), "each role has its own resources")
    for name in _NOT_WITH_ROLES:
        if getattr(given, name):
            problems.add(flag(name), "a job with roles cannot have that")
    if given.command:
        problems.add("arguments", "a job with roles cannot have that")


def apply_flavors(spec: JobSpec, profile: Profile) -> JobSpec:
    """Return the job with the resources of each role's flavor, which are those of each of the role's ranks."""
    if not spec.roles:
        return spec
    applied = [_apply_flavor(role, profile) for role in spec.roles]
    # The nodes that --gpu-types excludes are lost to every role, so a role's own type replaces the default types.
    has_own_type = any(role.gpu_type for role in applied)
    return replace(spec, roles=applied, gpu_types=None if has_own_type else spec.gpu_types)


def _apply_flavor(role: Role, profile: Profile) -> Role:
    if not role.flavor:
        return role
    flavor = flavors.find(role.flavor, profile)
    gpus = Gpus(0)
    if flavor.gpus:
        gpus = parse_gpus(str(flavor.gpus), "gpus")
    elif flavor.share:
        gpus = Gpus(1)  # A share is a part of one GPU.
    cpus = flavor.cpus or role.cpus
    memory = str(flavor.mem or role.mem)
    return replace(role, cpus=cpus, mem=memory, gpus=gpus.number, gpu_type=gpus.type or "")


def make_role_spec(spec: JobSpec, role: Role) -> JobSpec:
    """Return a job without roles and without resources, which runs what one role runs."""
    without_resources = replace(spec, **dict.fromkeys(_SET_BY_EACH_ROLE))
    command = role.command or [*RUNS_A_LINE, role.shell]
    return replace(without_resources, command=command, image=role.image or spec.image, roles=None)


def split_by_role(spec: JobSpec) -> list[JobSpec]:
    """Return a JobSpec for each role, or the job itself if it has no roles."""
    if not spec.roles:
        return [spec]
    return [make_role_spec(spec, role) for role in spec.roles]


def plan_roles(spec: JobSpec, programs: list[Program], containers: list[Container | None]) -> list[PlannedRole]:
    """Return the plan's roles, given a program and a container for each."""
    if not spec.roles:
        return []
    return [
        PlannedRole(
            name=role.name,
            ranks=role.ranks,
            gpus=role.gpus,
            command=program.command,
            launcher=program.launcher,
            container=container,
            ports=role.ports,
            min_succeeded=role.ranks if spec.end_after == role.name else role.min_succeeded,
            min_failed=role.min_failed,
        )
        for role, program, container in zip(spec.roles, programs, containers, strict=True)
    ]
