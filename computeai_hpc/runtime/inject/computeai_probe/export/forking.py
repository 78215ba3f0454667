"""Export PyTorch models in a forked copy of the script's process.

Whatever the model's code does there, and whether it hangs or crashes, the script's own process stays as it was.
"""

from __future__ import annotations

import gc
import os
import signal
import sys
import time
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

from . import attributes, calls, memory, records
from .calls import WATCHER, ModelCall, SeenModel
from .ending import Deadline
from .records import NotExportedError

_POLL_EVERY = 0.05


class ModelAtExit(NamedTuple):
    """What the child needs of a model. It cannot read the GPU's memory, so the parent makes these copies."""

    seen: SeenModel
    calls: list[ModelCall]
    weights: dict[int, Any]  # By the id of the model's own tensor.
    attributes: attributes.Attributes


def export_kept_models(deadline: Deadline) -> None:
    WATCHER.stop()
    for seen in reversed(WATCHER.models):
        if seen.kept is not None:
            seen.notice_changes()
        if seen.kept is None or records.is_exported(seen.program):
            continue
        try:
            deadline.check()
            memory.check(calls.measure(seen.kept))
            _wait_for(_fork(_copy_to_cpu(seen)), deadline)
        except Exception as error:
            records.write_problem(seen.program, records.describe_error(error))


def _copy_to_cpu(seen: SeenModel) -> ModelAtExit:
    model = seen.kept
    weights = {id(tensor): tensor.detach().cpu() for tensor in (*model.parameters(), *model.buffers())}
    # A `forward` that training never calls is tried with what its parts were given.
    of_parts = [part.call for part in WATCHER.models if part.owner is seen and part.call]
    return ModelAtExit(seen, [seen.call] if seen.call else of_parts, weights, attributes.copy_all(model))


def _fork(model: ModelAtExit) -> int:
    if (3, 12) <= sys.version_info[:3] < (3, 12, 3):
        raise NotExportedError("Python 3.12.0 to 3.12.2 cannot fork as a script exits, though later releases can")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python and JAX warn of a fork in a process with threads.
        pid = os.fork()
    if pid:
        return pid
    try:
        _export_in_child(model)
    finally:
        os._exit(0)


def _export_in_child(model: ModelAtExit) -> None:
    try:
        _detach()
        _remove_hooks(model.seen)
        from . import tracing

        records.write_program(model.seen.program, tracing.export(model))
    except BaseException as error:
        records.write_problem(model.seen.program, records.describe_error(error))


def _remove_hooks(seen: SeenModel) -> None:
    """Remove the hooks that came after the save, as an ablation's do, and those that would log to the script's run."""
    for hooks in calls.list_forward_hooks(seen.kept):
        for key, hook in list(hooks.items()):
            if key not in seen.hooks or str(getattr(hook, "__module__", "")).startswith("wandb"):
                del hooks[key]


def _detach() -> None:
    """Keep this child from the script's log, its signal handlers, its threads and its GPU."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    sys.stdout = sys.stderr = os.fdopen(nowhere, "w")
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    with suppress(OSError), open("/proc/self/oom_score_adj", "w", encoding="ascii") as file:
        file.write("1000")
    gc.freeze()  # The script's garbage may hold the GPU's memory, or files that it would write when freed.
    torch = sys.modules["torch"]
    torch.set_num_threads(1)  # OpenMP would wait for threads that only the parent has.
    torch.cuda.is_available = lambda: False


def _wait_for(pid: int, deadline: Deadline) -> None:
    try:
        while True:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                break
            deadline.check()
            time.sleep(_POLL_EVERY)
    except ChildProcessError:
        return  # A handler of the script's has collected the child.
    except BaseException:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        raise
    if os.WIFSIGNALED(status):
        raise NotExportedError(f"the process that traced it was ended by {signal.Signals(os.WTERMSIG(status)).name}")
