"""Sample a rank's own work: the time of a step, less its waits for other ranks.

The hooks are only put in once a process group of several ranks has made its first step.
"""

from __future__ import annotations

import functools
import os
import sys
import time
from _thread import get_ident
from collections import deque
from typing import Any, Callable, NamedTuple, Sequence

from .gpu_clock import GPU_CLOCK, seconds_between
from .hooking import HookedLibrary
from .ranks import Ranks
from .stopwatch import STOPWATCH

LIBRARY = HookedLibrary("the waits between ranks")
_COLLECTIVES = (
    *("all_gather", "all_gather_into_tensor", "all_gather_object", "all_reduce", "all_to_all", "all_to_all_single"),
    *("barrier", "broadcast", "broadcast_object_list", "gather", "recv", "reduce", "reduce_scatter_tensor"),
    "_broadcast_coalesced",  # DistributedDataParallel sends its buffers with this.
)
_MOST_SAMPLES = 90
_THINNING = 3  # It is odd, so that the samples of a script which alternates two kinds of step have both.
_MOST_WAITS = 2000


class _Sample(NamedTuple):
    step: float
    data: float
    own: float


class _SampledStep:
    """The marks of one step: its beginning, its end, and those of its waits."""

    def __init__(self) -> None:
        self.is_on_gpu = GPU_CLOCK.is_in_use()
        self.is_spoilt = False
        self.waits: list[tuple[Any, Any]] = []
        self._saving = STOPWATCH.saving
        self._data = -STOPWATCH.data
        self._began = self.mark()
        self._ended: Any = None

    def mark(self) -> Any:
        """Return the present time, as the device that trains sees it."""
        if not self.is_on_gpu:
            return time.monotonic()
        try:
            self.is_spoilt = self.is_spoilt or GPU_CLOCK.is_capturing()
            return None if self.is_spoilt else GPU_CLOCK.mark()
        except Exception as error:
            self.is_spoilt = True
            LIBRARY.step_aside(repr(error))
            return None

    def end(self) -> None:
        self._ended = self.mark()
        self._data += STOPWATCH.data
        self.is_spoilt = self.is_spoilt or self._saving != STOPWATCH.saving

    def read(self) -> _Sample | None:
        """Return the step's seconds, or None until the GPU has done it."""
        spans = [(self._began, self._ended), *self.waits]
        if not self.is_on_gpu:
            step, *waits = [ended - began for began, ended in spans]
        elif not GPU_CLOCK.is_capturing() and all(mark.query() for span in spans for mark in span):
            step, *waits = [seconds_between(began, ended) for began, ended in spans]
        else:
            return None
        return _Sample(step, self._data, max(step - sum(waits), 0.0))


class PaceSampler:
    """Keeps samples that are spread evenly over all the steps so far, so they get rarer as the run goes on."""

    def __init__(self) -> None:
        self._is_hooked = False
        self.forget()

    def forget(self) -> None:
        """Leave the samples to the parent. This is called in a forked child."""
        self.open: _SampledStep | None = None  # It is also None during a wait, so that no wait is counted twice.
        self.first_batches: deque[float] = deque(maxlen=_MOST_SAMPLES)  # No worker can prefetch these.
        self._is_on = False
        self._stride = 1
        self._samples: list[_Sample] = []
        self._pending: deque[_SampledStep] = deque(maxlen=_MOST_SAMPLES)

    def step(self) -> None:
        """End the step that was sampled, and begin the next one if it is due."""
        if STOPWATCH.steps == 1 and Ranks().count > 1:
            self._begin()
        if not self._is_on or not LIBRARY.is_hooked():
            return
        if self.open:
            self.open.end()
            if not self.open.is_spoilt:
                self._pending.append(self.open)
            self.open = None
        while self._pending and self._take(self._pending[0].read()):
            self._pending.popleft()
        if STOPWATCH.steps % self._stride == 0:
            self.open = _SampledStep()

    def _begin(self) -> None:
        self._is_on = True
        STOPWATCH.describe_pace = self._describe
        if self._is_hooked:
            return
        self._is_hooked = True
        torch = sys.modules["torch"]
        _wrap(torch.autograd, "backward", _run_backward)
        for name in _COLLECTIVES:
            if hasattr(torch.distributed, name):
                _wrap(torch.distributed, name, _run_collective)

    def _take(self, sample: _Sample | None) -> bool:
        if sample is None:
            return False
        self._samples.append(sample)
        if len(self._samples) >= _MOST_SAMPLES:
            self._samples = self._samples[_THINNING - 1 :: _THINNING]
            self._stride *= _THINNING
        return True

    def _describe(self) -> dict[str, object] | None:
        if not self._samples:
            return None
        steps, data, own = zip(*self._samples)
        return {
            "samples": len(steps),
            "step": _quartile(steps, 2),
            "data": _quartile(data, 2),
            "own": [_quartile(own, number) for number in (1, 2, 3)],
            "first_batch": _quartile(self.first_batches, 2) if self.first_batches else None,
        }


def _quartile(values: Sequence[float], number: int) -> float:
    return sorted(values)[len(values) * number // 4]


def _wrap(module: Any, name: str, run: Callable[..., Any]) -> None:
    """Have `run` call a function during the sampled steps, out of sight of torch.compile."""
    function = getattr(module, name)
    is_compiling = getattr(getattr(sys.modules["torch"], "compiler", None), "is_compiling", bool)
    dynamo = sys.modules.get("torch._dynamo")
    hidden = dynamo.disable(run) if dynamo else run

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or PACE.open is None or get_ident() != STOPWATCH.thread:
            return function(*args, **kwargs)
        step = PACE.open
        PACE.open = None
        try:
            return hidden(step, function, args, kwargs)
        finally:
            # The last step has no end, and the script may go on to evaluate for hours.
            PACE.open = step if len(step.waits) < _MOST_WAITS else None

    if dynamo:
        dynamo.eval_frame.skip_code(wrapper.__code__)  # type: ignore[attr-defined]
    setattr(module, name, wrapper)


def _run_collective(step: _SampledStep, function: Any, args: Any, kwargs: Any) -> Any:
    began = step.mark()
    result = function(*args, **kwargs)
    step.waits.append((began, step.mark()))
    return result


def _run_backward(step: _SampledStep, function: Any, args: Any, kwargs: Any) -> Any:
    """Count the end of a backward pass as a wait, since the gradients' all-reduce is awaited there."""
    marks = [step.mark()]
    hook = _after_gradients(args[0] if args else None, lambda: marks.append(step.mark()))
    try:
        result = function(*args, **kwargs)
    finally:
        if hook:
            hook.remove()
    step.waits.append((marks[-1], step.mark()))
    return result


def _after_gradients(loss: Any, callback: Callable[[], None]) -> Any:
    """Have the backward pass call this once it has computed the gradients, before the callbacks that others queue."""
    node = getattr(loss, "grad_fn", None)
    compiled = sys.modules.get("torch._dynamo.compiled_autograd")
    if node is None or getattr(compiled, "compiled_autograd_enabled", False):
        return None
    engine = sys.modules["torch"].autograd.Variable._execution_engine
    return node.register_prehook(lambda gradients: engine.queue_callback(callback))


PACE = PaceSampler()
os.register_at_fork(after_in_child=PACE.forget)
