"""The subcommands that `data`, `code` and `models` share."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import click
import msgspec

from computeai_hpc.cli.context import full_path, get_client
from computeai_hpc.cli.options import complete_names, encoding_option, json_option, yes_option
from computeai_hpc.cli.output import (
    confirm_deletion,
    print_json,
    print_outcome,
    print_result,
    print_status,
    print_table,
    print_warnings,
)
from computeai_hpc.cli.progress import show_progress
from computeai_hpc.client.text import registry
from computeai_hpc.common.units import format_moment, format_size, plural
from computeai_hpc.spec.command_line import F

if TYPE_CHECKING:
    from computeai_hpc.client.types import Collection, Interface, VersionInfo

name_option = click.option(
    "--name", metavar="NAME", help="Default: the source's own name. A name that exists gets its next version."
)
description_option = click.option("--description", default="", metavar="TEXT", help="A few words about the version.")
project_option = click.option("--project", metavar="NAME", help="Add the version for all of a project's members.")
only_option = click.option("--only", multiple=True, metavar="GLOB", help="Only these files or folders. Repeatable.")


def reference_argument(topic: str) -> Callable[[F], F]:
    """Return the NAME[@VERSION] argument, which the shell completes from one of the client's topics."""
    return click.argument("reference", metavar="NAME[@VERSION]", shell_complete=complete_names(topic))


def make_version_json(item: VersionInfo, interface: Interface | None) -> dict[str, object]:
    """Return a version for --json. A model's interface adds fields."""
    fields = msgspec.structs.asdict(item)
    if interface:
        fields |= msgspec.structs.asdict(interface)
    return fields


def report_added(item: VersionInfo, as_json: bool, interface: Interface | None = None) -> None:
    print_outcome(make_version_json(item, interface), registry.format_added(item), as_json)
    _print_version_warnings(item)


def _print_version_warnings(*items: VersionInfo) -> None:
    for item in items:
        print_warnings(*(f"{item.reference}: {warning}" for warning in item.warnings))


