"""Jobs as text."""

from __future__ import annotations

import os
import shlex
import time
from typing import TYPE_CHECKING

from computeai_hpc.client.text.sooner import list_suggestions, make_resources_field
from computeai_hpc.common.text import indented, labelled
from computeai_hpc.common.units import format_day, format_duration, format_moment
from computeai_hpc.spec.tasks import TaskSet

if TYPE_CHECKING:
    from computeai_hpc.jobs.status.diagnosis import Explanation
    from computeai_hpc.jobs.status.reports import AttemptStatus, JobStatus, RoleStatus
    from computeai_hpc.jobs.submission.dispatch import Submitted
    from computeai_hpc.spec.plan import Code

_MOST_FILES = 5
_MOST_ATTEMPTS = 10
_MOST_FAILURES = 20
_LONGEST_TASK_LIST = 60
_LONGEST_OPTIONS = 100


def format_headline(job: JobStatus) -> str:
    return f"{job.name}: {job.state}. {job.summary}"


def format_results(job: JobStatus) -> list[str]:
    """Return what the job of `infer` has made of its rows, and where the results are."""
    if job.progress is None or not job.progress.done:
        return []
    lines = [f"Done: {job.progress.describe()}."]
    if job.progress.dataset:
        lines.append(f"Results: computeai data show {job.progress.dataset}")
    return lines


def format_commit(code: Code) -> str:
    """Return the commit of a job's code, and whether files differed from it. The code must have a commit."""
    commit = f"commit {(code.commit or '')[:8]}"
    return f"{commit} with changes" if code.dirty else commit


def format_what_would_run(submitted: Submitted) -> str:
    """Return the sbatch file, or without Slurm the commands."""
    if submitted.script:
        return submitted.script
    roles = submitted.plan.roles
    if roles:
        return "\n".join(f"{role.name}: {shlex.join(map(os.fsdecode, role.command))}" for role in roles)
    return shlex.join(submitted.plan.program.argv)


def format_failure_tail(job: JobStatus) -> str | None:
    """Return the end of the failed rank's log, or None unless the job has failed."""
    if job.state != "FAILED" or not job.attempts:
        return None
    failure = job.attempts[-1].failure
    return indented(failure.tail) if failure else None


def format_task_failures(job: JobStatus) -> list[str]:
    """Return a line for each cause of failure among a sweep's tasks."""
    lines = []
    for group in job.failures[:_MOST_FAILURES]:
        tasks = group.tasks
        if len(tasks) > _LONGEST_TASK_LIST:
            tasks = f"{tasks[:_LONGEST_TASK_LIST]}..."
        line = f"  {group.count:,} {group.cause} (tasks {tasks})"
        if group.error:
            line += f": {group.error}"
        lines.append(line)
    return lines


def format_advice(job: JobStatus) -> list[str]:
    """Return a job's warnings, and the command to try next."""
    lines = [f"warning: {warning}" for warning in job.warnings]
    if job.next:
        lines.append(f"Try: {job.next}")
    return lines


def format_explanation(why: Explanation) -> list[str]:
    """Return the lines of `computeai why`."""
    lines = [format_headline(why)]
    for finding in why.findings:
        lines.append(f"  {finding.text}")
        if evidence := indented(finding.evidence, 6):
            lines.append(evidence)
    if why.state == "PENDING" and why.has_queue:
        if why.expected_start:
            whose = "its first task" if why.has_many_waiting else "it"
            lines.append(f"  Slurm expects {whose} to start at {_format_expected_start(why)}.")
        else:
            lines.append("  Slurm has no estimate of its start.")
    if why.start_note:
        lines.append(f"  {why.start_note}")
    lines += [f"  {line}" for line in list_suggestions(why.sooner, why.maybe_sooner)]
    return lines + format_advice(why)


