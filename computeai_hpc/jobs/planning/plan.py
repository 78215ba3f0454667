"""From a JobSpec to a Plan. Only images are written, so what --dry-run shows is what a submit does."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.cluster.site.settings import Settings, expand, home
from computeai_hpc.cluster.site.site import FACTS_LIFETIME, NO_SCRATCH, Site
from computeai_hpc.common import files
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning import (
    arguments,
    batch_file,
    code,
    environment,
    flavors,
    inputs,
    paths,
    program,
    recovery_options,
    roles,
    runners,
    sweeps,
)
from computeai_hpc.jobs.planning.partitions import ImpossibleError
from computeai_hpc.jobs.planning.resources import ResourcePlanner, resolve
from computeai_hpc.runtime.supervisor import packages
from computeai_hpc.spec.job import JobSpec, check, flag, said, shell_lines
from computeai_hpc.spec.plan import Code, Container, Pin, Plan, Resources, Sweep, by_need
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.workspace import runtime_bundle
from computeai_hpc.storage.workspace.layout import JobFolder


class Planned(NamedTuple):
    plan: Plan
    frozen: code.Frozen
    toolkit: Path
    supervisor: list[str]
    script: str | None  # the sbatch file
    rows: bytes = b""  # of a sweep file
    packages: dict[str, list[str]] | None = None  # Those of the job's Python, where that is known.


class Service(NamedTuple):
    """A program of ours that runs in place of a user's script."""

    words: list[str]  # its module, and the arguments of that module's `main`
    folder: Path
    kind: Literal["deployment", "session"] = "deployment"


class Earlier(NamedTuple):
    """What `resume` takes over."""

    code: Code | None  # None to freeze it anew
    sweep: Sweep | None
    tasks: TaskSet
    wait_for: list[str]  # conditions, as for sbatch's --dependency
    shared_code: list[Pin] | None  # None to take the latest
    containers: list[Container]  # to keep to
    notes: list[str]


def _check_text(spec: JobSpec, folder: Path) -> None:
    values = {flag(name): value for name, value in said(spec).items() if name != "command"}
    for what, value in {**values, "the current folder's path": str(folder)}.items():
        try:
            if b"\\u0000" in msgspec.json.encode(value).replace(b"\\\\", b""):
                raise InputError(f"{what} holds a NUL character", fix="remove it")
        except UnicodeError:
            raise InputError(f"{what} is not UTF-8 text", fix="rename or retype it") from None
    if not str(folder).isprintable():
        raise InputError(f"the path {str(folder)!r} has a control character", fix="rename the folder")


def settings_for(site: Site, folder: Path, environ: Mapping[str, str]) -> Settings:
    return Settings(environ, (code.project_of(folder, home(environ).resolve()), folder), project=projects.chosen(site))


def resources(site: Site, settings: Settings, spec: JobSpec) -> ResourcePlanner:
    terms = (spec, program.launcher_of(spec), settings.profile, settings.policy)
    try:
        return resolve(*terms, site.cluster(FACTS_LIFETIME))
    except ImpossibleError:
        if site.facts_are_fresh:
            raise
    return resolve(*terms, site.cluster(max_age=0))


def possible_sites(site: Site, settings: Settings, spec: JobSpec) -> list[Site]:
    """Return a site for each cluster to which the job may go."""
    asked = spec.clusters or site.settings.defaults.clusters or site.cluster_name
    if not asked or not site.scheduler.has_compute_nodes:
        return [site.on(None)]
    from computeai_hpc.jobs.planning import clusters

    return clusters.named(site, asked)


def on_its_cluster(site: Site, settings: Settings, spec: JobSpec) -> Site:
    sites = possible_sites(site, settings, spec)
    if len(sites) == 1:
        return sites[0]
    from computeai_hpc.jobs.planning import clusters

    def flags_on(there: Site) -> list[str]:
        return batch_file.resource_options(resources(there, settings, spec).allocation, settings.profile)

    return clusters.soonest(sites, flags_on)


def _directives(site: Site, first: list[str], parts: list[Resources], profile: Profile) -> tuple[list[str], list[str]]:
    """Return all of a job's directives from those of its first part, and notes."""
    directives = batch_file.with_cluster(first + batch_file.render_components(parts, first, profile), site.cluster_name)
    if not files.names_in(site.workspace.bad_nodes):
        return directives, []
    from computeai_hpc.cluster import avoided_nodes

    return avoided_nodes.kept_off(site, directives)


def _packages(plan: Plan, own_home: Path) -> dict[str, list[str]] | None:
    python = plan.program.argv[0]
    if plan.containers or plan.kind.is_service or not os.path.isabs(python) or "python" not in Path(python).name:
        return None
    return packages.list_packages(python, own_home)


