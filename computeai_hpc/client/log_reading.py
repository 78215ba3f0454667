"""Read one rank's log, attempt after attempt."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from computeai_hpc.client import Client
from computeai_hpc.errors import InputError

if TYPE_CHECKING:
    from computeai_hpc.client.types import JobStatus

LogWriter = Callable[[int, bytes], None]  # It takes an attempt's number and a piece of that attempt's log.
Announcer = Callable[["JobStatus", int], None]  # It takes the number of the attempt whose log comes next.


class LogFollower:
    """Writes what is new in one rank's log, attempt after attempt."""

    def __init__(
        self, client: Client, rank: int, first_attempt: int, write: LogWriter, announce: Announcer | None = None
    ) -> None:
        self._client = client
        self._rank = rank
        self._first_attempt = first_attempt
        self._write = write
        self._announce = announce
        self._offsets: dict[int, int] = {}  # So many bytes of each attempt's log have been written.

    def catch_up(self, status: JobStatus) -> None:
        """Write the new output of all attempts, and announce each but the job's first."""
        for attempt in status.attempts:
            current = max(self._offsets, default=self._first_attempt)
            if attempt.number < current:
                continue
            if self._announce and attempt.number > 1 and attempt.number not in self._offsets:
                self._announce(status, attempt.number)
            self.catch_up_attempt(status.id, attempt.number)

    def catch_up_attempt(self, job_id: str, attempt: int) -> None:
        """Write the new output of one attempt."""
        while True:
            piece = self._client.jobs.log(job_id, attempt, self._rank, self._offsets.get(attempt, 0))
            self._offsets[attempt] = piece.offset
            if not piece.data:
                return
            self._write(attempt, piece.data)


def read_single_task(client: Client, job: str) -> JobStatus:
    """Return the status of a job, or of a sweep's only task. Refuse a sweep of several tasks."""
    status = client.jobs.status(job)
    if not status.tasks:
        return status
    first = status.tasks[0].name
    if len(status.tasks) > 1:
        raise InputError(
            f"{status.name} has {len(status.tasks):,} tasks", "Each task has its own log.", f"computeai logs {first}"
        )
    return client.jobs.status(first)


def find_rank_in_job(status: JobStatus, role_name: str, rank_in_role: int) -> int:
    for role in status.roles:
        if role.name == role_name and rank_in_role < len(role.states):
            return role.first_rank + rank_in_role
    known = ", ".join(f"{role.name} ({len(role.states)})" for role in status.roles) or "none"
    raise InputError(
        f'{status.name} has no rank {rank_in_role} in a role "{role_name}"', f"Its roles, with their ranks: {known}."
    )
