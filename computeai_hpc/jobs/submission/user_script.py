"""Track a user's own sbatch script. The front end calls the real sbatch, so that its words and status are sbatch's."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

import msgspec

from computeai_hpc.cluster import avoided_nodes
from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.cluster.schedulers.slurm.directives import directive
from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.units import parse_duration, parse_size, slurm_seconds, slurm_time
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.jobs.planning import code, environment, inputs, plan, recovery_options
from computeai_hpc.jobs.planning.plan import Planned
from computeai_hpc.jobs.submission import naming, submit
from computeai_hpc.jobs.submission.submit import Submitted
from computeai_hpc.spec import batch_script
from computeai_hpc.spec.job import JobSpec, flag, said
from computeai_hpc.spec.plan import (
    Array,
    CheckpointRules,
    Code,
    Inputs,
    Plan,
    Program,
    Recovery,
    Resources,
    Sweep,
    Wrapped,
)
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.workspace.history import JobRecords, TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder
from computeai_hpc.storage.workspace.records import Receipt

_SBATCH_OPTIONS = (
    "nodes gpus gpus_per_node gres ntasks ntasks_per_node cpus_per_task mem mem_per_cpu mem_per_gpu time partition "
    "account qos constraint"
)


class SbatchRequest(msgspec.Struct, frozen=True, kw_only=True):
    script: bytes
    file_name: str  # which sbatch makes the job's name by default
    arguments: list[bytes]
    options: list[bytes]  # for sbatch; without those, such as --wait, that concern only this one call
    folder: str


class Prepared(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    name: str
    file: str  # to give to sbatch in the script's place
    notes: list[str]


def _batch_file(script: str, name: str, recovery: Recovery, supervisor: list[str], account: str | None) -> str:
    """Ours come first, so that the script's own directives override them."""
    ours = [directive("job-name", name), directive("open-mode", "append"), *(["--requeue"] if recovery.enabled else [])]
    ours += [directive("account", account)] if account else []
    lines = [f"#SBATCH {line}" for line in ours] + batch_script.read_header(script).lines
    return "\n".join(["#!/bin/bash", *lines, f"exec {shlex.join(supervisor)}", ""])


def _off_bad_nodes(site: Site, text: str, options: batch_script.Options, words: list[bytes]) -> tuple[str, list[str]]:
    """Return the sbatch file with the bad nodes excluded, and notes. A script's own list would override ours."""
    bad = [] if "exclude" in options else avoided_nodes.to_avoid(site)
    avoided, notes = avoided_nodes.spared(site, bad, "", text, list(map(os.fsdecode, words)))
    if avoided:
        text = text.replace("\n", f"\n#SBATCH {directive('exclude', ','.join(avoided))}\n", 1)
    return text, notes


def _recovery(site: Site, script: str, options: batch_script.Options) -> tuple[Recovery, list[str]]:
    policy, seconds = site.settings.policy, slurm_seconds(options.get("time", ""))
    last_word = next((name for name in reversed(options) if name in ("requeue", "no-requeue")), "requeue")
    resubmits = batch_script.submits_itself(script)
    recovery = Recovery(
        enabled=last_word == "requeue" and not resubmits and "requeue" not in policy.disabled,
        total_seconds=recovery_options.usual_total(seconds, policy) or policy.ceiling("total_time"),
        save_seconds=0,
        kill_wait=site.cluster().kill_wait,
        max_attempts=policy.within("max_attempts", 100),
        may_resubmit=site.profile.submit_from_nodes and "resubmit" not in policy.disabled,
    )
    return recovery, ["The script calls sbatch to go on, so bringing it back is left to it."] if resubmits else []


def _options(site: Site, script: str, words: list[bytes]) -> batch_script.Options:
    """Those that hold, in the order in which they were said."""
    given = batch_script.read_options(list(map(os.fsdecode, words)))[0]
    options: batch_script.Options = {}
    for layer in (batch_script.read_header(script).options, batch_script.read_sbatch_variables(site.environ), given):
        options = {name: value for name, value in options.items() if name not in layer} | layer
    return options