def make(
    site: Site,
    given: JobSpec,
    folder: Path,
    job: JobFolder,
    request: int,
    environ: Mapping[str, str],
    earlier: Earlier | None = None,
    service: Service | None = None,
    dry_run: bool = False,
) -> Planned:
    _check_text(given, folder)
    own_home, kept = home(environ).resolve(), earlier.code if earlier else None
    project = Path(kept.project) if kept else code.project_of(folder, own_home)
    settings = settings_for(site, folder, environ)
    profile = settings.profile
    settings.policy.check_options(given, settings.defaults)
    spec = flavors.combined(settings, given)
    check(spec)
    if not earlier:
        environment.refuse_our_names(spec)
        site = on_its_cluster(site, settings, spec)
    spec = roles.with_flavors(spec, profile)
    roles.check(given, spec)
    prefixes = paths.mapping(spec, profile, environ)
    spec = paths.translate(spec, prefixes)
    sweep, rows = _stored_sweep(job, earlier) if earlier else sweeps.read(spec, folder)
    sweep = sweep and sweeps.with_appended(sweep, spec)
    if sweep:
        sweeps.check_values(sweep, spec, rows)
    own_specs = [roles.spec_of(spec, role) for role in spec.roles] if spec.roles else [spec]
    resolved = [program.resolve(own, folder, project, environ, frozen=kept is not None) for own in own_specs]
    what, scripts = resolved[0][0], [script for _, script, _ in resolved if script]
    notes, name = [note for _, _, own in resolved for note in own], spec.name or job.id
    if spec.roles:
        each, on_resources = roles.allocations(site, spec, partial(resources, site, settings))
        components = roles.components(each)
        allocation = roles.whole(components)
    else:
        asked = resources(site, settings, spec)
        allocation, components, on_resources = asked.allocation, [], asked.notes
    _check_charging(site, spec, components or [allocation])
    _check_launcher(what.launcher, site.scheduler.has_compute_nodes, len(components))
    recovery = recovery_options.recovery(spec, allocation.seconds, settings.policy, profile.submit_from_nodes)
    recovery = msgspec.structs.replace(recovery, kill_wait=site.cluster().kill_wait)
    what = program.for_site(what, profile, None if spec.roles else allocation)
    what = msgspec.structs.replace(what, variables=what.variables | site.variables_for_job())
    copy, supervisor = supervisor_of(site, job, request)
    if service:
        words = [*runtime_bundle.command(copy), "service", *service.words]
        what, kept = (
            msgspec.structs.replace(what, command=list(map(os.fsencode, words))),
            Code(project=str(service.folder)),
        )
        recovery = msgspec.structs.replace(
            recovery, service=service.kind, max_attempts=settings.policy.within("max_attempts", 1000)
        )
    checkpoints = recovery_options.checkpoints(spec, folder, project, profile, environ)
    if service:
        checkpoints = msgspec.structs.replace(checkpoints, probe=False)
    if sweep and not earlier:
        recovery_options.refuse_shared_folder(checkpoints, sweep, rows, bool(spec.in_place))
    array = (
        sweeps.lay_out(site, spec, earlier.tasks if earlier else TaskSet(sweep.tasks), allocation) if sweep else None
    )
    after_ids, conditions = _after(site, spec, earlier)
    on_slurm, in_slurm = site.scheduler.has_compute_nodes, [components[at] for at in by_need(components)]
    directives: list[str] = []
    if on_slurm:
        first = batch_file.directives(name, (in_slurm or [allocation])[0], spec, profile, job, array, conditions)
        directives, on_nodes = _directives(site, first, in_slurm, profile)
        notes += on_nodes
    shell_texts = runners.shell_texts(spec.command or [], shell_lines(spec), scripts)
    if kept:
        frozen = code.Frozen(kept)
    else:
        named = set() if spec.in_place else arguments.inputs(spec, folder, project, sweep, rows)
        reinstalled = runners.reinstalled(shell_texts)
        frozen = code.freeze(spec, folder, project, scripts, profile, site.workspace, own_home, named, reinstalled)
        if frozen.code.snapshot:
            notes += [f"The job installs into {name}, so it gets one of its own." for name in sorted(reinstalled)]
    if frozen.code.snapshot:
        of_runners = runners.variables(shell_texts, frozen.code.linked, folder, environ)
        what = msgspec.structs.replace(what, variables=of_runners | what.variables)
    notes += code.notes_on_links(frozen.code, checkpoints.probe)
    pinned, on_data = inputs.pin(spec, profile, site, earlier.shared_code if earlier else None)
    notes += [*on_data, *on_resources, *code.notes_on_arguments(spec.command or [], folder, frozen.code)]
    if not on_slurm and (allocation.has_gpu or allocation.memory_mb):
        notes.append("Without Slurm, no GPU or memory is set aside for it.")
    if site.lacks_scratch:
        notes.append(NO_SCRATCH)
    notes += earlier.notes if earlier else []
    notes += [f"Ignored: {line}." for line in settings.ignored]
    images: list[Container | None] = [None] * len(own_specs)
    if any(own.image for own in own_specs):
        from computeai_hpc.jobs.planning import containers

        for own in own_specs:  # a role may name its own
            settings.policy.check_options(JobSpec(image=own.image), settings.defaults)
        containers.check_launcher(profile, what.launcher)
        seen = [str(project), *prefixes.values(), *containers.outside(site, frozen, pinned, spec, checkpoints.folder)]
        images = containers.plan_containers(
            site, own_specs, folder, seen, earlier.containers if earlier else [], dry_run, notes
        )
    plan = Plan(
        name=name,
        scheduler=site.scheduler.name,
        cluster=site.cluster_name,
        allocation=allocation,
        program=what if spec.roles else msgspec.structs.replace(what, container=images[0]),
        roles=roles.planned(spec, [own for own, _, _ in resolved], images),
        components=components,
        end_after=_end_after(spec, what.launcher),
        code=frozen.code,
        recovery=recovery,
        checkpoints=checkpoints,
        inputs=pinned,
        registry=None if service else inputs.registry(spec, profile, site.workspace),
        sweep=sweep,
        array=array,
        after=after_ids,
        directives=directives,
        srun_flags=recovery_options.srun_flags(spec, profile, allocation, what.launcher),
        master_addr=profile.master_addr,
        offline=profile.offline,
        notes=[note.encode(errors="backslashreplace").decode() for note in dict.fromkeys(notes)],
    )
    for part in (allocation, *components):
        settings.policy.check_plan(msgspec.structs.replace(plan, allocation=part))
    if profile.prices:
        from computeai_hpc.cluster import costs

        plan = msgspec.structs.replace(plan, cost=costs.most(site, plan))
    template = expand(profile.template, environ) or Path(profile.template) if profile.template else None
    script = batch_file.render(plan, supervisor, template) if on_slurm else None
    return Planned(plan, frozen, copy, supervisor, script, rows, _packages(plan, own_home))


