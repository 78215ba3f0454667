"""From a JobSpec to a Plan. Only images are written, so what --dry-run shows is what a submit does."""

import os
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from computeai_hpc.cluster.site.settings import expand, home
from computeai_hpc.cluster.site.site import NO_SCRATCH, Site
from computeai_hpc.common import files
from computeai_hpc.errors import UnreachableError, printable
from computeai_hpc.jobs.planning import (
    arguments,
    batch_file,
    checks,
    code,
    environment,
    flavors,
    idle_rules,
    inputs,
    paths,
    program,
    recovery_options,
    roles,
    runners,
    search,
    side_by_side,
    slices,
    sweeps,
)
from computeai_hpc.jobs.planning.plan import (
    JobRequest,
    Planned,
    choose_site,
    make_supervisor_command,
    read_settings,
    resources,
)
from computeai_hpc.jobs.planning.program import ResolvedProgram
from computeai_hpc.jobs.planning.resources import ChosenResources
from computeai_hpc.jobs.planning.script_check import ScriptCheck
from computeai_hpc.runtime.supervisor import packages
from computeai_hpc.spec.arrays import Array, Sweep
from computeai_hpc.spec.job import JobSpec, check, shell_lines
from computeai_hpc.spec.launchers import LAUNCHERS
from computeai_hpc.spec.plan import CheckpointRules, Code, Container, Inputs, Plan, Program, Recovery, Resources
from computeai_hpc.spec.tasks import TaskSet

_ATTEMPTS_OF_A_SERVICE = 1000


def make_plan(site: Site, request: JobRequest) -> Planned:
    """Plan a submit or a resume, or raise InputError if the job cannot run."""
    checks.check_text(request.spec, request.folder)
    with ExitStack() as cleanup:
        return Planner(site, request).make(cleanup)


