"""Trace a PyTorch model with torch.export, and keep the graph only if it gives the model's own answers."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING, Any, Callable, Dict, NamedTuple

import computeai_graph
import torch

from . import attributes, graph_text, invocation, on_cpu, recurrent
from .invocation import Invocation
from .records import NotExportedError

if TYPE_CHECKING:
    from .calls import ModelCall
    from .forking import ModelAtExit

# PyTorch takes a size of 1 to be fixed, and a small size makes the checks quick.
_TRACED_BATCH = 3
_TRACED_LENGTH = 7
_CHECKED_BATCHES = (2, 5)
_LARGEST_CHECKED_BATCH = 64
_TOLERANCE = 1e-4  # This is a share of an output's largest value.


class OpenAxis(NamedTuple):
    """A size that may vary, such as that of the batch."""

    dimension: int
    inputs: tuple[int, ...]  # These inputs have it.
    seen: int  # Training gave this size.
    traced: int


Sizes = Dict[OpenAxis, int]


def _find_axis(example: list[Any], dimension: int, traced: int) -> OpenAxis:
    seen = example[0].shape[dimension]
    inputs = [at for at, tensor in enumerate(example) if tensor.shape[dimension : dimension + 1] == (seen,)]
    return OpenAxis(dimension, tuple(inputs), seen, traced)


def _list_plans(example: list[Any]) -> list[list[OpenAxis]]:
    """Return the sets of sizes to try to leave open, the most useful first."""
    first = example[0]
    if first.ndim == 0:
        raise NotExportedError("its first input is a single number, and no batch")
    batch = _find_axis(example, 0, _TRACED_BATCH)
    if first.ndim != 2 or first.is_floating_point() or first.shape[1] < 3:
        return [[batch]]
    # These are tokens. At its full length, a model's masks are taken whole, which would fix the length.
    length = _find_axis(example, 1, min(first.shape[1] - 1, _TRACED_LENGTH))
    return [[batch, length], [batch], [length]]


def _resize(example: list[Any], sizes: Sizes) -> list[Any]:
    """Return new tensors of these sizes, made of the example's rows."""
    tensors = [tensor.clone(memory_format=torch.contiguous_format) for tensor in example]
    for axis, size in sizes.items():
        for at in axis.inputs:
            tensors[at] = tensors[at].index_select(axis.dimension, torch.arange(size) % axis.seen)
    return tensors


def _agree(own: Any, other: Any) -> bool:
    if own.shape != other.shape or own.dtype != other.dtype:
        return False
    if not own.is_floating_point():
        return bool(own.equal(other))
    scale = float(own.nan_to_num(0, 0, 0).abs().max()) if own.numel() else 0
    return bool(torch.allclose(own, other, rtol=0, atol=_TOLERANCE * scale))


def _list_edge_sizes(size: Any, largest: int) -> set[int]:
    """Return sizes at which the model's code may take another path than it took in the trace."""
    import sympy

    symbol = size.node.expr
    environment = size.node.shape_env
    edges = set()
    for guard in (guard.expr for guard in environment.guards if symbol in guard.expr.free_symbols):
        hints = getattr(environment, "backed_var_to_val", None) or environment.var_to_val
        near = {abs(int(number)) + step for number in guard.atoms(sympy.Integer) for step in (-1, 0, 1)}
        tried = sorted(one for one in near.union(range(2, 18)) if 2 <= one <= largest)
        broken = (one for one in tried if not guard.xreplace({**hints, symbol: sympy.Integer(one)}))
        edges.add(next(broken, 2))
    return edges


def _find_upper_bound(size: Any) -> int | None:
    upper = size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(upper) if upper < 2**31 else None


