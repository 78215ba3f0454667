"""PyTorch's DataLoader: time the waits for its batches, and for the start of its workers."""

from __future__ import annotations

import functools
import sys
import time
from _thread import get_ident
from typing import Any

from .. import saves
from ..gpu_clock import GPU_CLOCK, IDLE_GAPS
from ..hooking import HookedLibrary
from ..pace import PACE
from ..stopwatch import STOPWATCH

LIBRARY = HookedLibrary("the DataLoader", "torch", oldest=(2, 0), newest_major=2)


def hook_loader(module: Any) -> None:
    module.DataLoader.__iter__ = _timed(module.DataLoader.__iter__, "num_workers")
    module._BaseDataLoaderIter.__next__ = _timed(module._BaseDataLoaderIter.__next__, "_num_workers")


def _timed(function: Any, workers: str) -> Any:
    """Wrap a method that runs for each batch, more cheaply than HookedLibrary.wrap does."""
    torch = sys.modules["torch"]

    @functools.wraps(function)
    def wrapper(owner: Any) -> Any:
        # torch.compile must find nothing here to compile. A loader within a dataset is part of the outer one's wait.
        if getattr(getattr(torch, "compiler", None), "is_compiling", bool)() or STOPWATCH.is_fetching:
            return function(owner)
        if get_ident() != STOPWATCH.thread or saves.is_loader_worker or not LIBRARY.is_hooked():
            return function(owner)
        began = time.monotonic()
        mark = _begin(began)
        STOPWATCH.is_fetching = True
        try:
            return function(owner)
        finally:
            STOPWATCH.is_fetching = False
            _end(began, mark, getattr(owner, workers, 0), getattr(owner, "_num_yielded", 0) == 1)

    return wrapper


def _begin(now: float) -> Any:
    try:
        return IDLE_GAPS.begin(now) if GPU_CLOCK.is_in_use() else None
    except Exception as error:
        LIBRARY.step_aside(repr(error))
        return None


def _end(began: float, mark: Any, workers: int, is_first_batch: bool) -> None:
    now = time.monotonic()
    try:
        STOPWATCH.begin_with_batch(began)
        IDLE_GAPS.end(mark, now - began, int(workers))
        if is_first_batch and workers:
            PACE.first_batches.append(now - began)
        STOPWATCH.fetched(now)
    except Exception as error:
        LIBRARY.step_aside(repr(error))
