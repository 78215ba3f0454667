"""Wait for a job or a deployment. Each look reads files, and asks Slurm only at the site's interval."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Protocol

from computeai_hpc.client import Client
from computeai_hpc.common.text import indented
from computeai_hpc.errors import ComputeAIError, UnreachableError

if TYPE_CHECKING:
    from computeai_hpc.client.types import DeploymentStatus, JobStatus

# So many seconds are enough to learn that a completed job has no model. A large model may take longer to copy.
_WAIT_FOR_MODEL = 10


class WaitTimeoutError(ComputeAIError, TimeoutError):
    """A wait has reached its timeout. The job or the deployment goes on."""


class _FromTheQueue(Protocol):
    """A result that has the states of jobs."""

    @property
    def query_error(self) -> str | None: ...


def choose_poll_interval(began: float) -> float:
    """Return the seconds to sleep between looks, which grow from 0.1 to 2 as the wait goes on."""
    return min(0.1 + (time.monotonic() - began) / 100, 2)


def _sleep_within(seconds: float, deadline: float) -> None:
    time.sleep(max(0, min(seconds, deadline - time.monotonic())))


def poll_status(
    client: Client, job: str, warn: Callable[[str], None], deadline: float = math.inf
) -> Iterator[JobStatus]:
    """Yield a job's status until the job is over, or the deadline has passed."""
    began = time.monotonic()
    last_error = None
    while True:
        asked_at = time.monotonic()
        status = client.jobs.status(job)
        # A large sweep is many files, so a slow look earns a longer pause.
        sweep_pause = min(5 * (time.monotonic() - asked_at), 30) if status.tasks else 0
        if status.query_error and status.query_error != last_error:
            warn(f"Slurm cannot be reached; still waiting.\n{indented(status.query_error, 2)}")
        last_error = status.query_error
        yield status
        if status.state in ("COMPLETED", "STOPPED") and status.awaits_model:
            deadline = min(deadline, time.monotonic() + _WAIT_FOR_MODEL)
        elif status.is_over:
            return
        if time.monotonic() >= deadline:
            return
        _sleep_within(max(choose_poll_interval(began), sweep_pause), deadline)


def poll_deployment(client: Client, name: str, deadline: float = math.inf) -> Iterator[DeploymentStatus]:
    """Yield a deployment's status until there is nothing more to wait for, or the deadline has passed."""
    began = time.monotonic()
    while True:
        status = client.deployments.status(name)
        yield status
        if status.is_settled or time.monotonic() >= deadline:
            return
        _sleep_within(choose_poll_interval(began), deadline)


def raise_if_unfinished(status: JobStatus) -> None:
    """Raise an error for a job that has outlasted a wait."""
    if not status.is_over:
        error_type = UnreachableError if status.query_error else WaitTimeoutError
        raise error_type(f"{status.name} is still {status.state}", "The timeout has passed, and the job goes on.")


def raise_if_query_failed(jobs: Iterable[_FromTheQueue]) -> None:
    """Raise an error if Slurm did not answer, so that old states are not taken for current ones."""
    for job in jobs:
        if job.query_error:
            raise UnreachableError(
                "the query to Slurm failed, so unfinished jobs are shown as last known", job.query_error
            )
