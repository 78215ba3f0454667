"""What `notebook` and `shell` share: their options, and starting a session."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

import click

from computeai_hpc.cli.context import current_folder, find_remote_cluster
from computeai_hpc.cli.options import combine_options
from computeai_hpc.cli.output import print_fields, print_status
from computeai_hpc.client import Client
from computeai_hpc.client.arguments import new_job_id
from computeai_hpc.client.waiting import choose_poll_interval
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.spec.command_line import F, job_options
from computeai_hpc.spec.job import JobSpec

if TYPE_CHECKING:
    from computeai_hpc.client.types import SessionKind, SessionStatus

_JOB_OPTIONS = (
    "name", "project", "flavor", "gpus", "gres", "cpus_per_task", "mem", "mem_per_cpu", "mem_per_gpu", "time",
    "clusters", "partition", "account", "qos", "constraint", "sbatch", "python", "conda", "module", "setup", "env",
    "data", "gpu_types",
)  # fmt: skip


def session_options(function: F) -> F:
    """Add a job's resources, --folder and --idle-timeout."""
    return combine_options(
        job_options(only=_JOB_OPTIONS),
        click.option(
            "--folder",
            metavar="PATH",
            help="The folder to work in, on the cluster. Default: the current folder; from a laptop, your home there.",
        ),
        click.option("--idle-timeout", metavar="TIME|never", help="End after this long unused. Default: the site's."),
    )(function)


def start_session(
    client: Client, kind: SessionKind, spec: JobSpec, folder: str | None, idle_timeout: str | None, tls: bool = True
) -> str:
    """Submit a session, print what it asks for, and return its name."""
    if find_remote_cluster() is None:
        folder = os.path.join(current_folder(), os.path.expanduser(folder or ""))
    submitted = client.sessions.start(kind, spec, folder, idle_timeout, new_job_id(), tls)
    if submitted.slurm_ids:
        print_status(f"Submitted {submitted.name} as Slurm job {', '.join(submitted.slurm_ids)}")
    else:
        print_status(f"Submitted {submitted.name}")
    print_fields([("asks for", submitted.plan.allocation.describe())], print_status)
    return submitted.name


def wait_until_ready(client: Client, name: str) -> SessionStatus:
    """Return a session's status once the session is ready. Raise an error if it ends first."""
    began = time.monotonic()
    last_summary = ""
    while True:
        status = client.sessions.status(name)
        if status.state == "READY":
            return status
        if status.state == "ENDED":
            detail = f"{status.summary}\n{_read_failure_tail(client, name)}".strip()
            raise ComputeAIError(f"{name} has ended", detail, f"computeai logs {name}")
        if status.summary != last_summary:
            last_summary = status.summary
            print_status(last_summary)
        time.sleep(choose_poll_interval(began))


def _read_failure_tail(client: Client, name: str) -> str:
    attempts = client.jobs.status(name).attempts
    if attempts and attempts[-1].failure:
        return attempts[-1].failure.tail
    return ""
