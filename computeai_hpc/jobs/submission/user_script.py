"""Track a user's own sbatch script. The front end calls the real sbatch, so that its output and status are sbatch's."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

import msgspec

from computeai_hpc.cluster import avoided_nodes
from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.cluster.schedulers.slurm.directives import directive, render_lines
from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.units import parse_duration, parse_size, slurm_seconds, slurm_time
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.jobs.planning import code, environment, idle_rules, inputs, plan, recovery_options
from computeai_hpc.jobs.planning.plan import Planned
from computeai_hpc.jobs.submission import job_files, naming
from computeai_hpc.jobs.submission.dispatch import AttemptNumber, Submitted
from computeai_hpc.spec import batch_script
from computeai_hpc.spec.arrays import Array, Sweep
from computeai_hpc.spec.job import JobSpec, flag, given_fields
from computeai_hpc.spec.plan import CheckpointRules, Code, Inputs, Plan, Program, Recovery, Resources, Wrapped
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.workspace.history import JobRecords, TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder
from computeai_hpc.storage.workspace.records import Receipt

# Of the options of `resume`, sbatch has these under the same names.
_SBATCH_OPTIONS = {
    "nodes", "gpus", "gpus_per_node", "gres", "ntasks", "ntasks_per_node", "cpus_per_task", "mem", "mem_per_cpu",
    "mem_per_gpu", "time", "partition", "account", "qos", "constraint",
}  # fmt: skip


class SbatchRequest(msgspec.Struct, frozen=True, kw_only=True):
    """A call of sbatch, as the front end has read it."""

    script: bytes
    file_name: str  # By default, sbatch makes this the job's name.
    arguments: list[bytes]
    options: list[bytes]  # Those for sbatch, without any, such as --wait, that concern only this one call.
    folder: str


class Prepared(msgspec.Struct, frozen=True, kw_only=True):
    """A job that is recorded, and that the front end has yet to submit."""

    id: str
    name: str
    file: str  # This is given to sbatch in the script's place.
    notes: list[str]


def prepare(site: Site, request: SbatchRequest, job_id: str) -> Prepared:
    """Record a job for the script, and write the sbatch file that runs the script under a supervisor."""
    script = os.fsdecode(request.script)
    options = _merge_options(site, script, request.options)
    site = site.on(options.get("clusters", "").lower() or None)
    job_plan = _make_plan(site, request, options)
    job = site.workspace.job(job_id)
    bundle, supervisor = plan.make_supervisor_command(site, job, 1)
    text = _render_batch_file(script, job_plan, supervisor)
    text, notes = _exclude_bad_nodes(site, text, options, request.options)
    if batch_script.submits_itself(script):
        notes.insert(0, "The script calls sbatch to go on, so bringing it back is left to it.")
    while True:
        name = naming.find_free_name(job_plan.name, site.workspace)
        named_plan = msgspec.structs.replace(job_plan, name=name)
        planned = Planned(named_plan, code.Frozen(job_plan.code), bundle, supervisor, text)
        try:
            job_files.create_job(site, job, JobSpec(), planned, Path(request.folder), site.environ, request.script)
        except job_files.NameInUseError:
            continue  # Another submit has just taken the name.
        job.marker(1).touch()
        return Prepared(id=job_id, name=name, file=str(job.request(1, "sbatch")), notes=notes)


def conclude(job: JobFolder, status: int | None, stdout: str, stderr: str) -> bool:
    """Record what sbatch has said so far, and return whether the job is known to exist.

    `status` is None while sbatch runs. A job that Slurm has certainly not taken is deleted.
    """
    slurm_id = commands.parse_submitted_id(stdout)
    if slurm_id:
        job_files.write_receipt(job, 1, Receipt(slurm_ids=[slurm_id]))
        return True
    if status and not commands.is_in_doubt(status, stderr):
        records = JobRecords(job)
        if not records.begun:
            job_files.discard_job(job, records.job.name)
    return False


def resume(
    site: Site,
    task: TaskRecords,
    indexes: TaskSet,
    changes: JobSpec,
    conditions: list[str],
    fresh_code: bool,
    dry_run: bool,
) -> Submitted:
    """Submit the script again for these tasks. `task` is the one whose request the new one builds on."""
    job = task.folder
    wrapped = _change_options(task, changes, fresh_code)
    new_plan = msgspec.structs.replace(
        task.plan,
        wrapped=wrapped,
        array=Array(runs=indexes.runs) if task.plan.array else None,
        notes=environment.notes_on_secrets(task.job, site.environ),
    )
    number = max(task.records.requests) + 1
    bundle, supervisor = plan.make_supervisor_command(site, job, number)
    script = os.fsdecode(job.script.read_bytes())
    options = _merge_options(site, script, wrapped.options)
    text = _render_batch_file(script, new_plan, supervisor)
    text, _ = _exclude_bad_nodes(site, text, options, wrapped.options)
    if dry_run:
        return Submitted(name=new_plan.name, id=job.id, plan=new_plan, script=text)

    planned = Planned(new_plan, code.Frozen(new_plan.code), bundle, supervisor, text)
    job_files.add_request(job, number, JobSpec(), planned)
    # Even with no conditions this replaces the script's own --dependency, whose jobs Slurm may have forgotten.
    flags = [*map(os.fsdecode, wrapped.options), f"--dependency={','.join(conditions)}"]
    if new_plan.array:
        _, percent, throttle = options.get("array", "").partition("%")
        flags.append(f"--array={indexes}{percent}{throttle}")
    slurm_id = _submit_request(site, task, number, flags)
    return Submitted(
        name=new_plan.name,
        id=job.id,
        slurm_ids=[*task.records.slurm_ids, slurm_id],
        attempts=[AttemptNumber(attempt.number) for attempt in task.attempts],
        plan=new_plan,
        script=text,
    )


def _merge_options(site: Site, script: str, words: list[bytes]) -> batch_script.Options:
    """Return the options that hold, in the order in which sbatch reads them: directives, variables, and flags."""
    from_flags, _ = batch_script.read_options(list(map(os.fsdecode, words)))
    from_directives = batch_script.read_header(script).options
    from_variables = batch_script.read_sbatch_variables(site.environ)
    options: batch_script.Options = {}
    for layer in (from_directives, from_variables, from_flags):
        # An option that is given again moves to the end.
        options = {name: value for name, value in options.items() if name not in layer} | layer
    return options


def _make_plan(site: Site, request: SbatchRequest, options: batch_script.Options) -> Plan:
    """Return the plan of a user's script. The script asks for its own resources, so the plan has none."""
    defaults = site.settings.defaults
    indexes = None
    if options.get("array"):
        indexes = TaskSet.parse(options["array"].partition("%")[0])
    recovery = _plan_recovery(site, os.fsdecode(request.script), options)
    truncates = "open-mode" not in options and not site.cluster().appends_logs
    project = None
    if "account" not in options:
        project = projects.chosen(site) or defaults.project
    command = [os.fsencode(request.file_name), *request.arguments]
    return Plan(
        name=options.get("job-name") or request.file_name,
        scheduler="slurm",
        cluster=site.cluster_name,
        allocation=Resources(ranks=1, nodes=None, ranks_per_node=None, account=project),
        program=Program(command=command, launcher="script", variables=site.variables_for_job()),
        code=Code(project=os.path.realpath(Path(request.folder, options.get("chdir", ".")))),
        recovery=recovery,
        checkpoints=CheckpointRules(
            copy_limit=parse_size(site.profile.checkpoint_copy_max, "checkpoint_copy_max"),
            probe=defaults.probe is not False,
            save_every=recovery_options.save_every(defaults),
        ),
        idle=idle_rules.plan_idle_rules(site.profile, site.environ, may_end=False),
        inputs=Inputs(code=inputs.shared_code(site, project)),
        registry=inputs.registry(defaults, site.profile, site.workspace),
        sweep=Sweep(tasks=indexes.runs) if indexes else None,
        array=Array(runs=indexes.runs) if indexes else None,
        wrapped=Wrapped(options=request.options, truncates=truncates),
        master_addr=site.profile.master_addr,
    )


