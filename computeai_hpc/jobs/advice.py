"""Plain words for what happened to a job, and the command to type next."""

import os
import re
import shlex
import signal
from contextlib import suppress
from pathlib import Path

from computeai_hpc.jobs import restarts
from computeai_hpc.schedulers.slurm.states import State
from computeai_hpc.spec.job import options
from computeai_hpc.spec.plan import Plan
from computeai_hpc.spec.units import format_duration, plural, slurm_size
from computeai_hpc.workspace import files
from computeai_hpc.workspace.history import History, JobRecords
from computeai_hpc.workspace.layout import JobFolder
from computeai_hpc.workspace.records import Catalogued, Cause, Limit, Project, RankExit, Rendezvous, StartedOver

_FEW = 8
_CAUSES = {
    Cause.COMPLETED: "completed",
    Cause.CANCELLED: "was cancelled",
    Cause.PREEMPTED: "was preempted by a job of higher priority",
    Cause.REQUEUED: "was requeued by you or an admin",
    Cause.DRILL: "was interrupted for its drill",
    Cause.NODE_FAILURE: "lost a node",
    Cause.TIME_LIMIT: "reached its time limit",
    Cause.HANDED_OVER: "made way for its successor",
    Cause.CRASHED: "failed",
    Cause.STALLED: "hung, with no output and no checkpoint within --stall-timeout",
    Cause.OUT_OF_MEMORY: "ran out of memory on the host",
    Cause.GPU_OUT_OF_MEMORY: "ran out of memory on a GPU (CUDA)",
    Cause.DISK_FULL: "ran out of space: the disk is full, or your quota is",
    Cause.NOT_STARTED: "could not start",
    Cause.NOT_SUBMITTED: "never reached the scheduler: the submit was cut short",
    Cause.DEPENDENCY: "did not start, since a job that it comes after did not complete",
    Cause.LOST: "was killed before it could record why",
}
_REASONS = {
    "Priority": "jobs of higher priority are ahead of it",
    "Resources": "it is next, once enough nodes are free",
    "BeginTime": "its earliest start has not come; Slurm holds a requeued job for about two minutes",
    "JobArrayTaskLimit": "as many tasks run as --max-parallel allows",
    "Dependency": "a job that it depends on has not ended",
    "DependencyNeverSatisfied": "a job that it depends on has failed, so it will never start",
    "JobHeldUser": "you hold it (scontrol release lets it go)",
    "JobHeldAdmin": "an admin holds it",
    "launch failed": "Slurm could not launch it, and holds it (scontrol release tries again)",
    "PartitionDown": "its partition is down",
    "PartitionInactive": "its partition is inactive",
    "PartitionTimeLimit": "its time is over the partition's limit, so it will never start",
    "PartitionNodeLimit": "it asks for more nodes than the partition allows or has up",
    "PartitionConfig": "its partition cannot meet the request, so it will never start",
    "ReqNodeNotAvail": "its nodes are down or reserved; a shorter --time may fit before a maintenance",
    "Nodes required": "nodes that it needs are down, or are kept for jobs of higher priority",
    "Reservation": "its reservation has not begun",
    "Licenses": "it needs a licence that is in use",
    "QOS": "a limit of its quality of service is reached",
    "Assoc": "the quota of its project is used up for now",
    "Max": "a limit on your jobs or your account's is reached",
}


def waiting_for(reason: str) -> str:
    start = max((start for start in _REASONS if reason.startswith(start)), key=len, default=None)
    if start is None:
        return f"Slurm's reason is {reason}" if reason else "Slurm has given no reason yet"
    return f"{_REASONS[start]} ({reason})"


def what_happened(cause: Cause, failure: RankExit | None) -> str:
    if failure is None:
        return _CAUSES[cause]
    how = f"exited with status {failure.code}"
    with suppress(ValueError):
        how = f"was killed by {signal.Signals(-failure.code).name}"
    return f"{_CAUSES[cause]}: rank {failure.rank} on {failure.host} {how}"


