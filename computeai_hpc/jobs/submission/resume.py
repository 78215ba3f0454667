"""Continue a job, or those tasks of a sweep that have ended short."""

import os
from pathlib import Path

import msgspec

from computeai_hpc.cluster.queue_cache import Queue, asked_now
from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.cluster.schedulers.slurm.states import JobState
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.jobs.planning import environment, plan
from computeai_hpc.jobs.status import job_state, reports
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.jobs.submission import control, submit
from computeai_hpc.jobs.submission.submit import Submitted
from computeai_hpc.runtime.supervisor import prerequisites
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.snapshots import frozen_code
from computeai_hpc.storage.workspace.history import TaskRecords


def _chosen(address: JobRef, queue: Queue, only_failed: bool, is_service: bool) -> list[TaskRecords]:
    found = job_state.standings(address, queue)
    first, now = found[0]
    several = address.task is None and first.records.sweep
    name = first.job.name if several else first.name
    if not several and now.state in (JobState.PENDING, JobState.RUNNING):
        raise InputError(f"{name} is still {now.state}", "Only an ended job can be resumed.", f"computeai wait {name}")
    states = [JobState.FAILED, JobState.CANCELLED, JobState.UNKNOWN] if several else [now.state]
    if only_failed:
        states = [JobState.FAILED]
    if is_service:
        states.append(JobState.COMPLETED)
    if not (chosen := [history for history, now in found if now.state in states]):
        title = f"nothing in {name} has {'failed' if only_failed else 'ended without completing'}"
        raise InputError(title, fix=f"computeai status {name}")
    return chosen


def _check(history: TaskRecords, changes: JobSpec, fresh_code: bool) -> None:
    code, folder = history.plan.code, Path(history.job.folder)
    environment.refuse_our_names(changes)
    if (changes.link or changes.in_place is not None) and not fresh_code:
        raise InputError("--link and --in-place change how the code is frozen", fix="add --fresh-code")
    if not fresh_code and code.snapshot and not frozen_code.archive(history.folder, code.snapshot).exists():
        detail = "Scratch may have been purged."
        raise ComputeAIError(f"the frozen code of {history.name} is gone", detail, "--fresh-code")
    if gone := [str(pin) for pin in history.plan.inputs.code if not fresh_code and not os.path.exists(pin.path)]:
        raise InputError(f"the shared code {', '.join(gone)} of {history.name} has been removed", fix="--fresh-code")
    if (fresh_code or not code.snapshot) and not folder.is_dir():
        raise InputError(f"{folder}, from which {history.name} was submitted, is gone", fix="put it back")


def _conditions(site: Site, chosen: list[TaskRecords], queue: Queue) -> list[str]:
    if not queue.is_loaded:
        return []
    live = set(control.in_queue(site, chosen[0].folder, queue))
    # The ranks of a cancelled job may still be saving.
    ending = {
        i for history in chosen if history.last and not history.last.ended for i in history.slurm_ids[-1:] if i in live
    }
    array = chosen[0].plan.array
    if array and array.max_parallel and live - ending:
        return ["singleton"]  # after the sweep's other arrays, so that --max-parallel holds
    return [f"afterany:{':'.join(sorted(ending))}"] if ending else []


def resume(
    site: Site,
    address: JobRef,
    changes: JobSpec,
    fresh_code: bool,
    only_failed: bool,
    dry_run: bool,
    service: plan.Service | None = None,
) -> Submitted:
    """`changes.command` holds arguments to add."""
    before = next(address.histories()).plan
    site = site.on(before.cluster)
    if changes.clusters and changes.clusters.lower() != site.cluster().name:
        detail = f"It is on {site.cluster().name}, and its records go by that cluster's job ids."
        raise InputError(f"{before.name} cannot move to another cluster", detail, "a new run with --clusters")
    queue = asked_now(site, before.scheduler, before.cluster)
    chosen = _chosen(address, queue, only_failed, service is not None)
    history, job = max(chosen, key=lambda history: history.number), address.job
    tasks, number = TaskSet.from_numbers(history.index for history in chosen), max(history.records.requests) + 1
    if history.plan.kind.is_service and not service:
        kind = history.plan.kind
        raise InputError(f"{history.name} is a {kind.name}'s job", fix=kind.start_command or "")
    _check(history, changes, fresh_code)
    if history.plan.kind.runs_user_script:
        from computeai_hpc.jobs.submission import user_script

        return user_script.resume(site, history, tasks, changes, _conditions(site, chosen, queue), fresh_code, dry_run)
    words = [*map(os.fsdecode, history.submission.words), *(changes.command or [])]
    spec = msgspec.structs.replace(overlay(history.submission.spec, changes), command=words, name=history.job.name)
    charged = (history.plan.components or [history.plan.allocation])[0].account
    for rule in site.profile.gpu_types.values():  # it may go on with another type
        charged = charged and charged.removesuffix(rule.account_suffix)
    if charged and not spec.account and not spec.project:  # whichever project is in use by now
        spec = msgspec.structs.replace(spec, account=charged)
    if not changes.after:  # by id, since a name may be another job's by now; and not at all once they have completed
        cleared = files.exists(job.request(history.number, "cleared"))
        spec = msgspec.structs.replace(spec, after=None if cleared else prerequisites.remaining(history) or None)
    environ = environment.for_job(site.environ) | history.job.environ
    spec = msgspec.structs.replace(spec, data=[*map(str, history.plan.inputs.datasets), *(changes.data or [])] or None)
    spec = msgspec.structs.replace(spec, model=changes.model or list(map(str, history.plan.inputs.models)) or None)
    code, shared = (None, None) if fresh_code else (history.plan.code, history.plan.inputs.code)
    earlier = plan.Earlier(
        code,
        history.records.sweep,
        tasks,
        _conditions(site, chosen, queue),
        shared,
        [] if changes.image else history.plan.containers,
        environment.notes_on_secrets(history.job, site.environ),
    )
    planned = plan.make(site, spec, Path(history.job.folder), job, number, environ, earlier, service, dry_run)
    if dry_run:
        return Submitted(name=history.job.name, id=address.id, plan=planned.plan, script=planned.script)
    site.create_workspace()
    control.wait_until_still(chosen)
    submit.write_later_request(job, number, spec, planned)
    try:
        done = submit.hand_over(site, job, number, planned, environ)
    except (commands.NoAnswer, submit.PartlySubmittedError):
        raise
    except (ComputeAIError, OSError):
        submit.withdraw(job, number)
        raise
    now = reports.report_job(site, address) if len(chosen) == 1 else None
    name = history.name if address.task is not None else history.job.name
    attempts: list[object] = list(now.attempts[: len(history.attempts)]) if now else []
    slurm_ids = [*(history.records.slurm_ids if history.records.sweep else history.slurm_ids), *done.slurm_ids]
    return msgspec.structs.replace(done, name=name, id=address.id, slurm_ids=slurm_ids, attempts=attempts)
