"""Your projects and their quotas.

computeai projects list
computeai projects use vision
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.options import json_option, listing_group
from computeai_hpc.cli.output import print_list, print_outcome
from computeai_hpc.client.text.teams import format_quota_cells
from computeai_hpc.errors import InputError

if TYPE_CHECKING:
    from computeai_hpc.client.types import Project


@listing_group
@click.option("--all", "all_projects", is_flag=True, help="List every project that Slurm lets you see.")
def projects(all_projects: bool, as_json: bool) -> None:
    """List your projects, with the quota used and left. Jobs are charged to the project that has a *."""
    found = get_client().projects.all(all_projects)
    header = ("PROJECT", "TENANT", "QUOTA", "USED", "LEFT", "LIMIT", "FOLDER")
    rows = [row for project in found for row in _make_rows(project)]
    print_list(found, header, rows, as_json, if_empty="You are in no project. An admin can add you to one.")


def _make_rows(project: Project) -> list[tuple[object, ...]]:
    """Return a row for each quota. Only the first row names the project."""
    name = f"{project.name} *" if project.is_current else project.name
    quotas = [format_quota_cells(project, quota) for quota in project.quota]
    first, *others = quotas or [("no limit", "", "", "")]
    return [(name, project.tenant, *first, project.folder), *(("", "", *cells, "") for cells in others)]


@projects.command()
@click.argument("project", required=False)
@click.option("--none", is_flag=True, help="Choose no project, so that your settings or Slurm's default account apply.")
@json_option
def use(project: str | None, none: bool, as_json: bool) -> None:
    """Charge your jobs, notebooks and services to PROJECT from now on."""
    if (project is None) != none:
        raise InputError("give either a project or --none", fix="computeai projects")
    chosen = get_client().projects.use(project)
    print_outcome({"project": chosen}, f"New jobs are charged to {chosen or 'your default account'}", as_json)
