"""Outside model APIs that routes can use.

computeai providers list
computeai providers add anthropic --price-in 3 --price-out 15
computeai providers price anthropic 'claude-haiku-*' --price-in 1 --price-out 5
computeai providers rm anthropic
"""

import sys
from getpass import getpass
from typing import get_args

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.model_options import price_options
from computeai_hpc.cli.options import ignored_yes_option, json_option, listing_group
from computeai_hpc.cli.output import print_json, print_list, print_outcome, print_result, read_stdin
from computeai_hpc.client.types import ProviderProtocol, Repricing
from computeai_hpc.errors import InputError

_LONGEST_SECRET = 5000


@listing_group
def providers(as_json: bool) -> None:
    """List the outside model APIs that routes can use, with their cost."""
    found = get_client().providers.all()
    rows = []
    for provider in found:
        costs = "; ".join(f"{model}: {cost.describe()}" for model, cost in provider.costs.items())
        rows.append((provider.name, provider.protocol, provider.url, costs))
    hint = "None yet. Try: computeai providers add"
    print_list(found, ("NAME", "PROTOCOL", "URL", "COST"), rows, as_json, if_empty=hint)


@providers.command()
@click.argument("name")
@click.option(
    "--protocol",
    type=click.Choice(get_args(ProviderProtocol), case_sensitive=False),
    help="Default: NAME if that is one of these, and otherwise openai.",
)
@click.option("--url", metavar="URL", help="The provider's base URL. Needed unless NAME is openai, anthropic or zhipu.")
@price_options
@json_option
def add(name: str, protocol: ProviderProtocol | None, url: str | None, price: Repricing, as_json: bool) -> None:
    """Add or change a provider. Its secret key is asked for, or read from stdin. An empty answer keeps the old key."""
    secret = getpass(f"The secret key of {name}: ") if sys.stdin.isatty() else read_stdin(_LONGEST_SECRET)
    provider = get_client().providers.set(name, protocol, url, secret, price)
    text = f"{provider.name}: {provider.protocol} at {provider.url}"
    if not provider.has_secret:
        text += ", with no secret"
    print_outcome(provider, text, as_json)


@providers.command("price")
@click.argument("name")
@click.argument("model", metavar="MODEL|PATTERN")
@price_options
@json_option
def set_price(name: str, model: str, price: Repricing, as_json: bool) -> None:
    """Set what one of a provider's models costs from now on."""
    if price == Repricing():
        raise InputError("there is nothing to set", fix="--price-in and --price-out")
    provider = get_client().providers.set_cost(name, model, price)
    if as_json:
        print_json(provider)
    else:
        print_result(f"{name}/{model}: {provider.costs[model].describe()}")


@providers.command()
@click.argument("name")
@json_option
@ignored_yes_option
def rm(name: str, as_json: bool) -> None:
    """Forget a provider and its secret. The records of its past use are kept."""
    print_outcome(get_client().providers.remove(name), f"Removed {name}", as_json)
