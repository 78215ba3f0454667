"""serve and deployments."""

import os
import sys
import time
from typing import Any

import click

from computeai_hpc.cli.catalogue import price_from, price_options
from computeai_hpc.cli.common import (
    completing,
    confirm,
    connect,
    json_option,
    print_result,
    print_status,
    say_fields,
    say_json,
    say_table,
    topic,
    yes_option,
)
from computeai_hpc.cli.models import calling_from, calling_options, model_source
from computeai_hpc.cli.progress import progress
from computeai_hpc.client import Client
from computeai_hpc.client.text import deployments as wording
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.submission.naming import new_id
from computeai_hpc.serving.deployments.launch import Launched
from computeai_hpc.serving.deployments.options import LARGEST_EXAMPLE, Serving
from computeai_hpc.serving.deployments.status import DeploymentStatus
from computeai_hpc.spec.command_line import F, InSections, WithArguments, job_options, spec_from

RESOURCES = (
    "project",
    "flavor",
    "cpus_per_task",
    "mem",
    "mem_per_cpu",
    "mem_per_gpu",
    "time",
    "total_time",
    "clusters",
    "partition",
    "account",
    "qos",
    "constraint",
    "sbatch",
)
_ENVIRONMENT = ("python", "conda", "module", "setup", "env")
wait_option = click.option("--wait", "-W", is_flag=True, help="Wait until it is ready. Ctrl-C detaches.")
_engine_option = click.option(
    "--engine", metavar="NAME", help="For a language model: vllm, sglang, llama.cpp, transformers, and more."
)


def deployment_argument(function: F) -> F:
    return click.argument("deployment", shell_complete=completing("deployments"))(function)


def _batching_options(function: F) -> F:
    for option in (
        click.option(
            "--example", type=click.File("rb"), metavar="FILE", help="An input for the test inference, as for predict."
        ),
        click.option("--instances", type=int, metavar="N", help="Copies of the model, on each GPU. Default: 1."),
        click.option("--queue-delay", metavar="TIME", help="How long a request waits for others, as 2ms. Default: 0."),
        click.option("--max-batch-size", type=int, metavar="N", help="0 turns batching off. Default: 32."),
    ):
        function = option(function)
    return function


def _job_level_options(function: F) -> F:
    """Add the options that a deployment can change only with a new job."""
    for option in (
        click.option("--tls/--no-tls", default=None, help="Default: on, on a cluster."),
        click.option("--max-request-size", metavar="SIZE", help="Default: 64M."),
        click.option(
            "--idle-timeout", metavar="TIME|never", help="End after this long with no request. Default: the site's."
        ),
        click.option("--host-network", is_flag=True, help="Let its server reach the network. It takes a whole node."),
        click.option("--replicas", type=int, metavar="N", help="Servers, each a Slurm job. Default: 1."),
    ):
        function = option(function)
    return function


def _serving_from(values: dict[str, Any]) -> Serving:
    if file := values.get("example"):
        values["example"] = (os.path.basename(file.name), file.read(LARGEST_EXAMPLE + 1))
    values["price"] = price_from(values)
    return Serving(**{name: values.pop(name) for name in Serving.__struct_fields__ if name in values})


def _report(now: DeploymentStatus, as_json: bool) -> None:
    if as_json:
        say_json(now)
    else:
        print_result(wording.details(now))
    for warning in now.warnings:
        print_status(f"warning: {warning}")


def _conclude(client: Client, name: str, wait: bool, as_json: bool, was_updated: bool = False) -> None:
    began, shown, now = time.monotonic(), "", client.deployments.status(name)
    try:
        while wait and not now.is_settled:
            if now.news != shown:
                print_status(shown := now.news)
            time.sleep(min(0.1 + (time.monotonic() - began) / 100, 2))
            now = client.deployments.status(name)
    except KeyboardInterrupt:
        print_status(f"\nDetached. It goes on: computeai deployments stop {name} ends it.")
        sys.exit(130)
    _report(now, as_json)
    sys.exit(int(wait and (now.is_over or (was_updated and bool(now.problem or now.updating_to)))))


@click.command(cls=InSections, no_args_is_help=True)
@click.argument("words", nargs=-1, metavar="MODEL[@VERSION]|JOB|PATH [-- ENGINE ARGS...]")
@click.option("--name", metavar="NAME", help="The deployment's, and the model's in requests. Default: the model's own.")
@_engine_option
@click.option("--health", metavar="/PATH", help="Serve a command of your own, which answers here once it is ready.")
@_job_level_options
@price_options
@_batching_options
@calling_options
@job_options(only=("gpus", "gres", *RESOURCES, *_ENVIRONMENT, "image"))
@click.option("--dry-run", is_flag=True, help="Print the sbatch file, and change nothing.")
@wait_option
@json_option
def serve(words: tuple[str, ...], dry_run: bool, wait: bool, as_json: bool, **values: Any) -> None:
    """Serve a model, what a job trained, a model's file, a Triton repository or any HTTP service, behind API keys.

    A language model gets an endpoint for OpenAI's and Anthropic's clients.
    """
    is_own = values["health"] is not None
    if not words and not is_own:
        raise InputError("there is nothing to serve", fix="computeai serve MODEL")
    values["arguments"] = list(words if is_own else words[1:])
    client, options, calling = connect(), _serving_from(values), calling_from(values)
    with progress() as watcher:
        source = None if is_own else model_source(client, words[0])
        launched = client.deployments.serve(source, spec_from(values), options, calling, new_id(), dry_run, watcher)
    announce(client, launched, dry_run, wait, as_json)


