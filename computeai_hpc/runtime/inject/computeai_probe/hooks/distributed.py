"""PyTorch's distributed checkpoints. Saves in the background go through the same function."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .. import contents, saves
from ..hooking import HookedLibrary

if TYPE_CHECKING:
    from ..hooking import HookedCall, Steps

LIBRARY = HookedLibrary("distributed checkpoints", "torch", oldest=(2, 2), newest_major=2)


def hook_saver(module: Any) -> None:
    LIBRARY.wrap(module, "_save_state_dict", _save)


def hook_loader(module: Any) -> None:
    LIBRARY.wrap(module, "_load_state_dict", _load)


def _save(call: HookedCall) -> Steps:
    folder = getattr(call.argument(1, "storage_writer"), "path", None)
    holds = contents.holds(call.argument(0, "state_dict")) or {"weights"}
    yield from saves.saving(call, folder, "distributed checkpoints", holds)


def _load(call: HookedCall) -> Steps:
    folder = getattr(call.argument(1, "storage_reader"), "path", None)
    yield from saves.loading(call, folder, "distributed checkpoints")
