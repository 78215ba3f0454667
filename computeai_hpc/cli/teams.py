"""projects, flavors and admin."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from computeai_hpc.cli.common import (
    connect,
    current_folder,
    json_option,
    print_result,
    print_status,
    say_json,
    say_table,
    topic,
)
from computeai_hpc.client.text import teams
from computeai_hpc.cluster.teams import declared
from computeai_hpc.common.text import indented
from computeai_hpc.common.units import money
from computeai_hpc.errors import InputError
from computeai_hpc.spec.command_line import F

if TYPE_CHECKING:
    from computeai_hpc.cluster.teams.admin import ApplyResult


@topic
@click.option("--all", "everyones", is_flag=True, help="Every project that Slurm lets you see.")
def projects(everyones: bool, as_json: bool) -> None:
    """List your projects, with the quota used and left. Jobs are charged to the one with a *."""
    found = connect().projects.all(everyones)
    if as_json:
        say_json(found)
    elif not found:
        print_status("You are in no project. An admin can add you to one.")
    else:
        rows = []
        for project in found:
            limits = [teams.quota_cells(project, quota) for quota in project.quota] or [("no limit", "", "", "")]
            first = (project.name + " *" * project.is_current, project.tenant)
            rows += [
                (*(("", "") if at else first), *cells, "" if at else project.folder) for at, cells in enumerate(limits)
            ]
        say_table(("PROJECT", "TENANT", "QUOTA", "USED", "LEFT", "LIMIT", "FOLDER"), rows)


@projects.command()
@click.argument("project", required=False)
@click.option("--none", is_flag=True, help="Leave it to your settings, or to Slurm's default account.")
@json_option
def use(project: str | None, none: bool, as_json: bool) -> None:
    """Charge your jobs, notebooks and services to PROJECT from now on."""
    if (project is None) != none:
        raise InputError("give either a project or --none", fix="computeai projects")
    chosen = connect().projects.use(project)
    say_json({"project": chosen}) if as_json else print_result(
        f"New jobs are charged to {chosen or 'your default account'}"
    )


@click.command()
@json_option
def flavors(as_json: bool) -> None:
    """List the site's presets of resources, each for one node."""
    found = connect().cluster.flavors(current_folder())
    if as_json:
        say_json(found)
    elif not found:
        print_status("This site's profile has no flavors. `computeai doctor` shows what the cluster has.")
    else:
        rows = [
            (
                *(one.name, one.cpus, one.mem, one.gpus or one.share, one.gpu_memory, one.architecture),
                *(money(one.price, one.currency), one.could_start, one.note or one.description),
            )
            for one in found
        ]
        say_table(("FLAVOR", "CPUS", "MEMORY", "GPUS", "GPU MEMORY", "ARCH", "PER HOUR", "COULD START", "NOTE"), rows)


@click.group()
def admin() -> None:
    """Keep tenants, projects, members, quotas and pools as a file declares them."""


def _declaration(function: F) -> F:
    for option in (
        json_option,
        click.option("--prune", is_flag=True, help="Also remove members, limits and whatever is marked retired."),
        click.argument("file", metavar="TEAMS.toml", type=click.Path(path_type=Path)),
    ):
        function = option(function)
    return function


def _report(outcome: "ApplyResult", as_json: bool, with_commands: bool) -> None:
    if as_json:
        say_json(outcome)
        return
    for step in outcome.steps:
        print_result(f"{step.action.ljust(7)}{step.what}" + f"\n         {shlex.join(step.command)}" * with_commands)
    if not outcome.steps:
        print_result("Nothing to change.")
    if outcome.withheld:
        print_result(
            "With --prune, these would be removed:\n" + indented("\n".join(step.what for step in outcome.withheld))
        )
    if outcome.slurm_conf:
        print_result(
            "For slurm.conf, without which a restart forgets pools:\n" + indented("\n".join(outcome.slurm_conf))
        )
    for warning in (*outcome.warnings, *(f"To apply it you need {lack}." for lack in outcome.lacks)):
        print_status(f"warning: {warning}")


@admin.command()
@_declaration
def plan(file: Path, prune: bool, as_json: bool) -> None:
    """Show how the cluster differs from the file, and the commands that `apply` would run."""
    _report(connect().admin.plan(declared.read(file), prune), as_json, True)


@admin.command()
@_declaration
def apply(file: Path, prune: bool, as_json: bool) -> None:
    """Make the cluster as the file says. No account that it does not name is touched."""
    _report(connect().admin.apply(declared.read(file), prune), as_json, False)
