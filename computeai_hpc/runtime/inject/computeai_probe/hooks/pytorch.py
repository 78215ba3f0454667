"""PyTorch: torch.save, torch.load, optimizer steps and data loader workers."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from .. import contents, gpus, saves, stop
from ..given import GIVEN
from ..gpu_clock import GPU_CLOCK, IDLE_GAPS
from ..hooking import HookedLibrary
from ..optimizers import OPTIMIZERS
from ..pace import PACE
from ..rounds import ROUNDS
from ..stopwatch import STOPWATCH
from . import models

if TYPE_CHECKING:
    from ..hooking import HookedCall, Steps

LIBRARY = HookedLibrary("PyTorch", "torch", oldest=(2, 0), newest_major=2)
_TIMING = HookedLibrary("the timing of steps")


def hook_serialization(module: Any) -> None:
    LIBRARY.wrap(module, "save", _save)
    LIBRARY.wrap(module, "load", _load)


def _save(call: HookedCall) -> Steps:
    target = call.argument(1, "f")
    # Pickling a tensor also calls torch.save, into memory.
    if not saves.path_of(target):
        return
    state = call.argument(0, "obj")
    holds = contents.holds(state)
    if "optimizer" in holds:
        OPTIMIZERS.note_save(state)
    if "weights" in holds:
        call.layout = saves.record_layout(state)
    yield from saves.saving_file(call, target, "PyTorch", holds)


def _load(call: HookedCall) -> Steps:
    yield from saves.loading(call, call.argument(0, "f"), "PyTorch", is_model=contents.holds)


def hook_optimizers(module: Any) -> None:
    module.register_optimizer_step_post_hook(_count_step)
    LIBRARY.wrap(module.Optimizer, "load_state_dict", _restore)
    models.watch_optimizers(module)


def _restore(call: HookedCall) -> Steps:
    if not OPTIMIZERS.has_stepped(call.args[0]):
        GIVEN.note_new_optimizer_restored()
    yield


def _is_compiling() -> bool:
    compiler = getattr(sys.modules["torch"], "compiler", None)
    return hasattr(compiler, "is_compiling") and compiler.is_compiling()  # type: ignore[union-attr]


def _count_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    # A counter would make torch.compile compile the step anew each time.
    if _is_compiling() or not LIBRARY.is_hooked():
        return
    try:
        if not OPTIMIZERS.has_stepped(optimizer):
            gpus.check_torch(optimizer)
        ROUNDS.step()
        OPTIMIZERS.since_save.add(optimizer)
    except (OSError, TypeError) as error:
        LIBRARY.step_aside(repr(error))
    if _TIMING.is_hooked():
        _time_step(optimizer)


def _time_step(optimizer: Any) -> None:
    try:
        if not STOPWATCH.steps:
            GPU_CLOCK.follow(optimizer)
        IDLE_GAPS.collect()
        if STOPWATCH.step(optimizer):
            PACE.step()
    except Exception as error:
        _TIMING.step_aside(repr(error))


def hook_loader_workers(module: Any) -> None:
    LIBRARY.wrap(module, "_set_worker_signal_handlers", _start_worker)


def _start_worker(call: HookedCall) -> Steps:
    saves.is_loader_worker = True
    yield
    stop.shield_worker()