def prepare(site: Site, request: SbatchRequest, job_id: str) -> Prepared:
    script, folder = os.fsdecode(request.script), Path(request.folder)
    options = _options(site, script, request.options)
    site = site.on(options.get("clusters", "").lower() or None)
    tasks = TaskSet.parse(options["array"].partition("%")[0]) if options.get("array") else None
    recovery, notes = _recovery(site, script, options)
    truncates = "open-mode" not in options and not site.cluster().appends_logs
    job = site.workspace.job(job_id)
    copy, supervisor = plan.supervisor_of(site, job, 1)
    where = Code(project=os.path.realpath(folder / options.get("chdir", ".")))
    project = None if "account" in options else projects.chosen(site) or site.settings.defaults.project
    text = _batch_file(script, request.file_name, recovery, supervisor, project)
    text, on_nodes = _off_bad_nodes(site, text, options, request.options)
    command = [os.fsencode(request.file_name), *request.arguments]
    while True:
        planned_job = Plan(
            name=naming.free(options.get("job-name") or request.file_name, site.workspace),
            scheduler="slurm",
            cluster=site.cluster_name,
            allocation=Resources(ranks=1, nodes=None, ranks_per_node=None, account=project),
            program=Program(command=command, launcher="script", variables=site.variables_for_job()),
            code=where,
            recovery=recovery,
            checkpoints=CheckpointRules(
                copy_limit=parse_size(site.profile.checkpoint_copy_max, "checkpoint_copy_max"),
                probe=site.settings.defaults.probe is not False,
                save_every=recovery_options.save_every(site.settings.defaults),
            ),
            inputs=Inputs(code=inputs.shared_code(site, project)),
            registry=inputs.registry(site.settings.defaults, site.profile, site.workspace),
            sweep=Sweep(tasks=tasks.runs) if tasks else None,
            array=Array(runs=tasks.runs) if tasks else None,
            wrapped=Wrapped(options=request.options, truncates=truncates),
            master_addr=site.profile.master_addr,
        )
        planned = Planned(planned_job, code.Frozen(where), copy, supervisor, text)
        try:
            submit.create(site, job, JobSpec(), planned, folder, site.environ, request.script)
        except submit.NameInUseError:
            continue  # by a submit that raced ours
        job.marker(1).touch()
        return Prepared(id=job_id, name=planned_job.name, file=str(job.request(1, "sbatch")), notes=notes + on_nodes)


def conclude(job: JobFolder, status: int | None, stdout: str, stderr: str) -> bool:
    """Take note of what sbatch has said so far. Whether the job is known to exist."""
    if slurm_id := commands.submitted_id(stdout):
        submit.write_receipt(job, 1, Receipt(slurm_ids=[slurm_id]))
    elif status and not commands.is_in_doubt(status, stderr) and not JobRecords(job).begun:
        submit.discard(job, JobRecords(job).job.name)
    return slurm_id is not None


def resume(
    site: Site,
    history: TaskRecords,
    tasks: TaskSet,
    changes: JobSpec,
    conditions: list[str],
    fresh_code: bool,
    dry_run: bool,
) -> Submitted:
    job, earlier, values = history.folder, history.plan, said(changes)
    if "project" in values:
        values["account"] = values.pop("project")
    if fresh_code or earlier.wrapped is None or values.keys() - set(_SBATCH_OPTIONS.split()):
        detail = "It runs its own sbatch script, so it takes only options that sbatch has."
        raise InputError(f"{history.name} cannot be resumed with these options", detail, "computeai-sbatch SCRIPT")
    if changes.time:
        values["time"] = slurm_time(parse_duration(changes.time, "--time"))
    options = [*earlier.wrapped.options, *(os.fsencode(f"{flag(name)}={value}") for name, value in values.items())]
    again = msgspec.structs.replace(
        earlier,
        wrapped=Wrapped(options=options, truncates=earlier.wrapped.truncates),
        array=earlier.array and Array(runs=tasks.runs),
        notes=environment.notes_on_secrets(history.job, site.environ),
    )
    number = max(history.records.requests) + 1
    copy, supervisor = plan.supervisor_of(site, job, number)
    script = os.fsdecode(job.script.read_bytes())
    throttle = "".join(_options(site, script, options).get("array", "").partition("%")[1:])
    text = _batch_file(
        script,
        earlier.program.argv[0],
        earlier.recovery,
        supervisor,
        earlier.allocation.account,
    )
    text, _ = _off_bad_nodes(site, text, _options(site, script, options), options)
    if dry_run:
        return Submitted(name=earlier.name, id=job.id, plan=again, script=text)
    planned = Planned(again, code.Frozen(earlier.code), copy, supervisor, text)
    submit.write_later_request(job, number, JobSpec(), planned)
    job.marker(number).touch()
    flags = [
        *map(os.fsdecode, options),
        f"--dependency={','.join(conditions)}",
        *([f"--array={tasks}{throttle}"] if earlier.array else []),
    ]
    try:
        slurm_id, _ = commands.sbatch(
            job.request(number, "sbatch"), _environment(site.environ, history), *flags, cwd=history.job.folder
        )
    except commands.NoAnswer:
        raise
    except ComputeAIError:
        submit.withdraw(job, number)
        raise
    submit.write_receipt(job, number, Receipt(slurm_ids=[slurm_id]))
    slurm_ids, attempts = (
        [*history.records.slurm_ids, slurm_id],
        [{"number": attempt.number} for attempt in history.attempts],
    )
    return Submitted(
        name=earlier.name, id=job.id, slurm_ids=slurm_ids, attempts=list(attempts), plan=again, script=text
    )


def _environment(environ: Mapping[str, str], history: TaskRecords) -> dict[str, str]:
    merged = commands.on_cluster(commands.without_job_variables(environ) | history.job.environ, history.records.cluster)
    return {name: value for name, value in merged.items() if name != "SBATCH_WAIT"}
