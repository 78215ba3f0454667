"""What a purge has taken of a version, and when it may come."""

import re
import shlex
import time
from typing import NamedTuple

from computeai_hpc.common.units import format_day, plural
from computeai_hpc.errors import InputError
from computeai_hpc.storage.versions import manifest
from computeai_hpc.storage.versions.manifest import Health
from computeai_hpc.storage.versions.records import Version
from computeai_hpc.storage.versions.version_store import VersionStore

_DAY = 86400


class PurgeState(NamedTuple):
    health: Health
    damage: str | None
    date: float | None
    warning: str | None
    fix: str


def fresh_for(purge_days: int | None) -> float:
    """Seconds from a file's writing until we warn: a week ahead, or a quarter of a short period."""
    return (purge_days - min(7, purge_days / 4)) * _DAY if purge_days else 0


def examine(
    shelf: VersionStore, version: Version, purge_days: int | None, most: int | None, by_content: bool = False
) -> PurgeState:
    health = manifest.check(shelf.content(version), most, by_content)
    on_scratch = (shelf.kind == "datasets" and not shelf.project) or version.linked
    damage = _damage(shelf, version, health, on_scratch or bool(version.hub_files))
    # Linked data may lie anywhere, so the site's period is known to hold only for a job's own files.
    is_purged = on_scratch and (not version.linked or version.unasked)
    date = version.oldest + purge_days * _DAY if purge_days and is_purged else None
    warning = None
    if date and time.time() > version.oldest + fresh_for(purge_days):
        day = format_day(date)
        warning = f"The site may purge its files from {day}. `computeai {shelf.command} get {version}` copies them out."
    if version.linked and version.lineage and not health.is_whole:
        return PurgeState(health, damage, date, None, f"computeai models rm {version}")
    if version.unasked and version.linked and version.lineage:
        in_place = "It was left in its job's folder, since a copy would pass model_copy_max."
        warning = f"{warning or ''} {in_place} Try: computeai models add {version.lineage.job}".strip()
    return PurgeState(health, damage, date, warning, _command_that_restores(shelf, version))


def refuse_if_purged(shelf: VersionStore, version: Version) -> None:
    """Raise InputError, with the command that fetches it again, if a hub's model has lost files."""
    if version.hub_files and (state := examine(shelf, version, None, None)).damage:
        raise InputError(f"{version} is not whole", state.damage, state.fix)


def _damage(shelf: VersionStore, version: Version, health: Health, on_scratch: bool) -> str | None:
    cause = " A scratch purge may be the cause." if health.missing and on_scratch else ""
    if not (shelf.content(version) / manifest.NAME).exists():
        return f"The list of its files is missing.{cause}"
    counts = {"missing": health.missing, "changed": health.changed}
    problems = [f"{count:,} {what}" for what, count in counts.items() if count]
    if not problems:
        return None
    checked = plural(health.checked, "file") + (" sampled" if health.checked < version.files else "")
    return f"Of {checked}: {' and '.join(problems)}, such as {health.example}.{cause}"


def _command_that_restores(shelf: VersionStore, version: Version) -> str:
    project = f" --project {shelf.project}" if shelf.project else ""
    if original := re.fullmatch(r"(.*), as published", version.source):
        return f"computeai {shelf.command} publish {original[1]}{project}"
    source = "SOURCE" if version.source.startswith("an edit") else shlex.quote(version.source)
    link = " --link" if version.linked and shelf.kind == "datasets" else ""
    return f"computeai {shelf.command} add {source} --name {version.name}{link}{project}"
