"""The subcommands that data, code and models share."""

import os
import sys
from collections.abc import Callable
from typing import Any

import click
import msgspec

from computeai_hpc.cli.common import (
    completing,
    confirm,
    connect,
    encoding_option,
    full_path,
    json_option,
    print_result,
    print_status,
    say_json,
    say_table,
    yes_option,
)
from computeai_hpc.cli.progress import progress
from computeai_hpc.client.text import registry
from computeai_hpc.common.units import format_moment, format_size, plural
from computeai_hpc.registry.collection import Collection, VersionInfo

name_option = click.option("--name", metavar="NAME", help="Default: the source's own. Again makes the next version.")
description_option = click.option("--description", default="", metavar="TEXT", help="What it is.")
project_option = click.option("--project", metavar="NAME", help="Add it for all of a project's members.")
only_option = click.option("--only", multiple=True, metavar="GLOB", help="Only these files or folders. Repeatable.")


def warn(items: list[VersionInfo]) -> None:
    for item in items:
        for warning in item.warnings:
            print_status(f"warning: {item.reference}: {warning}")


def report_added(item: VersionInfo, as_json: bool, more: dict[str, Any] | None = None) -> None:
    if as_json:
        say_json(msgspec.structs.asdict(item) | (more or {}))
    else:
        print_result(registry.added(item))
    warn([item])


def _nothing_more(item: VersionInfo) -> dict[str, Any]:
    return {}


