"""What several commands that report on jobs must tell the user."""

from __future__ import annotations

from computeai_hpc.cli.output import print_notes
from computeai_hpc.client import Client


def note_deployment_of_same_name(client: Client, command: str, job: str) -> None:
    """Say how to reach the deployment, where a name is both a job's and a deployment's."""
    deployment_job = client.jobs.namesake(job)
    if deployment_job:
        name = job.partition("/")[0]
        print_notes(
            f"{name} is both a job and a deployment. "
            f"This is the job; the deployment: computeai {command} {deployment_job}"
        )
