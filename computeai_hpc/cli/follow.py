"""logs and wait."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

from computeai_hpc.cli.common import (
    connect,
    job_argument,
    json_option,
    print_result,
    print_status,
    say_json,
    tell_of_namesake,
)
from computeai_hpc.cli.status import failure_lines
from computeai_hpc.client import Client
from computeai_hpc.common.terminal import ColourFilter
from computeai_hpc.common.text import indented
from computeai_hpc.common.units import parse_duration
from computeai_hpc.errors import ComputeAIError, InputError, UnreachableError
from computeai_hpc.jobs.status.reports import JobStatus

DETACHED = 130  # as a shell reports Ctrl-C
_WAIT_FOR_MODEL = 10  # So many seconds are enough to hear that there is none. A large one may take longer to copy.


@contextmanager
def _detachable(name: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print_status(
            f"\nDetached. The job goes on: computeai logs -f {name} follows it, and computeai cancel {name} stops it."
        )
        sys.exit(DETACHED)


def _updates(client: Client, job: str, deadline: float = float("inf")) -> Iterator[JobStatus]:
    """Until the job is over. This reads files; Slurm is asked no more often than the site's interval."""
    began, error = time.monotonic(), None
    while True:
        before = time.monotonic()
        now = client.jobs.status(job)
        took = time.monotonic() - before if now.tasks else 0  # a large sweep is many files
        if now.query_error and now.query_error != error:
            print_status(f"warning: Slurm cannot be reached; still waiting.\n{indented(now.query_error, 2)}")
        error = now.query_error
        yield now
        awaits_model = now.state == "COMPLETED" and now.awaits_model
        if awaits_model:
            deadline = min(deadline, time.monotonic() + _WAIT_FOR_MODEL)
        if (now.is_over and not awaits_model) or time.monotonic() >= deadline:
            return
        time.sleep(max(min(0.1 + (time.monotonic() - began) / 100, 2), min(5 * took, 30)))


class _Tail:
    def __init__(self, client: Client, rank: int, first: int, write: Callable[[int, bytes], None]) -> None:
        self._client, self._rank, self._first, self._write = client, rank, first, write
        self._offsets: dict[int, int] = {}

    def catch_up(self, now: JobStatus, only: int | None = None) -> None:
        numbers = [only] if only else [attempt.number for attempt in now.attempts if attempt.number >= self._first]
        for number in (number for number in numbers if number >= max(self._offsets, default=0)):
            if number not in self._offsets and number > 1 and not only:
                self._announce(now, number)
            while True:
                piece = self._client.jobs.log(now.id, number, self._rank, self._offsets.get(number, 0))
                self._offsets[number] = piece.offset
                if not piece.data:
                    break
                self._write(number, piece.data)

    @staticmethod
    def _announce(now: JobStatus, number: int) -> None:
        causes = [attempt.cause for attempt in now.attempts if attempt.number < number]
        print_status(f"--- attempt {number}" + (f" (after: {causes[-1]})" if causes and causes[-1] else "") + " ---")


def _to(stream: str) -> Callable[[int, bytes], None]:
    """Return a writer that gives a file or a pipe the log's own bytes, and a terminal only text and colours."""
    is_stderr = stream == "stderr"
    if not getattr(sys, stream).isatty():
        return lambda _, data: click.echo(data, nl=False, err=is_stderr)
    colours = ColourFilter()
    return lambda _, data: click.echo(colours.feed(data), nl=False, err=is_stderr)


def _conclude(now: JobStatus, show: Callable[[str], None]) -> None:
    show(f"{now.name}: {now.state}. {now.summary}")
    if now.state == "FAILED" and now.attempts and (failure := now.attempts[-1].failure):
        print_status(indented(failure.tail))
    for line in failure_lines(now):
        print_status(line)
    if now.drill:
        print_status(f"drill: {now.drill}")
    for warning in now.warnings:
        print_status(f"warning: {warning}")
    if now.next:
        print_status(f"Try: {now.next}")


def wait_for(client: Client, job: str, name: str, deadline: float = float("inf")) -> JobStatus:
    with _detachable(name):
        return deque(_updates(client, job, deadline), maxlen=1)[0]


