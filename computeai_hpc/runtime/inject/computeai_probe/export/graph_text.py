"""Write the graph that torch.export has traced as plain data. computeai_graph.py reads it.

torch.export.save is no use here: it keeps the weights and the example inputs, and loading its file unpickles.
"""

from __future__ import annotations

import base64
import math
from typing import Any, Collection

import computeai_graph
import torch

from . import attributes, recurrent
from .records import NotExportedError

_MOST_CONSTANT_BYTES = 32 * 2**20
_PREFIX = "model."  # An Invocation has the model under this name.
_TORCH_VALUES = (torch.dtype, torch.layout, torch.memory_format)
# A GPU's kernel may lay its result out otherwise than the CPU's did, and then `view` would fail.
_REPLACED = {"aten.view.default": "aten.reshape.default", "aten._unsafe_view.default": "aten.reshape.default"}


def _describe(name: str, value: Any) -> dict[str, Any]:
    shape = [size if isinstance(size, int) else -1 for size in value.shape]
    return {"name": name, "dtype": str(value.dtype)[len("torch.") :], "shape": shape}


def _name_operator(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        name = str(target)
        if target.namespace == recurrent.NAMESPACE:
            name = f"aten.{name.split('.')[1]}.input"
    else:
        name = target.__name__
    name = _REPLACED.get(name, name)
    try:
        computeai_graph.find_operator(name)
    except ValueError:
        raise NotExportedError(f"it uses {name}, which is not one of PyTorch's plain operators") from None
    return name


def _is_needed_for_itself(node: Any) -> bool:
    """Return whether a step matters although no other step takes its result."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags
    return bool(node.target._schema.is_mutable or is_random or "_assert_scalar" in str(node.target))


class GraphWriter:
    def __init__(self, exported: Any, input_names: list[str], output_names: list[str], unchanged: list[Any]) -> None:
        """Take a traced program, and the tensors outside the state_dict that the model had before it trained."""
        self._exported = exported
        self._output_names = output_names
        self._unchanged = unchanged
        self._nodes = list(exported.graph.nodes)
        self._specs = {spec.arg.name: spec for spec in exported.graph_signature.input_specs}
        given = [node for node in self._nodes if node.name in exported.graph_signature.user_inputs]
        self._inputs = dict(zip(given, input_names))
        self._numbers: dict[Any, int] = {}
        self._constant_bytes = 0

    def get_input_size(self, at: int, dimension: int) -> Any:
        return list(self._inputs)[at].meta["val"].shape[dimension]

    def write(self) -> dict[str, Any]:
        """Return the graph with its inputs and outputs. An input that only the loss needed is left out."""
        results = self._nodes[-1].args[0]
        if len(results) != len(self._output_names):
            raise NotExportedError("it changes its buffers or its inputs even in eval mode")
        self._take_sizes_from_needed_input(results)
        needed = self._find_needed(results)
        steps = []
        for node in filter(needed.__contains__, self._nodes):
            steps.append(self._write_step(node))
            self._numbers[node] = len(self._numbers)
        return {
            "inputs": [_describe(name, node.meta["val"]) for node, name in self._inputs.items() if node in needed],
            "outputs": [_describe(name, node.meta["val"]) for name, node in zip(self._output_names, results)],
            "weights": [step["weight"] for step in steps if "weight" in step],
            "graph": {"steps": steps, "results": self._write_value(results)},
        }

    def _take_sizes_from_needed_input(self, results: Any) -> None:
        """Keep the targets from being needed only for the size of the batch, which another input has too."""
        sizes = [node for node in self._nodes if str(node.target) == "aten.sym_size.int"]
        sizes = [node for node in sizes if node.args[0] in self._inputs]
        for given in self._find_needed(results, sizes).intersection(self._inputs):
            own = [str(size) for size in given.meta["val"].shape]
            for node in sizes:
                if str(node.meta["val"]) in own:
                    node.args = (given, own.index(str(node.meta["val"])))

    def _find_needed(self, results: Any, passed_over: Collection[Any] = ()) -> set[Any]:
        needed = set(results)
        for node in reversed(self._nodes[:-1]):
            if node in passed_over:
                continue
            if node in needed or (_is_needed_for_itself(node) and not self._only_compares_sizes(node)):
                needed.add(node)
                needed.update(node.all_input_nodes)
        return needed

    @staticmethod
    def _only_compares_sizes(node: Any) -> bool:
        """Return whether this asserts that a size equals itself, as is left once two inputs share one size."""
        if "_assert_scalar" not in str(node.target) or getattr(node.args[0].target, "__name__", "") != "eq":
            return False
        sides = {str(side.meta["val"]) if hasattr(side, "meta") else str(side) for side in node.args[0].args}
        return len(sides) == 1

    def _write_step(self, node: Any) -> dict[str, Any]:
        if node in self._inputs:
            return {"input": self._inputs[node]}
        if node.op == "placeholder":
            return self._write_tensor(node)
        if node.op != "call_function":
            raise NotExportedError("it has a branch or a loop of torch.cond's kind, or turns gradients on")
        kwargs = {name: self._write_value(value) for name, value in node.kwargs.items()}
        return {"call": _name_operator(node.target), "args": self._write_value(node.args), "kwargs": kwargs}

    def _write_tensor(self, node: Any) -> dict[str, Any]:
        spec = self._specs[node.name]
        name = spec.target[len(_PREFIX) :] if spec.target.startswith(_PREFIX) else spec.target
        if spec.kind.name == "PARAMETER" or (spec.kind.name == "BUFFER" and spec.persistent):
            return {"weight": _describe(name, node.meta["val"])}
        tensor = self._exported.constants[spec.target].detach()
        is_made_by_forward = all("lift_fresh" in str(user.target) for user in node.users)
        if not is_made_by_forward and not any(_is_same(tensor, other) for other in self._unchanged):
            raise NotExportedError(f'it uses a tensor, "{name}", that training may have changed and no state_dict has')
        self._constant_bytes += attributes.count_bytes(tensor)
        if self._constant_bytes > _MOST_CONSTANT_BYTES:
            raise NotExportedError(f"it has over {_MOST_CONSTANT_BYTES // 2**20} MB of tensors outside its state_dict")
        numbers = base64.b64encode(tensor.numpy().tobytes()).decode()
        return {"constant": _describe(name, tensor), "numbers": numbers}

    def _write_value(self, value: Any) -> Any:
        if isinstance(value, torch.fx.Node):
            return {"step": self._numbers[value]}
        if isinstance(value, (list, tuple)):
            return [self._write_value(item) for item in value]
        if isinstance(value, torch.device):
            return {"device": None}
        if isinstance(value, _TORCH_VALUES):
            return {"torch": str(value)[len("torch.") :]}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if not isinstance(value, attributes.PLAIN):
            raise NotExportedError(f"its graph has a value of the type {type(value).__name__}")
        return value


def _is_same(tensor: Any, other: Any) -> bool:
    return bool(tensor.dtype == other.dtype and tensor.equal(other))
