"""torchrun: give the workers their time to save, in releases that always kill them after 30 seconds."""

from __future__ import annotations

import os
import signal
from typing import TYPE_CHECKING, Any

from ..hooking import HookedLibrary

if TYPE_CHECKING:
    from ..hooking import HookedCall, Steps

LIBRARY = HookedLibrary("torchrun", "torch", oldest=(2, 0), newest_major=2)


def hook_agent(module: Any) -> None:
    LIBRARY.wrap(module.LocalElasticAgent, "_shutdown", _shut_down)


def _shut_down(call: HookedCall) -> Steps:
    workers = call.args[0]._pcontext
    seconds = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
    # The signal is named only where torchrun itself has had one.
    if workers and seconds and call.argument(1, "death_sig") == signal.SIGTERM:
        workers.close(signal.SIGTERM, int(seconds))
    yield
