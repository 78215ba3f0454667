"""Reports as text, the same on the command line and in the terminal UI."""

from collections.abc import Sequence
from typing import Any

from computeai_hpc.common.progress import Progress
from computeai_hpc.common.text import aligned, labelled
from computeai_hpc.common.units import format_day, format_size, plural
from computeai_hpc.errors import printable
from computeai_hpc.registry.collection import VersionInfo
from computeai_hpc.registry.contents import Contents, FileChange

_WIDEST_CELL, _MOST_CLASSES = 60, 20


def progress(now: Progress) -> str:
    share = f" of {format_size(now.total)} ({min(1, now.done / now.total):.0%})" if now.total else ""
    return f"{now.doing}: {format_size(now.done)}{share}" if now.done or now.total else now.doing


def _amount(files: int, size: int) -> str:
    return f"{plural(files, 'file')} ({format_size(size)})"


def added(item: VersionInfo) -> str:
    shared = f", of which {_amount(item.new_files, item.new_size)} new" * (item.new_files < item.files)
    return f"Added {item.reference}: {_amount(item.files, item.size)}{', not copied' if item.linked else shared}"


def version(item: VersionInfo) -> str:
    return " @".join([str(item.version), *item.aliases])


def note(item: VersionInfo, more: dict[str, Any]) -> str:
    state = "! not whole" if not item.whole else "! see warning" if item.warnings else "linked" * item.linked
    ready = f"{more['format']}, {'ready' if more['ready'] else 'not ready'}" if more else ""
    origin = item.description or (f"from {item.lineage.job}" if item.lineage else "")
    return "; ".join(filter(None, (state, ready, origin)))


def removal(items: list[VersionInfo]) -> str:
    kept = "the record alone, not the linked files"
    return "\n".join(
        f"{i.full_name}@{version(i)}: {kept if i.linked else _amount(i.files, i.size)} to remove" for i in items
    )


def changes(found: list[FileChange]) -> str:
    def sizes(change: FileChange) -> str:
        return " to ".join(format_size(size) for size in (change.size_before, change.size_after) if size is not None)

    return "\n".join(aligned([(change.change, change.path, sizes(change)) for change in found])) or "No file differs."


def _block(title: str, rows: Sequence[Sequence[object]]) -> str:
    return "\n".join([title, *(f"  {line}" for line in aligned(rows))])


def previews(contents: Contents, most: int | None = None) -> str:
    def cut(cell: str) -> str:
        return cell if len(cell) <= _WIDEST_CELL else cell[: _WIDEST_CELL - 1] + "…"

    return "\n\n".join(
        _block(
            f"{preview.path} ({'; '.join(filter(None, (preview.kind, preview.note)))})",
            [list(map(cut, row)) for row in (preview.columns, *preview.rows[:most]) if row],
        )
        + "\n  … and more: name this file to see them" * (len(preview.rows[:most]) < len(preview.rows))
        for preview in contents.previews
    )


def readiness(item: VersionInfo, more: dict[str, Any]) -> list[tuple[str, object]]:
    lacks = "\n".join(f"it lacks {lack}" for lack in more["lacks"])
    elsewhere = "\nIts module was not in the current folder, so it must be installed, or in shared code."
    return [
        ("format", more["format"]),
        ("inputs", "\n".join(map(str, more["inputs"]))),
        ("outputs", "\n".join(map(str, more["outputs"]))),
        ("loader", more["loader"] and more["loader"] + elsewhere * (not more["loader_is_kept"])),
        (
            "to deploy",
            "ready" if more["ready"] else f"not ready\n{lacks}\nGive options to: computeai models set {item.reference}",
        ),
    ]


def _lineage(item: VersionInfo) -> list[tuple[str, object]]:
    if (origin := item.lineage) is None:
        return [("source", item.source + " (linked)" * item.linked)]
    at = f", at epoch {origin.epoch}" if origin.epoch is not None else f", at step {origin.step}" * bool(origin.step)
    return [
        ("job", f"{origin.job}: {origin.chosen}{at}"),
        ("command", " ".join(origin.command)),
        ("parameters", " ".join(f"{name}={value}" for name, value in origin.parameters.items())),
        ("commit", origin.commit and origin.commit[:12] + " with changes" * origin.dirty),
        ("base model", origin.base),
        ("data", ", ".join(origin.datasets)),
        ("shared code", ", ".join(origin.code)),
        ("metrics", ", ".join(f"{name} {value:.4g}" for name, value in item.metrics.items() if value is not None)),
        ("measured", item.metrics and origin.measured),
    ]


def details(item: VersionInfo, contents: Contents, more: dict[str, Any], most_rows: int = 20) -> str:
    kinds = ", ".join(f"{count:,} .{extension}" for extension, count in list(contents.kinds.items())[:8] if extension)
    fields = [
        ("about", item.description),
        ("by", item.author),
        ("aliases", ", ".join(item.aliases)),
        *(readiness(item, more) if more else []),
        *_lineage(item),
        ("added", format_day(item.added)),
        ("versions", ", ".join(map(str, contents.versions))),
        ("path", item.path),
        ("purge", item.purge_date and f"from {format_day(item.purge_date)}"),
        ("kinds", item.files > 1 and kinds),
    ]
    rest = [(f"and {item.files - len(contents.first_files):,} more", "")] * (item.files > len(contents.first_files))
    blocks = [
        "\n".join([f"{item.reference}: {_amount(item.files, item.size)}", *labelled(fields)]),
        _block("Files", [*((line.path, format_size(line.size)) for line in contents.first_files), *rest]),
    ]
    for folder, counts in contents.classes.items():
        rows = [(name, f"{count:,}") for name, count in counts.items()]
        title = f"{len(counts):,} classes of {sum(counts.values()):,} images" + f" in {folder}" * (folder != ".")
        blocks.append(_block(title, rows[:_MOST_CLASSES] + [("…", "")] * (len(rows) > _MOST_CLASSES)))
    return printable("\n\n".join(filter(None, (*blocks, previews(contents, most_rows)))))
