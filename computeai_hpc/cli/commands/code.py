"""Modules that every job can import.

computeai code add augment.py src/mylib
computeai code list augment
computeai code show augment@2
computeai code get augment copy --only '*.json'
computeai code diff augment@1 augment@2
computeai code check augment --checksums
computeai code describe augment "As in the paper"
computeai code alias augment@2 stable
computeai code publish augment --project vision
computeai code rm augment@1
"""

import click

from computeai_hpc.cli import versions
from computeai_hpc.cli.context import full_path, get_client
from computeai_hpc.cli.options import group_with_own_list, json_option
from computeai_hpc.cli.output import print_json
from computeai_hpc.errors import InputError


@group_with_own_list
def code() -> None:
    """Keep modules and packages that every job can import. A waiting job keeps the versions it was submitted with."""


versions.VersionCommands(code, "code", default_folder=".").add_all()


@code.command()
@click.argument("sources", nargs=-1, required=True, metavar="MODULE.py|PACKAGE...", type=click.Path(readable=False))
@versions.name_option
@versions.description_option
@versions.project_option
@json_option
def add(sources: tuple[str, ...], name: str | None, description: str, project: str | None, as_json: bool) -> None:
    """Put modules or packages in $CODE_DIR."""
    if name is not None and len(sources) > 1:
        raise InputError("--name is for one module or package", fix="add them one at a time")
    shared_code = get_client().code
    as_json_list = as_json and len(sources) > 1
    items = []
    for source in sources:
        item = shared_code.add(full_path(source), name, description, project)
        items.append(item)
        if not as_json_list:
            versions.report_added(item, as_json)
    if as_json_list:
        print_json(items)
