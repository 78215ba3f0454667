"""One call of a framework's training loop: where it resumes from, and when it is saved."""

from __future__ import annotations

import os
import re
import time
from typing import Any, Callable, Mapping, NamedTuple

from . import autosaves, events, program, saves, stop
from .ranks import Ranks
from .rounds import ROUNDS

_SECONDS_BETWEEN_POLLS = 0.5
_MOST_STEPS_BETWEEN_POLLS = 100
_SECONDS_OF_A_SLOW_STEP = 0.1
_MOST_FINISHED_CALLS = 20  # A script that calls `fit` once for each epoch must not fill the disk.
_VARIES = re.compile(r"seed|port|time|rank|pid|(^|_)id$")


class FitDescription(NamedTuple):
    """What a hook tells about the call."""

    shapes: object  # A checkpoint of other shapes could not be loaded.
    settings: Mapping[str, object]  # A checkpoint with other numbers here is of another trial.
    origin: str | None  # The script itself asks to start from this.
    estimate_size: Callable[[], int]
    step: Callable[[], int]
    wants_newest: bool = False  # The script asked for its latest checkpoint, and the library found `origin`.


class ManagedFit:
    """Decides when one call of a training loop is saved. The hooks of its library do the saving and loading."""

    def __init__(self, library: str, call: str, model: FitDescription, device: Any = None) -> None:
        self.ranks = Ranks(device)
        self.signal = stop.HeldSignal()
        self.is_stopping = False
        self._model = model
        self._library = library
        numbers = {name: value for name, value in model.settings.items() if isinstance(value, (int, float))}
        self._shapes = program.digest(model.shapes)
        self._settings = program.digest(sorted(item for item in numbers.items() if not _VARIES.search(item[0])))
        # Every rank follows rank 0, since ranks that disagreed would hang.
        decision = (call, *self._decide(call))
        self.call, self.checkpoint, self._is_left_to_script = self.ranks.broadcast(decision)
        self.autosaves = autosaves.Autosaves(self.call, library, self.ranks, model.estimate_size)
        self.is_saved = self._can_be_saved()
        self.has_slow_steps = self.is_saved  # Until a step has been timed, a save must not wait for one.
        self.notes: dict[str, Any] = {}  # What the hooks saved beside the checkpoint that is being resumed.
        if self.checkpoint and self.checkpoint.startswith(self.autosaves.folder):
            self.notes = autosaves.read_notes(autosaves.notes_path(self.checkpoint, 0))
            self.notes.update(autosaves.read_notes(autosaves.notes_path(self.checkpoint, self.ranks.rank)))
        self._polls = 0
        self._stride = 1  # The ranks ask each other whether to save once in so many steps.
        self._countdown = 1
        self._polled_at = time.monotonic()
        self._due_at = time.monotonic() + events.orders()["save_every"]

    def _decide(self, call: str) -> tuple[str | None, bool]:
        """Return the checkpoint to resume from, and whether the script resumes this call by itself."""
        order = events.orders()["fits"].get(call)
        if not order:
            return self._find_fork_start(), False
        if self._has_script_chosen(order) or saves.loaded.intersection(order["own"]):
            return None, True
        if order["shapes"] != self._shapes or order["settings"] not in (None, self._settings):
            return None, False
        return order["checkpoint"], False

    def _find_fork_start(self) -> str | None:
        """Return the checkpoint that --from named, if this is the job's first training and the script has left it."""
        order = events.orders()["fits"].get(program.ANY)
        if not order or order["library"] != self._library or ROUNDS.steps or not program.is_first_to_train():
            return None
        # A script that has loaded the weights itself means to begin a new training with them.
        if saves.loaded and self._model.origin is None:
            return None
        checkpoint: str = order["checkpoint"]
        return checkpoint

    @property
    def order(self) -> dict[str, Any]:
        """Return the order by which the call is resumed, if it is."""
        orders = events.orders()["fits"]
        order: dict[str, Any] = orders.get(self.call) or orders[program.ANY]
        return order

    def _has_script_chosen(self, order: dict[str, Any]) -> bool:
        """Return whether the script has picked a checkpoint that a newer save of this call must not replace."""
        origin = self._model.origin
        if origin in order["own"]:
            return not self._model.wants_newest
        return origin is not None and origin != order["origin"]

    def _can_be_saved(self) -> bool:
        # Ranks that have no process group of PyTorch's cannot agree on a step.
        can_agree = self.ranks.count > 1 or events.world_size() == 1
        return can_agree and not self._is_left_to_script

    def begin(self) -> None:
        """Report the call, and have the script's own saves note their step from now on."""
        stop.is_training = self.is_saved
        saves.position_in_fit = lambda: {"call": self.call, "step": self._model.step()}
        fields = {"shapes": self._shapes, "settings": self._settings, "origin": self._model.origin}
        how = {"is_saved": self.is_saved, "by_script": self._is_left_to_script, "checkpoint": self.checkpoint}
        self._report("fit", program=program.name(), library=self._library, **how, **fields)
        if self.checkpoint and self.ranks.rank == 0:
            events.log(f"resuming {self._library} from {self.checkpoint}")

    def _report(self, event: str, **fields: object) -> None:
        if self.ranks.rank == 0:
            events.write(event, call=self.call, **fields)

    def report_resumed(self) -> None:
        """Report that the loop has taken its checkpoint, if it was given one."""
        if self.checkpoint:
            self._report("resumed", path=self.checkpoint)

    def is_due(self) -> bool:
        """Return whether to save now. Every rank calls this between the same two steps, and gets the same answer."""
        self._countdown -= 1
        if self._countdown > 0 or not self.is_saved:
            return False
        self._polls += 1
        if self._polls == 1:
            self.signal.hold()
            return False
        is_first = self.ranks.rank == 0
        seconds_a_step = self._time_steps()
        is_stopping, is_time, is_slow, stride = self.ranks.largest(
            self.signal.has_come,
            is_first and self._has_timer_run_out(),
            seconds_a_step > _SECONDS_OF_A_SLOW_STEP,
            self._next_stride(seconds_a_step) if is_first else 0,
        )
        self.is_stopping = bool(is_stopping)
        self.has_slow_steps = bool(is_slow)
        self._stride = stride
        self._countdown = stride
        return bool(is_stopping or is_time)

    def _time_steps(self) -> float:
        """Return the mean seconds of a step since the ranks last asked each other."""
        earlier = self._polled_at
        self._polled_at = time.monotonic()
        return max(self._polled_at - earlier, 1e-6) / self._stride

    def _next_stride(self, seconds_a_step: float) -> int:
        """Return the number of steps until the ranks next ask each other, which quick steps must not wait for."""
        if self.ranks.count == 1:
            return 1
        return max(1, min(int(_SECONDS_BETWEEN_POLLS / seconds_a_step), 2 * self._stride, _MOST_STEPS_BETWEEN_POLLS))

    def _has_timer_run_out(self) -> bool:
        if time.monotonic() < self._due_at:
            return False
        wait = self.autosaves.seconds_until_affordable()
        self._due_at = time.monotonic() + wait
        return wait <= 0

    def save(self, name: str, write: Callable[[str], None], notes: dict[str, Any]) -> None:
        """Save the call under this name. Every rank calls this, and `write` is given the path."""
        self.autosaves.save(name, self._model.step(), write, notes)
        self._due_at = time.monotonic() + events.orders()["save_every"]

    def is_worth_a_last_save(self) -> bool:
        """Return whether to save the finished call, so that a restart in a later stage need not train it again."""
        if not self.is_saved or not self._polls:
            return False
        is_affordable = False
        if self.ranks.rank == 0:
            folder = os.path.dirname(self.autosaves.folder)
            has_place = not os.path.isdir(folder) or len(os.listdir(folder)) < _MOST_FINISHED_CALLS
            is_affordable = has_place and self.autosaves.seconds_until_affordable() <= 0
        answers = self.ranks.largest(self.signal.has_come, is_affordable)
        return any(answers)

    def pass_on_stop(self) -> None:
        """Deliver the SIGTERM that was held back. If the script survives it, it goes on without us."""
        self.is_saved = False
        self.is_stopping = False
        self.signal.pass_on()
        self.signal.has_come = False

    def end(self, failed: bool) -> Callable[[], None] | None:
        """Let go of the call, and return what remains to be done about a SIGTERM that has not been passed on."""
        stop.is_training = False
        saves.position_in_fit = dict
        if not failed:
            self._report("fitted")
        if self.signal.has_come and not failed:
            return self.pass_on_stop
        self.signal.release()
        return None


def torch_shapes(model: Any) -> list[object]:
    """Name a PyTorch model's parameters. Their sizes are left out, because sharding changes them."""
    return [type(model).__name__, [name for name, _ in model.named_parameters()]]


def torch_size(parameters: Any, optimizers: Any, shards: int) -> int:
    """Estimate the bytes of a checkpoint of these parameters and optimizers, of which this rank has one shard."""
    tensors = list(parameters)
    for optimizer in optimizers:
        for state in getattr(optimizer, "state", {}).values():
            tensors += [value for value in state.values() if hasattr(value, "numel")]
    local = [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]
    return shards * sum(tensor.numel() * tensor.element_size() for tensor in local)
