"""API keys of deployments.

computeai keys create vision --name laptop --expires 30d --rate 100/min
computeai keys list vision
computeai keys revoke vision laptop
"""

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.options import (
    add_synonyms,
    deployment_argument,
    group_with_own_list,
    ignored_yes_option,
    json_option,
)
from computeai_hpc.cli.output import print_list, print_outcome, print_status
from computeai_hpc.client.text import deployments as deployment_text


@group_with_own_list
def keys() -> None:
    """Manage API keys. Each key belongs to one deployment, and only its hash is stored."""


@keys.command()
@deployment_argument
@click.option("--name", metavar="NAME", help="Default: key-1, key-2 and so on.")
@click.option("--holder", metavar="NAME", help="Who uses the key. Default: the key's name, or else you.")
@click.option("--project", metavar="NAME", help="The project that owes for the key's use. Default: the deployment's.")
@click.option("--expires", metavar="TIME", help="Refuse the key after this long, such as 30d. Default: never.")
@click.option("--rate", metavar="N/s|min|h|d", help="The most requests to each replica. Default: no limit.")
@click.option("--tokens", metavar="N[/min|h|day|month]", help="The most tokens of a language model, such as 2M/day.")
@click.option("--spend", metavar="AMOUNT[/day|month]", help="The most that the key's holder may come to owe.")
@json_option
def create(
    deployment: str,
    name: str | None,
    holder: str | None,
    project: str | None,
    expires: str | None,
    rate: str | None,
    tokens: str | None,
    spend: str | None,
    as_json: bool,
) -> None:
    """Make a key and print it. The key is never shown again."""
    client = get_client()
    new = client.keys.create(
        deployment, name, expires, rate, holder=holder, project=project, tokens=tokens, spend=spend
    )
    print_outcome(new, new.key, as_json)
    print_status(f'That is "{new.name}" of {deployment}, and is not shown again. Send it as Authorization: Bearer KEY.')
    if as_json:
        return
    status = client.deployments.status(deployment)
    if status.ca_certificate:
        print_status(
            f"Whoever calls the deployment's own URL also needs a copy of {status.ca_certificate}, which is no secret."
        )
    example = deployment_text.format_curl(status)
    if example:
        print_status(f"  Try: {example}")
    if status.shared_as:
        print_status(f"With that key, a member of its project can use: computeai connect {status.shared_as}")


@keys.command("list")
@click.argument("deployment", required=False)
@json_option
def list_keys(deployment: str | None, as_json: bool) -> None:
    """List the keys of one deployment, or of all deployments."""
    found = get_client().keys.all(deployment)
    hint = f"None yet. Try: computeai keys create {deployment or 'DEPLOYMENT'}"
    print_list(found, deployment_text.KEY_COLUMNS, map(deployment_text.format_key_row, found), as_json, if_empty=hint)


@keys.command()
@deployment_argument
@click.argument("key", metavar="NAME|START")
@json_option
@ignored_yes_option
def revoke(deployment: str, key: str, as_json: bool) -> None:
    """Revoke a key, by its name or its first ten characters. The key is refused within 2 s."""
    revoked = get_client().keys.revoke(deployment, key)[0]
    print_outcome(revoked, f'Revoked "{revoked.name}" of {deployment}', as_json)


add_synonyms(keys, add="create", rm="revoke")
