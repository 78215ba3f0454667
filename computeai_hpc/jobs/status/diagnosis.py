"""`why`: the reason that a job waits, or that each attempt ended, with the evidence."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from computeai_hpc.cluster import quota
from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts
from computeai_hpc.cluster.schedulers.slurm.states import JobState
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.common.units import Gpus, format_duration, plural
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.jobs.planning import batch_file, flavors, plan
from computeai_hpc.jobs.status import advice, hangs, reports, restarts
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.jobs.status.reports import AttemptStatus, FailureGroup, JobStatus, TaskStatus
from computeai_hpc.spec.job import JobSpec, flag, overlay, said
from computeai_hpc.spec.plan import Resources
from computeai_hpc.storage.workspace.history import AttemptRecords, TaskRecords
from computeai_hpc.storage.workspace.records import Cause, Silent

_PROBES = 6  # each is work for the controller
_WORTH_IT = 60  # seconds sooner


class Finding(msgspec.Struct, frozen=True):
    text: str
    evidence: str = ""


class Sooner(msgspec.Struct, frozen=True):
    options: str
    start: int


class Explanation(JobStatus, frozen=True, kw_only=True):
    findings: list[Finding]
    sooner: list[Sooner]


def explain(site: Site, address: JobRef) -> Explanation:
    now = reports.report_job(site, address)
    if now.state is JobState.PENDING and now.reason is None and not now.query_error:
        now = reports.report_job(site, address, fresh=True)  # the shared answer is older than the job
    history = next(address.histories())
    site = site.on(history.records.cluster)
    findings = _findings(history, now)
    if (
        now.state is JobState.PENDING
        and (now.reason or "").startswith("Assoc")
        and not history.plan.kind.runs_user_script
    ):
        with suppress(ComputeAIError):
            findings += map(Finding, quota.in_the_way(site, history.plan.components or [history.plan.allocation]))
    fields = msgspec.structs.asdict(now)
    sooner: list[Sooner] = []
    if (
        now.state is JobState.PENDING
        and now.has_queue
        and now.resources
        and not now.query_error
        and not site.is_watching
    ):
        with suppress(ComputeAIError):
            expected, sooner = _sooner(site, history, now)
            fields["expected_start"] = now.expected_start or expected
    if now.state is JobState.PENDING:
        fields["next"] = f"computeai {'cancel' if now.reason == 'DependencyNeverSatisfied' else 'wait'} {now.name}"
        if sooner:
            fields["next"] = f"computeai cancel {now.name} && computeai resume {now.name} {sooner[0].options}"
    return Explanation(**fields, findings=findings, sooner=sooner)


def _findings(history: TaskRecords, now: JobStatus) -> list[Finding]:
    if now.tasks:
        return [_of_group(group, now.tasks) for group in now.failures]
    findings = []
    for attempt, seen in zip(history.attempts, now.attempts, strict=False):
        findings.append(_of_attempt(history, attempt, seen))
        findings += _of_silence(attempt, seen)
    if now.is_over and not history.last:
        findings.append(_of_no_attempt(history, now))
    return findings


def _of_no_attempt(history: TaskRecords, now: JobStatus) -> Finding:
    text = "No attempt began."
    if history.plan.kind.runs_user_script and now.cause is Cause.NOT_STARTED:
        text += " Slurm cannot start a job whose log folder is missing."
    if history.dead_end:
        return Finding(text, history.dead_end.detail)
    log = files.read_end(history.folder.scheduler_log(now.slurm_ids[-1] if now.slurm_ids else None))
    return Finding(text, _last_lines(log))


def _of_group(group: FailureGroup, tasks: list[TaskStatus]) -> Finding:
    attempts = next(task.attempts for task in tasks if task.name == group.example)
    happened = advice.what_happened(group.cause or Cause.LOST, None)
    evidence = attempts[-1].failure.tail if attempts and attempts[-1].failure else ""
    return Finding(
        f"{plural(group.count, 'task')} ({group.tasks}) {happened}. See: computeai why {group.example}", evidence
    )


def _last_lines(text: str, count: int = 8) -> str:
    return "\n".join(text.strip().splitlines()[-count:])


def _of_attempt(history: TaskRecords, attempt: AttemptRecords, seen: AttemptStatus) -> Finding:
    origin = "" if seen.origin == restarts.THE_START else f" ({seen.origin})"
    if seen.cause is None:
        return Finding(f"Attempt {seen.number}{origin} has run for {format_duration(seen.seconds)} on {seen.nodes}.")
    fault = attempt.ended.fault if attempt.ended else None
    happened = advice.what_happened(seen.cause, seen.failure, fault)
    text = f"After {format_duration(seen.seconds)}, attempt {seen.number}{origin} {happened}."
    handover = history.records.handovers.get(seen.slurm_id or "")
    if any(other.number > seen.number and other.started.slurm_id == seen.slurm_id for other in history.attempts):
        handover = None
    if handover and handover.successor:
        text += f" It could not be requeued, so it was resubmitted as {handover.successor}."
    log = history.scheduler_log(attempt)
    evidence = [
        *(f"Set aside, since its save was cut short: {path}" for path in seen.set_aside),
        *(f"Put back as it was before that save: {path}" for path in seen.put_back),
        seen.failure.tail if seen.failure else "",
        fault.evidence if fault and not seen.failure else "",
        ""
        if seen.failure or seen.cause is Cause.COMPLETED
        else _last_lines(log or (attempt.ended.detail if attempt.ended else "")),
        handover.detail if handover else "",
    ]
    return Finding(text, "\n".join(filter(None, evidence)))


def _of_silence(attempt: AttemptRecords, seen: AttemptStatus) -> list[Finding]:
    silent = attempt.last(Silent)
    if not silent or not silent.look or seen.cause is Cause.COMPLETED:
        return []
    findings = []
    if silent.memory_kill_on:
        findings.append(
            Finding(f"As it fell silent, the kernel killed a process on {silent.memory_kill_on} for memory.")
        )
    if hang := hangs.explain(attempt, silent.look):
        findings.append(Finding(*hang))
    elif seen.cause is Cause.STALLED:
        findings.append(Finding("The ranks' logs end with their stacks.", _first_stack(attempt)))
    else:
        findings.append(Finding("No rank has told where it stands. That needs the probe, and a Python that runs."))
    return findings


def _first_stack(attempt: AttemptRecords) -> str:
    tail = files.read_end(attempt.folder.log(0))
    return "\n".join(tail.rpartition("computeai: no sign of progress. ")[2].splitlines()[:20])


def _other_gpu_types(asked: Resources, cluster: ClusterFacts) -> Iterator[JobSpec]:
    if not asked.gpu_type or not asked.gpus_per_node:
        return
    for name in dict.fromkeys(name for kind in cluster.nodes for name, _ in kind.gpus):
        if name and name != asked.gpu_type:
            yield JobSpec(nodes=asked.nodes, gpus_per_node=str(Gpus(asked.gpus_per_node, name)))


def _other_partitions(asked: Resources, cluster: ClusterFacts) -> Iterator[JobSpec]:
    for partition in cluster.partitions:
        if partition.open and partition.name != asked.partition and (asked.partition or not partition.default):
            yield JobSpec(partition=partition.name)


def _alternatives(site: Site, history: TaskRecords) -> Iterator[JobSpec]:
    asked = history.plan.allocation
    yield from _other_gpu_types(asked, site.cluster())
    if asked.seconds and asked.seconds >= 1200 and history.plan.recovery.enabled:
        total = format_duration(history.plan.recovery.total_seconds or asked.seconds)
        yield JobSpec(time=format_duration(asked.seconds // 4), total_time=total)
    if asked.gpus_per_node and asked.nodes and asked.nodes > 1:
        yield JobSpec(nodes=asked.nodes // 2, gpus_per_node=str(Gpus(asked.gpus_per_node, asked.gpu_type)))
    yield from _other_partitions(asked, site.cluster())


def _sooner(site: Site, history: TaskRecords, now: JobStatus) -> tuple[int | None, list[Sooner]]:
    """By Slurm's own estimates, for jobs that only wait their turn."""
    if now.reason and not now.reason.startswith(("Priority", "Resources", "ReqNodeNotAvail", "Nodes required")):
        return None, []
    settings = plan.settings_for(site, Path(history.job.folder), site.environ)
    spec = msgspec.structs.replace(history.submission.spec, launcher=history.plan.program.launcher)

    def estimate(change: JobSpec) -> int | None:
        with suppress(ComputeAIError):
            settings.policy.check_options(change, settings.defaults)
            allocation = plan.resources(site, settings, overlay(flavors.combined(settings, spec), change)).allocation
            return commands.estimate_start(batch_file.resource_options(allocation, settings.profile), site.environ)
        return None

    expected = now.expected_start or estimate(JobSpec())
    sooner = []
    for change, _ in zip(_alternatives(site, history), range(_PROBES), strict=False):
        start = estimate(change)
        if start and start < (expected - _WORTH_IT if expected else time.time() + _WORTH_IT):
            sooner.append(Sooner(" ".join(f"{flag(name)} {value}" for name, value in said(change).items()), start))
    return expected, sorted(sooner, key=lambda option: option.start // _WORTH_IT)