def _plan_recovery(site: Site, script: str, options: batch_script.Options) -> Recovery:
    policy = site.settings.policy
    seconds = slurm_seconds(options.get("time", ""))
    last_choice = next((name for name in reversed(options) if name in ("requeue", "no-requeue")), "requeue")
    may_requeue = last_choice == "requeue" and "requeue" not in policy.disabled
    return Recovery(
        enabled=may_requeue and not batch_script.submits_itself(script),
        total_seconds=recovery_options.usual_total(seconds, policy) or policy.ceiling("total_time"),
        save_seconds=0,
        kill_wait=site.cluster().kill_wait,
        max_attempts=policy.within("max_attempts", 100),
        may_resubmit=site.profile.submit_from_nodes and "resubmit" not in policy.disabled,
    )


def _render_batch_file(script: str, job_plan: Plan, supervisor: list[str]) -> str:
    """Return an sbatch file that has the script's directives, and starts the supervisor in the script's place."""
    file_name = job_plan.program.argv[0]
    ours = [directive("job-name", file_name), directive("open-mode", "append")]
    if job_plan.recovery.enabled:
        ours.append(directive("requeue"))
    if job_plan.allocation.account:
        ours.append(directive("account", job_plan.allocation.account))
    # Our directives come first, so that the script's own override them.
    theirs = "".join(f"{line}\n" for line in batch_script.read_header(script).lines)
    return f"#!/bin/bash\n{render_lines(ours)}{theirs}exec {shlex.join(supervisor)}\n"


