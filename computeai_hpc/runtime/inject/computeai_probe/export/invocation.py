"""Work out how a trained model is called for its answers: without targets, and without the loss around it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from typing import Any, Iterator

import torch

from . import calls, layouts, on_cpu
from .attributes import OPAQUE, PLAIN, ValueCopier
from .calls import ModelCall
from .records import MOST_BYTES, NotExportedError

_TARGETS = re.compile(r"(.*_)?(targets?|labels?)|ys?|y_true|gt")
_TRAINING_FLAG = re.compile(r"(is_?)?train(ing)?")


def name_tensors(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield the tensors in an argument or a result, each with a name."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if torch.is_tensor(value):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from name_tensors(item, re.sub(r"\W", "_", str(key), flags=re.ASCII))
    elif isinstance(value, (list, tuple)):
        for at, item in enumerate(value):
            yield from name_tensors(item, f"{name}_{at}")


def _fill(value: Any, tensors: Iterator[Any]) -> Any:
    """Return an argument with other tensors in the places of its own."""
    if isinstance(value, dict):
        return {key: _fill(item, tensors) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)([_fill(item, tensors) for item in value])
    return next(tensors) if torch.is_tensor(value) else value


def _has_loose_number(value: Any) -> bool:
    if isinstance(value, (list, tuple, dict)):
        return any(map(_has_loose_number, value.values() if isinstance(value, dict) else value))
    return not (value is None or isinstance(value, str) or torch.is_tensor(value))


def _bind(module: Any, call: ModelCall, has_targets: bool) -> inspect.BoundArguments:
    """Return the arguments without the optional ones that are no tensors, and perhaps without optional targets."""
    signature = inspect.signature(module.forward)
    bound = signature.bind(*call.args, **call.kwargs)
    for name, value in list(bound.arguments.items()):
        parameter = signature.parameters[name]
        is_optional = parameter.default is not parameter.empty
        has_tensors = any(True for _ in name_tensors(value, name))
        is_unwanted = not has_tensors or (not has_targets and _TARGETS.fullmatch(name))
        if is_optional and value is not OPAQUE and is_unwanted:
            del bound.arguments[name]
        elif isinstance(value, str) or _has_loose_number(value):
            # It may differ from call to call, and an export would fix it at what one step of training gave.
            raise NotExportedError(f'its argument "{name}" is not a tensor')
    return bound


def _find_options(module: Any, call: ModelCall) -> dict[str, Any]:
    """Return the plain values that the script gave in the place of defaults, but for a flag that says it trains."""
    signature = inspect.signature(module.forward)
    options = {}
    for name, value in signature.bind(*call.args, **call.kwargs).arguments.items():
        default = signature.parameters[name].default
        if default is not signature.empty and isinstance(value, PLAIN) and value != default:
            options[name] = value
    return {name: value for name, value in options.items() if not _TRAINING_FLAG.fullmatch(name)}


def _make_distinct(names: list[str]) -> list[str]:
    return [name if names.count(name) == 1 else f"{name}_{at}" for at, name in enumerate(names)]


class Invocation(torch.nn.Module):  # type: ignore[misc]
    """Calls a model, or a part of it, with a flat list of tensors, and returns a flat tuple."""

    def __init__(self, model: Any, part: Any, call: ModelCall, has_targets: bool) -> None:
        super().__init__()
        self.model = model
        self._call_part = part.__call__
        self._bound = _bind(part, call, has_targets)
        self.options = _find_options(part, call)
        named = [pair for name, value in self._bound.arguments.items() for pair in name_tensors(value, name)]
        if not named:
            raise NotExportedError("it takes no tensor")
        self.input_names = _make_distinct([name for name, _ in named])
        self.example = [on_cpu.widen(tensor) for _, tensor in named]  # Training gave these.
        self.kept_outputs: list[int] = []
        self.gives_loss = False

    def answer(self, tensors: list[Any], options: dict[str, Any] | None = None) -> list[tuple[str, Any]]:
        """Return every tensor that the model gives, with its name."""
        arguments = _fill({**self._bound.arguments, **(options or {})}, iter(tensors))
        bound = inspect.BoundArguments(self._bound.signature, arguments)
        with on_cpu.KeepOnCpu():
            result = self._call_part(*bound.args, **bound.kwargs)
        return list(name_tensors(result, "output"))

    def choose_outputs(self, tensors: list[Any]) -> list[str]:
        """Keep the outputs that are more than one number for a whole batch, as a loss is. Return their names."""
        named = self.answer([tensor.clone() for tensor in tensors])
        self.kept_outputs = [at for at, (_, tensor) in enumerate(named) if tensor.numel() > 1]
        self.gives_loss = len(self.kept_outputs) < len(named)
        names = [named[at][0] for at in self.kept_outputs]
        if len(names) == 1 and names[0].startswith("output_"):
            return ["output"]
        return _make_distinct([f"output_{name}" if name in self.input_names else name for name in names])

    def forward(self, tensors: list[Any]) -> tuple[Any, ...]:
        named = self.answer(tensors)
        return tuple(named[at][1] for at in self.kept_outputs)


def find_inner_call(model: Any, part: Any, call: ModelCall) -> tuple[Any, ModelCall]:
    """Return the model within a wrapper that gives only a loss, with the arguments that the wrapper passes to it."""
    trained = {id(weight) for weight in layouts.list_trained_weights(model).values()}
    children = map(calls.unwrap, part.children())
    inner = [child for child in children if trained <= {id(weight) for weight in child.parameters()}]
    made: list[ModelCall] = []

    def note(module: Any, args: Any, kwargs: Any) -> None:
        made.append(ModelCall(*ValueCopier(MOST_BYTES).copy([list(args), kwargs])))

    if len(inner) == 1:
        handle = inner[0].register_forward_pre_hook(note, with_kwargs=True)
        with on_cpu.KeepOnCpu():
            part(*on_cpu.widen(call.args), **on_cpu.widen(call.kwargs))
        handle.remove()
    if not made:
        raise NotExportedError("it returns only a loss, and calls no one part that has all of its trained weights")
    return inner[0], made[0]