class VersionCommands:
    def __init__(
        self, group: click.Group, topic: str, more: Callable[[VersionInfo], dict[str, Any]] = _nothing_more
    ) -> None:
        """`topic` is the client's. `more` gives the fields that only this kind has."""
        self._group, self._topic, self._more = group, topic, more
        self.argument = click.argument("reference", metavar="NAME[@VERSION]", shell_complete=completing(topic))
        for define in (
            self._list,
            self._show,
            self._get,
            self._diff,
            self._check,
            self._describe,
            self._alias,
            self._publish,
            self._rm,
        ):
            define()

    @property
    def _collection(self) -> Collection:
        collection: Collection = getattr(connect(), self._topic)
        return collection

    def _fields(self, item: VersionInfo) -> dict[str, Any]:
        return msgspec.structs.asdict(item) | self._more(item)

    def _list(self) -> None:
        @self._group.command("list")
        @click.argument("name", required=False, shell_complete=completing(self._topic))
        @click.option("--all", "every", is_flag=True, help="Every version, not only the latest.")
        @json_option
        def _(name: str | None, every: bool, as_json: bool) -> None:
            """List the latest version of each, or every version of NAME."""
            items = self._collection.all(name, every)
            if as_json:
                say_json(list(map(self._fields, items)))
            elif not items:
                print_status(f"None yet. Try: computeai {self._group.name} add PATH")
            else:
                rows = [
                    (
                        i.full_name,
                        registry.version(i),
                        f"{i.files:,}",
                        format_size(i.size),
                        format_moment(i.added),
                        registry.note(i, self._more(i)),
                    )
                    for i in items
                ]
                say_table(("NAME", "VERSION", "FILES", "SIZE", "ADDED", "NOTE"), rows)
            warn(items)

    def _show(self) -> None:
        @self._group.command("show")
        @self.argument
        @click.argument("file", required=False)
        @click.option(
            "--rows", default=5, type=click.IntRange(1, 1000), metavar="N", help="Rows to preview. Default: 5."
        )
        @encoding_option
        @json_option
        def _(reference: str, file: str | None, rows: int, encoding: str | None, as_json: bool) -> None:
            """Show a version, with a preview of one file of each kind, or of FILE."""
            collection = self._collection
            item = collection.item(reference)
            contents = collection.contents(item.reference, file, rows, encoding)
            if as_json:
                say_json(self._fields(item) | msgspec.structs.asdict(contents))
            else:
                print_result(
                    registry.previews(contents)
                    if file
                    else registry.details(item, contents, self._more(item), max(rows, 20))
                )
            warn([item])

    def _get(self) -> None:
        @self._group.command("get")
        @self.argument
        @click.argument("folder", required=False, type=click.Path())
        @only_option
        @click.option("--force", is_flag=True, help="Replace files there that differ.")
        @json_option
        def _(reference: str, folder: str | None, only: tuple[str, ...], force: bool, as_json: bool) -> None:
            """Copy a version's files out to FOLDER, checking each against its checksum."""
            collection = self._collection
            item = collection.item(reference)
            target = full_path(folder or ("." if self._topic == "code" else item.name))
            with progress() as watcher:
                paths = collection.get(item.reference, target, list(only), force, watcher)
            done = {"name": item.name, "version": item.version, "path": target, "files": len(paths)}
            where = os.path.join(target, paths[0]) if len(paths) == 1 else target
            say_json(done) if as_json else print_result(
                f"Copied {plural(len(paths), 'file')} of {item.reference} to {where}"
            )

    def _diff(self) -> None:
        @self._group.command("diff")
        @self.argument
        @click.argument("other", required=False, metavar="[NAME@VERSION]")
        @json_option
        def _(reference: str, other: str | None, as_json: bool) -> None:
            """List the files that differ between two versions, or between one and the one before."""
            changes = self._collection.diff(reference, other)
            say_json(changes) if as_json else print_result(registry.changes(changes))

    def _check(self) -> None:
        @self._group.command("check")
        @self.argument
        @click.option("--checksums", is_flag=True, help="Read every file, too.")
        @json_option
        def _(reference: str, checksums: bool, as_json: bool) -> None:
            """Look for every file of a version. Other commands look for a sample."""
            item = self._collection.check(reference, checksums)
            say_json(item) if as_json else print_result(f"{item.reference} is {'whole' if item.whole else 'not whole'}")
            warn([item])
            sys.exit(int(not item.whole))

    def _describe(self) -> None:
        @self._group.command("describe")
        @self.argument
        @click.argument("text")
        @json_option
        def _(reference: str, text: str, as_json: bool) -> None:
            """Set a version's description."""
            item = self._collection.describe(reference, text)
            say_json(item) if as_json else print_result(f"{item.reference}: {item.description}")

    def _alias(self) -> None:
        @self._group.command("alias")
        @self.argument
        @click.argument("alias")
        @click.option("--remove", is_flag=True, help="Take the alias away.")
        @json_option
        def _(reference: str, alias: str, remove: bool, as_json: bool) -> None:
            """Point NAME@ALIAS, such as resnet@prod, at a version."""
            item = self._collection.alias(reference, alias := alias.removeprefix("@"), remove)
            say_json(item) if as_json else print_result(
                f"{item.name}@{alias} is {'no longer ' * remove}{item.reference}"
            )

    def _publish(self) -> None:
        @self._group.command("publish")
        @self.argument
        @click.option("--project", required=True, metavar="NAME", help="Whose members may use it.")
        @name_option
        @json_option
        def _(reference: str, project: str, name: str | None, as_json: bool) -> None:
            """Copy a version to a project, where it is PROJECT:NAME."""
            with progress() as watcher:
                item = self._collection.publish(reference, project, name, watcher)
            report_added(item, as_json)

    def _rm(self) -> None:
        @self._group.command("rm")
        @self.argument
        @yes_option
        @click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
        @json_option
        def _(reference: str, yes: bool, dry_run: bool, as_json: bool) -> None:
            """Remove a version, or all of NAME. Linked files are never touched."""
            collection = self._collection
            items = collection.remove(reference, dry_run=True)
            (print_result if dry_run and not as_json else print_status)(registry.removal(items))
            if not dry_run:
                confirm(yes)
                # Those that were shown, whatever has been added since.
                shown = items[0].reference if len(items) == 1 else reference
                collection.remove(shown, up_to=max(item.version for item in items))
                print_status(f"Removed {', '.join(item.reference for item in items)}")
            if as_json:
                say_json(items)
