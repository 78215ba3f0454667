"""`why`: the reason that a job waits, or that each attempt ended, with the evidence."""

import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import msgspec

from computeai_hpc.cluster import quota
from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts
from computeai_hpc.cluster.schedulers.slurm.states import JobState
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files, log
from computeai_hpc.common.units import Gpus, format_duration, plural
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.jobs.planning import batch_file, flavors, plan
from computeai_hpc.jobs.status import advice, hangs, reports, restarts
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.jobs.status.reports import AttemptStatus, FailureGroup, JobStatus, TaskStatus
from computeai_hpc.spec.job import JobSpec, flag, given_fields, overlay
from computeai_hpc.spec.plan import Resources
from computeai_hpc.storage.workspace.attempts import AttemptRecords
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Cause, Handover, Silent

_MOST_ALTERNATIVES = 6  # Each estimate is work for the controller.
_FEWEST_SECONDS_SAVED = 60
_SHORTEST_DIVISIBLE_TIME = 1200
_WAITS_ITS_TURN = ("Priority", "Resources", "ReqNodeNotAvail", "Nodes required")


class Finding(msgspec.Struct, frozen=True):
    text: str
    evidence: str = ""


class Sooner(msgspec.Struct, frozen=True):
    """Other options for a waiting job, and when Slurm expects that it would start with them."""

    options: str
    start: int


class Explanation(JobStatus, frozen=True, kw_only=True):
    findings: list[Finding]
    sooner: list[Sooner]


def explain(site: Site, ref: JobRef) -> Explanation:
    """Explain why a job or a task waits, or why each of its attempts ended."""
    status = reports.report_job(site, ref)
    if status.state is JobState.PENDING and status.reason is None and not status.query_error:
        status = reports.report_job(site, ref, fresh=True)  # The cached answer from Slurm is older than the job.
    task = next(ref.task_records())
    site = site.on(task.records.cluster)
    explanation = Explanation(**msgspec.structs.asdict(status), findings=_explain_attempts(task, status), sooner=[])
    if status.state is JobState.PENDING:
        return _explain_wait(site, task, explanation)
    return explanation


def _explain_wait(site: Site, task: TaskRecords, status: Explanation) -> Explanation:
    """Add the quotas that hold a waiting job back, and the requests that would start sooner."""
    findings = status.findings + _explain_quota(site, task, status.reason or "")
    expected_start = status.expected_start
    sooner: list[Sooner] = []
    if status.has_queue and status.resources and not status.query_error and not site.is_watching:
        with log.on_error("cannot estimate when the job would start", ComputeAIError):
            estimate, sooner = _find_sooner_starts(site, task, status)
            expected_start = expected_start or estimate
    if sooner:
        next_command = f"computeai cancel {status.name} && computeai resume {status.name} {sooner[0].options}"
    elif status.reason == "DependencyNeverSatisfied":
        next_command = f"computeai cancel {status.name}"
    else:
        next_command = f"computeai wait {status.name}"
    return msgspec.structs.replace(
        status, findings=findings, expected_start=expected_start, sooner=sooner, next=next_command
    )


def _explain_quota(site: Site, task: TaskRecords, reason: str) -> list[Finding]:
    if reason.startswith("Assoc") and not task.plan.kind.runs_user_script:
        with log.on_error("cannot read the project's quota", ComputeAIError):
            return list(map(Finding, quota.describe_blocking(site, task.plan.components or [task.plan.allocation])))
    return []


def _explain_attempts(task: TaskRecords, status: JobStatus) -> list[Finding]:
    if status.tasks:
        return [_explain_failure_group(group, status.tasks) for group in status.failures]
    findings = []
    for attempt, report in zip(task.attempts, status.attempts, strict=False):
        findings.append(_explain_attempt(task, attempt, report))
        findings += _explain_silence(attempt, report)
    if status.is_over and not task.last:
        findings.append(_explain_lack_of_attempt(task, status))
    return findings


def _explain_lack_of_attempt(task: TaskRecords, status: JobStatus) -> Finding:
    text = "No attempt began."
    if task.plan.kind.runs_user_script and status.cause is Cause.NOT_STARTED:
        text += " Slurm cannot start a job whose log folder is missing."
    if task.dead_end:
        return Finding(text, task.dead_end.detail)
    last_slurm_id = next(reversed(status.slurm_ids), None)
    return Finding(text, _take_last_lines(files.read_end(task.folder.scheduler_log(last_slurm_id))))


def _explain_failure_group(group: FailureGroup, tasks: list[TaskStatus]) -> Finding:
    attempts = next(task.attempts for task in tasks if task.name == group.example)
    failure = attempts[-1].failure if attempts else None
    ending = advice.describe_ending(group.cause or Cause.LOST)
    text = f"{plural(group.count, 'task')} ({group.tasks}) {ending}. See: computeai why {group.example}"
    return Finding(text, failure.tail if failure else "")


def _take_last_lines(text: str, count: int = 8) -> str:
    return "\n".join(text.strip().splitlines()[-count:])


def _explain_attempt(task: TaskRecords, attempt: AttemptRecords, report: AttemptStatus) -> Finding:
    origin = "" if report.origin == restarts.FROM_THE_START else f" ({report.origin})"
    duration = format_duration(report.seconds)
    if report.cause is None:
        return Finding(f"Attempt {report.number}{origin} has run for {duration} on {report.nodes}.")
    fault = attempt.ended.fault if attempt.ended else None
    ending = advice.describe_ending(report.cause, report.failure, fault)
    text = f"After {duration}, attempt {report.number}{origin} {ending}."
    evidence = _collect_evidence(task, attempt, report)
    if handover := _find_handover(task, report):
        evidence.append(handover.detail)
        if handover.successor:
            text += f" It could not be requeued, so it was resubmitted as {handover.successor}."
    return Finding(text, "\n".join(filter(None, evidence)))


