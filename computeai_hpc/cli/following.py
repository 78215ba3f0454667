"""Wait for a job, and print its log while it runs."""

from __future__ import annotations

import math
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

import click

from computeai_hpc.cli.output import INTERRUPTED, Printer, print_json, print_result, print_status, print_warnings
from computeai_hpc.client import Client
from computeai_hpc.client.log_reading import LogFollower, LogWriter
from computeai_hpc.client.text import jobs as job_text
from computeai_hpc.client.waiting import poll_status
from computeai_hpc.common import log
from computeai_hpc.common.terminal import ColourFilter
from computeai_hpc.errors import ComputeAIError

if TYPE_CHECKING:
    from computeai_hpc.client.types import JobStatus

_MOST_TASKS_SUMMARISED = 200  # A report reads several files of each task.
_SECONDS_BETWEEN_PROGRESS = 10


@contextmanager
def detach_on_interrupt(name: str) -> Iterator[None]:
    """Exit on Ctrl-C, and say that the job goes on."""
    try:
        yield
    except KeyboardInterrupt:
        print_status(
            f"\nDetached. The job goes on: computeai logs -f {name} follows it, and computeai cancel {name} stops it."
        )
        sys.exit(INTERRUPTED)


def wait_for(client: Client, job: str, name: str, deadline: float = math.inf) -> JobStatus:
    """Return a job's status once the job is over, or at the deadline."""
    with detach_on_interrupt(name):
        return deque(_print_progress(poll_status(client, job, print_warnings, deadline)), maxlen=1)[0]


def _print_progress(statuses: Iterator[JobStatus]) -> Iterator[JobStatus]:
    """Pass the statuses on, and say now and then how far the job of `infer` has come."""
    last_done = 0
    next_line_at = 0.0
    for status in statuses:
        progress = status.progress
        if progress and progress.done != last_done and not status.is_over and time.monotonic() >= next_line_at:
            last_done = progress.done
            next_line_at = time.monotonic() + _SECONDS_BETWEEN_PROGRESS
            print_status(progress.describe())
        yield status


def print_attempt_heading(status: JobStatus, number: int) -> None:
    earlier = [attempt for attempt in status.attempts if attempt.number < number]
    if earlier and earlier[-1].cause:
        print_status(f"--- attempt {number} (after: {earlier[-1].cause}) ---")
    else:
        print_status(f"--- attempt {number} ---")


def make_log_writer(to_stderr: bool = False) -> LogWriter:
    """Return a writer that gives a file or a pipe the log's own bytes, and a terminal only text and colours."""
    stream = sys.stderr if to_stderr else sys.stdout
    if not stream.isatty():
        return lambda _, data: click.echo(data, nl=False, err=to_stderr)
    colours = ColourFilter()
    return lambda _, data: click.echo(colours.feed(data), nl=False, err=to_stderr)


def print_ending(status: JobStatus, print_headline: Printer, summary: Sequence[str] = ()) -> None:
    """Print how a job has ended. All but the headline goes to stderr."""
    print_headline(job_text.format_headline(status))
    tail = job_text.format_failure_tail(status)
    if tail is not None:
        print_status(tail)
    for line in job_text.format_task_failures(status):
        print_status(line)
    if status.drill:
        print_status(f"drill: {status.drill}")
    advice = job_text.format_advice(status)
    # After a failure, the last line says what to do about it.
    lines = [*advice, *summary] if status.state == "COMPLETED" else [*summary, *advice]
    for line in lines:
        print_status(line)


def summarise_run(client: Client, status: JobStatus) -> list[str]:
    """Return a line on how an ended job has used its time, and a line on where its outputs are."""
    from computeai_hpc.client.text import report as report_text

    if not status.attempts_in_all:
        return []
    if status.progress:
        return job_text.format_results(status)
    if len(status.tasks) > _MOST_TASKS_SUMMARISED:
        return [f"Where the time went: computeai report {status.name}", f"Outputs: {status.folders['work']}"]
    # The exit status tells how the job has ended, so nothing that goes wrong here may change it.
    with log.on_error("cannot summarise the job", ComputeAIError, OSError):
        report = client.jobs.report(status.id)
        return [report_text.format_summary(report), *report_text.format_outputs(report)]
    return []


def follow_to_end(client: Client, job: str, name: str, log_from_attempt: int | None, as_json: bool) -> NoReturn:
    """Do the work of --wait, or with an attempt of --follow. Exit with 0 if the job completes."""
    follower = None
    if log_from_attempt:
        follower = LogFollower(client, 0, log_from_attempt, make_log_writer(to_stderr=as_json), print_attempt_heading)
    with detach_on_interrupt(name):
        status = _print_news(client, job, follower)
    print_ending(status, print_status if as_json or follower else print_result, summarise_run(client, status))
    if as_json:
        print_json(status)
    sys.exit(0 if status.state == "COMPLETED" else 1)


def _print_news(client: Client, job: str, follower: LogFollower | None) -> JobStatus:
    """Print a drill's progress, and with a follower the log or a sweep's progress. Return the last status."""
    last_summary = ""
    last_drill = None
    for status in _print_progress(poll_status(client, job, print_warnings)):
        if status.drill and status.drill != last_drill and not status.is_over:
            last_drill = status.drill
            print_status(f"drill: {last_drill}")
        if follower is None:
            continue
        if status.tasks and status.summary != last_summary and not status.is_over:
            last_summary = status.summary
            print_status(last_summary)
        else:
            follower.catch_up(status)
    return status