class Planner:
    """Holds what the steps of one plan share. The order of the steps decides which mistake the user hears of first."""

    def __init__(self, site: Site, request: JobRequest) -> None:
        self._request = request
        self._notes: list[str] = []
        self._home = home(request.environ).resolve()
        self._kept_code = request.kept.code if request.kept else None
        if self._kept_code:
            self._project = Path(self._kept_code.project)
        else:
            self._project = code.find_project(request.folder, self._home)
        self._settings = read_settings(site, request.folder, request.environ)
        self._profile = self._settings.profile
        self._policy = self._settings.policy

        self._typed = slices.adopt_sbatch_flag(request.spec)
        self._policy.check_options(self._typed, self._settings.defaults)
        spec = slices.adopt_sbatch_flag(flavors.combine_options(self._settings, self._typed))
        spec = search.drop_needless_defaults(spec, self._typed)
        if request.service:  # It would be down between its slices.
            spec = replace(spec, time_min=None)
        check(spec)
        if not request.earlier:
            environment.refuse_our_names(spec)
            site = choose_site(site, self._settings, spec)
        spec = roles.apply_flavors(spec, self._profile)
        roles.check(request.spec, spec)
        self._site = site
        self._path_map = paths.read_path_map(spec, self._profile, request.environ)
        self._spec = paths.translate(spec, self._path_map)

    def make(self, cleanup: ExitStack) -> Planned:
        """Take each step of planning in turn."""
        request = self._request
        site = self._site
        spec = self._spec

        sweep, rows = self._read_sweep()
        programs = self._resolve_programs()
        script_checks = self._start_script_checks(programs, cleanup)
        launcher = programs[0].program.launcher
        chosen, components = self._choose_resources()
        allocation, components = self._allow_slices(chosen.allocation, components)
        self._check_charging(components or [allocation])
        checks.check_launcher(launcher, site, components)
        recovery = self._plan_recovery(allocation)
        checkpoints = self._plan_checkpoints(sweep, rows)
        array = self._plan_array(sweep, allocation)
        after, conditions = self._plan_waiting()
        directives = self._make_directives(components or [allocation], array, conditions)
        frozen, runner_variables = self._freeze(programs, sweep, rows)
        self._notes += code.note_links(frozen.code, checkpoints.probe)
        pinned = self._pin_inputs()
        self._notes += chosen.notes
        self._add_last_notes(frozen.code, allocation)
        containers = self._plan_containers(launcher, frozen, pinned, checkpoints)

        plan = Plan(
            name=spec.name or request.job.id,
            scheduler=site.scheduler.name,
            cluster=site.cluster_name,
            allocation=allocation,
            program=self._complete_program(programs[0].program, allocation, runner_variables, containers[0]),
            roles=roles.plan_roles(spec, [resolved.program for resolved in programs], containers),
            components=components,
            end_after=_count_ranks_to_end_after(spec, launcher),
            code=frozen.code,
            recovery=recovery,
            checkpoints=checkpoints,
            idle=idle_rules.plan_idle_rules(self._profile, request.environ, may_end=not request.service),
            inputs=pinned,
            registry=None if request.service else inputs.registry(spec, self._profile, site.workspace),
            sweep=sweep,
            array=array,
            goal=None if request.service else search.plan_goal(spec),
            stopping=search.plan_stopping(spec, sweep, allocation, request.job),
            after=after,
            directives=directives,
            srun_flags=recovery_options.make_srun_flags(spec, self._profile, allocation, launcher),
            master_addr=self._profile.master_addr,
            offline=self._profile.offline,
            fills_paths=not request.service,
            # A note may quote a path that is not UTF-8, which JSON cannot hold.
            notes=[note.encode(errors="backslashreplace").decode() for note in dict.fromkeys(self._notes)],
        )
        for part in (allocation, *components):
            self._policy.check_plan(replace(plan, allocation=part))
        checks.check_path_placeholders(spec, plan, request.job)
        plan = self._add_cost(self._warn_of_starting_over(plan))
        bundle, supervisor = make_supervisor_command(site, request.job, request.number)
        script = self._render(plan, supervisor)
        dependency = batch_file.join_conditions(spec.sbatch or [], conditions) if directives else ""
        installed = _list_packages(plan, self._home)
        # The checks are awaited last, so that they delay a submit as little as they can.
        for script_check in script_checks:
            plan = replace(plan, notes=[*plan.notes, *map(printable, script_check.finish())])
        return Planned(plan, frozen, bundle, supervisor, script, rows, installed, dependency)

    def _read_sweep(self) -> tuple[Sweep | None, bytes]:
        """Return the job's tasks, and the rows of its sweep file as they are stored."""
        request = self._request
        if request.earlier:
            sweep = request.earlier.sweep
            rows = request.job.rows.read_bytes() if sweep and sweep.columns else b""
        else:
            sweep, rows = sweeps.read(self._spec, request.folder)
        if sweep:
            sweep = sweeps.choose_appended(sweep, self._spec)
            sweeps.check_values(sweep, self._spec, rows)
            self._notes += sweeps.note_unpassed(self._spec)
        return sweep, rows

    def _resolve_programs(self) -> list[ResolvedProgram]:
        """Return the program of each role, or else the job's only program."""
        request = self._request
        if request.service:
            return [program.resolve_service(self._spec, request.folder, request.environ)]
        is_frozen = self._kept_code is not None
        programs = []
        for spec in roles.split_by_role(self._spec):
            resolved = program.resolve(spec, request.folder, self._project, request.environ, frozen=is_frozen)
            programs.append(resolved)
            self._notes += resolved.notes
        return programs

    def _start_script_checks(self, programs: list[ResolvedProgram], cleanup: ExitStack) -> list[ScriptCheck]:
        """Start to check each program, unless it is ours, or is frozen code that may differ from the folder's."""
        request = self._request
        is_off = self._spec.check is False or "check" in self._policy.disabled
        is_ours = request.service or request.folder == request.job.recipe
        if is_off or is_ours or self._kept_code:
            return []
        start = partial(ScriptCheck, self._site, request, has_template=bool(self._profile.template))
        started = []
        for spec, resolved in zip(roles.split_by_role(self._spec), programs, strict=True):
            script_check = start(spec, resolved.program, self._project)
            started.append(cleanup.enter_context(closing(script_check)))
        return started

    def _choose_resources(self) -> tuple[ChosenResources, list[Resources]]:
        """Return the resources of the whole job, and its components if it has roles."""
        choose = partial(resources, self._site, self._settings)
        if not self._spec.roles:
            return choose(self._spec), []
        from computeai_hpc.jobs.planning import role_resources

        return role_resources.choose_for_roles(self._site, self._spec, choose)

    def _allow_slices(self, allocation: Resources, components: list[Resources]) -> tuple[Resources, list[Resources]]:
        """Add --time-min to the resources. Without a queue there are no gaps, and the job gets all of its time."""
        if not self._spec.time_min or not self._site.scheduler.has_queue:
            return allocation, components
        minimum = slices.choose_minimum(self._spec, components or [allocation], is_typed=bool(self._typed.time_min))
        return replace(allocation, min_seconds=minimum), [replace(part, min_seconds=minimum) for part in components]

    def _check_charging(self, parts: list[Resources]) -> None:
        try:
            checks.check_charging(self._site, self._spec, parts)
        except UnreachableError:
            if not self._request.dry_run:
                raise
            self._notes.append("Slurm did not answer, so the job's account and quotas were not checked.")

    def _plan_recovery(self, allocation: Resources) -> Recovery:
        recovery = recovery_options.plan_recovery(self._spec, allocation, self._policy, self._profile)
        self._notes += slices.list_notes(self._spec, allocation, recovery)
        recovery = replace(recovery, kill_wait=self._site.cluster().kill_wait)
        service = self._request.service
        if not service:
            return recovery
        max_attempts = self._policy.within("max_attempts", _ATTEMPTS_OF_A_SERVICE)
        return replace(recovery, service=service.kind, max_attempts=max_attempts)

    def _plan_checkpoints(self, sweep: Sweep | None, rows: bytes) -> CheckpointRules:
        request = self._request
        spec = self._spec
        rules = recovery_options.plan_checkpoints(spec, request.folder, self._project, self._profile, request.environ)
        if sweep and not request.earlier:
            recovery_options.refuse_shared_folder(rules, sweep, rows, bool(spec.in_place))
        if request.service:
            return replace(rules, probe=False)
        return rules

    def _plan_array(self, sweep: Sweep | None, allocation: Resources) -> Array | None:
        if not sweep:
            return None
        earlier = self._request.earlier
        tasks = earlier.tasks if earlier else TaskSet(sweep.tasks)
        array = sweeps.plan_array(self._site, self._spec, tasks, allocation)
        self._notes += side_by_side.list_notes(allocation, array.tasks_per_gpu)
        return array

    def _plan_waiting(self) -> tuple[list[str], list[str]]:
        """Return the ids of the jobs that --after names, and the conditions for sbatch's --dependency."""
        earlier = self._request.earlier
        conditions = list(earlier.wait_for) if earlier else []
        if not self._spec.after:
            return [], conditions
        from computeai_hpc.jobs.planning import after

        ids, slurm_ids = after.resolve(self._site, self._spec.after)
        if slurm_ids:
            conditions.append(f"afterany:{':'.join(slurm_ids)}")
        return ids, conditions

    def _make_directives(self, parts: list[Resources], array: Array | None, conditions: list[str]) -> list[str]:
        site = self._site
        if not site.scheduler.has_compute_nodes:
            return []
        directives = batch_file.make_directives(self._spec, parts, self._profile, self._request.job, array, conditions)
        directives = batch_file.with_cluster(directives, site.cluster_name)
        if not files.names_in(site.workspace.bad_nodes):
            return directives
        from computeai_hpc.cluster import avoided_nodes

        directives, notes = avoided_nodes.exclude_bad_nodes(site, directives)
        self._notes += notes
        return directives

    def _freeze(
        self, programs: list[ResolvedProgram], sweep: Sweep | None, rows: bytes
    ) -> tuple[code.Frozen, dict[str, str]]:
        """Return the job's code, and the variables that keep uv and its kind on the user's own environment."""
        request = self._request
        if request.service:
            return code.Frozen(Code(project=str(request.service.folder))), {}
        scripts = [resolved.script for resolved in programs if resolved.script]
        shell_texts = runners.list_shell_texts(self._spec.command or [], shell_lines(self._spec), scripts)
        if self._kept_code:
            frozen = code.Frozen(self._kept_code)
        else:
            frozen = self._freeze_anew(scripts, shell_texts, sweep, rows)
        if not frozen.code.snapshot:
            return frozen, {}
        return frozen, runners.variables(shell_texts, frozen.code.linked, request.folder, request.environ)

    def _freeze_anew(
        self, scripts: list[Path], shell_texts: list[str], sweep: Sweep | None, rows: bytes
    ) -> code.Frozen:
        source = code.ProjectSource(self._project, self._request.folder, self._home)
        if self._spec.in_place:
            return code.leave_in_place(source)
        named = arguments.inputs(self._spec, source.folder, source.project, sweep, rows)
        reinstalled = runners.find_reinstalled(shell_texts)
        self._notes += [f"The job installs into {name}, so it gets one of its own." for name in sorted(reinstalled)]
        needs = code.CodeNeeds(scripts, named, reinstalled)
        return code.freeze(self._spec, source, needs, self._profile, self._site.workspace)

    def _pin_inputs(self) -> Inputs:
        kept = self._request.kept
        kept_code = kept.shared_code if kept else None
        pinned, notes = inputs.pin(self._spec, self._profile, self._site, kept_code)
        self._notes += notes
        return pinned

    def _add_last_notes(self, frozen: Code, allocation: Resources) -> None:
        request = self._request
        self._notes += code.note_missing_arguments(self._spec.command or [], request.folder, frozen)
        if not self._site.scheduler.has_compute_nodes and (allocation.has_gpu or allocation.memory_mb):
            self._notes.append("Without Slurm, no GPU or memory is set aside for the job.")
        if self._site.lacks_scratch:
            self._notes.append(NO_SCRATCH)
        if request.earlier:
            self._notes += request.earlier.notes
        self._notes += [f"Ignored: {line}." for line in self._settings.ignored]

    def _plan_containers(
        self, launcher: str, frozen: code.Frozen, pinned: Inputs, checkpoints: CheckpointRules
    ) -> list[Container | None]:
        """Return the container of each program, which is None for a program without an image."""
        specs = roles.split_by_role(self._spec)
        if not any(spec.image for spec in specs):
            return [None] * len(specs)
        from computeai_hpc.jobs.planning import containers

        for spec in specs:  # A role may name its own image, which the policy has not seen yet.
            self._policy.check_options(JobSpec(image=spec.image), self._settings.defaults)
        containers.check_launcher(self._profile, launcher)
        needed = containers.list_needed_paths(self._site, self._spec, frozen, pinned, checkpoints.folder)
        visible = [str(self._project), *self._path_map.values(), *needed]
        planned, notes = containers.plan_containers(self._site, self._request, specs, visible)
        self._notes += notes
        return planned

    def _complete_program(
        self, resolved: Program, allocation: Resources, runner_variables: dict[str, str], container: Container | None
    ) -> Program:
        """Add what the later steps have decided. In a job with roles, the GPUs and the container are each role's."""
        if self._spec.roles:
            completed = program.adapt_to_site(resolved, self._profile, gpus_per_node=None)
        else:
            completed = program.adapt_to_site(resolved, self._profile, allocation.gpus_per_node)
            completed = replace(completed, container=container)
        return replace(completed, variables=runner_variables | completed.variables | self._site.variables_for_job())

    def _warn_of_starting_over(self, plan: Plan) -> Plan:
        if not plan.allocation.min_seconds or not plan.recovery.enabled:
            return plan
        from computeai_hpc.jobs.planning import earlier_runs

        return replace(plan, notes=[*plan.notes, *earlier_runs.warn_of_starting_over(self._site.workspace, plan)])

    def _add_cost(self, plan: Plan) -> Plan:
        if not self._profile.prices:
            return plan
        from computeai_hpc.cluster import costs

        return replace(plan, cost=costs.estimate_max_cost(self._site, plan))

    def _render(self, plan: Plan, supervisor: list[str]) -> str | None:
        if not self._site.scheduler.has_compute_nodes:
            return None
        typed = self._profile.template
        own_template = None
        if typed:
            own_template = expand(typed, self._request.environ) or Path(typed)
        return batch_file.render(plan, supervisor, own_template)


def _count_ranks_to_end_after(spec: JobSpec, launcher: str) -> int:
    """Return how many ranks must succeed for the job to complete, or 0 for all of them."""
    if LAUNCHERS[launcher].runs_on_first_node:
        return 1
    if spec.end_after and spec.end_after.isdecimal():
        return int(spec.end_after)
    return 0


def _list_packages(plan: Plan, own_home: Path) -> dict[str, list[str]] | None:
    """Return the packages of the job's Python, if the login node can see that Python."""
    if plan.containers or plan.kind.is_service:
        return None
    python = plan.program.argv[0]
    if not os.path.isabs(python) or "python" not in Path(python).name:
        return None
    return packages.list_packages(python, own_home)