class VersionCommands:
    """Adds the shared subcommands to a group. `topic` names the client's attribute that holds the versions."""

    def __init__(
        self,
        group: click.Group,
        topic: str,
        read_interface: Callable[[VersionInfo], Interface | None] = lambda _: None,
        default_folder: str | None = None,
    ) -> None:
        """Keep what differs between the groups. `get` copies to `default_folder`, or else to the version's name."""
        self._group = group
        self._topic = topic
        self._read_interface = read_interface
        self._default_folder = default_folder

    def add_all(self) -> None:
        self._add_list()
        self._add_show()
        self._add_get()
        self._add_diff()
        self._add_check()
        self._add_describe()
        self._add_alias()
        self._add_publish()
        self._add_rm()

    def _get_collection(self) -> Collection:
        collection: Collection = getattr(get_client(), self._topic)
        return collection

    def _make_row(self, item: VersionInfo) -> tuple[str, ...]:
        return (
            item.full_name,
            registry.format_version(item),
            f"{item.files:,}",
            format_size(item.size),
            format_moment(item.added),
            registry.format_note(item, self._read_interface(item)),
        )

    def _add_list(self) -> None:
        @self._group.command("list")
        @click.argument("name", required=False, shell_complete=complete_names(self._topic))
        @click.option("--all", "every_version", is_flag=True, help="List every version, not only the latest.")
        @json_option
        def list_versions(name: str | None, every_version: bool, as_json: bool) -> None:
            """List the latest version of each name, or every version of NAME."""
            items = self._get_collection().all(name, every_version)
            if as_json:
                print_json([make_version_json(item, self._read_interface(item)) for item in items])
            elif items:
                print_table(("NAME", "VERSION", "FILES", "SIZE", "ADDED", "NOTE"), map(self._make_row, items))
            else:
                print_status(f"None yet. Try: computeai {self._group.name} add PATH")
            _print_version_warnings(*items)

    def _add_show(self) -> None:
        @self._group.command()
        @reference_argument(self._topic)
        @click.argument("file", required=False)
        @click.option(
            "--rows", default=5, type=click.IntRange(1, 1000), metavar="N", help="Rows to preview. Default: 5."
        )
        @encoding_option
        @json_option
        def show(reference: str, file: str | None, rows: int, encoding: str | None, as_json: bool) -> None:
            """Show a version, with a preview of one file of each kind, or of FILE."""
            collection = self._get_collection()
            item = collection.item(reference)
            contents = collection.contents(item.reference, file, rows, encoding)
            if as_json:
                print_json(make_version_json(item, self._read_interface(item)) | msgspec.structs.asdict(contents))
            elif file:
                print_result(registry.format_previews(contents))
            else:
                print_result(registry.format_details(item, contents, self._read_interface(item), max(rows, 20)))
            _print_version_warnings(item)

    def _add_get(self) -> None:
        @self._group.command()
        @reference_argument(self._topic)
        @click.argument("folder", required=False, type=click.Path())
        @only_option
        @click.option("--force", is_flag=True, help="Replace files in FOLDER that differ.")
        @json_option
        def get(reference: str, folder: str | None, only: tuple[str, ...], force: bool, as_json: bool) -> None:
            """Copy a version's files out to FOLDER, checking each against its checksum."""
            collection = self._get_collection()
            item = collection.item(reference)
            target = full_path(folder or self._default_folder or item.name)
            with show_progress() as watcher:
                paths = collection.get(item.reference, target, list(only), force, watcher)
            copied = {"name": item.name, "version": item.version, "path": target, "files": len(paths)}
            destination = os.path.join(target, paths[0]) if len(paths) == 1 else target
            print_outcome(copied, f"Copied {plural(len(paths), 'file')} of {item.reference} to {destination}", as_json)

    def _add_diff(self) -> None:
        @self._group.command()
        @reference_argument(self._topic)
        @click.argument("other", required=False, metavar="[NAME@VERSION]")
        @json_option
        def diff(reference: str, other: str | None, as_json: bool) -> None:
            """List the files that differ between two versions, or between a version and the version before it."""
            changes = self._get_collection().diff(reference, other)
            if as_json:
                print_json(changes)
            else:
                print_result(registry.format_changes(changes))

    def _add_check(self) -> None:
        @self._group.command()
        @reference_argument(self._topic)
        @click.option("--checksums", is_flag=True, help="Also read every file, and compare it with its checksum.")
        @json_option
        def check(reference: str, checksums: bool, as_json: bool) -> None:
            """Check that every file of a version is still there. Other commands check only a sample."""
            item = self._get_collection().check(reference, checksums)
            verdict = "whole" if item.whole else "not whole"
            print_outcome(item, f"{item.reference} is {verdict}", as_json)
            _print_version_warnings(item)
            sys.exit(0 if item.whole else 1)

    def _add_describe(self) -> None:
        @self._group.command()
        @reference_argument(self._topic)
        @click.argument("text")
        @json_option
        def describe(reference: str, text: str, as_json: bool) -> None:
            """Set a version's description."""
            item = self._get_collection().describe(reference, text)
            print_outcome(item, f"{item.reference}: {item.description}", as_json)

    def _add_alias(self) -> None:
        @self._group.command("alias")
        @reference_argument(self._topic)
        @click.argument("alias")
        @click.option("--remove", is_flag=True, help="Remove the alias.")
        @json_option
        def set_alias(reference: str, alias: str, remove: bool, as_json: bool) -> None:
            """Point NAME@ALIAS, such as resnet@prod, at a version."""
            alias = alias.removeprefix("@")
            item = self._get_collection().alias(reference, alias, remove)
            verb = "is no longer" if remove else "is"
            print_outcome(item, f"{item.name}@{alias} {verb} {item.reference}", as_json)

    def _add_publish(self) -> None:
        @self._group.command()
        @reference_argument(self._topic)
        @click.option("--project", required=True, metavar="NAME", help="The project whose members may use the copy.")
        @name_option
        @json_option
        def publish(reference: str, project: str, name: str | None, as_json: bool) -> None:
            """Copy a version to a project, where its name is PROJECT:NAME."""
            with show_progress() as watcher:
                item = self._get_collection().publish(reference, project, name, watcher)
            report_added(item, as_json)

    def _add_rm(self) -> None:
        @self._group.command()
        @reference_argument(self._topic)
        @yes_option
        @click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
        @json_option
        def rm(reference: str, yes: bool, dry_run: bool, as_json: bool) -> None:
            """Remove a version, or every version of NAME. Linked files are never touched."""
            collection = self._get_collection()
            items = collection.remove(reference, dry_run=True)
            print_preview = print_result if dry_run and not as_json else print_status
            print_preview(registry.format_removal(items))
            if not dry_run:
                confirm_deletion(yes)
                # Only the versions that were shown are removed, whatever has been added since.
                shown = items[0].reference if len(items) == 1 else reference
                collection.remove(shown, up_to=max(item.version for item in items))
                print_status(f"Removed {', '.join(item.reference for item in items)}")
            if as_json:
                print_json(items)
