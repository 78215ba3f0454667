"""See which PyTorch models the script calls, and with what.

Only the first calls after the start, and after each new optimizer, are looked at. Then PyTorch is as it was, so later
steps cost nothing. A forward hook would not do: torch.compile warns of a global one, and a pickle holds any other.
"""

from __future__ import annotations

import functools
import gc
import os
import sys
import weakref
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple

from .. import events
from . import attributes, compiler, records

_CALLS_TO_WATCH = 200
_CALLS_TO_WATCH_FORWARD = 30
_MOST_OPTIMIZERS = 100  # A script that makes one for each step must not pay for each.
_MOST_MODELS = 32
_FRAMES_TO_OWNER = 50
_WHOLE_BATCH_BYTES = 16 * 2**20  # Of a larger batch, a few rows are kept.
_ROWS_KEPT = 4
_SMALL_MODEL_BYTES = 16 * 2**20
# These pass their arguments on to the model within, which is then seen in its turn.
_PASSING_ON = {"DistributedDataParallel", "_FabricModule", "DeepSpeedEngine"}


class ModelCall(NamedTuple):
    args: Any
    kwargs: Any


class SeenModel:
    """A model that the script has called, or whose method has called one of its parts."""

    def __init__(self, model: Any) -> None:
        self.get = weakref.ref(model)
        self.kept: Any = None  # The script's own variable may be gone by the time that it exits.
        self.name = f"{type(model).__module__}.{type(model).__qualname__}"
        self.call: ModelCall | None = None
        self.is_trained = False
        self.hooks: set[int] = set()  # The model had these forward hooks when it was last saved.
        self.owner: SeenModel | None = None
        self._describe(model)

    def _describe(self, model: Any) -> None:
        self._structure = attributes.describe_structure(model)
        self.start = attributes.copy_all(model)
        self.program = attributes.name_program(self._structure, self.start)

    def notice_changes(self) -> None:
        """Take a model whose layers the script has changed for a new model, which earlier saves do not hold."""
        model = self.get()
        if attributes.describe_structure(model) == self._structure:
            return
        if self.kept is not None:
            records.write_problem(self.program, records.CHANGED)
            self.kept = None
        self._describe(model)

    def note_call(self, args: Any, kwargs: Any) -> None:
        """Keep the arguments of the first call that trains, or else of the first call."""
        model: Any = self.get()
        is_training = sys.modules["torch"].is_grad_enabled() and any(one.requires_grad for one in model.parameters())
        if self.call is None or (is_training and not self.is_trained):
            copier = attributes.ValueCopier(records.MOST_BYTES // 8)
            own_args = [copier.copy(_shorten(value)) for value in args]
            self.call = ModelCall(own_args, {name: copier.copy(_shorten(value)) for name, value in kwargs.items()})
        self.is_trained |= is_training


def _shorten(value: Any) -> Any:
    if attributes.is_dense_tensor(value) and attributes.count_bytes(value) > _WHOLE_BATCH_BYTES:
        return value[:_ROWS_KEPT]
    return dict(value) if isinstance(value, Mapping) else value


def measure(model: Any) -> int:
    """Return the bytes of a model's weights."""
    return sum(map(attributes.count_bytes, [*model.parameters(), *model.buffers()]))


def list_forward_hooks(model: Any) -> list[dict[int, Any]]:
    return [hooks for module in model.modules() for hooks in (module._forward_pre_hooks, module._forward_hooks)]


def has_forward(model: Any) -> bool:
    """Return whether the model's class defines its own `forward`."""
    origin = type(model).forward.__module__ or ""  # What torch.fx has written has none.
    return not origin.startswith(("torch.nn.modules.module", "lightning", "pytorch_lightning"))


def unwrap(model: Any) -> Any:
    while type(model).__name__ in attributes.WRAPPERS:
        model = getattr(model, attributes.WRAPPERS[type(model).__name__])
    return model


def _is_traced(args: Any) -> bool:
    """Return whether this call is being recorded or transformed, so that its inputs are not to be copied."""
    torch = sys.modules["torch"]
    if any(type(value).__module__ == "torch.fx.proxy" for value in args) or torch._C._are_functorch_transforms_active():
        return True
    return bool(torch.jit.is_tracing() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()))


