"""What the commands that start or change a deployment offer, and print afterwards."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any, BinaryIO, NoReturn

import click

from computeai_hpc.cli.model_options import CommandFunction, price_options
from computeai_hpc.cli.output import (
    INTERRUPTED,
    print_fields,
    print_json,
    print_notes,
    print_result,
    print_status,
    print_warnings,
)
from computeai_hpc.client import Client, types
from computeai_hpc.client.arguments import read_example
from computeai_hpc.client.text import deployments as deployment_text
from computeai_hpc.client.waiting import poll_deployment

if TYPE_CHECKING:
    from computeai_hpc.client.types import DeploymentStatus, Launched, Repricing

# These are the fields of JobSpec that every deployment takes.
RESOURCE_OPTIONS = (
    "project", "flavor", "cpus_per_task", "mem", "mem_per_cpu", "mem_per_gpu", "time", "total_time", "clusters",
    "partition", "account", "qos", "constraint", "sbatch",
)  # fmt: skip

wait_option = click.option("--wait", "-W", is_flag=True, help="Wait until the deployment is ready. Ctrl-C detaches.")
replicas_option = click.option(
    "--replicas", type=int, metavar="N", help="The number of servers, each a Slurm job. Default: 1."
)
idle_timeout_option = click.option(
    "--idle-timeout", metavar="TIME|never", help="End after this long with no request. Default: the site's."
)


def serving_options(command: CommandFunction) -> CommandFunction:
    """Add the options about the engine, the servers, the price and batching, which the command gets as `options`."""

    @click.option(
        "--engine",
        metavar="NAME",
        help="The engine for a language model: vllm, sglang, llama.cpp, transformers, and more.",
    )
    @replicas_option
    @click.option("--host-network", is_flag=True, help="Let the server reach the network. This takes a whole node.")
    @idle_timeout_option
    @click.option("--max-request-size", metavar="SIZE", help="Refuse larger requests. Default: 64M.")
    @click.option("--tls/--no-tls", default=None, help="Encrypt requests. Default: on, on a cluster.")
    @price_options
    @click.option(
        "--max-batch-size", type=int, metavar="N", help="The largest batch. 0 turns batching off. Default: 32."
    )
    @click.option("--queue-delay", metavar="TIME", help="How long a request waits for others, such as 2ms. Default: 0.")
    @click.option("--instances", type=int, metavar="N", help="Copies of the model on each GPU. Default: 1.")
    @click.option(
        "--example", type=click.File("rb"), metavar="FILE", help="An input for the test inference, as for `predict`."
    )
    @functools.wraps(command)
    def collect(
        engine: str | None,
        replicas: int | None,
        host_network: bool,
        idle_timeout: str | None,
        max_request_size: str | None,
        tls: bool | None,
        price: Repricing,
        max_batch_size: int | None,
        queue_delay: str | None,
        instances: int | None,
        example: BinaryIO | None,
        **others: Any,
    ) -> None:
        options = types.ServeOptions(
            engine=engine,
            replicas=replicas,
            host_network=host_network,
            idle_timeout=idle_timeout,
            max_request_size=max_request_size,
            tls=tls,
            price=price,
            max_batch_size=max_batch_size,
            queue_delay=queue_delay,
            instances=instances,
            example=read_example(example) if example else None,
        )
        command(options=options, **others)

    return collect


def report_launched(client: Client, launched: Launched, dry_run: bool, wait: bool, as_json: bool) -> None:
    """Print a new deployment, or what a dry run would have submitted."""
    submitted = launched.submitted
    if dry_run:
        print_status(f"{launched.name} would serve {launched.model}")
    elif submitted.slurm_ids:
        print_status(f"Submitted {launched.name} as Slurm job {', '.join(submitted.slurm_ids)}")
    else:
        print_status(f"Submitted {launched.name} as local processes")
    print_fields([("asks for", submitted.plan.allocation.describe())], print_status)
    print_notes(*launched.notes)
    if not dry_run:
        show_and_exit(client, launched.name, wait, as_json)
    elif as_json:
        resources = submitted.plan.allocation
        print_json({"name": launched.name, "model": launched.model, "script": submitted.script, "resources": resources})
    else:
        print_result((submitted.script or "").rstrip("\n"))


def show_and_exit(client: Client, name: str, wait: bool, as_json: bool, was_updated: bool = False) -> NoReturn:
    """Print a deployment. After --wait, the exit status is 1 if the deployment has ended or its update has failed."""
    status = _wait_until_settled(client, name) if wait else client.deployments.status(name)
    if as_json:
        print_json(status)
    else:
        print_result(deployment_text.format_details(status))
    print_warnings(*status.warnings)
    update_failed = was_updated and (status.problem or status.updating_to)
    if wait and (status.is_over or update_failed):
        sys.exit(1)
    sys.exit(0)


def _wait_until_settled(client: Client, name: str) -> DeploymentStatus:
    last_news = ""
    try:
        for status in poll_deployment(client, name):
            if not status.is_settled and status.news != last_news:
                last_news = status.news
                print_status(last_news)
    except KeyboardInterrupt:
        print_status(f"\nDetached. The deployment goes on: computeai deployments stop {name} ends it.")
        sys.exit(INTERRUPTED)
    return status
