"""Accelerate: save_state and load_state."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .. import saves
from ..hooking import HookedLibrary

if TYPE_CHECKING:
    from ..hooking import HookedCall, Steps

LIBRARY = HookedLibrary("Accelerate", "accelerate", oldest=(0, 20), newest_major=1)


def hook_accelerator(module: Any) -> None:
    LIBRARY.wrap(module.Accelerator, "save_state", _save)
    LIBRARY.wrap(module.Accelerator, "load_state", _load)


def _save(call: HookedCall) -> Steps:
    accelerator = call.args[0]
    folder = call.argument(1, "output_dir")
    if accelerator.project_configuration.automatic_checkpoint_naming:
        folder = f"{accelerator.project_dir}/checkpoints/checkpoint_{accelerator.save_iteration}"
    holds = saves.EVERYTHING if accelerator._optimizers else {"weights"}
    yield from saves.saving(call, folder, "Accelerate", holds)


def _load(call: HookedCall) -> Steps:
    # With no argument it picks a folder itself, and the loads of that folder's files are recorded.
    yield from saves.loading(call, call.argument(1, "input_dir"), "Accelerate")
