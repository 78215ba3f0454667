"""For admins: tenants, projects and pools from a file.

computeai admin plan teams.toml
computeai admin apply teams.toml --prune
"""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.options import json_option
from computeai_hpc.cli.output import print_json, print_result, print_warnings
from computeai_hpc.client.arguments import read_teams_file
from computeai_hpc.common.text import indented

if TYPE_CHECKING:
    from computeai_hpc.client.types import ApplyResult

_file_argument = click.argument("file", metavar="TEAMS.toml", type=click.Path(path_type=Path))
_prune_option = click.option(
    "--prune", is_flag=True, help="Also remove members, limits and whatever is marked retired."
)


@click.group()
def admin() -> None:
    """Keep tenants, projects, members, quotas and pools as a file declares them."""


@admin.command()
@_file_argument
@_prune_option
@json_option
def plan(file: Path, prune: bool, as_json: bool) -> None:
    """Show how the cluster differs from the file, and the commands that `apply` would run."""
    _print_changes(get_client().admin.plan(read_teams_file(file), prune), as_json, with_commands=True)


@admin.command()
@_file_argument
@_prune_option
@json_option
def apply(file: Path, prune: bool, as_json: bool) -> None:
    """Change the cluster to match the file. Accounts that the file does not name are never touched."""
    _print_changes(get_client().admin.apply(read_teams_file(file), prune), as_json, with_commands=False)


def _print_changes(result: ApplyResult, as_json: bool, with_commands: bool) -> None:
    if as_json:
        print_json(result)
        return
    for step in result.steps:
        print_result(f"{step.action.ljust(7)}{step.what}")
        if with_commands:
            print_result(f"         {shlex.join(step.command)}")
    if not result.steps:
        print_result("Nothing to change.")
    if result.withheld:
        print_result("With --prune, these would be removed:")
        print_result(indented("\n".join(step.what for step in result.withheld)))
    if result.slurm_conf:
        print_result("For slurm.conf, without which a restart forgets pools:")
        print_result(indented("\n".join(result.slurm_conf)))
    print_warnings(*result.warnings)
    print_warnings(*(f"To apply it you need {lack}." for lack in result.lacks))
