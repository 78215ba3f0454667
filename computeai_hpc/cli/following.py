"""Wait for a job, and print its log while it runs."""

from __future__ import annotations

import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

import click

from computeai_hpc.cli.output import INTERRUPTED, Printer, print_json, print_result, print_status, print_warnings
from computeai_hpc.client import Client
from computeai_hpc.client.text import jobs as job_text
from computeai_hpc.common import log
from computeai_hpc.common.terminal import ColourFilter
from computeai_hpc.common.text import indented
from computeai_hpc.errors import ComputeAIError

if TYPE_CHECKING:
    from computeai_hpc.client.types import JobStatus

LogWriter = Callable[[int, bytes], None]  # It takes an attempt's number and a piece of that attempt's log.

# So many seconds are enough to learn that a completed job has no model. A large model may take longer to copy.
_WAIT_FOR_MODEL = 10
_MOST_TASKS_SUMMARISED = 200  # A report reads several files of each task.


def choose_poll_interval(began: float) -> float:
    """Return the seconds to sleep between looks, which grow from 0.1 to 2 as the wait goes on."""
    return min(0.1 + (time.monotonic() - began) / 100, 2)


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


def poll_status(client: Client, job: str, deadline: float = math.inf) -> Iterator[JobStatus]:
    """Yield a job's status until the job is over. This reads files, and asks Slurm only at the site's interval."""
    began = time.monotonic()
    last_error = None
    while True:
        asked_at = time.monotonic()
        status = client.jobs.status(job)
        # A large sweep is many files, so a slow look earns a longer pause.
        sweep_pause = min(5 * (time.monotonic() - asked_at), 30) if status.tasks else 0
        if status.query_error and status.query_error != last_error:
            print_warnings(f"Slurm cannot be reached; still waiting.\n{indented(status.query_error, 2)}")
        last_error = status.query_error
        yield status
        if status.state == "COMPLETED" and status.awaits_model:
            deadline = min(deadline, time.monotonic() + _WAIT_FOR_MODEL)
        elif status.is_over:
            return
        if time.monotonic() >= deadline:
            return
        time.sleep(max(choose_poll_interval(began), sweep_pause))


def wait_for(client: Client, job: str, name: str, deadline: float = math.inf) -> JobStatus:
    """Return a job's status once the job is over, or at the deadline."""
    with detach_on_interrupt(name):
        return deque(poll_status(client, job, deadline), maxlen=1)[0]


class LogFollower:
    """Writes what is new in one rank's log, attempt after attempt."""

    def __init__(self, client: Client, rank: int, first_attempt: int, write: LogWriter) -> None:
        self._client = client
        self._rank = rank
        self._first_attempt = first_attempt
        self._write = write
        self._offsets: dict[int, int] = {}  # So many bytes of each attempt's log have been written.

    def catch_up(self, status: JobStatus) -> None:
        """Write the new output of all attempts, with a heading before each but the job's first."""
        for attempt in status.attempts:
            current = max(self._offsets, default=self._first_attempt)
            if attempt.number < current:
                continue
            if attempt.number > 1 and attempt.number not in self._offsets:
                _print_attempt_heading(status, attempt.number)
            self.catch_up_attempt(status.id, attempt.number)

    def catch_up_attempt(self, job_id: str, attempt: int) -> None:
        """Write the new output of one attempt."""
        while True:
            piece = self._client.jobs.log(job_id, attempt, self._rank, self._offsets.get(attempt, 0))
            self._offsets[attempt] = piece.offset
            if not piece.data:
                return
            self._write(attempt, piece.data)


def _print_attempt_heading(status: JobStatus, number: int) -> None:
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
        follower = LogFollower(client, 0, log_from_attempt, make_log_writer(to_stderr=as_json))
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
    for status in poll_status(client, job):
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