def _limit(limit: Limit | None, plan: Plan) -> str:
    recovery = plan.recovery
    return {
        None: "",
        Limit.RECOVERY_OFF: " Recovery is off (--no-requeue).",
        Limit.RETRIES: f" Its retries are used up (--retries {recovery.retries})." if recovery.retries else "",
        Limit.ATTEMPTS: f" It has had {plural(recovery.max_attempts, 'attempt')}, the cap (--max-attempts).",
        Limit.TOTAL_TIME: f" Its total time of {format_duration(recovery.total_seconds or 0)} is spent (--total-time).",
        Limit.NO_SLICES: " Only with --total-time does a job go on past it.",
        Limit.NO_PROGRESS: " It made no progress: this slice left no newer checkpoint, so another would not help.",
        Limit.NO_CHECKPOINT: " It had saved no checkpoint, so it was not run again.",
        Limit.NO_WAY_BACK: " It could neither requeue nor resubmit itself from inside the job.",
    }[limit]


def _remedy(cause: Cause, limit: Limit | None, name: str, plan: Plan, said: str) -> str:
    resume, asked = f"computeai resume {name}", plan.allocation
    seconds = asked.seconds or 3600
    if plan.wrapped:
        return resume
    if cause is Cause.CRASHED and re.search(r"No module named \S+\s*$", said):
        return f"install that for {plan.program.argv[0]}, or give another: {resume} --python PATH, or --conda ENV"
    unknown = re.search(r"unrecognized arguments: .*?--([\w-]+)", said)
    if cause is Cause.CRASHED and unknown and unknown[1].replace("-", "_") in options():
        return f"a new run with --{unknown[1]} before the script, since whatever follows the script goes to it"
    if cause is Cause.OUT_OF_MEMORY:
        option = "--mem" if asked.memory_per == "node" else f"--mem-per-{asked.memory_per}"
        more = slurm_size(2 * asked.memory_mb) if asked.memory_mb else "SIZE"
        return f"{resume} {option} {more}, or use fewer data loader workers"
    if limit is Limit.NO_PROGRESS:
        return (
            f"save more often and {resume} --fresh-code, or {resume} --time {format_duration(2 * seconds)}. "
            "If it did save, say where with --checkpoint-dir"
        )
    if limit is Limit.NO_SLICES:
        return f"{resume} --total-time {format_duration(3 * seconds)}"
    return {
        Cause.GPU_OUT_OF_MEMORY: f"lower the batch size, or use mixed precision, then {resume} --fresh-code",
        Cause.DISK_FULL: f"free some space (computeai rm OLD_JOB), then {resume} --keep-last 2",
        Cause.DEPENDENCY: f"resume the job that it comes after, then {resume}",
        Cause.CRASHED: f"correct the script, then {resume} --fresh-code",
        Cause.STALLED: f"computeai logs {name} --rank N shows where each rank stood; then {resume}",
    }.get(cause, resume)


def on_job(
    history: History, state: State, cause: Cause | None, limit: Limit | None, reason: str
) -> tuple[str, str | None]:
    name, attempts = history.name, history.attempts_of(history.number)
    ended = attempts[-1].ended if attempts else None
    if state is State.RUNNING:
        return f"Attempt {history.attempts[-1].number} is running.", f"computeai logs -f {name}"
    if state is State.PENDING:
        again = f"It {_CAUSES[ended.cause]}, and waits to go on" if ended else "It waits to start"
        return f"{again}: {waiting_for(reason)}." if reason else f"{again}.", f"computeai why {name}"
    if cause is None:
        return (
            "It is no longer with the scheduler, and nothing recorded how it ended.",
            f"computeai logs {name}",
        )
    if state is State.COMPLETED:
        return f"It took {plural(len(history.attempts), 'attempt')}.", None
    summary = f"It {what_happened(cause, ended.failure if ended and cause is not Cause.CANCELLED else None)}."
    if history.plan.recovery.service:
        return summary, "computeai deployments" if history.plan.recovery.service == "deployment" else None
    if limit is Limit.NO_PROGRESS and isinstance(attempts[-1].verdict, StartedOver):
        longer = format_duration(history.plan.recovery.total_seconds or 0)
        remedy = f"make the script resume, as the warning says, or computeai resume {name} --time {longer}"
        return f"{summary} It made no progress: the script started over, so another slice would not help.", remedy
    if cause is Cause.CRASHED and (missed := _missed(history)):
        return summary, f"computeai resume {name} --fresh-code {_links(missed)}"
    said = ended.failure.tail if ended and ended.failure else ""
    return summary + _limit(limit, history.plan), _remedy(cause, limit, name, history.plan, said)


