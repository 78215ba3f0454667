"""Answers from Slurm that all of a user's commands share for a while."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files

T = TypeVar("T")


def answer(site: Site, name: str, kind: Any, ask: Callable[[], T], max_age: float | None = None) -> T:
    path = site.cached(name)
    known: tuple[float, T] | None = files.read_if_whole(path, tuple[float, kind])
    if known and abs(time.time() - known[0]) < (site.query_interval if max_age is None else max_age):
        return known[1]
    found = ask()
    with suppress(OSError):  # a dry run may find no workspace
        files.replace(path, (time.time(), found))
    return found
