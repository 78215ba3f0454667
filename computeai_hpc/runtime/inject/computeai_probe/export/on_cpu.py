"""Make the forked copy of a model run on the CPU, in eval mode and full precision, with no compiler."""

from __future__ import annotations

from typing import Any

import torch
import torch._dynamo
from torch.overrides import TorchFunctionMode

from . import attributes, calls
from .attributes import OPAQUE, Attributes

_CPU = torch.device("cpu")
_HALVES = (torch.float16, torch.bfloat16)


def widen(value: Any) -> Any:
    """Return a copied value with its 16-bit tensors in 32 bits."""
    if isinstance(value, dict):
        return {key: widen(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map(widen, value))
    return value.float() if torch.is_tensor(value) and value.dtype in _HALVES else value


def _redirect(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value in _HALVES:
        return torch.float32
    is_gpu_name = isinstance(value, str) and value.partition(":")[0] in ("cuda", "mps", "xpu")
    return _CPU if is_gpu_name or isinstance(value, torch.device) else value


class KeepOnCpu(TorchFunctionMode):  # type: ignore[misc]
    """Gives the CPU and 32 bits to code that asks for a GPU or for 16 bits by name."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name == "cuda":
            return args[0]
        if name in ("half", "bfloat16"):
            return args[0].float()
        kwargs = dict(kwargs or {})
        if kwargs.get("device") is not None:
            kwargs["device"] = _CPU
        if "dtype" in kwargs:
            kwargs["dtype"] = _redirect(kwargs["dtype"])
        if name == "to":
            # A bare number there is a GPU's, as in x.to(rank).
            args = [args[0], *(_CPU if type(value) is int else _redirect(value) for value in args[1:])]
        return function(*args, **kwargs)


def prepare(model: Any, weights: dict[int, Any]) -> list[Any]:
    """Put the CPU's copies of the weights into the model. Return the old tensors, which a child must not free."""
    _turn_off_modes()
    old = [*model.parameters(), *model.buffers(), attributes.find_settings(model)]
    old += [dict(vars(module)) for module in model.modules()]
    parameters = {
        id(weight): torch.nn.Parameter(widen(weights[id(weight)]), weight.requires_grad)
        for weight in model.parameters()
    }
    buffers = {id(buffer): widen(weights[id(buffer)]) for buffer in model.buffers()}
    for module in model.modules():
        for name, weight in list(module._parameters.items()):
            if weight is not None:
                setattr(module, name, parameters[id(weight)])
        for name, buffer in list(module._buffers.items()):
            module._buffers[name] = buffers.get(id(buffer))
        _remove_wrappers(module)
        _keep_lengths_open(module)
    model.eval()
    return old


def _turn_off_modes() -> None:
    torch.set_grad_enabled(False)
    torch._dynamo.config.disable = True
    if hasattr(torch.compiler, "set_stance"):
        torch.compiler.set_stance("force_eager")
    torch.autocast.__enter__ = lambda self: self
    torch.autocast.__exit__ = lambda *_: False
    torch.set_autocast_enabled("cpu", False)
    torch.set_default_device(None)
    # These two shortcuts of PyTorch's transformer go by a mask's values, and the long way gives the same answers.
    torch.backends.mha.set_fastpath_enabled(False)
    torch.nn.modules.transformer._detect_is_causal_mask = lambda mask, is_causal=None, size=None: is_causal is True


def _measure_length(value: Any) -> Any:
    return value.shape[0] if torch.is_tensor(value) and value.ndim else len(value)


def _keep_lengths_open(module: Any) -> None:
    """Let the model's code take len() of a tensor. Python's own returns an int, which would fix that size."""
    names = getattr(type(module).forward, "__globals__", None)
    if names is not None and not type(module).__module__.startswith("torch."):
        names.setdefault("len", _measure_length)


def _remove_wrappers(module: Any) -> None:
    own = vars(module)
    own.pop("_compiled_call_impl", None)
    if "_original_forward" in own:  # Accelerate has put autocast around it.
        own["forward"] = own["_original_forward"]
    if calls.unwrap(module) is not module:
        own["forward"] = calls.unwrap(module).__call__


def set_attributes(model: Any, values: Attributes, later: Attributes) -> None:
    """Give the model these attributes, and remove those that it has only in `later`."""
    modules = dict(model.named_modules())
    copier = attributes.ValueCopier()
    for path, name in {**later, **values}:
        if path not in modules or later.get((path, name)) is OPAQUE or values.get((path, name)) is OPAQUE:
            continue
        module = modules[path]
        place = module._buffers if name in module._buffers else vars(module)
        if (path, name) in values:
            place[name] = widen(copier.copy(values[path, name]))
        else:
            place.pop(name, None)
    for label, setting in attributes.find_settings(model).items():
        key = (attributes.ELSEWHERE, label)
        if values.get(key, OPAQUE) is not OPAQUE and later.get(key) is not OPAQUE:
            setting.replace(widen(copier.copy(values[key])))
