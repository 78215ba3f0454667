"""List your jobs.

computeai jobs --active
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import click
import msgspec

from computeai_hpc.cli.context import get_client, get_environ
from computeai_hpc.cli.options import json_option
from computeai_hpc.cli.output import (
    print_encoded_list,
    print_json,
    print_list,
    print_result,
    print_status,
    print_table,
    print_warnings,
)
from computeai_hpc.client import Client
from computeai_hpc.client.waiting import raise_if_query_failed
from computeai_hpc.common.units import format_duration, format_moment, plural
from computeai_hpc.errors import ComputeAIError, UnreachableError

if TYPE_CHECKING:
    from computeai_hpc.client.types import JobStatus

_NEWEST = 30


@click.command()
@click.option("--active", is_flag=True, help="List only the jobs that wait or run.")
@click.option(
    "--all", "all_jobs", is_flag=True, help=f"List every ended job, not only the newest {_NEWEST}. --json does too."
)
@click.option("--all-clusters", is_flag=True, help="List the jobs of every cluster, as each cluster answers.")
@click.option("--project", metavar="NAME", help="List the waiting and running jobs of all of a project's members.")
@click.argument("word", type=click.Choice(["list"]), required=False, expose_value=False, metavar="")
@json_option
def jobs(active: bool, all_jobs: bool, all_clusters: bool, project: str | None, as_json: bool) -> None:
    """List your jobs, newest first."""
    newest = None if all_jobs or as_json else _NEWEST
    if project is not None:
        _list_project_jobs(project, as_json)
    elif all_clusters:
        _list_on_all_clusters(active, newest, as_json)
    elif as_json and not active:
        _list_all_jobs_as_json()
    else:
        _list_own_jobs(active, newest, as_json)


def _list_own_jobs(active: bool, newest: int | None, as_json: bool) -> None:
    found = get_client().jobs.all(active, newest, brief=not as_json)
    if as_json:
        print_json(found)
    else:
        _print_jobs(found, active, newest)
    raise_if_query_failed(found)


def _list_all_jobs_as_json() -> None:
    encoded = get_client().jobs.all_as_json()
    print_encoded_list(encoded.reports)
    raise_if_query_failed([encoded])


def _list_project_jobs(project: str, as_json: bool) -> None:
    found = get_client().projects.jobs(project)
    header = ("NAME", "USER", "STATE", "SLURM ID", "GPUS", "TIME", "NOTE")
    rows = [
        (job.name, job.user, job.state, job.slurm_ids[0], job.gpus, format_duration(job.seconds), job.reason)
        for job in found
    ]
    print_list(found, header, rows, as_json, if_empty=f"No job of {project} waits or runs.")


def _list_on_all_clusters(active: bool, newest: int | None, as_json: bool) -> None:
    from computeai_hpc.client.remote import fan_out

    def list_jobs(client: Client) -> list[JobStatus]:
        return client.jobs.all(active, newest, brief=not as_json)

    records = []
    silent_clusters = []
    for cluster, answer in fan_out.ask(get_environ(), list_jobs):
        if isinstance(answer, ComputeAIError):
            silent_clusters.append(cluster)
            print_warnings(f"{cluster}: {answer}")
            continue
        if any(job.query_error for job in answer):
            silent_clusters.append(cluster)
        if as_json:
            records += [{"cluster": cluster, **msgspec.structs.asdict(job)} for job in answer]
        else:
            print_result(f"{cluster}:")
            _print_jobs(answer, active, newest)
    if as_json:
        print_json(records)
    if silent_clusters:
        raise UnreachableError(f"there is no news from {', '.join(silent_clusters)}")


def _print_jobs(found: list[JobStatus], active: bool, newest: int | None) -> None:
    if not found:
        print_status("No jobs wait or run." if active else "No jobs yet. Try: computeai run train.py")
        return
    print_table(("NAME", "STATE", "SLURM ID", "ATTEMPTS", "GPUS", "TIME", "SUBMITTED", "NOTE"), map(_make_row, found))
    if newest and not active and len(found) >= newest:
        print_status(f"These are the newest {newest}, and all that wait or run. For older ones: computeai jobs --all")


def _make_row(job: JobStatus) -> tuple[object, ...]:
    return (
        job.name,
        job.state,
        _format_slurm_id(job),
        job.attempts_in_all,
        job.resources and job.resources.gpus,
        format_duration(job.seconds_in_all),
        job.submitted and format_moment(job.submitted),
        _format_note(job),
    )


def _format_slurm_id(job: JobStatus) -> str | None:
    if job.slurm_ids:
        return job.slurm_ids[-1]
    return "local" if job.is_local else None


def _format_note(job: JobStatus) -> str:
    if job.query_error:
        return "last known"
    notes = [f"{count:,} {state.lower()}" for state, count in job.counts.items()]
    if job.idle_gpus:
        notes.append(plural(job.idle_gpus, "idle GPU"))
    if notes:
        return ", ".join(notes)
    if job.reason:
        return job.reason
    if job.state == "FAILED" and job.cause:
        return job.cause
    return "see status" if job.warnings else ""
