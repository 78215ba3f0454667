"""Groups of options about models. Each decorator hands its options to the command as one typed parameter."""

import functools
from collections.abc import Callable
from typing import Any

import click

from computeai_hpc.cli.context import current_folder
from computeai_hpc.client import types

CommandFunction = Callable[..., None]


def price_options(command: CommandFunction) -> CommandFunction:
    """Add the --price-* options, which the command gets as `price`."""
    option = functools.partial(click.option, type=float, metavar="AMOUNT")

    @option("--price-in", help="The price of a million input tokens.")
    @option("--price-out", help="The price of a million output tokens.")
    @option("--price-requests", help="The price of 1,000 requests.")
    @option("--price-cache-read", help="The price of a million tokens read from the cache.")
    @option("--price-cache-write", help="The price of a million tokens written to the cache.")
    @functools.wraps(command)
    def collect(
        price_in: float | None,
        price_out: float | None,
        price_requests: float | None,
        price_cache_read: float | None,
        price_cache_write: float | None,
        **others: Any,
    ) -> None:
        price = types.Repricing(
            input=price_in,
            output=price_out,
            requests=price_requests,
            cache_read=price_cache_read,
            cache_write=price_cache_write,
        )
        command(price=price, **others)

    return collect


def calling_options(command: CommandFunction) -> CommandFunction:
    """Add the options that say how a model is called, which the command gets as `calling`."""

    @click.option(
        "--input-tensor", multiple=True, metavar="NAME:TYPE:SHAPE", help="An input, such as x:float32:-1,3,224,224."
    )
    @click.option("--output-tensor", multiple=True, metavar="NAME:TYPE:SHAPE", help="An output. Repeatable.")
    @click.option(
        "--loader", metavar="MODULE:FUNCTION", help="A function that builds the model from the path of its weights."
    )
    @functools.wraps(command)
    def collect(
        input_tensor: tuple[str, ...], output_tensor: tuple[str, ...], loader: str | None, **others: Any
    ) -> None:
        calling = types.CallingOptions(
            inputs=list(input_tensor), outputs=list(output_tensor), loader=loader, folder=current_folder()
        )
        command(calling=calling, **others)

    return collect