def see_through(client: Client, job: str, name: str, log_from: int | None, as_json: bool) -> None:
    """For --wait and --follow."""
    tail = _Tail(client, 0, log_from, _to("stderr" if as_json else "stdout")) if log_from else None
    with _detachable(name):
        shown, drill = "", None
        for now in _updates(client, job):
            if now.drill and now.drill != drill and not now.is_over:
                drill = now.drill
                print_status(f"drill: {drill}")
            if tail and now.tasks and now.summary != shown and not now.is_over:
                print_status(shown := now.summary)
            elif tail:
                tail.catch_up(now)
    _conclude(now, print_status if as_json or tail else print_result)
    if as_json:
        say_json(now)
    sys.exit(int(now.state != "COMPLETED"))


@click.command()
@job_argument()
@click.option("--follow", "-f", is_flag=True, help="Go on printing until the job ends. Ctrl-C detaches.")
@click.option(
    "--rank",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Whose output; with --role, counted within that role. Default: 0.",
)
@click.option("--role", metavar="NAME", help="Of a job with roles.")
@click.option("--attempt", type=click.IntRange(1), metavar="N", help="Default: each in turn.")
@json_option
def logs(job: str, follow: bool, rank: int, role: str | None, attempt: int | None, as_json: bool) -> None:
    """Print what one rank of a job has written to stdout and stderr."""
    client = connect()
    tell_of_namesake(client, "logs", job)
    now = client.jobs.status(job)
    if now.tasks:
        if len(now.tasks) > 1:
            raise InputError(
                f"{now.name} has {len(now.tasks):,} tasks", "Say which.", f"computeai logs {now.tasks[0].name}"
            )
        now = client.jobs.status(now.tasks[0].name)
    if role is not None:
        found = next((one for one in now.roles if one.name == role and rank < len(one.states)), None)
        if found is None:
            known = ", ".join(f"{one.name} ({len(one.states)})" for one in now.roles) or "none"
            raise InputError(
                f'{now.name} has no rank {rank} in a role "{role}"', f"Its roles, with their ranks: {known}."
            )
        rank += found.first_rank
    gathered: dict[int, bytearray] = {}
    write = (lambda number, data: gathered.setdefault(number, bytearray()).extend(data)) if as_json else _to("stdout")
    tail = _Tail(client, rank, 1, write)
    if not now.attempts and not attempt:
        print_status(f"{now.name} has no output{'' if now.is_over else ' yet'}. {now.summary}")
    with _detachable(now.name):
        for now in _updates(client, now.id) if follow else [now]:  # noqa: B020
            if not (follow and attempt and not now.is_over and attempt > len(now.attempts)):
                tail.catch_up(now, attempt)
            if attempt and any(known.number == attempt and known.cause for known in now.attempts):
                break
    if as_json:
        say_json([{"attempt": n, "rank": rank, "text": data.decode(errors="replace")} for n, data in gathered.items()])
    if follow and now.is_over:
        _conclude(now, print_status)


@click.command()
@job_argument(many=True)
@click.option("--timeout", metavar="TIME", help="Give up after this long, such as 90s or 2h.")
@json_option
def wait(jobs: tuple[str, ...], timeout: str | None, as_json: bool) -> None:
    """Wait for jobs to end, through any interruptions. The exit status is 0 if all completed."""
    deadline = time.monotonic() + parse_duration(timeout, "--timeout") if timeout else float("inf")
    client, ended = connect(), []
    for found in [client.jobs.status(job) for job in jobs]:
        ended.append(wait_for(client, found.id, found.name, deadline))
        if ended[-1].is_over:
            _conclude(ended[-1], print_status if as_json else print_result)
    if as_json:
        say_json(ended if len(jobs) > 1 else ended[0])
    if late := next((job for job in ended if not job.is_over), None):
        kind = UnreachableError if late.query_error else ComputeAIError
        raise kind(f"{late.name} is still {late.state}", "The timeout has passed, and the job goes on.")
    sys.exit(any(job.state != "COMPLETED" for job in ended))
