"""Datasets, shared code and models as text. Only a model has an `interface`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from computeai_hpc.common.progress import Progress
from computeai_hpc.common.text import aligned, labelled
from computeai_hpc.common.units import format_day, format_size, plural
from computeai_hpc.errors import printable

if TYPE_CHECKING:
    from computeai_hpc.registry.collection import VersionInfo
    from computeai_hpc.registry.contents import Contents, FileChange
    from computeai_hpc.registry.readiness import Interface

_WIDEST_CELL = 60
_MOST_CLASSES = 20
_MOST_EXTENSIONS = 8


def format_progress(progress: Progress) -> str:
    if progress.total:
        share = min(1, progress.done / progress.total)
        return f"{progress.doing}: {format_size(progress.done)} of {format_size(progress.total)} ({share:.0%})"
    if progress.done:
        return f"{progress.doing}: {format_size(progress.done)}"
    return progress.doing


def format_added(item: VersionInfo) -> str:
    """Return the line that reports a new version."""
    if item.was_there:
        return f"That is in the registry already, as {item.reference}"
    line = f"Added {item.reference}: {_format_amount(item.files, item.size)}"
    if item.linked:
        return f"{line}, not copied"
    if item.new_files < item.files:
        return f"{line}, of which {_format_amount(item.new_files, item.new_size)} new"
    return line


def format_version(item: VersionInfo) -> str:
    """Return a version's number, followed by its aliases."""
    return " @".join([str(item.version), *item.aliases])


def format_note(item: VersionInfo, interface: Interface | None = None) -> str:
    """Return the NOTE column of a list of versions."""
    parts = []
    if not item.whole:
        parts.append("! not whole")
    elif item.warnings:
        parts.append("! see warning")
    elif item.linked:
        parts.append("linked")
    if interface:
        readiness = "ready" if interface.ready else "not ready"
        parts.append(f"{interface.format}, {readiness}")
    if item.description:
        parts.append(item.description)
    elif item.lineage:
        parts.append(f"from {item.lineage.job}")
    return "; ".join(parts)


def format_removal(items: list[VersionInfo]) -> str:
    """Return what removing these versions would delete."""
    lines = []
    for item in items:
        amount = "the record alone, not the linked files" if item.linked else _format_amount(item.files, item.size)
        lines.append(f"{item.full_name}@{format_version(item)}: {amount} to remove")
    return "\n".join(lines)


def format_changes(changes: list[FileChange]) -> str:
    if not changes:
        return "No file differs."
    rows = []
    for change in changes:
        sizes = [format_size(size) for size in (change.size_before, change.size_after) if size is not None]
        rows.append((change.change, change.path, " to ".join(sizes)))
    return "\n".join(aligned(rows))


def format_previews(contents: Contents, most_rows: int | None = None) -> str:
    blocks = []
    for preview in contents.previews:
        about = "; ".join(filter(None, (preview.kind, preview.note)))
        rows = preview.rows[:most_rows]
        cells = [list(map(_shorten, row)) for row in (preview.columns, *rows) if row]
        block = _format_block(f"{preview.path} ({about})", cells)
        if len(rows) < len(preview.rows):
            block += "\n  … and more: name this file to see them"
        blocks.append(block)
    return "\n\n".join(blocks)


def list_interface_fields(item: VersionInfo, interface: Interface) -> list[tuple[str, object]]:
    """Return labelled values that say how a model is called, and what it lacks to be deployed."""
    loader = interface.loader
    if loader and not interface.loader_is_kept:
        loader += "\nIts module was not in the current folder, so it must be installed, or in shared code."
    readiness = "ready"
    if not interface.ready:
        lacks = "\n".join(f"it lacks {lack}" for lack in interface.lacks)
        readiness = f"not ready\n{lacks}\nGive options to: computeai models set {item.reference}"
    return [
        ("format", interface.format),
        ("task", interface.task),
        ("exported", interface.exported),
        ("inputs", "\n".join(map(str, interface.inputs))),
        ("outputs", "\n".join(map(str, interface.outputs))),
        ("loader", loader),
        ("carried over", interface.carried_from and f"from {interface.carried_from}"),
        ("to deploy", readiness),
        ("to fill in", interface.loader_draft),
    ]


