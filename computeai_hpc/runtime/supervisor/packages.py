"""Notice that the packages of a job's Python have changed since it was submitted."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from computeai_hpc.common import files
from computeai_hpc.storage.workspace.history import AttemptRecords, TaskRecords
from computeai_hpc.storage.workspace.records import PackagesChanged

Listing = dict[str, list[str]]  # Each folder of packages, with the names of its .dist-info folders.
_MOST_CHANGES = 50


def _listed(folder: str) -> list[str]:
    return sorted(name for name in files.names_in(Path(folder)) if name.endswith((".dist-info", ".egg-info")))


def list_packages(python: str, home: Path) -> Listing:
    """List a Python's packages without running it, which would double the time of a submit."""
    prefix = Path(python).parent.parent
    prefixes = [prefix]
    if not (prefix / "pyvenv.cfg").exists():
        prefixes += [prefix / "local", home / ".local"]
    folders = [folder for top in prefixes for folder in top.glob("lib/python3*/*-packages")]
    return {str(folder): _listed(str(folder)) for folder in folders}


def _versions(names: Iterable[str]) -> dict[str, str]:
    found: dict[str, set[str]] = {}
    for name in names:
        package, _, version = name.rpartition(".")[0].partition("-")
        found.setdefault(re.sub(r"[_.]+", "-", package).lower(), set()).add(version.partition("-")[0])
    return {package: " and ".join(sorted(versions)) for package, versions in found.items()}


def _changes(before: Iterable[str], after: Iterable[str]) -> list[str]:
    old = _versions(before)
    new = _versions(after)
    moved = [f"{name} {old[name]} to {new[name]}" for name in sorted(old.keys() & new) if old[name] != new[name]]
    removed = [f"{name} {old[name]} removed" for name in sorted(old.keys() - new)]
    added = [f"{name} {new[name]} added" for name in sorted(new.keys() - old)]
    return (moved + removed + added)[:_MOST_CHANGES]


def _at_submit(history: TaskRecords) -> Listing | None:
    """Return the listing of the first submission that named the Python which the job has now."""
    python = history.plan.program.command[0]
    first = min(number for number, one in history.submissions.items() if one.plan.program.command[0] == python)
    return files.read_if_whole(history.folder.request(first, "packages.json"), Listing)


def _seen_by_the_probe(attempt: AttemptRecords) -> list[str]:
    folder = attempt.folder.packages
    return [line for name in files.names_in(folder) for line in files.read_text(folder / name).splitlines()]


def compare(history: TaskRecords, attempt: AttemptRecords) -> PackagesChanged | None:
    """Return what has changed for this attempt, which may be nothing, or None while that is not known."""
    if listing := _at_submit(history):
        before = [name for names in listing.values() for name in names]
        after = [name for folder in listing if os.path.isdir(folder) for name in _listed(folder)]
        # A node that lacks the whole environment fails, and says so itself.
        return PackagesChanged(changes=_changes(before, after) if after else [])
    # Modules and conda choose the Python inside the job, so its first attempt is the earliest that is known.
    for earlier in history.attempts:
        if earlier.number < attempt.number and (before := _seen_by_the_probe(earlier)):
            after = _seen_by_the_probe(attempt)
            return PackagesChanged(changes=_changes(before, after), since_attempt=earlier.number) if after else None
    return PackagesChanged()
