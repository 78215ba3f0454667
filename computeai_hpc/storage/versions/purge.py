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
    damage: str | None  # What is missing or changed, in words.
    date: float | None  # When the site may begin to purge the files.
    warning: str | None
    fix: str  # The command that deals with the damage.


def fresh_for(purge_days: int | None) -> float:
    """Return the seconds from a file's writing until the warning: a week ahead, or a quarter of a short period."""
    if not purge_days:
        return 0
    notice_days = min(7, purge_days / 4)
    return (purge_days - notice_days) * _DAY


def examine(
    store: VersionStore, version: Version, purge_days: int | None, most: int | None, by_content: bool = False
) -> PurgeState:
    """Check a version's files, or a sample of `most`, and say when the site may purge them."""
    health = manifest.check(store.content(version), most, by_content)
    damage = _describe_damage(store, version, health)
    date = None
    if purge_days and _has_known_purge_period(store, version):
        date = version.oldest + purge_days * _DAY
    if version.linked and version.lineage and not health.is_whole:
        # The model lay only in its job's folder, so nothing can restore it.
        return PurgeState(health, damage, date, None, f"computeai models rm {version}")
    warning = _write_warning(store, version, date, purge_days)
    return PurgeState(health, damage, date, warning, _write_restoring_command(store, version))


def refuse_if_purged(store: VersionStore, version: Version) -> None:
    """Raise InputError, with the command that fetches it again, if a hub's model has lost files."""
    if not version.hub_files:
        return
    state = examine(store, version, purge_days=None, most=None)
    if state.damage:
        raise InputError(f"{version} is not whole", state.damage, state.fix)


def _has_known_purge_period(store: VersionStore, version: Version) -> bool:
    if version.linked:
        # Linked data may lie anywhere, so the site's period is known to hold only for a job's own files.
        return version.unasked
    return store.is_on_scratch


def _write_warning(store: VersionStore, version: Version, date: float | None, purge_days: int | None) -> str | None:
    sentences = []
    if date and time.time() > version.oldest + fresh_for(purge_days):
        sentences.append(f"The site may purge its files from {format_day(date)}.")
        sentences.append(f"`computeai {store.command} get {version}` copies them out.")
    if version.unasked and version.linked and version.lineage:
        sentences.append("It was left in its job's folder, since a copy would pass model_copy_max.")
        sentences.append(f"Try: computeai models add {version.lineage.job}")
    return " ".join(sentences) or None


def _describe_damage(store: VersionStore, version: Version, health: Health) -> str | None:
    may_be_purged = store.is_on_scratch or version.linked or version.hub_files
    cause = " A scratch purge may be the cause." if health.missing and may_be_purged else ""
    if not (store.content(version) / manifest.NAME).exists():
        return f"The list of its files is missing.{cause}"
    if health.is_whole:
        return None
    counts = {"missing": health.missing, "changed": health.changed}
    problems = " and ".join(f"{count:,} {condition}" for condition, count in counts.items() if count)
    checked = plural(health.checked, "file")
    if health.checked < version.files:
        checked += " sampled"
    return f"Of {checked}: {problems}, such as {health.example}.{cause}"


def _write_restoring_command(store: VersionStore, version: Version) -> str:
    project = f" --project {store.project}" if store.project else ""
    if original := re.fullmatch(r"(.*), as published", version.source):
        return f"computeai {store.command} publish {original[1]}{project}"
    source = "SOURCE" if version.source.startswith("an edit") else shlex.quote(version.source)
    link = " --link" if version.linked and store.kind == "datasets" else ""
    return f"computeai {store.command} add {source} --name {version.name}{link}{project}"
