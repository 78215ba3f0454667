"""DeepSpeed: the engine's save_checkpoint and load_checkpoint."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from .. import saves
from ..hooking import HookedLibrary

if TYPE_CHECKING:
    from ..hooking import HookedCall, Steps

LIBRARY = HookedLibrary("DeepSpeed", "deepspeed", oldest=(0, 9), newest_major=0)


def hook_engine(module: Any) -> None:
    LIBRARY.wrap(module.DeepSpeedEngine, "save_checkpoint", _save)
    LIBRARY.wrap(module.DeepSpeedEngine, "load_checkpoint", _load)


def _save(call: HookedCall) -> Steps:
    tag = call.argument(2, "tag")
    if tag is None:
        tag = f"global_step{call.args[0].global_steps}"
    yield from saves.saving(call, f"{call.argument(1, 'save_dir')}/{tag}", "DeepSpeed", saves.EVERYTHING)


def _load(call: HookedCall) -> Steps:
    began = time.time()
    yield
    # It returns the path of one part, or None if there was nothing to load.
    part = None if call.failed else saves.path_of(call.result[0])
    if part:
        saves.report_load(part.rpartition("/")[0], "DeepSpeed", began)