def _end_after(spec: JobSpec, launcher: str) -> int:
    if launcher == "ray":  # Only the first node runs the command, and the others serve it.
        return 1
    return int(spec.end_after) if spec.end_after and spec.end_after.isdecimal() else 0


def _stored_sweep(job: JobFolder, earlier: Earlier) -> tuple[Sweep | None, bytes]:
    has_rows = earlier.sweep and earlier.sweep.columns
    return earlier.sweep, job.rows.read_bytes() if has_rows else b""


def _check_charging(site: Site, spec: JobSpec, parts: list[Resources]) -> None:
    cluster = site.cluster()
    is_guarded = any(part.partition for part in parts) and not all(
        partition.open and not partition.denied_accounts for partition in cluster.partitions
    )
    if not site.scheduler.has_compute_nodes or not (spec.project or cluster.enforces_limits or is_guarded):
        return
    from computeai_hpc.cluster import quota

    if spec.project:
        quota.require_member(site, projects.checked_name(parts[0].account or spec.project))
    for part in parts:
        quota.check_partitions(site, part)
    quota.check(site, parts)


def _check_launcher(launcher: str, on_slurm: bool, components: int) -> None:
    if launcher == "mpi" and not on_slurm:
        raise InputError("--launcher mpi needs Slurm", fix="--launcher none mpirun -n 2 PROGRAM")
    if launcher == "ray" and components:
        raise InputError("--launcher ray cannot be used with roles", "It starts Ray on every node by itself.")
    if launcher == "mpi" and components > 1:
        raise InputError("--launcher mpi needs roles with the same resources", "Its ranks must be one Slurm step.")


def supervisor_of(site: Site, job: JobFolder, request: int) -> tuple[Path, list[str]]:
    copy = runtime_bundle.locate(site.workspace)
    return copy, [*runtime_bundle.command(copy), "supervise", str(job.path), str(request)]


def _after(site: Site, spec: JobSpec, earlier: Earlier | None) -> tuple[list[str], list[str]]:
    conditions = earlier.wait_for if earlier else []
    if not spec.after:
        return [], conditions
    from computeai_hpc.jobs.planning import after

    ids, slurm_ids = after.resolve(site, spec.after)
    return ids, [*conditions, *([f"afterany:{':'.join(slurm_ids)}"] if slurm_ids else [])]
