"""data, code and clean."""

import os
import tempfile
from pathlib import Path

import click

from computeai_hpc.cli import versions
from computeai_hpc.cli.common import (
    connect,
    full_path,
    json_option,
    print_result,
    print_status,
    say_json,
    say_table,
    topic_with_list,
)
from computeai_hpc.cli.progress import progress
from computeai_hpc.cli.versions import description_option, name_option, only_option, project_option, report_added
from computeai_hpc.common import files
from computeai_hpc.common.units import format_size, plural
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.registry.collection import VersionInfo


@topic_with_list
def data() -> None:
    """Datasets, in versions that never change. A job finds the latest in $DATASET_DIR/NAME."""


@topic_with_list
def code() -> None:
    """Modules and packages that every job can import. A waiting job keeps the versions it was submitted with."""


_datasets = versions.VersionCommands(data, "datasets")
versions.VersionCommands(code, "code")


@data.command("add")
@click.argument("source", metavar="PATH|URL|hf://ORG/NAME|modelscope://ORG/NAME", type=click.Path(readable=False))
@name_option
@click.option("--no-extract", is_flag=True, help="Keep an archive as it is.")
@click.option("--link", is_flag=True, help="Register the files where they are, without a copy.")
@only_option
@description_option
@project_option
@json_option
def add_data(
    source: str,
    name: str | None,
    no_extract: bool,
    link: bool,
    only: tuple[str, ...],
    description: str,
    project: str | None,
    as_json: bool,
) -> None:
    """Add a file, a folder, an archive or a download. After an interruption, the same command goes on."""
    with progress() as watcher:
        item = connect().datasets.add(
            full_path(source),
            name,
            extract=not no_extract,
            link=link,
            only=list(only),
            description=description,
            project=project,
            watcher=watcher,
        )
    report_added(item, as_json)


def _placed(text: str) -> tuple[str, str]:
    cuts = (at for at, character in enumerate(text) if character == "=" and os.path.lexists(text[:at]))
    if os.path.lexists(text) or (cut := next(cuts, None)) is None:
        return full_path(text), os.path.basename(full_path(text))
    return full_path(text[:cut]), text[cut + 1 :]


def edit_in_editor(reference: str, file: str) -> VersionInfo | None:
    datasets = connect().datasets
    base, folder = datasets.item(reference).reference, tempfile.mkdtemp(prefix="computeai-edit-")
    try:
        inner = datasets.file(base, file)
        datasets.get(base, folder, [inner])
    except BaseException:
        files.delete_tree(Path(folder))
        raise
    path = Path(folder, inner)
    before, item = files.digest_of(path), None
    try:
        click.edit(filename=str(path))
        if files.digest_of(path) != before:
            item = datasets.edit(base, [(str(path), inner)], [])
    except (ComputeAIError, click.ClickException, OSError) as error:
        raise ComputeAIError(
            f"no version was made: {error}", f"Your copy is {path}.", f"computeai data edit {base} --add {path}={inner}"
        ) from None
    files.delete_tree(Path(folder))
    return item


@data.command()
@_datasets.argument
@click.argument("file", required=False)
@click.option("--add", "put", multiple=True, metavar="SOURCE[=PATH]", help="Add or replace files. Repeatable.")
@click.option("--remove", multiple=True, metavar="GLOB", help="Remove files or folders. Repeatable.")
@json_option
def edit(reference: str, file: str | None, put: tuple[str, ...], remove: tuple[str, ...], as_json: bool) -> None:
    """Make the next version from this one: with FILE changed in $EDITOR, or with files added or removed."""
    if bool(file) == bool(put or remove):
        raise InputError(
            "give either a file to open in $EDITOR, or --add and --remove", fix="computeai data edit --help"
        )
    if file:
        item = edit_in_editor(reference, file)
    else:
        with progress() as watcher:
            item = connect().datasets.edit(reference, list(map(_placed, put)), list(remove), watcher)
    if item:
        report_added(item, as_json)
    else:
        print_status("Nothing was changed, so there is no new version.")
        if as_json:
            say_json(connect().datasets.item(reference))


@code.command("add")
@click.argument("sources", nargs=-1, required=True, metavar="MODULE.py|PACKAGE...", type=click.Path(readable=False))
@name_option
@description_option
@project_option
@json_option
def add_code(sources: tuple[str, ...], name: str | None, description: str, project: str | None, as_json: bool) -> None:
    """Put modules or packages in $CODE_DIR."""
    if name is not None and len(sources) > 1:
        raise InputError("--name is for one module or package", fix="add them one at a time")
    shared, items = connect().code, []
    for source in sources:
        items.append(shared.add(full_path(source), name, description, project))
        if not as_json or len(sources) == 1:
            report_added(items[-1], as_json)
    if as_json and len(sources) > 1:
        say_json(items)


@click.command()
@click.option("--dry-run", is_flag=True, help="Only report.")
@json_option
def clean(dry_run: bool, as_json: bool) -> None:
    """Report the workspace's bytes and inodes, and free what nothing uses.

    That is what interrupted commands left, and frozen code and copies of computeai that no job needs.
    Jobs, checkpoints and versions stay: `rm` removes those.
    """
    done = connect().cluster.clean(dry_run)
    if as_json:
        return say_json(done)
    rows = [(part.name, format_size(part.size), f"{part.inodes:,}", part.path) for part in done.parts]
    say_table(("PART", "SIZE", "INODES", "IN"), [*rows, ("total", format_size(done.size), f"{done.inodes:,}", "")])
    size, inodes = sum(part.size for part in done.unused), sum(part.inodes for part in done.unused)
    print_result(
        f"\n{'Would free' if dry_run else 'Freed'} {format_size(size)} and {plural(inodes, 'inode')}"
        if done.unused
        else "\nNothing is unused."
    )
    for part in done.unused:
        print_result(f"  {part.name}: {part.path}")
    return None
