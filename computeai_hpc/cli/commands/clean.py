"""Report the workspace's size, and free what nothing uses.

computeai clean --dry-run
"""

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.options import json_option
from computeai_hpc.cli.output import print_json, print_result, print_table
from computeai_hpc.common.units import format_size, plural


@click.command()
@click.option("--dry-run", is_flag=True, help="Only report, and free nothing.")
@json_option
def clean(dry_run: bool, as_json: bool) -> None:
    """Report the workspace's bytes and inodes, and free what nothing uses.

    This frees the leftovers of interrupted commands, and the frozen code and copies of computeai that no job needs.
    Jobs, checkpoints and versions stay: `rm` removes those.
    """
    report = get_client().cluster.clean(dry_run)
    if as_json:
        print_json(report)
        return
    rows = [(part.name, format_size(part.size), f"{part.inodes:,}", part.path) for part in report.parts]
    rows.append(("total", format_size(report.size), f"{report.inodes:,}", ""))
    print_table(("PART", "SIZE", "INODES", "IN"), rows)
    if not report.unused:
        print_result("\nNothing is unused.")
        return
    verb = "Would free" if dry_run else "Freed"
    size = sum(part.size for part in report.unused)
    inodes = sum(part.inodes for part in report.unused)
    print_result(f"\n{verb} {format_size(size)} and {plural(inodes, 'inode')}")
    for part in report.unused:
        print_result(f"  {part.name}: {part.path}")
