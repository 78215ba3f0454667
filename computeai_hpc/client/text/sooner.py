"""Expected starts, requests that would start sooner, and updates, as text."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from computeai_hpc.common.text import labelled
from computeai_hpc.common.units import format_duration, format_moment, money, plural

if TYPE_CHECKING:
    from computeai_hpc.jobs.planning.plan import Sooner
    from computeai_hpc.jobs.status.reports import JobStatus
    from computeai_hpc.jobs.submission.dispatch import Submitted
    from computeai_hpc.jobs.submission.update import Updated
    from computeai_hpc.spec.plan import Recovery

_AT_ONCE = 30  # An estimate within so many seconds means that the resources are free.


def format_start(moment: int) -> str:
    """Return "now", or the time of a start and how long it is until then."""
    seconds_left = moment - time.time()
    if seconds_left < _AT_ONCE:
        return "now"
    return f"at {format_moment(moment)}, in {format_duration(round(seconds_left / 60) * 60 or 60)}"


def format_sooner(option: Sooner) -> str:
    return f"With {option.options} it would start {format_start(option.start)}. {option.trade}"


def format_maybe_sooner(option: Sooner) -> str:
    return f"With {option.options} it could start in any gap that long, which Slurm cannot estimate. {option.trade}"


def list_suggestions(sooner: list[Sooner], maybe_sooner: Sooner | None) -> list[str]:
    """Return a line for each request that would start sooner, or that might."""
    lines = list(map(format_sooner, sooner))
    if maybe_sooner:
        lines.append(format_maybe_sooner(maybe_sooner))
    return lines


def list_forecast_fields(submitted: Submitted) -> list[tuple[str, str]]:
    """Return the lines of a dry run that say when the job would start."""
    sentences = []
    if submitted.expected_start:
        whose = "its first task" if submitted.plan.array else "it"
        sentences.append(f"Slurm expects {whose} to start {format_start(submitted.expected_start)}.")
    if submitted.start_note:
        sentences.append(submitted.start_note)
    suggestions = list_suggestions(submitted.sooner, submitted.maybe_sooner)
    return [("start", " ".join(sentences)), ("sooner", "\n".join(suggestions))]


def make_resources_field(job: JobStatus, label: str) -> tuple[str, str | None]:
    """Return a label and the job's resources. Tasks that run side by side have those together."""
    if job.resources is None:
        return label, None
    tasks_per_gpu = job.options.get("tasks-per-gpu", 1)
    if tasks_per_gpu == 1:
        return label, job.resources.describe()
    return f"{tasks_per_gpu} share", job.resources.describe(is_shared=True)


def format_update(job: Updated) -> list[str]:
    """Return the lines of `computeai update`."""
    headline = f"Changed {job.name}, which keeps its place in the queue"
    if job.counts:
        headline = f"Changed the {plural(job.changed_tasks, 'waiting task')} of {job.name} in place"
    fields = [
        make_resources_field(job, "each has" if job.counts else "asks for"),
        ("at its limit", _describe_time_limit(job.recovery)),
        ("costs", job.cost and f"at most {money(job.cost.hourly, job.cost.currency)} an hour"),
        ("unchanged", job.running_tasks and f"{plural(job.running_tasks, 'task')} that had started"),
    ]
    return [headline, *labelled(fields)]


def _describe_time_limit(recovery: Recovery) -> str:
    if recovery.slices and recovery.total_seconds:
        total = format_duration(recovery.total_seconds)
        return f"It goes on in slices, for up to {total} in all, if its script saves and resumes."
    return "It is stopped. With --total-time, it would go on from its checkpoint."
