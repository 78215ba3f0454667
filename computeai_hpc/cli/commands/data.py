"""Datasets, by name and version.

computeai data add flowers.zip --name flowers
computeai data edit flowers --add fixed.csv=train/labels.csv --remove 'train/*.tmp'
computeai data list flowers
computeai data show flowers@2
computeai data get flowers copy --only '*.json'
computeai data diff flowers@1 flowers@2
computeai data check flowers --checksums
computeai data describe flowers "As in the paper"
computeai data alias flowers@2 stable
computeai data publish flowers --project vision
computeai data rm flowers@1
"""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from computeai_hpc.cli import versions
from computeai_hpc.cli.context import full_path, get_client
from computeai_hpc.cli.options import group_with_own_list, json_option
from computeai_hpc.cli.output import print_json, print_status
from computeai_hpc.cli.progress import show_progress
from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError, InputError

if TYPE_CHECKING:
    from computeai_hpc.client.types import VersionInfo


@group_with_own_list
def data() -> None:
    """Keep datasets, in versions that never change. A job finds the latest version in $DATASET_DIR/NAME."""


versions.VersionCommands(data, "datasets").add_all()


@data.command()
@click.argument("source", metavar="PATH|URL|hf://ORG/NAME|modelscope://ORG/NAME", type=click.Path(readable=False))
@versions.name_option
@click.option("--no-extract", is_flag=True, help="Keep an archive as it is.")
@click.option("--link", is_flag=True, help="Register the files where they are, without a copy.")
@versions.only_option
@versions.description_option
@versions.project_option
@json_option
def add(
    source: str,
    name: str | None,
    no_extract: bool,
    link: bool,
    only: tuple[str, ...],
    description: str,
    project: str | None,
    as_json: bool,
) -> None:
    """Add a file, a folder, an archive or a download. After an interruption, run the same command to continue."""
    with show_progress() as watcher:
        item = get_client().datasets.add(
            full_path(source),
            name,
            extract=not no_extract,
            link=link,
            only=list(only),
            description=description,
            project=project,
            watcher=watcher,
        )
    versions.report_added(item, as_json)


@data.command()
@versions.reference_argument("datasets")
@click.argument("file", required=False)
@click.option("--add", "additions", multiple=True, metavar="SOURCE[=PATH]", help="Add or replace files. Repeatable.")
@click.option("--remove", multiple=True, metavar="GLOB", help="Remove files or folders. Repeatable.")
@json_option
def edit(reference: str, file: str | None, additions: tuple[str, ...], remove: tuple[str, ...], as_json: bool) -> None:
    """Make the next version of a dataset, with FILE changed in $EDITOR, or with files added or removed."""
    if bool(file) == bool(additions or remove):
        raise InputError(
            "give either a file to open in $EDITOR, or --add and --remove", fix="computeai data edit --help"
        )
    if file:
        item = _edit_in_editor(reference, file)
    else:
        with show_progress() as watcher:
            item = get_client().datasets.edit(reference, list(map(_parse_addition, additions)), list(remove), watcher)
    if item:
        versions.report_added(item, as_json)
        return
    print_status("Nothing was changed, so there is no new version.")
    if as_json:
        print_json(get_client().datasets.item(reference))


def _parse_addition(text: str) -> tuple[str, str]:
    """Split SOURCE[=PATH]. A file's name may hold "=", so the split is where the source exists."""
    if not os.path.lexists(text):
        for index, character in enumerate(text):
            if character == "=" and os.path.lexists(text[:index]):
                return full_path(text[:index]), text[index + 1 :]
    source = full_path(text)
    return source, os.path.basename(source)


def _edit_in_editor(reference: str, file: str) -> VersionInfo | None:
    """Open a copy of one file in $EDITOR. Return the new version, or None if the file was not changed."""
    datasets = get_client().datasets
    base = datasets.item(reference).reference
    folder = Path(tempfile.mkdtemp(prefix="computeai-edit-"))
    try:
        path_in_dataset = datasets.file(base, file)
        datasets.get(base, str(folder), [path_in_dataset])
    except BaseException:
        files.delete_tree(folder)
        raise
    copy = folder / path_in_dataset
    digest_before = files.hash_file(copy)
    item = None
    try:
        click.edit(filename=str(copy))
        if files.hash_file(copy) != digest_before:
            item = datasets.edit(base, [(str(copy), path_in_dataset)], [])
    except (ComputeAIError, click.ClickException, OSError) as error:
        # The copy is kept, since it holds the user's work.
        fix = f"computeai data edit {base} --add {copy}={path_in_dataset}"
        raise ComputeAIError(f"no version was made: {error}", f"Your copy is {copy}.", fix) from None
    files.delete_tree(folder)
    return item