class Tracer:
    """Exports one way of calling a model."""

    def __init__(self, at_exit: ModelAtExit, call: ModelCall) -> None:
        self._at_exit = at_exit
        self._model = at_exit.seen.kept
        part = self._model
        while not self._choose_call(part, call):
            part, call = invocation.find_inner_call(self._model, part, call)

    def _choose_call(self, part: Any, call: ModelCall) -> bool:
        """Take the call that gives this part's answers, and return whether it gives any beside a loss."""
        self._take_call(Invocation(self._model, part, call, has_targets=True))
        # Without a loss, labels are what the answers depend on, as in a conditional generator.
        if self._call.gives_loss:
            try:
                self._take_call(Invocation(self._model, part, call, has_targets=False))
            except NotExportedError:
                self._take_call(Invocation(self._model, part, call, has_targets=True))
        return bool(self._output_names)

    def _take_call(self, call: Invocation) -> None:
        self._call = call
        self._example = call.example
        self._reset(self._at_exit.attributes)
        self._output_names = call.choose_outputs(self._make_small_example())

    def _make_small_example(self) -> list[Any]:
        """Return few rows, if the model takes the example's first size for that of a batch."""
        for plan in _list_plans(self._example):
            small = _resize(self._example, {axis: axis.traced for axis in plan})
            try:
                self._call.answer([tensor.clone() for tensor in small])
            except Exception as error:
                problem = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
            else:
                return small
        raise NotExportedError(f"it does not run on a CPU with a batch of another size ({problem})")

    def _reset(self, values: attributes.Attributes) -> None:
        on_cpu.set_attributes(self._model, values, self._at_exit.attributes)
        torch.manual_seed(0)  # A model may sample even in eval mode.

    def _answer(self, sizes: Sizes, values: attributes.Attributes) -> tuple[Any, ...]:
        self._reset(values)
        answers: tuple[Any, ...] = self._call(_resize(self._example, sizes))
        if any(answer.isnan().any() for answer in answers):
            raise NotExportedError("its last weights give NaN, so the export could not be checked")
        return answers

    def _check_training_changed_only_weights(self, sizes: Sizes) -> None:
        start = self._at_exit.seen.start
        end = self._at_exit.attributes
        describe = attributes.describe_value
        changed = [key for key, value in end.items() if describe(value) != describe(start.get(key))]
        if changed and not all(map(_agree, self._answer(sizes, end), self._answer(sizes, start))):
            labels = dict.fromkeys(re.sub(r"^\.+(self\.)?", "", ".".join(key)) for key in changed)
            names = ", ".join(list(labels)[:5])
            raise NotExportedError(
                f"its answers depend on values that training changed, and no state_dict has: {names}"
            )

    def _check_options_change_nothing(self) -> None:
        """Refuse a model that the script calls with other options than its defaults, if those change its answers."""
        if not self._call.options:
            return
        example = self._make_small_example()
        self._reset(self._at_exit.attributes)
        own = self._call([tensor.clone() for tensor in example])[0]
        self._reset(self._at_exit.attributes)
        if not any(_agree(own, other) for _, other in self._call.answer(example, self._call.options)):
            names = ", ".join(self._call.options)
            raise NotExportedError(f"its answers depend on optional arguments that are not tensors: {names}")

    def export(self) -> dict[str, Any]:
        """Return the program of the first plan that works."""
        self._check_options_change_nothing()
        errors = []
        for plan in _list_plans(self._example):
            try:
                return self._export_with(plan)
            except Exception as error:
                errors.append(error)
        raise errors[0]

    def _export_with(self, plan: list[OpenAxis]) -> dict[str, Any]:
        traced = {axis: axis.traced for axis in plan}
        self._check_training_changed_only_weights(traced)
        exported = self._trace(traced)
        unchanged = list(attributes.list_tensors(on_cpu.widen(self._at_exit.seen.start)))
        writer = graph_text.GraphWriter(exported, self._call.input_names, self._output_names, unchanged)
        # The checks run the very text that a server will.
        program: dict[str, Any] = json.loads(json.dumps(writer.write(), allow_nan=False))
        weights = {**dict(self._model.named_parameters(remove_duplicate=False))}
        weights.update(self._model.named_buffers(remove_duplicate=False))
        graph = computeai_graph.build(program["graph"], weights, "cpu")
        used = [self._call.input_names.index(tensor["name"]) for tensor in program["inputs"]]
        self._run_graph: Callable[[list[Any]], Any] = lambda tensors: graph(*(tensors[at] for at in used))
        program["graph"]["limits"] = []
        for axis in plan:
            size = writer.get_input_size(axis.inputs[0], axis.dimension)
            least, most = self._check_axis(axis, size, traced)
            names = [self._call.input_names[at] for at in axis.inputs if at in used]
            program["graph"]["limits"] += [[name, axis.dimension, least, most] for name in names]
        return program

    def _trace(self, sizes: Sizes) -> Any:
        shapes: list[dict[int, Any]] = [{} for _ in self._example]
        for axis in sizes:
            for at in axis.inputs:
                shapes[at][axis.dimension] = torch.export.Dim.AUTO
        self._reset(self._at_exit.seen.start)
        export = getattr(torch.export, "export_for_training", torch.export.export)
        with recurrent.kept_whole():
            return export(self._call, (_resize(self._example, sizes),), dynamic_shapes=(shapes,), strict=False)

    def _gives_own_answers(self, sizes: Sizes) -> bool:
        own = self._answer(sizes, self._at_exit.seen.start)
        torch.manual_seed(0)
        return all(map(_agree, own, self._run_graph(_resize(self._example, sizes))))

    def _works_at(self, sizes: Sizes) -> bool:
        try:
            return self._gives_own_answers(sizes)
        except Exception:
            return False

    def _check_axis(self, axis: OpenAxis, size: Any, traced: Sizes) -> tuple[int, int | None]:
        """Compare the graph with the model at several sizes, and return the least and the most that it takes."""
        if isinstance(size, int) or not size.node.expr.is_Symbol:
            raise NotExportedError("its code fixes the size of the batch")
        upper = _find_upper_bound(size)
        if axis.dimension == 0:
            checked = {*_CHECKED_BATCHES, *_list_edge_sizes(size, _LARGEST_CHECKED_BATCH)}
        else:
            checked = {2, axis.seen, *_list_edge_sizes(size, axis.seen)}
        if upper is not None:
            upper = max(upper, axis.seen)
        others = dict.fromkeys(traced, 2)
        for one in sorted(one for one in checked if upper is None or one <= upper):
            if not self._gives_own_answers({**others, axis: one}):
                raise NotExportedError(f"the export did not give the model's own answers at a size of {one}")
        least = 1 if self._works_at({**traced, axis: 1}) else 2
        if axis.dimension == 0 and least > 1:
            raise NotExportedError("the export did not give the model's own answer for a single example")
        return least, upper


def export(at_exit: ModelAtExit) -> dict[str, Any]:
    """Return a model's program. This changes the model and PyTorch, so it is only for a forked child."""
    _old_tensors = on_cpu.prepare(at_exit.seen.kept, at_exit.weights)
    errors: list[Exception] = []
    for call in at_exit.calls:
        try:
            return Tracer(at_exit, call).export()
        except Exception as error:
            errors.append(error)
    raise errors[0] if errors else NotExportedError("the probe did not see what its forward method is given")