def _exclude_bad_nodes(
    site: Site, text: str, options: batch_script.Options, words: list[bytes]
) -> tuple[str, list[str]]:
    """Return the sbatch file with the bad nodes excluded, and notes for the user."""
    if "exclude" in options:  # The script's own list would override ours.
        return text, []
    bad_nodes = avoided_nodes.list_to_avoid(site)
    avoided, notes = avoided_nodes.choose_excluded(site, bad_nodes, "", text, list(map(os.fsdecode, words)))
    if not avoided:
        return text, notes
    shebang, _, rest = text.partition("\n")
    exclude = render_lines([directive("exclude", ",".join(avoided))])
    return f"{shebang}\n{exclude}{rest}", notes


def _change_options(task: TaskRecords, changes: JobSpec, fresh_code: bool) -> Wrapped:
    """Return the task's options for sbatch with the changes added. Refuse a change that sbatch has no option for."""
    wrapped = task.plan.wrapped
    values = given_fields(changes)
    if "project" in values:
        values["account"] = values.pop("project")
    if fresh_code or wrapped is None or values.keys() - _SBATCH_OPTIONS:
        detail = "The job runs its own sbatch script, so it takes only options that sbatch has."
        raise InputError(f"{task.name} cannot be resumed with these options", detail, "computeai-sbatch SCRIPT")
    if changes.time:
        values["time"] = slurm_time(parse_duration(changes.time, "--time"))
    added = [os.fsencode(f"{flag(name)}={value}") for name, value in values.items()]
    return Wrapped(options=[*wrapped.options, *added], truncates=wrapped.truncates)


def _submit_request(site: Site, task: TaskRecords, number: int, flags: list[str]) -> str:
    """Submit a recorded request from the job's first folder, and return its Slurm id."""
    job = task.folder
    job.marker(number).touch()
    environ = _restore_environ(site.environ, task)
    try:
        slurm_id, _ = commands.sbatch(job.request(number, "sbatch"), environ, *flags, cwd=task.job.folder)
    except commands.NoAnswer:
        raise
    except ComputeAIError:
        job_files.withdraw_request(job, number)
        raise
    job_files.write_receipt(job, number, Receipt(slurm_ids=[slurm_id]))
    return slurm_id


def _restore_environ(environ: Mapping[str, str], task: TaskRecords) -> dict[str, str]:
    """Return the present variables with those of the first submit laid over them."""
    merged = commands.on_cluster(commands.without_job_variables(environ) | task.job.environ, task.records.cluster)
    merged.pop("SBATCH_WAIT", None)
    return merged
