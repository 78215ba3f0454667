"""Options, arguments and kinds of group that several commands share."""

import functools
from collections.abc import Callable
from copy import copy

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.common import log
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.spec.command_line import F

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
csv_option = click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
encoding_option = click.option("--encoding", metavar="NAME", help="The encoding of non-UTF-8 text, such as cp1252.")
dry_run_option = click.option("--dry-run", is_flag=True, help="Print the sbatch file, and change nothing.")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask before deleting.")
# An `rm` that never asks takes --yes all the same, so that a script can treat every `rm` alike.
ignored_yes_option = click.option("--yes", "-y", is_flag=True, hidden=True, expose_value=False)


def combine_options(*options: Callable[[F], F]) -> Callable[[F], F]:
    """Return one decorator that adds all these options, which --help lists in this order."""

    def decorate(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def check_one_format(as_plot: bool, as_csv: bool, as_json: bool) -> None:
    """Refuse more than one of --plot, --csv and --json."""
    if [as_plot, as_csv, as_json].count(True) > 1:
        raise InputError("--plot, --csv and --json cannot be used together", fix="keep one of them")


def complete_names(topic: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Return a function that completes a word in the shell, with the names in one of the client's topics."""

    def complete(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
        names: list[str] = []
        with log.on_error(f"The names of {topic} could not be listed", ComputeAIError, OSError):
            names = getattr(get_client(), topic).names()
        return [name for name in names if name.startswith(start)]

    return complete


job_argument = click.argument("job", shell_complete=complete_names("jobs"))
jobs_argument = click.argument("jobs", nargs=-1, required=True, metavar="JOB...", shell_complete=complete_names("jobs"))
deployment_argument = click.argument("deployment", shell_complete=complete_names("deployments"))


def listing_group(list_items: Callable[..., None]) -> click.Group:
    """Make a group of commands from a function that lists. The function runs for `GROUP` and for `GROUP list`."""

    @functools.wraps(list_items)
    def list_unless_subcommand(**values: object) -> None:
        context = click.get_current_context()
        subcommand = context.invoked_subcommand
        if subcommand is None:
            list_items(**values)
        # Options that were typed before the subcommand become the subcommand's defaults.
        elif subcommand == "list":
            context.default_map = {subcommand: values}
        else:
            context.default_map = {subcommand: {"as_json": values["as_json"]}}

    group = click.group(invoke_without_command=True)(json_option(list_unless_subcommand))
    group.add_command(click.Command("list", callback=group.callback, params=group.params, help="List them."))
    return group


def group_with_own_list(documented: Callable[[], None]) -> click.Group:
    """Make a group that defines its own `list` subcommand, and runs that when it is given no subcommand."""

    @functools.wraps(documented)
    def invoke_list(as_json: bool) -> None:
        click.get_current_context().invoke(group.commands["list"], as_json=as_json)

    group = listing_group(invoke_list)
    return group


def add_synonyms(group: click.Group, **subcommands: str) -> None:
    """Let a group take the other groups' words for its own subcommands, as in add="create"."""
    for word, own_name in subcommands.items():
        synonym = copy(group.commands[own_name])
        synonym.hidden = True
        group.add_command(synonym, word)