def _find_handover(task: TaskRecords, report: AttemptStatus) -> Handover | None:
    """Return how the attempt's Slurm job was handed over, if this attempt was the last in that Slurm job."""
    handover = task.records.handovers.get(report.slurm_id or "")
    later = (other for other in task.attempts if other.number > report.number)
    if any(other.started.slurm_id == report.slurm_id for other in later):
        return None
    return handover


def _collect_evidence(task: TaskRecords, attempt: AttemptRecords, report: AttemptStatus) -> list[str]:
    evidence = [f"Set aside, since its save was cut short: {path}" for path in report.set_aside]
    evidence += [f"Put back as it was before that save: {path}" for path in report.put_back]
    if report.failure:
        return [*evidence, report.failure.tail]
    ended = attempt.ended
    if ended and ended.fault:
        evidence.append(ended.fault.evidence)
    if report.cause is not Cause.COMPLETED:
        detail = ended.detail if ended else ""
        evidence.append(_take_last_lines(task.scheduler_log(attempt) or detail))
    return evidence


def _explain_silence(attempt: AttemptRecords, report: AttemptStatus) -> list[Finding]:
    silent = attempt.last(Silent)
    if not silent or not silent.look or report.cause is Cause.COMPLETED:
        return []
    findings = []
    if node := silent.memory_kill_on:
        findings.append(Finding(f"As it fell silent, the kernel killed a process on {node} for memory."))
    if hang := hangs.explain(attempt, silent.look):
        findings.append(Finding(hang.verdict, hang.evidence))
    elif report.cause is Cause.STALLED:
        findings.append(Finding("The ranks' logs end with their stacks.", _read_stack_of_first_rank(attempt)))
    else:
        findings.append(Finding("No rank has reported its stack. That needs the probe, and a Python that still runs."))
    return findings


def _read_stack_of_first_rank(attempt: AttemptRecords) -> str:
    tail = files.read_end(attempt.folder.log(0))
    stack = tail.rpartition("computeai: no sign of progress. ")[2]
    return "\n".join(stack.splitlines()[:20])


def _propose_other_gpu_types(request: Resources, cluster: ClusterFacts) -> Iterator[JobSpec]:
    if not request.gpu_type or not request.gpus_per_node:
        return
    for gpu_type in dict.fromkeys(name for kind in cluster.nodes for name, _ in kind.gpus):
        if gpu_type and gpu_type != request.gpu_type:
            yield JobSpec(nodes=request.nodes, gpus_per_node=str(Gpus(request.gpus_per_node, gpu_type)))


def _propose_other_partitions(request: Resources, cluster: ClusterFacts) -> Iterator[JobSpec]:
    for partition in cluster.partitions:
        is_current = partition.name == request.partition if request.partition else partition.default
        if partition.open and not is_current:
            yield JobSpec(partition=partition.name)


def _propose_alternatives(site: Site, task: TaskRecords) -> Iterator[JobSpec]:
    """Yield changes that may start sooner: other GPUs, shorter slices, fewer nodes, and other partitions."""
    request = task.plan.allocation
    recovery = task.plan.recovery
    yield from _propose_other_gpu_types(request, site.cluster())
    if request.seconds and request.seconds >= _SHORTEST_DIVISIBLE_TIME and recovery.enabled:
        total_time = format_duration(recovery.total_seconds or request.seconds)
        yield JobSpec(time=format_duration(request.seconds // 4), total_time=total_time)
    if request.gpus_per_node and request.nodes and request.nodes > 1:
        yield JobSpec(nodes=request.nodes // 2, gpus_per_node=str(Gpus(request.gpus_per_node, request.gpu_type)))
    yield from _propose_other_partitions(request, site.cluster())


def _find_sooner_starts(site: Site, task: TaskRecords, status: JobStatus) -> tuple[int | None, list[Sooner]]:
    """Return Slurm's estimate of the start, and the changes that would start sooner, for a job that waits its turn."""
    if status.reason and not status.reason.startswith(_WAITS_ITS_TURN):
        return None, []
    settings = plan.read_settings(site, Path(task.job.folder), site.environ)
    spec = msgspec.structs.replace(task.submission.spec, launcher=task.plan.program.launcher)

    def estimate_start(change: JobSpec) -> int | None:
        try:
            settings.policy.check_options(change, settings.defaults)
            allocation = plan.resources(
                site, settings, overlay(flavors.combine_options(settings, spec), change)
            ).allocation
            return commands.estimate_start(batch_file.resource_options(allocation, settings.profile), site.environ)
        except ComputeAIError as error:
            log.debug("an alternative request was refused: %s", error.title)
            return None

    expected_start = status.expected_start or estimate_start(JobSpec())
    sooner = []
    for change in islice(_propose_alternatives(site, task), _MOST_ALTERNATIVES):
        start = estimate_start(change)
        if start and _is_worth_changing(start, expected_start):
            options = " ".join(f"{flag(name)} {value}" for name, value in given_fields(change).items())
            sooner.append(Sooner(options, start))
    # Starts within the same minute keep the order of the proposals.
    return expected_start, sorted(sooner, key=lambda option: option.start // _FEWEST_SECONDS_SAVED)


def _is_worth_changing(start: int, expected_start: int | None) -> bool:
    """Return whether a start is clearly sooner. Where the job has no estimate, only an immediate start is."""
    if expected_start:
        return start < expected_start - _FEWEST_SECONDS_SAVED
    return start < time.time() + _FEWEST_SECONDS_SAVED
