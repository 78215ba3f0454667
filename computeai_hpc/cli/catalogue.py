"""catalogue."""

from typing import Any

import click

from computeai_hpc.cli.common import connect, json_option, print_result, print_status, say_json, say_table, topic
from computeai_hpc.cli.progress import progress
from computeai_hpc.common.units import format_size
from computeai_hpc.errors import InputError
from computeai_hpc.spec.command_line import F
from computeai_hpc.storage.versions.records import Repricing

# In the order of Repricing's fields.
_PRICE_HELP = {
    "in": "For a million tokens in.",
    "out": "For a million tokens out.",
    "requests": "For 1,000 requests.",
    "cache-read": "For a million tokens read from the cache.",
    "cache-write": "For a million tokens written to the cache.",
}


def price_options(function: F) -> F:
    for name, text in reversed(_PRICE_HELP.items()):
        function = click.option(f"--price-{name}", type=float, metavar="AMOUNT", help=text)(function)
    return function


def price_from(values: dict[str, Any]) -> Repricing:
    return Repricing(*(values.pop(f"price_{name.replace('-', '_')}") for name in _PRICE_HELP))


@topic
def catalogue(as_json: bool) -> None:
    """List the models that your projects and the site offer. `serve` takes any of them."""
    found = connect().catalogue.all()
    if as_json:
        say_json(found)
    elif found:
        rows = [(i.reference, i.format, format_size(i.size), i.author, i.charges, i.description) for i in found]
        say_table(("MODEL", "FORMAT", "SIZE", "BY", "PRICE", "ABOUT"), rows)
    else:
        print_status("Nothing is listed. Try: computeai catalogue add MODEL --project NAME")


@catalogue.command()
@click.argument("model", metavar="MODEL[@VERSION]")
@click.option("--project", metavar="NAME", help="For its members. Default: the project that has the model.")
@click.option("--site", is_flag=True, help="For everybody.")
@click.option("--description", metavar="TEXT", help="What it is.")
@price_options
@json_option
def add(model: str, project: str | None, site: bool, description: str | None, as_json: bool, **values: Any) -> None:
    """List a model, or change its listing. It is published first, if need be; a later version, only by its number."""
    if site and project:
        raise InputError("--site and --project cannot be used together", fix="keep one of them")
    with progress() as watcher:
        one = connect().catalogue.enter(model, "site" if site else project, description, price_from(values), watcher)
    say_json(one) if as_json else print_result(f"Listed {one.reference}: {one.charges}")


@catalogue.command()
@click.argument("model")
@json_option
def rm(model: str, as_json: bool) -> None:
    """Take a model off the list. It is not deleted."""
    one = connect().catalogue.withdraw(model)
    say_json(one) if as_json else print_result(f"{one.reference} is no longer listed")
