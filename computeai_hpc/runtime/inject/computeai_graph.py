"""Build a PyTorch function from an exported graph. The probe checks an export with this, and a server runs it.

A graph is plain data, and may be a colleague's. It can name only arithmetic and PyTorch's own tensor operators.
"""

from __future__ import annotations

import base64
import math
import operator
import re
from typing import Any

import torch

_ARITHMETIC = "add sub mul truediv floordiv mod pow neg pos eq ne lt le gt ge and_ or_ getitem"
_FUNCTIONS = {name: getattr(operator, name) for name in _ARITHMETIC.split()}
_FUNCTIONS.update({name: getattr(math, name) for name in ("ceil", "floor", "trunc", "sqrt")})
_OF_SIZES = re.compile(r"sym_(float|int|max|min|not|ite|sum|sqrt)|_sym_sqrt")
_OF_TENSORS = re.compile(r"aten\.(\w+)\.(\w+)", re.ASCII)
_REACHING_OUTSIDE = ("from_file", "save", "_print", "warn")


def find_operator(name: str) -> Any:
    """Return the function of a step, or raise ValueError if a graph may not call it."""
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    if _OF_SIZES.fullmatch(name):
        return getattr(torch, name)
    parts = _OF_TENSORS.fullmatch(name)
    if parts and parts[1] not in _REACHING_OUTSIDE:
        found = getattr(getattr(torch.ops.aten, parts[1], None), parts[2], None)
        if isinstance(found, torch._ops.OpOverload):
            return found
    raise ValueError(f"the export calls {name}, which is no tensor operator of PyTorch {torch.__version__}")


def find_constant(name: str, kinds: Any = (torch.dtype, torch.layout, torch.memory_format)) -> Any:
    """Return a value such as torch.float32 by its name."""
    found = vars(torch).get(name)
    if not isinstance(found, kinds):
        raise ValueError(f"the export names torch.{name}, which is no type or layout of PyTorch {torch.__version__}")
    return found


def _read_value(value: Any, nodes: list[Any], device: str) -> Any:
    if isinstance(value, list):
        return [_read_value(item, nodes, device) for item in value]
    if not isinstance(value, dict):
        return value
    if "step" in value:
        return nodes[value["step"]]
    if "device" in value:
        return torch.device(device)
    if "float" in value:
        return float(value["float"])
    return find_constant(value["torch"])


def _read_tensor(step: dict[str, Any], weights: dict[str, Any]) -> Any:
    described = step.get("weight") or step["constant"]
    dtype = find_constant(described["dtype"], torch.dtype)
    if "constant" in step:
        numbers = bytearray(base64.b64decode(step["numbers"]))
        flat = torch.frombuffer(numbers, dtype=dtype) if numbers else torch.empty(0, dtype=dtype)
        return flat.reshape(described["shape"])
    weight = weights[described["name"]]
    if list(weight.shape) != described["shape"]:
        raise ValueError(f'the weight "{described["name"]}" has shape {list(weight.shape)}, not {described["shape"]}')
    return weight.detach().to(dtype)


def _add_call(graph: Any, step: dict[str, Any], nodes: list[Any], device: str) -> Any:
    # torch.fx writes these names into Python code.
    if not all(name.isidentifier() for name in step["kwargs"]):
        raise ValueError("the export has an argument whose name is no name")
    args = tuple(_read_value(step["args"], nodes, device))
    kwargs = {name: _read_value(value, nodes, device) for name, value in step["kwargs"].items()}
    return graph.call_function(find_operator(step["call"]), args, kwargs)


def build(text: dict[str, Any], weights: dict[str, Any], device: str) -> Any:
    """Return a module that takes the graph's inputs in order, and returns a tuple. Every weight must be given."""
    graph = torch.fx.Graph()
    holder = torch.nn.Module()
    inputs = {at: graph.placeholder(f"input_{at}") for at, step in enumerate(text["steps"]) if "input" in step}
    nodes: list[Any] = []
    for at, step in enumerate(text["steps"]):
        if at in inputs:
            nodes.append(inputs[at])
        elif "call" in step:
            nodes.append(_add_call(graph, step, nodes, device))
        else:
            holder.register_buffer(f"tensor_{at}", _read_tensor(step, weights).to(device))
            nodes.append(graph.get_attr(f"tensor_{at}"))
    graph.output(tuple(_read_value(text["results"], nodes, device)))
    return torch.fx.GraphModule(holder, graph)
