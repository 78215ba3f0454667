"""What a purge has taken of a version, and when it may come."""

import re
import shlex
import time
from typing import NamedTuple

from computeai_hpc.spec.units import format_day, plural
from computeai_hpc.store import manifest
from computeai_hpc.store.manifest import Health
from computeai_hpc.store.records import Version
from computeai_hpc.store.shelf import Shelf

_DAY = 86400


class State(NamedTuple):
    health: Health
    damage: str | None
    date: float | None
    warning: str | None
    fix: str


def fresh_for(purge_days: int | None) -> float:
    """Seconds from a file's writing until we warn: a week ahead, or a quarter of a short period."""
    return (purge_days - min(7, purge_days / 4)) * _DAY if purge_days else 0


def examine(
    shelf: Shelf, version: Version, purge_days: int | None, most: int | None, by_content: bool = False
) -> State:
    health = manifest.check(shelf.content(version), most, by_content)
    problems = [
        f"{count:,} {what}" for what, count in (("missing", health.missing), ("changed", health.changed)) if count
    ]
    checked = plural(health.checked, "file") + (" sampled" if health.checked < version.files else "")
    on_scratch = (shelf.kind == "datasets" and not shelf.project) or version.linked
    cause = " A scratch purge may be the cause." if health.missing and on_scratch else ""
    damage = f"Of {checked}: {' and '.join(problems)}, such as {health.example}.{cause}" if problems else None
    if not (shelf.content(version) / manifest.NAME).exists():
        damage = f"The list of its files is missing.{cause}"
    # Linked data may lie anywhere, so the site's period is known to hold only for a job's own files.
    is_purged = on_scratch and (not version.linked or version.unasked)
    date = version.oldest + purge_days * _DAY if purge_days and is_purged else None
    warning = None
    if date and time.time() > version.oldest + fresh_for(purge_days):
        day = format_day(date)
        warning = f"The site may purge its files from {day}. `computeai {shelf.command} get {version}` copies them out."
    if version.linked and version.lineage and not health.is_whole:
        return State(health, damage, date, None, f"computeai models rm {version}")
    if version.unasked and version.linked and version.lineage:
        in_place = "It was left in its job's folder, since a copy would pass model_copy_max."
        warning = f"{warning or ''} {in_place} Try: computeai models add {version.lineage.job}".strip()
    source = "SOURCE" if version.source.startswith("an edit") else shlex.quote(version.source)
    project = f" --project {shelf.project}" * bool(shelf.project)
    if original := re.fullmatch(r"(.*), as published", version.source):
        return State(health, damage, date, warning, f"computeai {shelf.command} publish {original[1]}{project}")
    link = " --link" * (version.linked and shelf.kind == "datasets")
    return State(
        health, damage, date, warning, f"computeai {shelf.command} add {source} --name {version.name}{link}{project}"
    )
