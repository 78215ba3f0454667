"""Plain words for what happened to a job, and the command to type next."""

import re
import signal
from contextlib import suppress

from computeai_hpc.cluster.avoided_nodes import FAULTS
from computeai_hpc.cluster.schedulers.slurm.states import JobState
from computeai_hpc.common.units import format_duration, plural, slurm_size
from computeai_hpc.jobs.status import warnings
from computeai_hpc.runtime.supervisor.node_faults import MOST_IN_A_ROW
from computeai_hpc.spec.job import options
from computeai_hpc.spec.plan import Plan
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Cause, Limit, NodeFault, RankExit, StartedOver

_CAUSES = {
    Cause.COMPLETED: "completed",
    Cause.CANCELLED: "was cancelled",
    Cause.PREEMPTED: "was preempted by a job of higher priority",
    Cause.REQUEUED: "was requeued by you or an admin",
    Cause.DRILL: "was interrupted for its drill",
    Cause.NODE_FAILURE: "lost a node",
    Cause.BAD_NODE: "met a bad node",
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
_JOINS_A_GROUP = r"init_process_group|_new_process_group_helper"
_WANTS_A_RANK = r"KeyError: '(LOCAL_RANK|RANK|WORLD_SIZE)'|environment variable (RANK|WORLD_SIZE) expected"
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


def what_happened(cause: Cause, failure: RankExit | None, fault: NodeFault | None = None) -> str:
    if fault:
        nodes = f" ({', '.join(fault.nodes)})" if fault.nodes else ""
        return f"{_CAUSES[cause]}{nodes}: {FAULTS[fault.kind]}"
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
        Limit.SAME_FAULT: f" That has happened on {MOST_IN_A_ROW} nodes in a row, or as often on one.",
    }[limit]


def _remedy_of_crash(resume: str, plan: Plan, said: str) -> str | None:
    """Return the remedy for a crash that is no fault of the script's code, by its last words."""
    if re.search(r"No module named \S+\s*$", said):
        return f"install that for {plan.program.argv[0]}, or give another: {resume} --python PATH, or --conda ENV"
    if "cannot use this job's GPUs" in said:
        return f"a build that suits them: {resume} --python PATH, --conda ENV or --module NAME; or {resume} --gpus 0"
    if ours := re.search(r"^computeai: .* Try: (.*)\s*\Z", said, re.M):
        return f"{ours[1]}; then {resume}"
    unknown = re.search(r"unrecognized arguments: .*?--([\w-]+)", said)
    if unknown and unknown[1].replace("-", "_") in options():
        return f"a new run with --{unknown[1]} before the script, since whatever follows the script goes to it"
    if plan.program.launcher == "ray" and "When connecting to an existing cluster" in said:
        return f"{resume} --launcher none --nodes 1, since the script starts a Ray of its own"
    if plan.has_rank_variables and plan.allocation.ranks == 1 and re.search(_JOINS_A_GROUP, said):
        return f"{resume} --launcher none, since the script may have taken RANK for a sign of a distributed run"
    if not plan.has_rank_variables and re.search(_WANTS_A_RANK, said):
        ranks = max(plan.allocation.gpus, plan.allocation.ranks)
        return f"{resume} --launcher torch --ntasks {ranks}, since the script expects the variables of torchrun"
    return None


def _remedy(cause: Cause, limit: Limit | None, name: str, plan: Plan, said: str) -> str:
    resume, asked = f"computeai resume {name}", plan.allocation
    seconds = asked.seconds or 3600
    if plan.kind.runs_user_script:
        return resume
    if limit is Limit.SAME_FAULT:
        return f"see whether the job's own files or software cause it, or ask the admin; then {resume}"
    if cause is Cause.CRASHED and (remedy := _remedy_of_crash(resume, plan, said)):
        return remedy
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
        Cause.STALLED: f"computeai why {name} shows where the ranks stood; then {resume}",
    }.get(cause, resume)


def on_job(
    history: TaskRecords, state: JobState, cause: Cause | None, limit: Limit | None, reason: str
) -> tuple[str, str | None]:
    name, attempts = history.name, history.attempts_of(history.number)
    ended = attempts[-1].ended if attempts else None
    if state is JobState.RUNNING:
        return f"Attempt {history.attempts[-1].number} is running.", f"computeai logs -f {name}"
    if state is JobState.PENDING:
        again = f"It {_CAUSES[ended.cause]}, and waits to go on" if ended else "It waits to start"
        return f"{again}: {waiting_for(reason)}." if reason else f"{again}.", f"computeai why {name}"
    if cause is None:
        return (
            "It is no longer with the scheduler, and nothing recorded how it ended.",
            f"computeai logs {name}",
        )
    if state is JobState.COMPLETED:
        return f"It took {plural(len(history.attempts), 'attempt')}.", None
    return _on_failure(history, cause, limit)


def _on_failure(history: TaskRecords, cause: Cause, limit: Limit | None) -> tuple[str, str | None]:
    name = history.name
    attempts = history.attempts_of(history.number)
    ended = attempts[-1].ended if attempts else None
    failure = ended.failure if ended else None
    summary = f"It {_CAUSES[cause]}."
    if ended and cause is not Cause.CANCELLED:
        summary = f"It {what_happened(cause, failure, ended.fault)}."
    if history.plan.kind.is_service:
        return summary, history.plan.kind.status_command
    if failure and history.plan.gives_up_with(failure.code):
        return summary, None  # Its own last words say what to try, and the script is not the user's.
    if limit is Limit.NO_PROGRESS and isinstance(attempts[-1].verdict, StartedOver):
        longer = format_duration(history.plan.recovery.total_seconds or 0)
        remedy = f"make the script resume, as the warning says, or computeai resume {name} --time {longer}"
        return f"{summary} It made no progress: the script started over, so another slice would not help.", remedy
    if cause is Cause.CRASHED and (missed := warnings.missed_paths(history)):
        return summary, f"computeai resume {name} --fresh-code {warnings.link_options(missed)}"
    said = failure.tail if failure else ""
    return summary + _limit(limit, history.plan), _remedy(cause, limit, name, history.plan, said)
