"""Delete ended jobs and their files.

computeai rm resnet --dry-run
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.options import jobs_argument, json_option, yes_option
from computeai_hpc.cli.output import (
    Printer,
    confirm_deletion,
    print_json,
    print_notes,
    print_result,
    print_status,
    print_warnings,
)
from computeai_hpc.common.units import format_size, plural

if TYPE_CHECKING:
    from computeai_hpc.client.types import Removal


@click.command()
@jobs_argument
@yes_option
@click.option("--dry-run", is_flag=True, help="Only say what would be deleted.")
@json_option
def rm(jobs: tuple[str, ...], yes: bool, dry_run: bool, as_json: bool) -> None:
    """Delete ended jobs, with their logs, outputs and checkpoints. Linked data is never touched."""
    client = get_client()
    ids = list(dict.fromkeys(map(client.jobs.find_id, jobs)))
    removals = [client.jobs.remove(job_id, dry_run=True) for job_id in ids]
    for removal in removals:
        _print_preview(removal, print_result if dry_run and not as_json else print_status)
    if not dry_run:
        confirm_deletion(yes)
        removals = [client.jobs.remove(job_id) for job_id in ids]
        _print_deleted(removals)
    if as_json:
        print_json(removals)


def _print_preview(removal: Removal, print_line: Printer) -> None:
    print_line(f"{removal.name}: {plural(removal.files, 'file')} ({format_size(removal.size)}) to delete, in")
    print_line("\n".join(f"  {folder}" for folder in removal.folders))
    print_warnings(*removal.warnings)


def _print_deleted(removals: list[Removal]) -> None:
    print_status(f"Deleted {', '.join(removal.name for removal in removals)}")
    for removal in removals:
        if removal.left:
            print_notes(f"a file in {removal.left} is still open somewhere. `computeai clean` deletes it later.")
