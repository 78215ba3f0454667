"""Models that your projects and the site offer.

computeai catalogue list
computeai catalogue add resnet --project vision --description Flowers --price-requests 0.5
computeai catalogue rm resnet
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.model_options import price_options
from computeai_hpc.cli.options import ignored_yes_option, json_option, listing_group
from computeai_hpc.cli.output import print_list, print_outcome
from computeai_hpc.cli.progress import show_progress
from computeai_hpc.common.units import format_size
from computeai_hpc.errors import InputError

if TYPE_CHECKING:
    from computeai_hpc.client.types import Repricing


@listing_group
def catalogue(as_json: bool) -> None:
    """List the models that your projects and the site offer. `serve` takes any of them."""
    found = get_client().catalogue.all()
    rows = [
        (model.reference, model.format, format_size(model.size), model.author, model.charges, model.description)
        for model in found
    ]
    hint = "Nothing is listed. Try: computeai catalogue add MODEL --project NAME"
    print_list(found, ("MODEL", "FORMAT", "SIZE", "BY", "PRICE", "ABOUT"), rows, as_json, if_empty=hint)


@catalogue.command()
@click.argument("model", metavar="MODEL[@VERSION]")
@click.option(
    "--project", metavar="NAME", help="List the model for this project's members. Default: the model's own project."
)
@click.option("--site", is_flag=True, help="List the model for everybody.")
@click.option("--description", metavar="TEXT", help="A few words about the model.")
@price_options
@json_option
def add(model: str, project: str | None, site: bool, description: str | None, price: Repricing, as_json: bool) -> None:
    """Add a model to the catalogue, or change its listing.

    The model is published first, if need be. To publish a later version, give the version's number.
    """
    if site and project:
        raise InputError("--site and --project cannot be used together", fix="keep one of them")
    with show_progress() as watcher:
        listed = get_client().catalogue.enter(model, "site" if site else project, description, price, watcher)
    print_outcome(listed, f"Listed {listed.reference}: {listed.charges}", as_json)


@catalogue.command()
@click.argument("model")
@json_option
@ignored_yes_option
def rm(model: str, as_json: bool) -> None:
    """Take a model out of the catalogue. The model itself is not deleted."""
    withdrawn = get_client().catalogue.withdraw(model)
    print_outcome(withdrawn, f"{withdrawn.reference} is no longer listed", as_json)