def format_details(item: VersionInfo, contents: Contents, interface: Interface | None, most_rows: int = 20) -> str:
    """Return all that is known about a version, with its first files and their previews."""
    fields = [
        ("about", item.description),
        ("by", item.author),
        ("aliases", ", ".join(item.aliases)),
        *(list_interface_fields(item, interface) if interface else []),
        *_list_lineage_fields(item),
        ("added", format_day(item.added)),
        ("versions", ", ".join(map(str, contents.versions))),
        ("path", item.path),
        ("purge", item.purge_date and f"from {format_day(item.purge_date)}"),
        ("kinds", item.files > 1 and _format_extensions(contents)),
    ]
    blocks = [
        "\n".join([f"{item.reference}: {_format_amount(item.files, item.size)}", *labelled(fields)]),
        _format_first_files(item, contents),
        *(_format_classes(folder, counts) for folder, counts in contents.classes.items()),
        format_previews(contents, most_rows),
    ]
    return printable("\n\n".join(filter(None, blocks)))


def _format_amount(files: int, size: int) -> str:
    return f"{plural(files, 'file')} ({format_size(size)})"


def _format_block(title: str, rows: Sequence[Sequence[object]]) -> str:
    return "\n".join([title, *(f"  {line}" for line in aligned(rows))])


def _shorten(cell: str) -> str:
    if len(cell) <= _WIDEST_CELL:
        return cell
    return cell[: _WIDEST_CELL - 1] + "…"


def _format_extensions(contents: Contents) -> str:
    commonest = list(contents.kinds.items())[:_MOST_EXTENSIONS]
    return ", ".join(f"{count:,} .{extension}" for extension, count in commonest if extension)


def _format_first_files(item: VersionInfo, contents: Contents) -> str:
    rows = [(file.path, format_size(file.size)) for file in contents.first_files]
    if item.files > len(rows):
        rows.append((f"and {item.files - len(rows):,} more", ""))
    return _format_block("Files", rows)


def _format_classes(folder: str, counts: dict[str, int]) -> str:
    title = f"{len(counts):,} classes of {sum(counts.values()):,} images"
    if folder != ".":
        title += f" in {folder}"
    rows = [(name, f"{count:,}") for name, count in counts.items()]
    if len(rows) > _MOST_CLASSES:
        rows = [*rows[:_MOST_CLASSES], ("…", "")]
    return _format_block(title, rows)


def _list_lineage_fields(item: VersionInfo) -> list[tuple[str, object]]:
    lineage = item.lineage
    if lineage is None:
        return [("source", f"{item.source} (linked)" if item.linked else item.source)]
    job = f"{lineage.job}: {lineage.chosen}"
    if lineage.epoch is not None:
        job += f", at epoch {lineage.epoch}"
    elif lineage.step:
        job += f", at step {lineage.step}"
    commit = lineage.commit
    if commit:
        commit = f"{commit[:12]} with changes" if lineage.dirty else commit[:12]
    return [
        ("job", job),
        ("command", " ".join(lineage.command)),
        ("parameters", " ".join(f"{name}={value}" for name, value in lineage.parameters.items())),
        ("commit", commit),
        ("rerun of", lineage.rerun_of),
        ("forked from", lineage.fork and lineage.fork.describe_use()),
        ("base model", lineage.base),
        ("data", ", ".join(lineage.datasets)),
        ("shared code", ", ".join(lineage.code)),
        ("metrics", _format_metrics(item)),
        ("measured", item.metrics and lineage.measured),
    ]


def _format_metrics(item: VersionInfo) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in item.metrics.items() if value is not None)
