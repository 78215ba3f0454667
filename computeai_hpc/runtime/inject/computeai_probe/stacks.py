"""When the launcher asks, write down where this process stands, so that a hang can be explained.

A thread does it, since a signal could disturb a healthy script, and no handler runs while a collective call waits.
The launcher asks through a file in the node's memory, which costs the shared file system nothing.
"""

from __future__ import annotations

import _thread
import atexit
import os
import sys
import time
from contextlib import suppress

from . import events
from .rounds import ROUNDS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_POLL_EVERY = 1
_BLOCKED_AFTER = 0.3
_MOST_FRAMES = 100


def watch() -> None:
    """Start the thread that answers the launcher, if the launcher may ask."""
    request = os.environ.get("COMPUTEAI_LOOK")
    if request:
        _StackWatcher(request).start()


class _StackWatcher:
    def __init__(self, request: str) -> None:
        self._request = request
        self._pid = os.getpid()
        self._main_thread = _thread.get_ident()
        self._until_exit = _thread.allocate_lock()
        self._running = _thread.allocate_lock()

    def start(self) -> None:
        self._until_exit.acquire()
        self._running.acquire()
        # The script does not find this thread in `threading`, and so never waits for it.
        _thread.start_new_thread(self._run, ())
        atexit.register(self._stop)

    def _stop(self) -> None:
        """End the thread first, since one that wakes while Python shuts down can abort it."""
        if os.getpid() == self._pid:
            self._until_exit.release()
            self._running.acquire(timeout=_POLL_EVERY)

    def _run(self) -> None:
        import _signal  # type: ignore[import-not-found]

        # Signals must go on reaching the script's own threads, also those that it waits for with sigwait.
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        answered = 0
        while not self._until_exit.acquire(timeout=_POLL_EVERY):
            # The launcher gives the look's number as the file's size.
            with suppress(Exception):
                look = os.stat(self._request).st_size
                if look > answered:
                    answered = look
                    self._answer(look)
        self._running.release()

    def _frames(self) -> list[tuple[str, int, str]]:
        frames = []
        frame: Any = sys._current_frames().get(self._main_thread)
        while frame:
            if not frame.f_code.co_filename.startswith(os.path.dirname(__file__)):
                frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
            frame = frame.f_back
        return frames[:_MOST_FRAMES][::-1]

    def _answer(self, look: int) -> None:
        import json

        host = os.uname().nodename
        answer = {
            "look": look,
            "rank": events.rank(),
            "host": host,
            "pid": self._pid,
            "frames": self._frames(),
            "steps": ROUNDS.steps,
            "is_helper": "multiprocessing" in " ".join(getattr(sys, "orig_argv", ())),
        }
        # Reading NCCL's record asks CUDA, which would spoil a graph that a healthy script is capturing.
        time.sleep(_BLOCKED_AFTER)
        is_blocked = self._frames() == answer["frames"]
        # These are PyTorch's private functions, and the stack is of use without them.
        with suppress(Exception):
            _add_process_groups(answer, is_blocked)
        folder = os.path.join(os.path.dirname(events.FOLDER), "stacks")
        os.makedirs(folder, exist_ok=True)
        draft = f"{folder}/.{host}-{self._pid}"
        with open(draft, "w", encoding="ascii") as file:
            json.dump(answer, file)
        os.replace(draft, f"{folder}/{host}-{self._pid}.json")


def _add_process_groups(answer: dict[str, Any], with_nccl: bool) -> None:
    """Add the last collective call of each of PyTorch's process groups, from its flight recorder."""
    import json

    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_initialized():
        return
    answer["rank"] = distributed.get_rank()
    answer["world_size"] = distributed.get_world_size()
    calls = dict.fromkeys(distributed.distributed_c10d._world.pg_names.values(), (0, ""))
    compiled = sys.modules["torch"]._C._distributed_c10d
    dumpers = ["_dump_fr_trace_json"]
    if with_nccl:
        dumpers.append("_dump_nccl_trace_json")
    for name in dumpers:
        recorded = json.loads(getattr(compiled, name)()) if hasattr(compiled, name) else {}
        for entry in recorded.get("entries", ()):
            if not entry["is_p2p"]:
                calls[entry["process_group"][0]] = (entry["collective_seq_id"], entry["profiling_name"])
    answer["collectives"] = calls
