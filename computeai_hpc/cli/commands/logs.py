"""Print a job's output.

computeai logs -f resnet
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.following import detach_on_interrupt, make_log_writer, print_attempt_heading, print_ending
from computeai_hpc.cli.job_notices import note_deployment_of_same_name
from computeai_hpc.cli.options import job_argument, json_option
from computeai_hpc.cli.output import print_json, print_status, print_warnings
from computeai_hpc.client import Client
from computeai_hpc.client.log_reading import LogFollower, find_rank_in_job, read_single_task
from computeai_hpc.client.waiting import poll_status

if TYPE_CHECKING:
    from computeai_hpc.client.types import JobStatus


@click.command()
@job_argument
@click.option("--follow", "-f", is_flag=True, help="Go on printing until the job ends. Ctrl-C detaches.")
@click.option(
    "--rank",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="The rank whose output is printed. With --role, ranks are counted within that role. Default: 0.",
)
@click.option("--role", metavar="NAME", help="The role whose output is printed, in a job with roles.")
@click.option("--attempt", type=click.IntRange(1), metavar="N", help="Print one attempt. Default: each in turn.")
@json_option
def logs(job: str, follow: bool, rank: int, role: str | None, attempt: int | None, as_json: bool) -> None:
    """Print what one rank of a job has written to stdout and stderr."""
    client = get_client()
    note_deployment_of_same_name(client, "logs", job)
    status = read_single_task(client, job)
    if role is not None:
        rank = find_rank_in_job(status, role, rank)
    if not status.attempts and not attempt:
        no_output = "no output" if status.is_over else "no output yet"
        print_status(f"{status.name} has {no_output}. {status.summary}")

    collected: dict[int, bytearray] = {}

    def collect(attempt_number: int, data: bytes) -> None:
        collected.setdefault(attempt_number, bytearray()).extend(data)

    follower = LogFollower(client, rank, 1, collect if as_json else make_log_writer(), print_attempt_heading)
    with detach_on_interrupt(status.name):
        if follow:
            status = _follow(client, follower, status.id, attempt)
        elif attempt:
            follower.catch_up_attempt(status.id, attempt)
        else:
            follower.catch_up(status)
    if as_json:
        _print_as_json(collected, rank)
    if follow and status.is_over:
        print_ending(status, print_status)


def _follow(client: Client, follower: LogFollower, job_id: str, attempt: int | None) -> JobStatus:
    """Write the log until the job or the chosen attempt has ended, and return the job's last status."""
    for status in poll_status(client, job_id, print_warnings):
        if attempt is None:
            follower.catch_up(status)
            continue
        if status.is_over or attempt <= len(status.attempts):
            follower.catch_up_attempt(status.id, attempt)
        if any(known.number == attempt and known.cause for known in status.attempts):
            break
    return status


def _print_as_json(logs_by_attempt: dict[int, bytearray], rank: int) -> None:
    records = [
        {"attempt": attempt, "rank": rank, "text": data.decode(errors="replace")}
        for attempt, data in logs_by_attempt.items()
    ]
    print_json(records)
