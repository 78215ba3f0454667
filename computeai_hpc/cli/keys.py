"""keys."""

from typing import Any

import click

from computeai_hpc.cli.common import (
    connect,
    json_option,
    print_result,
    print_status,
    say_json,
    say_table,
    topic_with_list,
)
from computeai_hpc.cli.serving import deployment_argument
from computeai_hpc.client.text import deployments


@topic_with_list
def keys() -> None:
    """API keys. Each belongs to one deployment, and only its hash is stored."""


@keys.command()
@deployment_argument
@click.option("--name", metavar="NAME", help="Default: key-1, key-2 and so on.")
@click.option("--holder", metavar="NAME", help="Whose it is. Default: its name, or else you.")
@click.option("--project", metavar="NAME", help="Who owes for its use. Default: the deployment's.")
@click.option("--expires", metavar="TIME", help="After this long, as 30d. Default: never.")
@click.option("--rate", metavar="N/s|min|h|d", help="Most requests to each replica. Default: any number.")
@click.option("--tokens", metavar="N[/min|h|day|month]", help="Most tokens of a language model, as 2M/day.")
@click.option("--spend", metavar="AMOUNT[/day|month]", help="The most that its holder may come to owe.")
@json_option
def create(deployment: str, as_json: bool, **values: Any) -> None:
    """Make a key, and print it this once."""
    made = (client := connect()).keys.create(deployment, **values)
    say_json(made) if as_json else print_result(made.key)
    print_status(
        f'That is "{made.name}" of {deployment}, and is not shown again. Send it as Authorization: Bearer KEY.'
    )
    if as_json:
        return
    now = client.deployments.status(deployment)
    if now.ca_certificate:
        print_status(f"Whoever calls its own URL also needs a copy of {now.ca_certificate}, which is no secret.")
    if call := deployments.curl(now):
        print_status(f"  Try: {call}")


@keys.command("list")
@click.argument("deployment", required=False)
@json_option
def list_keys(deployment: str | None, as_json: bool) -> None:
    """List the keys of one deployment, or of all."""
    found = connect().keys.all(deployment)
    if as_json:
        say_json(found)
    elif found:
        say_table(deployments.KEY_COLUMNS, list(map(deployments.key_row, found)))
    else:
        print_status(f"None yet. Try: computeai keys create {deployment or 'DEPLOYMENT'}")


@keys.command()
@deployment_argument
@click.argument("key", metavar="NAME|START")
@json_option
def revoke(deployment: str, key: str, as_json: bool) -> None:
    """Revoke a key, by its name or its first ten characters. It is refused within 2 s."""
    revoked = connect().keys.revoke(deployment, key)[0]
    say_json(revoked) if as_json else print_result(f'Revoked "{revoked.name}" of {deployment}')
