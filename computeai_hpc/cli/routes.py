"""providers and routes."""

import sys
from getpass import getpass
from typing import Any, get_args

import click

from computeai_hpc.cli.catalogue import price_from, price_options
from computeai_hpc.cli.common import (
    connect,
    current_folder,
    json_option,
    piped_text,
    print_result,
    print_status,
    say_json,
    say_table,
    topic,
)
from computeai_hpc.cli.serving import RESOURCES, announce, wait_option
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.submission.naming import new_id
from computeai_hpc.serving.deployments.options import Serving
from computeai_hpc.spec.command_line import job_options, spec_from
from computeai_hpc.storage.deployments.routing import Protocol, Route
from computeai_hpc.storage.versions.records import Repricing


@topic
def providers(as_json: bool) -> None:
    """List the outside channels that routes can use, with their cost."""
    found = connect().providers.all()
    rows = [
        (p.name, p.protocol, p.url, "; ".join(f"{model}: {cost.shown()}" for model, cost in p.costs.items()))
        for p in found
    ]
    if as_json:
        say_json(found)
    else:
        say_table(("NAME", "PROTOCOL", "URL", "COST"), rows) if rows else print_status(
            "None yet. Try: computeai providers add"
        )


@providers.command("add")
@click.argument("name")
@click.option("--protocol", type=click.Choice(get_args(Protocol), False), help="Default: its name, or openai.")
@click.option("--url", metavar="URL", help="Its base URL. Needed unless NAME is openai, anthropic or zhipu.")
@price_options
@json_option
def add_provider(name: str, protocol: Protocol | None, url: str | None, as_json: bool, **values: Any) -> None:
    """Add a provider, or change one. Its secret is asked for, or read from stdin; an empty one keeps the last."""
    secret = getpass(f"The secret key of {name}: ") if sys.stdin.isatty() else piped_text(5000)
    one = connect().providers.set(name, protocol, url, secret, price_from(values))
    say_json(one) if as_json else print_result(
        f"{one.name}: {one.protocol} at {one.url}{', with no secret' * (not one.has_secret)}"
    )


@providers.command()
@click.argument("name")
@click.argument("model", metavar="MODEL|PATTERN")
@price_options
@json_option
def price(name: str, model: str, as_json: bool, **values: Any) -> None:
    """Say what one of a provider's models costs from now on."""
    if (cost := price_from(values)) == Repricing():
        raise InputError("there is nothing to set", fix="--price-in and --price-out")
    one = connect().providers.set_cost(name, model, cost)
    say_json(one) if as_json else print_result(f"{name}/{model}: {one.costs[model].shown()}")


@providers.command("rm")
@click.argument("name")
@json_option
def remove_provider(name: str, as_json: bool) -> None:
    """Forget a provider and its secret. Its past use is kept."""
    one = connect().providers.remove(name)
    say_json(one) if as_json else print_result(f"Removed {name}")


def _price_of(route: Route) -> str:
    if route.price is None:
        return "the upstream's"
    if route.fills_price and not {"input", "output"} <= route.price.said().keys():
        return f"{route.price.shown()}, otherwise the upstream's"
    return route.price.shown()


@topic
def routes(as_json: bool) -> None:
    """List the models that your router offers, and where each leads."""
    found = connect().routes.all()
    rows = [(r.name, r.model, r.path, " ".join(map(str, r.targets)), _price_of(r)) for r in found]
    if as_json:
        say_json(found)
    else:
        say_table(("NAME", "MODEL", "PATH", "TO", "PRICE"), rows) if rows else print_status(
            "None yet. Try: computeai routes add"
        )


@routes.command("add")
@click.argument("model", metavar="MODEL|PATTERN")
@click.option(
    "--to",
    multiple=True,
    metavar="UPSTREAM[=WEIGHT]",
    help="DEPLOYMENT or PROVIDER[/MODEL]. Weight 0 is only a fallback. Repeatable.",
)
@click.option("--path", default="*", metavar="PATTERN", help="Only requests to such a path, as /v1/embeddings.")
@click.option("--name", metavar="NAME", help="Default: after its patterns.")
@click.option("--timeout", metavar="TIME", help="Of silence, before the next upstream is tried. Default: 120s.")
@price_options
@json_option
def add_route(
    model: str, to: tuple[str, ...], path: str, name: str | None, timeout: str | None, as_json: bool, **values: Any
) -> None:
    """Add a route, or replace one. The price is what its callers owe. What it leaves unsaid is the upstream's."""
    one = connect().routes.set(model, list(to), path, name, timeout, price_from(values))
    say_json(one) if as_json else print_result(f"{one.model} leads to {', '.join(map(str, one.targets))}")


@routes.command("rm")
@click.argument("name")
@json_option
def remove_route(name: str, as_json: bool) -> None:
    """Remove a route."""
    one = connect().routes.remove(name)
    removed = one.name if one else name
    say_json(one) if as_json else print_result(f"Removed {removed}")


@routes.command()
@click.option("--name", default="router", metavar="NAME", help="The deployment's. Default: router.")
@click.option("--foreground", is_flag=True, help="Run here until Ctrl-C, for nodes that cannot reach the providers.")
@click.option(
    "--all-interfaces", is_flag=True, help="With --foreground: let other hosts reach it, such as a judge's job."
)
@click.option("--replicas", type=int, metavar="N", help="Servers, each a Slurm job. Default: 1.")
@click.option("--idle-timeout", metavar="TIME|never", help="End after this long with no request. Default: the site's.")
@click.option("--tls/--no-tls", default=None, help="Default: on, unless it listens only on loopback.")
@job_options(only=(*RESOURCES, "env"))
@wait_option
@json_option
def serve(foreground: bool, all_interfaces: bool, wait: bool, as_json: bool, **values: Any) -> None:
    """Start a router: a deployment that answers for every route, behind keys of its own."""
    client = connect()
    values["idle_timeout"] = values["idle_timeout"] or ("never" if foreground else None)
    options = Serving(**{name: values.pop(name) for name in ("replicas", "idle_timeout", "tls")})
    if not foreground:
        launched = client.deployments.route(spec_from(values), options, current_folder(), new_id())
        return announce(client, launched, False, wait, as_json)
    if client.is_remote:
        raise InputError("a router in the foreground runs on the login node", fix="the same command there")
    from computeai_hpc.serving.gateway.main import serve_in_foreground

    words = client.deployments.route_here(spec_from(values), options, new_id(), all_interfaces)
    print_status(f"Ctrl-C ends it. Callers need a key: computeai keys create {values['name']}")
    sys.exit(serve_in_foreground(words, spec_from(values).env or {}))
