"""One endpoint for many models, with fallback.

computeai routes list
computeai routes add helper --to helper --to anthropic/claude-sonnet-4-5=0
computeai routes serve --wait
computeai routes rm helper
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import click

from computeai_hpc.cli.context import current_folder, get_client
from computeai_hpc.cli.model_options import price_options
from computeai_hpc.cli.options import ignored_yes_option, json_option, listing_group
from computeai_hpc.cli.output import print_list, print_outcome, print_status
from computeai_hpc.cli.serving import (
    RESOURCE_OPTIONS,
    idle_timeout_option,
    replicas_option,
    report_launched,
    wait_option,
)
from computeai_hpc.client import types
from computeai_hpc.client.arguments import new_job_id
from computeai_hpc.spec.command_line import job_options, make_spec

if TYPE_CHECKING:
    from computeai_hpc.client.types import Repricing, Route


@listing_group
def routes(as_json: bool) -> None:
    """List the models that your router offers, and the upstreams that answer for each."""
    found = get_client().routes.all()
    rows = [
        (route.name, route.model, route.path, " ".join(map(str, route.targets)), _format_price(route))
        for route in found
    ]
    hint = "None yet. Try: computeai routes add"
    print_list(found, ("NAME", "MODEL", "PATH", "TO", "PRICE"), rows, as_json, if_empty=hint)


def _format_price(route: Route) -> str:
    if route.price is None:
        return "the upstream's"
    prices_all_tokens = {"input", "output"} <= route.price.amounts().keys()
    if route.fills_price and not prices_all_tokens:
        return f"{route.price.describe()}, otherwise the upstream's"
    return route.price.describe()


@routes.command()
@click.argument("model", metavar="MODEL|PATTERN")
@click.option(
    "--to",
    multiple=True,
    metavar="UPSTREAM[=WEIGHT]",
    help="DEPLOYMENT or PROVIDER[/MODEL]. An upstream with weight 0 is only a fallback. Repeatable.",
)
@click.option(
    "--path", default="*", metavar="PATTERN", help="Route only requests to this path, such as /v1/embeddings."
)
@click.option("--name", metavar="NAME", help="The route's name. Default: a name made from its patterns.")
@click.option("--timeout", metavar="TIME", help="Try the next upstream after this long in silence. Default: 120s.")
@price_options
@json_option
def add(
    model: str, to: tuple[str, ...], path: str, name: str | None, timeout: str | None, price: Repricing, as_json: bool
) -> None:
    """Add or replace a route. The price is what callers owe. A price that you leave out is the upstream's."""
    route = get_client().routes.set(model, list(to), path, name, timeout, price)
    print_outcome(route, f"{route.model} leads to {', '.join(map(str, route.targets))}", as_json)


@routes.command()
@click.argument("name")
@json_option
@ignored_yes_option
def rm(name: str, as_json: bool) -> None:
    """Remove a route."""
    route = get_client().routes.remove(name)
    print_outcome(route, f"Removed {route.name if route else name}", as_json)


@routes.command()
@click.option("--name", default="router", metavar="NAME", help="The deployment's name. Default: router.")
@click.option(
    "--foreground", is_flag=True, help="Run on this host until Ctrl-C, if compute nodes cannot reach the providers."
)
@click.option(
    "--all-interfaces",
    is_flag=True,
    help="With --foreground: let other hosts, such as a judge's job, reach the router.",
)
@replicas_option
@idle_timeout_option
@click.option("--tls/--no-tls", default=None, help="Default: on, unless the router listens only on loopback.")
@job_options(only=(*RESOURCE_OPTIONS, "env"))
@wait_option
@json_option
def serve(
    name: str,
    foreground: bool,
    all_interfaces: bool,
    replicas: int | None,
    idle_timeout: str | None,
    tls: bool | None,
    wait: bool,
    as_json: bool,
    **job_values: Any,
) -> None:
    """Start a router: a deployment that answers for every route, behind keys of its own."""
    client = get_client()
    if not idle_timeout:
        idle_timeout = "never" if foreground else None
    options = types.ServeOptions(replicas=replicas, idle_timeout=idle_timeout, tls=tls)
    spec = make_spec(job_values | {"name": name})
    if foreground:
        from computeai_hpc.client.connect.router import run_in_foreground

        hint = f"Ctrl-C ends it. Callers need a key: computeai keys create {name}"
        sys.exit(run_in_foreground(client, spec, options, all_interfaces, lambda: print_status(hint)))
    launched = client.deployments.route(spec, options, current_folder(), new_job_id())
    report_launched(client, launched, dry_run=False, wait=wait, as_json=as_json)