def format_details(job: JobStatus) -> list[str]:
    """Return the labelled lines of `computeai status`."""
    roles = [(f"role {role.name}", _format_role(role)) for role in job.roles]
    attempts = [(f"attempt {attempt.number}", _format_attempt(attempt)) for attempt in job.attempts[-_MOST_ATTEMPTS:]]
    return labelled(
        [
            ("Slurm id", ", ".join(job.slurm_ids)),
            ("cluster", job.slurm_cluster),
            ("runs as", "local processes, without Slurm" if job.is_local else None),
            ("expected", _format_expected_start(job)),
            ("command", None if job.roles else job.command),
            *roles,
            ("image", "\n".join(job.images)),
            ("with", " ".join(f"{name}={value}" for name, value in job.parameters.items())),
            ("options", _format_options(job)),
            ("rerun of", job.rerun_of),
            ("forked from", job.fork and job.fork.describe_use()),
            make_resources_field(job, "asks for"),
            ("code", job.code and _format_code(job.code)),
            ("data", ", ".join(job.datasets)),
            ("shared code", ", ".join(job.shared_code)),
            ("model", job.model),
            ("progress", job.progress and job.progress.describe()),
            ("results", job.progress and job.progress.dataset),
            *attempts,
            ("slices", job.slices),
            ("restart", job.restart),
            ("drill", job.drill),
            ("works in", job.folders.get("work")),
            ("output", job.folders.get("output")),
            ("checkpoints", job.folders.get("checkpoints")),
            ("purge", _format_purge(job)),
        ]
    )


def _format_options(job: JobStatus) -> str:
    """Return the options as they would be typed, in lines that never part an option from its value."""
    lines = [""]
    for key, value in job.options.items():
        for option in _spell_option(key, value):
            if lines[-1] and len(lines[-1]) + len(option) > _LONGEST_OPTIONS:
                lines.append("")
            lines[-1] = f"{lines[-1]} {option}".lstrip()
    return "\n".join(lines)


def _spell_option(key: str, value: object) -> list[str]:
    if isinstance(value, bool):
        return [f"--{key}" if value else f"--no-{key}"]
    if isinstance(value, dict):
        value = [f"{name}={text}" for name, text in value.items()]
    items = value if isinstance(value, list) else [value]
    return [f"--{key} {shlex.quote(str(item))}" for item in items]


def _format_code(code: Code) -> str:
    parts = [code.project, "frozen" if code.snapshot else "in place"]
    if code.commit:
        parts.append(format_commit(code))
    return ", ".join(parts)


def _format_attempt(attempt: AttemptStatus) -> str:
    lines = [f"{attempt.cause or 'running'}, {format_duration(attempt.seconds)} on {attempt.nodes}, {attempt.origin}"]
    if attempt.granted:
        lines.append(f"got {attempt.granted.describe()}")
    if attempt.added:
        lines.append(f"added {shlex.join(attempt.added)}")
    for action, paths in (("set aside", attempt.set_aside), ("put back", attempt.put_back)):
        lines += [f"{action} {path}" for path in paths[:_MOST_FILES]]
        if len(paths) > _MOST_FILES:
            lines.append(f"{action} {len(paths) - _MOST_FILES:,} more, which --json lists")
    return "\n".join(lines)


def _format_role(role: RoleStatus) -> str:
    ranks_by_state: dict[str, list[int]] = {}
    for rank, state in enumerate(role.states):
        ranks_by_state.setdefault(state, []).append(rank)
    states = "; ".join(f"{TaskSet.from_numbers(ranks)} {state}" for state, ranks in ranks_by_state.items())
    return f"{states}\n{role.command}"


def _format_expected_start(job: JobStatus) -> str | None:
    if not job.expected_start:
        return None
    seconds_left = max(0, job.expected_start - time.time())
    return f"{format_moment(job.expected_start)}, in {format_duration(seconds_left)}"


def _format_purge(job: JobStatus) -> str | None:
    if job.purge_from:
        return f"after {job.purge_days} days, so from {format_day(job.purge_from)} for this job's first files"
    if job.has_queue:
        return "no purge period is known for this site (purge_days)"
    return None
