"""PyTorch's modules: see the script's model and its saves, and export it at the exit."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .. import saves
from ..export import compiler, forking, layouts, records
from ..export.calls import WATCHER
from ..export.ending import ENDING
from ..hooking import HookedLibrary, version
from ..rounds import ROUNDS

if TYPE_CHECKING:
    from ..hooking import HookedCall, Steps

LIBRARY = HookedLibrary("the export of the model", "torch", oldest=(2, 0), newest_major=2)
_OLDEST_TO_EXPORT = (2, 5)


def _is_too_old() -> bool:
    return version("torch.version") < _OLDEST_TO_EXPORT


def hook_compiler(module: Any) -> None:
    compiler.tell_compiler()


def hook_modules(module: Any) -> None:
    if not records.allowed_seconds():
        return
    saves.record_layout = _record_layout
    if _is_too_old():
        return
    LIBRARY.on_step_aside = WATCHER.stop
    WATCHER.on_kept = lambda: ENDING.export_at_exit(forking.export_kept_models)
    WATCHER.start(module.Module)
    ENDING.watch_exit_status()
    module.register_module_parameter_registration_hook(_make_room)
    LIBRARY.wrap(module.Module, "compile", _watch_compiled)


def _watch_compiled(call: HookedCall) -> Steps:
    yield
    if not call.failed:
        WATCHER.watch_compiled(call.args[0])


def hook_scripting(module: Any) -> None:
    if records.allowed_seconds():
        LIBRARY.wrap(module, "create_script_module", _hide_from_torchscript)


def _hide_from_torchscript(call: HookedCall) -> Steps:
    WATCHER.restore_forwards()
    yield


def watch_optimizers(module: Any) -> None:
    if records.allowed_seconds() and not _is_too_old():
        LIBRARY.wrap(module.Optimizer, "__init__", _note_optimizer)


def _note_optimizer(call: HookedCall) -> Steps:
    WATCHER.note_optimizer()
    yield
    if not call.failed:
        WATCHER.optimizers.add(call.args[0])


def _make_room(module: Any, name: str, parameter: Any) -> None:
    try:
        WATCHER.make_room()
    except Exception as error:
        LIBRARY.step_aside(repr(error))


def _record_layout(state: object) -> str | None:
    # A part of a larger save, as save_pretrained makes, is served as that whole.
    if ROUNDS.saves_under_way or not LIBRARY.is_hooked():
        return None
    if _is_too_old():
        return records.write_layout({"library": "pytorch", "problem": "that needs PyTorch 2.5 or newer"})
    try:
        return layouts.record(state)
    except Exception as error:
        return records.write_layout({"library": "pytorch", "problem": records.describe_error(error)})
