"""safetensors: save_file and load_file, for each framework."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .. import contents, saves
from ..hooking import HookedLibrary, version

if TYPE_CHECKING:
    from ..hooking import HookedCall, Steps

LIBRARY = HookedLibrary("safetensors", "safetensors", oldest=(0, 3), newest_major=0)


def hook_files(module: Any) -> None:
    LIBRARY.wrap(module, "save_file", _save)
    LIBRARY.wrap(module, "load_file", _load)


def _save(call: HookedCall) -> Steps:
    tensors = call.argument(0, "tensors") or call.kwargs.get("tensor_dict")
    holds = contents.holds(tensors)
    if holds and call.function.__module__.endswith("torch"):
        call.layout = saves.record_layout(tensors)
    by_rename = version("safetensors") >= (0, 8)
    yield from saves.saving_file(call, call.argument(1, "filename"), "safetensors", holds, by_rename)


def _load(call: HookedCall) -> Steps:
    yield from saves.loading(call, call.argument(0, "filename"), "safetensors", is_model=contents.holds)
