"""Orbax: its checkpointers, which its manager uses too."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .. import events, saves
from ..hooking import HookedLibrary
from ..rounds import ROUNDS

if TYPE_CHECKING:
    from ..hooking import HookedCall, Steps

LIBRARY = HookedLibrary("Orbax", "orbax.checkpoint", oldest=(0, 10), newest_major=0)
_in_the_background: dict[str, saves.SaveInProgress] = {}


def hook_checkpointer(module: Any) -> None:
    LIBRARY.wrap(module.Checkpointer, "save", _save)
    LIBRARY.wrap(module.Checkpointer, "restore", _restore)


def hook_async_checkpointer(module: Any) -> None:
    LIBRARY.wrap(module.AsyncCheckpointer, "save", _start_save)
    LIBRARY.wrap(module._AsyncManager, "_thread_func", _finish_save)


def _has_optimizer(tree: Any, depth: int = 6) -> bool:
    """Look for Optax's state in a tree, or in the arguments that wrap one."""
    if type(tree).__module__.startswith("optax") or hasattr(tree, "opt_state"):
        return True
    if not depth:
        return False
    if isinstance(tree, Mapping):
        if any(str(key) in ("opt_state", "optimizer", "optimizer_state") for key in tree):
            return True
        branches = list(tree.values())
    elif isinstance(tree, (list, tuple)):
        branches = list(tree)
    else:
        branches = [vars(tree).get("item")] if hasattr(tree, "__dict__") else []
    return any(_has_optimizer(branch, depth - 1) for branch in branches[:64])


def _begin(call: HookedCall) -> saves.SaveInProgress | None:
    path = saves.path_of(call.argument(1, "directory"))
    if path is None or (os.path.exists(path) and not call.kwargs.get("force")):
        return None
    has_optimizer = _has_optimizer([call.args[2:], call.kwargs])
    save = saves.SaveInProgress(path, "Orbax", saves.EVERYTHING if has_optimizer else {"weights"})
    # Orbax removes the old folder before it writes the new one.
    if events.rank() == 0:
        for top, _, names in os.walk(path):
            for name in names:
                ROUNDS.protect(f"{top}/{name}", vacate=False)
    return save


def _save(call: HookedCall) -> Steps:
    save = _begin(call)
    yield
    if save:
        save.end(call.failed)


def _start_save(call: HookedCall) -> Steps:
    # The call would wait for the save before it too, and it is the call that reports that one's errors.
    thread = call.args[0]._async_manager._thread
    if thread:
        thread.join()
    save = _begin(call)
    if save:
        _in_the_background[save.path] = save
        yield
        if call.failed and save.path in _in_the_background:
            del _in_the_background[save.path]
            save.end(failed=True)


def _finish_save(call: HookedCall) -> Steps:
    yield
    save = _in_the_background.pop(saves.path_of(call.argument(1, "directory")) or "", None)
    if save:
        save.end(failed=call.failed or not os.path.isdir(save.path))


def _restore(call: HookedCall) -> Steps:
    yield from saves.loading(call, call.argument(1, "directory"), "Orbax")
