"""List, update and stop what is served.

computeai deployments list
computeai deployments show vision
computeai deployments update vision resnet@3 --wait
computeai deployments rollback vision
computeai deployments stop vision
computeai deployments start vision --wait
computeai deployments rm vision
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click
import msgspec

from computeai_hpc.cli.context import current_folder, get_client
from computeai_hpc.cli.model_options import calling_options
from computeai_hpc.cli.options import add_synonyms, deployment_argument, json_option, listing_group, yes_option
from computeai_hpc.cli.output import (
    confirm_deletion,
    print_json,
    print_list,
    print_notes,
    print_outcome,
    print_result,
    print_status,
)
from computeai_hpc.cli.progress import show_progress
from computeai_hpc.cli.serving import RESOURCE_OPTIONS, serving_options, show_and_exit, wait_option
from computeai_hpc.client.arguments import resolve_model
from computeai_hpc.client.text import deployments as deployment_text
from computeai_hpc.errors import InputError
from computeai_hpc.spec.command_line import WithArguments, job_options, make_spec

if TYPE_CHECKING:
    from computeai_hpc.client.types import CallingOptions, ServeOptions

_CHANGEABLE_JOB_OPTIONS = ("gpus", "gpu_types", "gres", *RESOURCE_OPTIONS, "python")


@listing_group
@click.option("--project", metavar="NAME", help="List the deployments of all of a project's members.")
def deployments(project: str | None, as_json: bool) -> None:
    """List deployments, with their requests, errors, latency and mean batch size."""
    if project is not None:
        _list_project_deployments(project, as_json)
        return
    found = get_client().deployments.all()
    rows = map(deployment_text.format_row, found)
    print_list(found, deployment_text.COLUMNS, rows, as_json, if_empty="None yet. Try: computeai serve MODEL")


def _list_project_deployments(project: str, as_json: bool) -> None:
    found = get_client().deployments.list_for_project(project)
    rows = []
    for deployment in found:
        urls = " ".join(deployment.urls) or None
        requests = ", ".join(f"{holder} {count:,}" for holder, count in deployment.holders.items())
        rows.append((deployment.name, deployment.owner, deployment.state, deployment.model, urls, requests))
    header = ("NAME", "OWNER", "STATE", "MODEL", "URL", "REQUESTS")
    print_list(found, header, rows, as_json, if_empty=f"{project} has no deployments.")


@deployments.command()
@deployment_argument
@wait_option
@json_option
def show(deployment: str, wait: bool, as_json: bool) -> None:
    """Show one deployment."""
    show_and_exit(get_client(), deployment, wait, as_json)


@deployments.command(cls=WithArguments)
@deployment_argument
@click.argument("model", required=False, metavar="[MODEL[@VERSION]|JOB|PATH] [-- ENGINE ARGS...]")
@serving_options
@calling_options
@job_options(only=_CHANGEABLE_JOB_OPTIONS)
@wait_option
@json_option
def update(
    deployment: str,
    model: str | None,
    arguments: list[str],
    options: ServeOptions,
    calling: CallingOptions,
    python: str | None,
    wait: bool,
    as_json: bool,
    **job_values: Any,
) -> None:
    """Move a deployment to another model, other options or other resources. Its keys go on working.

    With no model and no options, the deployment moves to the latest version of its model. Options that you leave out
    keep their values. If the new model does not load, the old model goes on serving.
    """
    client = get_client()
    options = msgspec.structs.replace(options, arguments=arguments)
    with show_progress() as watcher:
        source = model and resolve_model(client, model, current_folder())
        status = client.deployments.update(deployment, source, options, calling, python, watcher, make_spec(job_values))
    print_notes(*status.notes)
    if status.is_over:
        print_notes(f"{deployment} has ended, so this takes effect with: computeai deployments start {deployment}")
    show_and_exit(client, deployment, wait, as_json, was_updated=True)


@deployments.command()
@deployment_argument
@wait_option
@json_option
def rollback(deployment: str, wait: bool, as_json: bool) -> None:
    """Go back to the model that a deployment served before, with the resources that it had then."""
    client = get_client()
    with show_progress() as watcher:
        status = client.deployments.roll_back(deployment, watcher)
    print_notes(*status.notes)
    show_and_exit(client, deployment, wait, as_json, was_updated=True)


@deployments.command()
@deployment_argument
@json_option
def stop(deployment: str, as_json: bool) -> None:
    """End a deployment's jobs. Its keys are kept, and work again after `start`."""
    status = get_client().deployments.stop(deployment)
    print_outcome(status, f"{status.name}: {status.state}. {status.summary}", as_json)


@deployments.command(cls=WithArguments)
@deployment_argument
@serving_options
@calling_options
@job_options(only=_CHANGEABLE_JOB_OPTIONS)
@wait_option
@json_option
def start(
    deployment: str,
    arguments: list[str],
    options: ServeOptions,
    calling: CallingOptions,
    python: str | None,
    wait: bool,
    as_json: bool,
    **job_values: Any,
) -> None:
    """Start a deployment that has ended, with the same keys.

    Options that you leave out keep their values. Words after -- go to the engine.
    """
    client = get_client()
    options = msgspec.structs.replace(options, arguments=arguments)
    with show_progress() as watcher:
        status = client.deployments.start(deployment, make_spec(job_values), options, calling, python, watcher)
    print_notes(*status.notes)
    show_and_exit(client, deployment, wait, as_json)


@deployments.command()
@deployment_argument
@yes_option
@click.option("--dry-run", is_flag=True, help="Only say what would be deleted.")
@json_option
def rm(deployment: str, yes: bool, dry_run: bool, as_json: bool) -> None:
    """Delete a deployment that has ended, with its keys and logs."""
    client = get_client()
    status = client.deployments.status(deployment)
    if status.is_over:
        print_status(f"This would delete {deployment}, with its keys and logs. Its model stays.")
        confirm_deletion(yes or dry_run)
    elif dry_run:
        raise InputError(f"{deployment} is still {status.state}", fix=f"computeai deployments stop {deployment}")
    if not dry_run:
        status = client.deployments.remove(deployment)
    if as_json:
        print_json(status)
    elif not dry_run:
        print_result(f"Removed {status.name}")


add_synonyms(deployments, status="show", cancel="stop")
