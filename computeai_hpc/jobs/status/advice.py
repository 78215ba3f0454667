"""Plain words for what happened to a job, and the command to type next."""

import re
import signal
from contextlib import suppress

from computeai_hpc.cluster.avoided_nodes import FAULTS
from computeai_hpc.cluster.schedulers.slurm.states import JobState
from computeai_hpc.common.units import format_duration, plural, slurm_size
from computeai_hpc.jobs.status import search, warnings
from computeai_hpc.jobs.status.task_state import TaskState
from computeai_hpc.runtime.supervisor.node_faults import MOST_IN_A_ROW
from computeai_hpc.spec.job import options
from computeai_hpc.spec.job_kinds import INFERS
from computeai_hpc.spec.plan import Plan
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Cause, Ended, Limit, NodeFault, RankExit, StartedOver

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
    Cause.STOPPED_EARLY: "was stopped early, since other trials did better",
    Cause.BUDGET: "was stopped, since the sweep's budget was spent",
    Cause.CRASHED: "failed",
    Cause.STALLED: "hung, with no output and no checkpoint within --stall-timeout",
    Cause.IDLE_GPUS: "was ended because all of its GPUs sat idle for longer than gpu_idle_timeout",
    Cause.OUT_OF_MEMORY: "ran out of memory on the host",
    Cause.GPU_OUT_OF_MEMORY: "ran out of memory on a GPU (CUDA)",
    Cause.DISK_FULL: "ran out of space: the disk is full, or your quota is",
    Cause.NOT_STARTED: "could not start",
    Cause.NOT_SUBMITTED: "never reached the scheduler: the submit was cut short",
    Cause.DEPENDENCY: "did not start, since a job that it comes after did not complete",
    Cause.LOST: "was killed before it could record why",
}
# `resume` would call the function as it was pickled.
_SUBMIT_AGAIN = "correct the function, then submit it again from your program"
_JOINS_PROCESS_GROUP = r"init_process_group|_new_process_group_helper"
_LACKS_RANK_VARIABLES = r"KeyError: '(LOCAL_RANK|RANK|WORLD_SIZE)'|environment variable (RANK|WORLD_SIZE) expected"
# Each key is how a reason of Slurm's begins.
_REASONS = {
    "Priority": "jobs of higher priority are ahead of it",
    "Resources": "it is next, once enough nodes are free",
    "BeginTime": "its earliest start has not come; Slurm holds a requeued job for about two minutes",
    "JobArrayTaskLimit": "as many tasks run as --max-parallel allows",
    "Dependency": "a job that it depends on has not ended",
    "DependencyNeverSatisfied": "a job that it depends on has failed, so it will never start",
    "JobHeldUser": "you have put it on hold (scontrol release lets it start)",
    "JobHeldAdmin": "an admin has put it on hold",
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
    """Put Slurm's reason for a wait into plain words."""
    if not reason:
        return "Slurm has given no reason yet"
    prefixes = [prefix for prefix in _REASONS if reason.startswith(prefix)]
    if not prefixes:
        return f"Slurm's reason is {reason}"
    return f"{_REASONS[max(prefixes, key=len)]} ({reason})"


def describe_ending(cause: Cause, failure: RankExit | None = None, fault: NodeFault | None = None) -> str:
    """Say how an attempt ended, in words that follow a subject: "lost a node"."""
    if fault:
        nodes = f" ({', '.join(fault.nodes)})" if fault.nodes else ""
        return f"{_CAUSES[cause]}{nodes}: {FAULTS[fault.kind]}"
    if failure is None:
        return _CAUSES[cause]
    how = f"exited with status {failure.code}"
    with suppress(ValueError):  # The code is not that of a signal.
        how = f"was killed by {signal.Signals(-failure.code).name}"
    return f"{_CAUSES[cause]}: rank {failure.rank} on {failure.host} {how}"


def summarise_task(task: TaskRecords, state: TaskState, reason: str | None) -> tuple[str, str | None]:
    """Return a summary of a job or a task, and what to type next. `reason` is Slurm's reason for a wait."""
    if state.state is JobState.RUNNING:
        return f"Attempt {task.attempts[-1].number} is running.", f"computeai logs -f {task.name}"
    if state.state is JobState.PENDING:
        return _summarise_wait(task, reason), f"computeai why {task.name}"
    if state.cause is None:
        return "It is no longer with the scheduler, and nothing recorded how it ended.", f"computeai logs {task.name}"
    if state.state is JobState.COMPLETED:
        return f"It took {plural(len(task.attempts), 'attempt')}.", None
    if state.state is JobState.STOPPED:
        return search.summarise_stop(task, state.cause)
    return _summarise_failure(task, state.cause, state.limit)


def summarise_sweep(
    tasks: list[tuple[TaskRecords, TaskState]], counts: dict[JobState, int], reason: str | None
) -> tuple[str, str | None]:
    """Return a summary of a whole sweep, and what to type next. The first of `counts` is the sweep's own state."""
    sweep_state = next(iter(counts))
    tally = ", ".join(f"{count:,} {state.lower()}" for state, count in counts.items())
    summary = f"Of {len(tasks[0][0].records.tasks):,} tasks: {tally}.{search.describe_spending(tasks)}"
    if reason and sweep_state is JobState.PENDING:
        summary += f" They wait: {waiting_for(reason)}."
    return summary, _suggest_for_sweep(tasks, sweep_state)


def _suggest_for_sweep(tasks: list[tuple[TaskRecords, TaskState]], sweep_state: JobState) -> str | None:
    first = tasks[0][0]
    name = first.job.name
    if sweep_state in (JobState.RUNNING, JobState.PENDING):
        return f"computeai wait {name}"
    is_inference = INFERS in first.plan.program.variables
    if sweep_state is JobState.COMPLETED:
        return None if is_inference else f"computeai metrics {name}"
    if sweep_state is JobState.STOPPED:
        return search.suggest_for_stopped_sweep(tasks)
    if sweep_state is not JobState.FAILED:
        return f"computeai resume {name}"
    has_crashed = any(state.cause is Cause.CRASHED for _, state in tasks)
    if has_crashed and first.plan.program.calls_function:
        return _SUBMIT_AGAIN
    if has_crashed and not first.plan.kind.runs_user_script and not is_inference:
        return f"correct the script, then computeai resume {name} --failed --fresh-code"
    return f"computeai resume {name} --failed"


def _find_last_ending(task: TaskRecords) -> Ended | None:
    """Return how the last attempt since the last `run` or `resume` ended, if it has."""
    attempts = task.list_attempts(task.number)
    return attempts[-1].ended if attempts else None


def _summarise_wait(task: TaskRecords, reason: str | None) -> str:
    ended = _find_last_ending(task)
    summary = f"It {_CAUSES[ended.cause]}, and waits to go on" if ended else "It waits to start"
    if ended and ended.cause is Cause.TIME_LIMIT and task.plan.allocation.min_seconds:
        summary = "It waits for its next slice"
    if reason:
        return f"{summary}: {waiting_for(reason)}."
    return f"{summary}."


def _describe_failure(cause: Cause, ended: Ended | None) -> str:
    if ended is None or cause is Cause.CANCELLED:
        return f"It {describe_ending(cause)}."
    return f"It {describe_ending(cause, ended.failure, ended.fault)}."


def _summarise_failure(task: TaskRecords, cause: Cause, limit: Limit | None) -> tuple[str, str | None]:
    plan = task.plan
    resume = f"computeai resume {task.name}"
    ended = _find_last_ending(task)
    failure = ended.failure if ended else None
    summary = _describe_failure(cause, ended)
    if plan.kind.is_service:
        return summary, plan.kind.status_command
    if failure and plan.gives_up_with(failure.code):
        return summary, None  # The script is one of ours, and its last lines say what to try.
    if limit is Limit.NO_PROGRESS and isinstance(task.list_attempts(task.number)[-1].verdict, StartedOver):
        summary += " It made no progress: the script started over, so another slice would not help."
        return summary, f"make the script resume, as the warning says, or {resume} --time {_format_total_time(plan)}"
    if cause is Cause.CRASHED and (missed := warnings.find_missed_paths(task)):
        return summary, f"{resume} --fresh-code {warnings.format_link_options(missed)}"
    return summary + _describe_limit(limit, plan), _suggest_remedy(task, cause, limit, failure)


def _format_total_time(plan: Plan) -> str:
    return format_duration(plan.recovery.total_seconds or 0)


def _describe_limit(limit: Limit | None, plan: Plan) -> str:
    """Return the sentence that says what kept the job from going on, with a space before it, or nothing."""
    recovery = plan.recovery
    if limit is None or (limit is Limit.RETRIES and not recovery.retries):
        return ""
    if limit is Limit.TOTAL_TIME and plan.allocation.min_seconds:
        return f" Its slices have added up to its {_format_total_time(plan)}."
    sentences = {
        Limit.RECOVERY_OFF: "Recovery is off (--no-requeue).",
        Limit.RETRIES: f"Its retries are used up (--retries {recovery.retries}).",
        Limit.ATTEMPTS: f"It has had {plural(recovery.max_attempts, 'attempt')}, the cap (--max-attempts).",
        Limit.TOTAL_TIME: f"Its total time of {_format_total_time(plan)} is spent (--total-time).",
        Limit.NO_SLICES: "A job goes on past its time limit only with --total-time.",
        Limit.NO_PROGRESS: "It made no progress: this slice left no newer checkpoint, so another would not help.",
        Limit.NO_CHECKPOINT: "It had saved no checkpoint, so it was not run again.",
        Limit.NO_WAY_BACK: "It could neither requeue nor resubmit itself from inside the job.",
        Limit.SAME_FAULT: f"That has happened on {MOST_IN_A_ROW} nodes in a row, or {MOST_IN_A_ROW} times on one node.",
    }
    return f" {sentences[limit]}"


def _suggest_for_inference(resume: str, cause: Cause, limit: Limit | None) -> str | None:
    """Return a remedy where the usual one is about a script and its checkpoints."""
    if limit is Limit.NO_PROGRESS:
        return f"{resume} with a longer --time"
    if cause in (Cause.CRASHED, Cause.GPU_OUT_OF_MEMORY):
        return f"{resume}, if need be with another --python or other GPUs; or correct the model, and infer again"
    if cause is Cause.DISK_FULL:
        return f"free some space (computeai rm OLD_JOB), then {resume}"
    return None


def _suggest_remedy(task: TaskRecords, cause: Cause, limit: Limit | None, failure: RankExit | None) -> str:
    resume = f"computeai resume {task.name}"
    plan = task.plan
    seconds = plan.allocation.seconds or 3600
    if plan.kind.runs_user_script:
        return resume
    if INFERS in plan.program.variables and (remedy := _suggest_for_inference(resume, cause, limit)):
        return remedy
    if limit is Limit.SAME_FAULT:
        return f"see whether the job's own files or software cause the fault, or ask the admin; then {resume}"
    if cause is Cause.CRASHED and failure and (remedy := _suggest_for_crash(resume, plan, failure.tail)):
        return remedy
    if cause in (Cause.OUT_OF_MEMORY, Cause.GPU_OUT_OF_MEMORY) and plan.tasks_per_gpu > 1:
        fewer = f"--tasks-per-gpu {plan.tasks_per_gpu // 2}"
        return f"computeai resume {task.job.name} --failed {fewer}, since {plan.tasks_per_gpu} tasks shared that memory"
    if cause is Cause.OUT_OF_MEMORY:
        return f"{resume} {_format_double_memory(plan)}, or use fewer data loader workers"
    if limit is Limit.NO_PROGRESS:
        return (
            f"save more often and {resume} --fresh-code, or {resume} --time {format_duration(2 * seconds)}. "
            "If the script did save, say where with --checkpoint-dir"
        )
    if limit is Limit.NO_SLICES:
        return f"{resume} --total-time {format_duration(3 * seconds)}"
    remedies = {
        Cause.GPU_OUT_OF_MEMORY: f"lower the batch size, or use mixed precision, then {resume} --fresh-code",
        Cause.DISK_FULL: f"free some space (computeai rm OLD_JOB), then {resume} --keep-last 2",
        Cause.DEPENDENCY: f"resume the job that it comes after, then {resume}",
        Cause.CRASHED: f"correct the script, then {resume} --fresh-code",
        Cause.IDLE_GPUS: f"computeai logs {task.name} shows what it did; then {resume}, with --gpus 0 if it needs none",
        Cause.STALLED: f"computeai why {task.name} shows where the ranks stood; then {resume}",
    }
    return remedies.get(cause, resume)


def _format_double_memory(plan: Plan) -> str:
    """Return the option that asks for twice the job's memory."""
    resources = plan.allocation
    option = "--mem" if resources.memory_per == "node" else f"--mem-per-{resources.memory_per}"
    size = slurm_size(2 * resources.memory_mb) if resources.memory_mb else "SIZE"
    return f"{option} {size}"


def _suggest_for_crash(resume: str, plan: Plan, output: str) -> str | None:
    """Return the remedy for a crash that is no fault of the script's code, going by the end of its output."""
    if re.search(r"No module named \S+\s*$", output):
        python = plan.program.argv[0]
        return f"install the missing module for {python}, or use another Python: {resume} --python PATH, or --conda ENV"
    if "cannot use this job's GPUs" in output:
        return (
            f"a build that suits these GPUs: {resume} --python PATH, --conda ENV or --module NAME; or {resume} --gpus 0"
        )
    if our_advice := re.search(r"^computeai: .* Try: (.*)\s*\Z", output, re.M):
        return f"{our_advice[1]}; then {resume}"
    unknown = re.search(r"unrecognized arguments: .*?--([\w-]+)", output)
    if unknown and unknown[1].replace("-", "_") in options():
        return f"a new run with --{unknown[1]} before the script, since whatever follows the script goes to the script"
    return _SUBMIT_AGAIN if plan.program.calls_function else _suggest_other_launcher(resume, plan, output)


def _suggest_other_launcher(resume: str, plan: Plan, output: str) -> str | None:
    if plan.program.launcher == "ray" and "When connecting to an existing cluster" in output:
        return f"{resume} --launcher none --nodes 1, since the script starts a Ray of its own"
    if plan.has_rank_variables and plan.allocation.ranks == 1 and re.search(_JOINS_PROCESS_GROUP, output):
        return f"{resume} --launcher none, since the script may have taken RANK for a sign of a distributed run"
    if not plan.has_rank_variables and re.search(_LACKS_RANK_VARIABLES, output):
        ranks = max(plan.allocation.gpus, plan.allocation.ranks)
        return f"{resume} --launcher torch --ntasks {ranks}, since the script expects the variables of torchrun"
    return None