def _passes_on(module: Any) -> bool:
    # Under DDP, Lightning enters training_step through a `forward` that it sets on the module.
    is_redirected = getattr(vars(module).get("forward"), "__name__", "") == "wrapped_forward"
    return is_redirected or type(module).__name__ in _PASSING_ON


def _unbind_forward(model: Any) -> None:
    """Remove the copy of its class's `forward` that Lightning leaves on a module, and that would hide a change."""
    if getattr(vars(model).get("forward"), "__func__", None) is type(model).forward:
        del vars(model)["forward"]


def _rank() -> int:
    distributed: Any = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return events.rank()


def _find_owner(model: Any) -> Any:
    """Return the outermost module whose method is calling this model, as a training_step or a `forward` does."""
    owner = None
    frame: Any = sys._getframe()
    for _ in range(_FRAMES_TO_OWNER):
        frame = frame.f_back
        if frame is None:
            break
        if frame.f_code.co_varnames[:1] == ("self",):
            caller = frame.f_locals.get("self")
            if isinstance(caller, sys.modules["torch"].nn.Module) and not _passes_on(caller):
                is_above = caller is not model and any(part is model for part in caller.modules())
                owner = unwrap(caller) if is_above else owner
    return None if owner is model else owner


class CallWatcher:
    def __init__(self) -> None:
        self.models: list[SeenModel] = []
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.is_first_rank = True
        self.on_kept: Callable[[], None] = lambda: None
        self.problem = ""  # This is why calls are no longer looked at.
        self._base: Any = None
        self._optimizers_made = 0
        self._forward_calls_left = 0
        self._calls_left = 0
        self._forwards: dict[type, Any] = {}  # These classes have our `forward` in place of their own.
        self._is_in_call = False
        self._may_hold_garbage = False
        self._dropped: set[str] = set()  # A script may build these programs again, to test its best weights.

    def __reduce__(self) -> str:
        """Let cloudpickle send a class that has our `forward`, as joblib and Ray do. A worker has its own watcher."""
        return "WATCHER"

    def start(self, base: Any) -> None:
        """Look at the next calls of modules. `base` is torch.nn.Module."""
        if self.is_first_rank:
            self._base = base
            self._calls_left = _CALLS_TO_WATCH
            base._compiled_call_impl = _call_module

    def stop(self) -> None:
        self._calls_left = 0
        if self._base:
            self._base._compiled_call_impl = None
        self.restore_forwards()

    def restore_forwards(self) -> None:
        while self._forwards:
            kind, forward = self._forwards.popitem()
            for model in (seen.get() for seen in self.models if isinstance(seen.get(), kind)):
                _unbind_forward(model)
            kind.forward = forward  # type: ignore[attr-defined]

    def forget(self) -> None:
        """Leave the models to the parent. This is called in a forked child."""
        self.stop()
        self._inherited = self.models  # A child must not free the GPU's memory.
        self.models = []

    def run(self, module: Any, function: Any, args: Any, kwargs: Any) -> Any:
        """Make a call. If it is the outermost call of a model, note it, and let nothing within it see us."""
        if self._is_in_call or not self._calls_left or _passes_on(module) or not self._note(module, args, kwargs):
            return function(*args, **kwargs)
        self._is_in_call = True
        self._base._compiled_call_impl = None
        try:
            return function(*args, **kwargs)
        finally:
            self._is_in_call = False
            self._calls_left -= 1
            self._forward_calls_left -= 1
            if self._forward_calls_left <= 0:
                self.restore_forwards()
            if self._calls_left > 0:
                self._base._compiled_call_impl = _call_module
            else:
                self.stop()

    def _note(self, module: Any, args: Any, kwargs: Any) -> bool:
        """Return whether this is a model. A loss or a transform of pictures is a module too, and has no weights."""
        try:
            if next(module.parameters(), None) is None:
                return False
            self.is_first_rank = _rank() == 0
            # Keras's layers are modules too, if it runs on PyTorch.
            if not self.is_first_rank or hasattr(type(module), "save_own_variables"):
                self.stop()
                return False
            if not _is_traced(args):
                self._see(unwrap(module)).note_call(args, kwargs)
        except Exception as error:
            self.stop()
            self.problem = records.describe_error(error)
            return False
        return True

    def find(self, model: Any) -> SeenModel | None:
        return next((seen for seen in self.models if seen.get() is model), None)

    def _see(self, model: Any, is_owner: bool = False) -> SeenModel:
        seen = self.find(model)
        if seen:
            return seen
        seen = SeenModel(model)
        recent = [other for other in self.models if other.get() is not None][-_MOST_MODELS:]
        self.models = [*(other for other in self.models if other.kept is not None or other in recent), seen]
        if seen.program in self._dropped or (events.orders()["attempt"] > 1 and records.was_saved(seen.program)):
            self.keep(seen)
        owner = None if is_owner else _find_owner(model)
        if owner is not None:
            seen.owner = self._see(owner, is_owner=True)
            if has_forward(owner):
                self._watch_forward(owner)
        return seen

    def _watch_forward(self, model: Any) -> None:
        """See the next calls of this model's `forward`, which the script may call by that name."""
        _unbind_forward(model)
        kind: Any = next(parent for parent in type(model).__mro__ if "forward" in vars(parent))
        if kind in self._forwards:
            return
        forward = kind.forward

        @functools.wraps(forward)
        @compiler.never_compiled
        def wrapper(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if compiler.is_active():
                return forward(module, *args, **kwargs)
            return self.run(module, functools.partial(forward, module), args, kwargs)

        self._forwards[kind] = forward
        self._forward_calls_left = _CALLS_TO_WATCH_FORWARD
        kind.forward = wrapper

    def watch_compiled(self, module: Any) -> None:
        """See the next calls of a module whose compile() has hidden it from us."""
        compiled = module._compiled_call_impl

        @compiler.never_compiled
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if compiler.is_active():
                return compiled(*args, **kwargs)
            if not self._calls_left:
                module._compiled_call_impl = compiled
            return self.run(module, compiled, args, kwargs)

        module._compiled_call_impl = wrapper

    def keep(self, seen: SeenModel) -> None:
        """Hold on to a saved model until the script exits, in the place of any other with the same program."""
        for other in self.models:
            if other.program == seen.program:
                other.kept = None
        size = measure(seen.get())
        if size > records.MOST_BYTES:
            records.write_problem(seen.program, f"its weights are over {records.MOST_BYTES // 2**30} GB")
            return
        seen.kept = seen.get()
        seen.hooks = {key for hooks in list_forward_hooks(seen.kept) for key in hooks}
        self._may_hold_garbage |= size > _SMALL_MODEL_BYTES
        self.on_kept()

    def make_room(self) -> None:
        """Let go of each large model that the script has let go of, since it needs the memory for another."""
        if not self._may_hold_garbage:
            return
        self._may_hold_garbage = False
        large = [seen for seen in self.models if seen.kept is not None and measure(seen.kept) > _SMALL_MODEL_BYTES]
        for seen in large:
            seen.kept = None
        if large:
            gc.collect()
        for seen in large:
            seen.kept = seen.get()
            if seen.kept is None:
                records.write_problem(seen.program, "the script dropped it before its end, and built another model")
                self._dropped.add(seen.program)
        if self._dropped:
            self.start(sys.modules["torch"].nn.Module)

    def note_optimizer(self) -> None:
        """Look at calls again, since another model may be about to train."""
        self._optimizers_made += 1
        if self._optimizers_made > _MOST_OPTIMIZERS:
            return
        self._may_hold_garbage = True
        self.make_room()
        self.start(sys.modules["torch"].nn.Module)


@compiler.never_compiled
def _call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if compiler.is_active():
        return module._call_impl(*args, **kwargs)
    return WATCHER.run(module, module._call_impl, args, kwargs)


WATCHER = CallWatcher()
os.register_at_fork(after_in_child=WATCHER.forget)
