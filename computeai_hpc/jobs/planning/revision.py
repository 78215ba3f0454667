"""Plan a job's resources and times again with other options, and leave the rest of its plan as it is."""

import os
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from computeai_hpc.cluster.avoided_nodes import with_exclusion
from computeai_hpc.cluster.schedulers.slurm import exclusion, updating
from computeai_hpc.cluster.schedulers.slurm.directives import find_value
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.jobs.planning import batch_file, checks, environment, recovery_options, sweeps
from computeai_hpc.jobs.planning.plan import Earlier, JobRequest, make_supervisor_command
from computeai_hpc.jobs.planning.planner import Planner
from computeai_hpc.spec.arrays import Array
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.spec.plan import Plan, Resources
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.workspace.history import TaskRecords


def recall_request(site: Site, task: TaskRecords) -> JobRequest:
    """Return the request that a task's plan was made from."""
    spec = replace(task.submission.spec, command=list(map(os.fsdecode, task.submission.words)))
    environ = environment.for_job(site.environ) | task.job.environ
    spec = keep_account(site, spec, task.plan)
    return JobRequest(spec, Path(task.job.folder), task.folder, environ, task.number)


def keep_account(site: Site, spec: JobSpec, earlier: Plan) -> JobSpec:
    """Return options that charge the same account as an earlier plan, whichever project is in use by now."""
    if spec.account or spec.project:
        return spec
    account = (earlier.components or [earlier.allocation])[0].account or ""
    # The job may go on with another type of GPU.
    for gpu_type in site.profile.gpu_types.values():
        account = account.removesuffix(gpu_type.account_suffix)
    return replace(spec, account=account or None)


class Reviser(Planner):
    """Takes those steps of planning that the options of `update` bear on, with the checks of a submit."""

    def __init__(self, site: Site, request: JobRequest, plan: Plan, changes: JobSpec) -> None:
        checks.check_text(changes, request.folder)
        earlier = Earlier(plan.code, plan.sweep, TaskSet([]), [], plan.inputs.code, plan.containers, [])
        super().__init__(site, request._replace(spec=overlay(request.spec, changes), earlier=earlier))
        self._before = plan

    def revise(self) -> Plan:
        """Return the new plan, with only the new notes. Raise InputError if a submit would."""
        before = self._before
        chosen, components = self._choose_resources()
        allocation, components = self._allow_slices(chosen.allocation, components)
        parts = components or [allocation]
        checks.check_charging(self._site, self._spec, parts)
        array = self._revise_array(allocation)
        plan = replace(
            before,
            allocation=allocation,
            components=components,
            recovery=self._plan_recovery(allocation),
            array=array,
            directives=self._revise_directives(parts, array),
            srun_flags=recovery_options.make_srun_flags(self._spec, self._profile, allocation, before.program.launcher),
            notes=list(dict.fromkeys([*self._notes, *chosen.notes])),
        )
        for part in (allocation, *components):
            self._policy.check_plan(replace(plan, allocation=part))
        return self._add_cost(plan)

    def render(self, plan: Plan, toolkit: str) -> str:
        """Return the sbatch file of a revised plan. The job keeps its copy of the package."""
        request = self._request
        bundle, supervisor = make_supervisor_command(self._site, request.job, request.number)
        own_bundle = bundle.with_name(toolkit)
        return self._render(plan, [word.replace(str(bundle), str(own_bundle)) for word in supervisor]) or ""

    def _revise_array(self, allocation: Resources) -> Array | None:
        array = self._before.array
        if array is None:
            return None
        return replace(array, seconds=sweeps.choose_element_seconds(self._site.cluster(), allocation, array.turns))

    def _revise_directives(self, parts: list[Resources], array: Array | None) -> list[str]:
        """Return the new directives, with the jobs to wait for and the nodes to avoid as they were."""
        earlier = self._before.directives
        users = batch_file.join_conditions(self._spec.sbatch or [], [])
        ours = find_value(earlier, "dependency").removeprefix(users).removeprefix(",")
        conditions = [ours] if ours else []
        make = partial(batch_file.make_directives, self._spec, profile=self._profile, job=self._request.job)
        lines = batch_file.with_cluster(make(parts, array=array, conditions=conditions), self._before.cluster)
        # The submit has added the bad nodes to those that the options exclude.
        by_options = make(self._before.components or [self._before.allocation], array=None, conditions=[])
        bad_nodes = find_value(earlier, "exclude").removeprefix(find_value(by_options, "exclude")).removeprefix(",")
        if not bad_nodes:
            return lines
        return with_exclusion(lines, exclusion.join_lists(find_value(lines, "exclude"), bad_nodes))


def find_fixed_flag(before: Plan, after: Plan) -> str | None:
    """Return a flag of sbatch in which two plans differ, and which cannot be changed while the job waits."""
    old_parts = updating.split_components(before.directives)
    new_parts = updating.split_components(after.directives)
    if len(old_parts) != len(new_parts):
        return "hetjob"
    if after.allocation.gpus != before.allocation.gpus:
        return "gpus"
    return next(filter(None, map(updating.find_fixed, old_parts, new_parts)), None)
