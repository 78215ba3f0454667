"""`why`: the reason that a job waits, or that each attempt ended, with the evidence."""

import msgspec

from computeai_hpc.cluster import quota
from computeai_hpc.cluster.schedulers.slurm.states import JobState
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files, log
from computeai_hpc.common.units import format_duration, plural
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.jobs.planning import revision, sooner
from computeai_hpc.jobs.planning.plan import Forecast, Sooner
from computeai_hpc.jobs.status import advice, hangs, reports, restarts
from computeai_hpc.jobs.status.failure_groups import FailureGroup
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.jobs.status.reports import AttemptStatus, JobStatus, TaskStatus
from computeai_hpc.jobs.submission import update
from computeai_hpc.storage.workspace.attempts import AttemptRecords
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Cause, Handover, Silent

_WAITS_ITS_TURN = ("Priority", "Resources", "ReqNodeNotAvail", "Nodes required")


class Finding(msgspec.Struct, frozen=True):
    text: str
    evidence: str = ""


class Explanation(JobStatus, frozen=True, kw_only=True):
    findings: list[Finding]
    sooner: list[Sooner]
    maybe_sooner: Sooner | None = None
    start_note: str = ""

    @property
    def has_many_waiting(self) -> bool:
        """Return whether this is a sweep in which more than one task waits."""
        return self.counts.get(JobState.PENDING, 0) > 1

    @property
    def in_place_change(self) -> Sooner | None:
        """Return the best suggestion, if `update` can make that change."""
        best = self.sooner[0] if self.sooner else self.maybe_sooner
        return best if best and best.in_place else None


def explain(site: Site, ref: JobRef) -> Explanation:
    """Explain why a job or a task waits, or why each of its attempts ended."""
    status = reports.report_job(site, ref)
    if status.state is JobState.PENDING and status.reason is None and not status.query_error:
        status = reports.report_job(site, ref, fresh=True)  # The cached answer from Slurm is older than the job.
    task = next(ref.task_records())
    site = site.on(task.records.cluster)
    explanation = Explanation(**msgspec.structs.asdict(status), findings=_explain_attempts(task, status), sooner=[])
    if status.state is JobState.PENDING:
        # An update does not reach the tasks of a sweep that have ended.
        waiting = next((other for other in ref.task_records() if not other.recorded_ending), task)
        return _explain_wait(site, waiting, explanation)
    return explanation


def _explain_wait(site: Site, task: TaskRecords, status: Explanation) -> Explanation:
    """Add the quotas that hold a waiting job back, and the requests that would start sooner."""
    findings = status.findings + _explain_quota(site, task, status.reason or "")
    forecast = Forecast(status.expected_start)
    if _may_start_sooner(site, task, status):
        with log.on_error("cannot estimate when the job would start", ComputeAIError):
            forecast = _forecast(site, task, status)
    status = msgspec.structs.replace(
        status,
        findings=findings,
        expected_start=forecast.expected_start,
        sooner=forecast.sooner,
        maybe_sooner=forecast.untimed,
        start_note=forecast.note,
    )
    return msgspec.structs.replace(status, next=_choose_next_command(task, status))


def _may_start_sooner(site: Site, task: TaskRecords, status: JobStatus) -> bool:
    """Return whether the job only waits its turn, and Slurm may be asked about other requests."""
    if not status.has_queue or status.query_error or site.is_watching or task.plan.kind.runs_user_script:
        return False
    if not status.reason:  # Slurm has not looked at the job since it was submitted or changed.
        return not task.plan.after
    return status.reason.startswith(_WAITS_ITS_TURN)


def _forecast(site: Site, task: TaskRecords, status: Explanation) -> Forecast:
    request = revision.recall_request(site, task)
    # squeue's time for an array is that of the last element that backfill has planned, which may be days later.
    expected_start = None if status.has_many_waiting else status.expected_start
    forecast = sooner.forecast(site, request, task.plan, is_queued=True, expected_start=expected_start)
    if not task.plan.kind.is_service and not update.find_obstacle(site, task):
        return forecast
    # A mere chance of a gap is not worth the job's place in the queue.
    options = [msgspec.structs.replace(option, in_place=False) for option in forecast.sooner]
    return msgspec.structs.replace(forecast, sooner=options, untimed=None)


def _choose_next_command(task: TaskRecords, why: Explanation) -> str:
    if why.reason == "DependencyNeverSatisfied":
        return f"computeai cancel {why.name}"
    if why.in_place_change:
        return f"computeai update {task.job.name} {why.in_place_change.options}"
    if why.sooner:
        return f"computeai cancel {why.name} && computeai resume {why.name} {why.sooner[0].options}"
    return f"computeai wait {why.name}"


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
        is_slice = report.cause is Cause.TIME_LIMIT and task.plan.allocation.min_seconds
        if handover.successor and is_slice:
            text += f" Its next slice is Slurm job {handover.successor}."
        elif handover.successor:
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