def warnings(history: History) -> list[str]:
    if history.plan.recovery.service:
        return []
    found, attempts = [], history.attempts_of(history.number)
    meetings = [met for attempt in attempts if (met := attempt.last(Rendezvous))]
    if meetings and not any(meeting.met for meeting in meetings):
        found.append(
            f"The {history.plan.allocation.ranks} ranks have not met at MASTER_PORT, so they are independent copies. "
            "For a script that is not distributed, or starts its own ranks, use --launcher none."
        )
    return _on_loss(history) + _on_changes(history) + _on_left_out(history) + found + restarts.warnings(history)


def on_records(history: History, state: State, cause: Cause | None) -> list[str]:
    """Warn of what a task could not write."""
    found = []
    last = history.last
    add_model = f"`computeai models add {history.name}` catalogues its model."
    if any(attempt.ended and attempt.ended.lost_output for attempt in history.attempts):
        found.append("Part of its output and metrics is missing, since the disk or your quota was full.")
    if last and last.ended and last.ended.uncatalogued and not history.folder.catalogued.exists():
        found.append(f"It could not mark its model for the registry. {add_model}")
    if last and not last.ended and state is State.COMPLETED:
        found.append(f"Slurm says that it completed, but it could not record that. Was the disk full? {add_model}")
    elif cause in (Cause.LOST, Cause.NOT_STARTED) and not history.ending and files.is_full(history.folder.path):
        found.append(f"Nothing can be written in {history.folder.workspace.root}: the disk or your quota is full.")
    return found


def on_damage(records: JobRecords) -> list[str]:
    return [f"The record {path} is damaged, so this report may be incomplete." for path in sorted(records.damaged)[:5]]


def _some(paths: list[str]) -> str:
    return ", ".join(paths[:_FEW]) + (" and others" if len(paths) > _FEW else "")


def _on_changes(history: History) -> list[str]:
    seen = (attempt.last(Project) for attempt in history.attempts)
    changed = sorted({path for project in seen if project for path in project.changed})
    if not changed:
        return []
    return [f"While it ran, these changed in {history.plan.code.project}, to which it has links: {_some(changed)}."]


def _missed(history: History) -> list[str]:
    """Return the paths that were left out and that the script looked for, unless it has made them itself since."""
    last, code = history.last, history.plan.code
    seen = last.last(Project) if last else None
    missed = set(seen.missed if seen else ())
    failure = last.ended.failure if last and last.ended else None
    for line in re.findall(r"(?im)^.*(?:no such file|not found|not exist).*$", failure.tail if failure else ""):
        for path in (path.rstrip("/") for path in code.left_out):
            typed = re.escape(os.path.relpath(path, code.subfolder))
            if re.search(rf"(?:(?<![\w./-])|\./|/cwd/){typed}(?![\w.-])", line):
                missed.add(path)
    inner = missed - {str(folder) for path in missed for folder in Path(path).parents}
    own = history.task.cwd
    lacking = (path for path in inner if not (own / path).is_file() and not files.names_in(own / path))
    return sorted(os.path.relpath(path, code.subfolder) for path in lacking)


def _links(paths: list[str]) -> str:
    return shlex.join(word for path in paths[:_FEW] for word in ("--link", path))


def _on_left_out(history: History) -> list[str]:
    missed = _missed(history)
    if not missed:
        return []
    return [
        f"It looked for {_some(missed)}, which your project has, and which was left out as an earlier output. "
        f"If the script needs that, run it with {_links(missed)}"
    ]


def _on_loss(history: History) -> list[str]:
    loss = history.loss
    if loss.not_finite is None:
        return []
    places = [f"{name} {number}" for name, number in (("epoch", loss.epoch), ("step", loss.step)) if number is not None]
    since = f" since {', '.join(places)}" if places else ""
    return [f"Its {loss.not_finite} has been NaN or infinite{since}. See: computeai metrics {history.name}"]


def on_model(job: JobFolder, name: str) -> tuple[str | None, list[str]]:
    """The version that the job's model was catalogued as, and warnings."""
    try:
        found = files.read(job.catalogued, Catalogued) or Catalogued()
    except files.DamagedRecordError as error:
        return None, [f"Its model is not known, since {error.title}. `computeai models list` may have it."]
    if found.problem:
        return None, [f"Its model is not in the registry yet: {found.problem}. `computeai models list` tries again."]
    if found.refusal:
        return None, [f"No model was put in the registry: {found.refusal}"]
    past_the_cap = (
        f"Its model {found.model} was not copied, since that would pass model_copy_max, so it goes when the job's "
        f"files do. `computeai models add {name}` copies it."
    )
    return found.model, [past_the_cap] if found.in_place else []
