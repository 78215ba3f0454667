"""What several commands that report on jobs must tell the user."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from computeai_hpc.cli.output import print_notes
from computeai_hpc.client import Client
from computeai_hpc.errors import UnreachableError

if TYPE_CHECKING:
    from computeai_hpc.client.types import EncodedJobs, JobReport, JobStatus


def raise_if_query_failed(jobs: Iterable[JobStatus | JobReport | EncodedJobs]) -> None:
    """Raise an error if Slurm did not answer, so that old states are not taken for current ones."""
    for job in jobs:
        if job.query_error:
            raise UnreachableError(
                "the query to Slurm failed, so unfinished jobs are shown as last known", job.query_error
            )


def note_deployment_of_same_name(client: Client, command: str, job: str) -> None:
    """Say how to reach the deployment, where a name is both a job's and a deployment's."""
    deployment_job = client.jobs.namesake(job)
    if deployment_job:
        name = job.partition("/")[0]
        print_notes(
            f"{name} is both a job and a deployment. "
            f"This is the job; the deployment: computeai {command} {deployment_job}"
        )
