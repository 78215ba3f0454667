"""Answers from Slurm that all of a user's commands share for a while."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files, log

T = TypeVar("T")
# A dry run plans several requests, and before the first submit there is no workspace to hold its answers.
_unstored: dict[Path, tuple[float, Any]] = {}


def answer(site: Site, name: str, kind: Any, ask: Callable[[], T], max_age: float | None = None) -> T:
    """Return the cached answer of this name, or call `ask` if that is older than `max_age` seconds.

    `kind` is the type of the answer. The default age is the site's query interval.
    """
    if max_age is None:
        max_age = site.query_interval
    path = site.cached(name)
    cached: tuple[float, T] | None = files.read_if_whole(path, tuple[float, kind]) or _unstored.get(path)
    if cached:
        asked_at, cached_answer = cached
        if abs(time.time() - asked_at) < max_age:
            return cached_answer
    found = ask()
    store(path, (time.time(), found))
    if not path.exists():
        _unstored[path] = (time.time(), found)
    return found


def store(path: Path, record: object) -> None:
    """Write a cache file if that is possible. Before the first submit, there is no workspace to hold it."""
    with log.on_error(f"cannot write the cache {path}", OSError), suppress(FileNotFoundError):
        files.replace(path, record)
