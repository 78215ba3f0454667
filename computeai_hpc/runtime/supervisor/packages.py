"""Notice that the packages of a job's Python have changed since it was submitted."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from computeai_hpc.common import files
from computeai_hpc.storage.workspace.records import PackagesChanged

if TYPE_CHECKING:
    from computeai_hpc.storage.workspace.attempts import AttemptRecords
    from computeai_hpc.storage.workspace.history import TaskRecords

Listing = dict[str, list[str]]  # This has each folder of packages, with the names of its .dist-info folders.
_MOST_CHANGES = 50


def list_packages(python: str, home: Path) -> Listing:
    """List a Python's packages without running it, which would double the time of a submit."""
    prefix = Path(python).parent.parent
    prefixes = [prefix]
    if not (prefix / "pyvenv.cfg").exists():
        prefixes += [prefix / "local", home / ".local"]
    folders = [folder for top in prefixes for folder in top.glob("lib/python3*/*-packages")]
    return {str(folder): _list_distributions(folder) for folder in folders}


def compare(history: TaskRecords, attempt: AttemptRecords) -> PackagesChanged | None:
    """Return what has changed for this attempt, which may be nothing, or None while that is not known."""
    listing = read_listing_at_submit(history)
    if listing:
        return _compare_with_submit(listing)
    # Modules and conda choose the Python inside the job, so its first attempt is the earliest that is known.
    return _compare_with_earlier_attempt(history, attempt)


def _list_distributions(folder: Path) -> list[str]:
    return sorted(name for name in files.names_in(folder) if name.endswith((".dist-info", ".egg-info")))


def read_listing_at_submit(history: TaskRecords) -> Listing | None:
    """Return the listing of the first submission that named the Python which the job has now."""
    python = history.plan.program.command[0]
    submissions = history.submissions.items()
    first = min(number for number, submission in submissions if submission.plan.program.command[0] == python)
    return files.read_if_whole(history.folder.request(first, "packages.json"), Listing)


def _compare_with_submit(listing: Listing) -> PackagesChanged:
    before = []
    after = []
    for folder, names in listing.items():
        before += names
        if os.path.isdir(folder):
            after += _list_distributions(Path(folder))
    if not after:
        # A node that lacks the whole environment fails, and says so itself.
        return PackagesChanged()
    return PackagesChanged(changes=_describe_changes(before, after))


def _compare_with_earlier_attempt(history: TaskRecords, attempt: AttemptRecords) -> PackagesChanged | None:
    for earlier in history.attempts:
        if earlier.number >= attempt.number:
            break
        before = read_probe_listing(earlier)
        if not before:
            continue
        after = read_probe_listing(attempt)
        if not after:
            return None
        return PackagesChanged(changes=_describe_changes(before, after), since_attempt=earlier.number)
    return PackagesChanged()


def read_probe_listing(attempt: AttemptRecords) -> list[str]:
    """Return the names of the .dist-info folders that the attempt's Pythons found."""
    folder = attempt.folder.packages
    return [line for name in files.names_in(folder) for line in files.read_text(folder / name).splitlines()]


def parse_versions(names: Iterable[str]) -> dict[str, str]:
    """Return each package's version, from names such as torch-2.4.0.dist-info."""
    found: dict[str, set[str]] = {}
    for name in names:
        stem = name.rpartition(".")[0]
        package, _, rest = stem.partition("-")
        version = rest.partition("-")[0]
        normalised = re.sub(r"[_.]+", "-", package).lower()
        found.setdefault(normalised, set()).add(version)
    return {package: " and ".join(sorted(versions)) for package, versions in found.items()}


def _describe_changes(before: Iterable[str], after: Iterable[str]) -> list[str]:
    old = parse_versions(before)
    new = parse_versions(after)
    moved = [f"{name} {old[name]} to {new[name]}" for name in sorted(old.keys() & new) if old[name] != new[name]]
    removed = [f"{name} {old[name]} removed" for name in sorted(old.keys() - new)]
    added = [f"{name} {new[name]} added" for name in sorted(new.keys() - old)]
    return (moved + removed + added)[:_MOST_CHANGES]
