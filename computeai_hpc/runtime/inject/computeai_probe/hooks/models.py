"""PyTorch's modules: see the script's model and its saves, and export it at the exit."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .. import saves
from ..export import forking, layouts, records
from ..export.calls import WATCHER
from ..export.ending import ENDING
from ..hooking import HookedLibrary
from ..rounds import ROUNDS

if TYPE_CHECKING:
    from ..hooking import HookedCall, Steps

LIBRARY = HookedLibrary("the export of the model", "torch", oldest=(2, 0), newest_major=2)


def hook_modules(module: Any) -> None:
    if not records.allowed_seconds():
        return
    LIBRARY.on_step_aside = WATCHER.stop
    WATCHER.on_kept = lambda: ENDING.export_at_exit(forking.export_kept_models)
    WATCHER.start(module.Module)
    ENDING.watch_exit_status()
    module.register_module_parameter_registration_hook(_make_room)
    saves.record_layout = _record_layout


def watch_optimizers(module: Any) -> None:
    if records.allowed_seconds():
        LIBRARY.wrap(module.Optimizer, "__init__", _note_optimizer)


def _note_optimizer(call: HookedCall) -> Steps:
    WATCHER.note_optimizer()
    yield


def _make_room(module: Any, name: str, parameter: Any) -> None:
    try:
        WATCHER.make_room()
    except Exception as error:
        LIBRARY.step_aside(repr(error))


def _record_layout(state: object) -> str | None:
    # A part of a larger save, as save_pretrained makes, is served as that whole.
    if ROUNDS.saves_under_way or not LIBRARY.is_hooked():
        return None
    try:
        return layouts.record(state)
    except Exception as error:
        return records.write_layout({"library": "pytorch", "problem": records.describe_error(error)})