def announce(client: Client, launched: Launched, dry_run: bool, wait: bool, as_json: bool) -> None:
    submitted = launched.submitted
    where = f"as Slurm job {', '.join(submitted.slurm_ids)}" if submitted.slurm_ids else "as local processes"
    print_status(f"{launched.name} would serve {launched.model}" if dry_run else f"Submitted {launched.name} {where}")
    say_fields([("asks for", submitted.plan.allocation.describe())], print_status)
    for note in launched.notes:
        print_status(f"note: {note}")
    if not dry_run:
        _conclude(client, launched.name, wait, as_json)
    elif as_json:
        say_json(
            {
                "name": launched.name,
                "model": launched.model,
                "script": submitted.script,
                "resources": submitted.plan.allocation,
            }
        )
    else:
        print_result((submitted.script or "").rstrip("\n"))


def _list(as_json: bool) -> None:
    found = connect().deployments.all()
    if as_json:
        say_json(found)
    elif found:
        say_table(wording.COLUMNS, list(map(wording.row, found)))
    else:
        print_status("None yet. Try: computeai serve MODEL")


def _of_project(project: str, as_json: bool) -> None:
    found = connect().deployments.of_project(project)
    rows = [
        (
            d.name,
            d.owner,
            d.state,
            d.model,
            " ".join(d.urls) or None,
            ", ".join(f"{who} {n:,}" for who, n in d.holders.items()),
        )
        for d in found
    ]
    if as_json:
        say_json(found)
    elif found:
        say_table(("NAME", "OWNER", "STATE", "MODEL", "URL", "REQUESTS"), rows)
    else:
        print_status(f"{project} has none.")


@topic
@click.option("--project", metavar="NAME", help="Those of all its members.")
def deployments(project: str | None, as_json: bool) -> None:
    """List deployments, with their requests, errors, latency and mean batch size."""
    if project is None:
        _list(as_json)
    else:
        _of_project(project, as_json)


@deployments.command()
@deployment_argument
@wait_option
@json_option
def show(deployment: str, wait: bool, as_json: bool) -> None:
    """Show one deployment."""
    _conclude(connect(), deployment, wait, as_json)


def _change_options(function: F) -> F:
    """Add the options that both `update` and `start` can change."""
    for option in (
        job_options(only=("gpus", "gres", *RESOURCES, "python")),
        calling_options,
        _batching_options,
        price_options,
        _job_level_options,
        _engine_option,
    ):
        function = option(function)
    return function


def _tell_notes(now: DeploymentStatus) -> None:
    for note in now.notes:
        print_status(f"note: {note}")


@deployments.command(cls=WithArguments)
@deployment_argument
@click.argument("model", required=False, metavar="[MODEL[@VERSION]|JOB|PATH] [-- ENGINE ARGS...]")
@_change_options
@wait_option
@json_option
def update(deployment: str, model: str | None, python: str | None, wait: bool, as_json: bool, **values: Any) -> None:
    """Roll to another model, other options or other resources, with the same keys.

    With none of them, to the latest version. What is not said stays. If the new one does not load, the old one
    goes on serving.
    """
    client, options, calling = connect(), _serving_from(values), calling_from(values)
    with progress() as watcher:
        source = model and model_source(client, model)
        now = client.deployments.update(deployment, source, options, calling, python, watcher, spec_from(values))
    _tell_notes(now)
    if now.is_over:
        print_status(
            f"note: {deployment} has ended, so this takes effect with: computeai deployments start {deployment}"
        )
    _conclude(client, deployment, wait, as_json, was_updated=True)


@deployments.command()
@deployment_argument
@wait_option
@json_option
def rollback(deployment: str, wait: bool, as_json: bool) -> None:
    """Roll back to what it served before, with the resources that it had then."""
    client = connect()
    with progress() as watcher:
        _tell_notes(client.deployments.roll_back(deployment, watcher))
    _conclude(client, deployment, wait, as_json, was_updated=True)


@deployments.command()
@deployment_argument
@json_option
def stop(deployment: str, as_json: bool) -> None:
    """End its jobs. Its keys are kept, for `start`."""
    now = connect().deployments.stop(deployment)
    if as_json:
        say_json(now)
    else:
        print_result(f"{now.name}: {now.state}. {now.summary}")


@deployments.command(cls=WithArguments)
@deployment_argument
@_change_options
@wait_option
@json_option
def start(deployment: str, python: str | None, wait: bool, as_json: bool, **values: Any) -> None:
    """Start one that has ended, with the same keys. What is not said stays. Words after -- go to its engine."""
    client, options, calling = connect(), _serving_from(values), calling_from(values)
    with progress() as watcher:
        now = client.deployments.start(deployment, spec_from(values), options, calling, python, watcher)
    _tell_notes(now)
    _conclude(client, deployment, wait, as_json)


@deployments.command()
@deployment_argument
@yes_option
@click.option("--dry-run", is_flag=True, help="Only say what would be deleted.")
@json_option
def rm(deployment: str, yes: bool, dry_run: bool, as_json: bool) -> None:
    """Delete one that has ended, with its keys and logs."""
    now = (client := connect()).deployments.status(deployment)
    if now.is_over:
        print_status(f"This would delete {deployment}, with its keys and logs. Its model stays.")
        confirm(yes or dry_run)
    elif dry_run:
        raise InputError(f"{deployment} is still {now.state}", fix=f"computeai deployments stop {deployment}")
    if not dry_run:
        now = client.deployments.remove(deployment)
    if as_json:
        say_json(now)
    elif not dry_run:
        print_result(f"Removed {now.name}")
