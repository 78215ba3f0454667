"""Copy a job's outputs to this machine.

computeai get resnet
computeai get resnet job-checkpoints/best.pt -o models
computeai get lr '*.png'
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import click

from computeai_hpc.cli.context import current_folder, get_client
from computeai_hpc.cli.options import job_argument, json_option
from computeai_hpc.cli.output import print_json, print_list, print_notes, print_result
from computeai_hpc.cli.progress import show_progress
from computeai_hpc.common.text import is_url, resolve_path
from computeai_hpc.common.units import format_moment, format_size, plural
from computeai_hpc.errors import ComputeAIError, InputError, printable

if TYPE_CHECKING:
    from computeai_hpc.client.types import CopiedOutputs, OutputListing


@click.command()
@job_argument
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@click.option("--output", "-o", "folder", type=click.Path(), metavar="FOLDER", help="Where to copy to. Default: ./JOB.")
@click.option("--list", "only_list", is_flag=True, help="List the outputs, and copy nothing.")
@click.option("--force", is_flag=True, help="Replace files in FOLDER that differ.")
@json_option
def get(job: str, paths: tuple[str, ...], folder: str | None, only_list: bool, force: bool, as_json: bool) -> None:
    """Copy the files that a job wrote: in its working folder, in job-output/ and in job-checkpoints/.

    A PATH chooses a file, a folder or a pattern among them. Each task of a sweep gets a folder of its own.
    A repeat copies only what is missing or has changed.
    """
    client = get_client()
    if only_list:
        _print_listing(client.results.outputs(job, list(paths)), as_json)
        return
    if folder is None:
        folder = client.jobs.status(job, brief=True).name
    if is_url(folder):
        raise InputError(f"{folder} is not a folder on this machine", fix="-o FOLDER")
    with show_progress() as watcher:
        result = client.results.get(job, resolve_path(folder, current_folder()), list(paths), force, watcher)
    print_notes(*result.notes)
    if as_json:
        print_json(_for_json(result))
    else:
        print_result(_describe(result))
    if result.missed:
        title = f"the job kept changing {plural(len(result.missed), 'file')}, such as {result.missed[0]}"
        raise ComputeAIError(title, "Those were not copied.", "the same command again")


def _print_listing(listing: OutputListing, as_json: bool) -> None:
    print_notes(*listing.notes)
    items = [
        {"path": printable(path), "source": printable(source), "size": size, "modified": modified_ns / 1e9}
        for path, source, size, modified_ns, _ in listing.files
    ]
    rows = ([file.path, format_size(file.size), format_moment(file.modified_ns / 1e9)] for file in listing.files)
    print_list(items, ["PATH", "SIZE", "MODIFIED"], rows, as_json, f"{listing.name} has written no files.")


def _for_json(result: CopiedOutputs) -> dict[str, object]:
    """Return the result with its paths as text, which a file's name need not be."""
    lists = ("files", "copied", "updated", "replaced", "missed", "notes")
    texts = {name: list(map(printable, getattr(result, name))) for name in lists}
    return {"name": result.name, "folder": printable(result.folder), "size": result.size, **texts}


def _describe(result: CopiedOutputs) -> str:
    if not result.files and not result.missed:
        return f"{result.name} has written no files."
    place = os.path.join(result.folder, result.files[0]) if len(result.files) == 1 else result.folder
    if not result.copied and not result.missed:
        return f"{place} is up to date with {result.name}."
    line = f"Copied {plural(len(result.copied), 'file')} of {result.name} ({format_size(result.size)}) to {place}"
    counts = {
        "already there": len(set(result.files) - set(result.copied)),
        "earlier copies updated": len(result.updated),
        "different files replaced": len(result.replaced),
    }
    return "\n".join([line, *(f"  {label}: {count:,}" for label, count in counts.items() if count)])
