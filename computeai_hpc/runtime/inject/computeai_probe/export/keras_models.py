"""Export a Keras model, also a subclass, as a graph of Keras's own layers.

TensorFlow and JAX do not survive a fork, so this runs in the script's process, under a timer.
"""

from __future__ import annotations

import inspect
import json
import math
import os
import re
import signal
import sys
import tempfile
import weakref
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, Iterator

from .. import events
from . import records
from .ending import ENDING, Deadline
from .records import NotExportedError

_MOST_MODELS = 10
_MOST_BYTES_OF_EARLIER_MODELS = 64 * 2**20
_CHECKED_BATCHES = (1, 5)
_CHECKED_LENGTH = 32  # This stands for any other size that varies.
_POLL_EVERY = 0.2
_TOLERANCE = 1e-4
_BOOKKEEPING = re.compile("_|stop_|compiled|steps_per_execution|training|built")

_kept: dict[str, Any] = {}  # The saved models by the names of their programs, the latest last.
_fitted_on: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _describe(name: str, tensor: Any) -> dict[str, Any]:
    dtype = sys.modules["keras"].backend.standardize_dtype(tensor.dtype)
    return {"name": name, "dtype": dtype, "shape": [-1, *(int(size or -1) for size in list(tensor.shape)[1:])]}


def note_fit(model: Any, data: Any) -> None:
    """Note the types of a model's inputs, which a subclass does not record. None of the data is kept."""
    if hasattr(data, "element_spec"):
        data = data.element_spec[0] if isinstance(data.element_spec, tuple) else data.element_spec
    leaves = sys.modules["keras"].tree.flatten(data) if isinstance(data, (dict, tuple)) else [data]
    if isinstance(data, list):
        leaves = data[:100]
    if all(hasattr(leaf, "dtype") for leaf in leaves):
        _fitted_on[model] = [getattr(leaf.dtype, "name", str(leaf.dtype)).rpartition(".")[2] for leaf in leaves]


def _measure(model: Any) -> int:
    return 4 * sum(math.prod(weight.shape) for weight in model.weights)


def _name_program(model: Any) -> str:
    parts = []
    for layer in model._flatten_layers():
        try:
            config = json.dumps(layer.get_config(), default=lambda value: type(value).__name__)
        except Exception:  # A subclass need not have a configuration.
            config = ""
        config = re.sub(r'"trainable": \w+', "", config)
        plain = {name: value for name, value in vars(layer).items() if isinstance(value, (int, float, str))}
        own = {name: value for name, value in plain.items() if not _BOOKKEEPING.match(name)}
        parts.append((type(layer).__qualname__, config, own, [tuple(weight.shape) for weight in layer.weights]))
    return records.digest(parts)


def record(model: Any, path: str) -> str | None:
    """Write the layout of a model that is being saved, and return its name."""
    if not records.allowed_seconds() or events.rank() or not path.endswith((".keras", ".weights.h5")):
        return None
    if path.startswith(f"{events.orders()['task']}/autosaves/"):
        return None
    program = _name_program(model)
    _keep(model, program)
    name = f"{type(model).__module__}.{type(model).__qualname__}"
    return records.write_layout({"library": "keras", "model": name, "program": program})


def keep_if_saved_before(model: Any) -> None:
    """Have a model exported whose checkpoints are all from earlier attempts."""
    if events.orders()["attempt"] > 1 and not events.rank():
        program = _name_program(model)
        if records.was_saved(program):
            _keep(model, program)


def _keep(model: Any, program: str) -> None:
    if _measure(model) > records.MOST_BYTES:
        records.write_problem(program, f"its weights are over {records.MOST_BYTES // 2**30} GB")
        return
    _kept.pop(program, None)
    while len(_kept) >= _MOST_MODELS or sum(map(_measure, _kept.values())) > _MOST_BYTES_OF_EARLIER_MODELS:
        oldest = next(iter(_kept))
        del _kept[oldest]
        records.write_problem(oldest, "the script went on to save other models")
    _kept[program] = model
    ENDING.export_at_exit(_export_kept_models)


def _export_kept_models(deadline: Deadline) -> None:
    for program, model in reversed(list(_kept.items())):
        try:
            deadline.check()
            if _name_program(model) != program:
                raise NotExportedError(records.CHANGED)
            with _quietly_until(deadline):
                fields = _export(model)
            records.write_program(program, fields)
        except _OverdueError as error:
            records.write_problem(program, str(error))
        except Exception as error:
            records.write_problem(program, records.describe_error(error))


class _OverdueError(BaseException):
    """Keras catches any Exception from a layer, and tries in another way."""


@contextmanager
def _quietly_until(deadline: Deadline) -> Iterator[None]:
    def check(*_: object) -> None:
        try:
            deadline.check()
        except NotExportedError as error:
            raise _OverdueError(error) from None

    with ExitStack() as cleanup:
        nowhere = cleanup.enter_context(open(os.devnull, "w", encoding="utf-8"))
        cleanup.enter_context(redirect_stdout(nowhere))
        cleanup.enter_context(redirect_stderr(nowhere))
        cleanup.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, check) or signal.SIG_DFL)
        cleanup.callback(signal.setitimer, signal.ITIMER_REAL, 0)
        signal.setitimer(signal.ITIMER_REAL, _POLL_EVERY, _POLL_EVERY)
        yield


def _make_inputs(model: Any) -> Any:
    """Return symbolic inputs, in the structure that the model takes."""
    keras = sys.modules["keras"]
    functional = getattr(model, "_functional", None) or model
    if hasattr(functional, "_inputs_struct"):
        return keras.tree.map_structure(
            lambda own: keras.Input(own.shape[1:], dtype=own.dtype, name=own.name), functional._inputs_struct
        )
    shapes = list((model._build_shapes_dict or {}).values())
    if len(shapes) != 1:
        raise NotExportedError("Keras has not recorded the shape of its input")
    types = iter(_fitted_on.get(model, ()))

    def make(shape: Any) -> Any:
        dtype = next(types, "float32")
        return keras.Input(tuple(shape[1:]), dtype="float32" if dtype.startswith("float") else dtype)

    inputs = keras.tree.map_shape_structure(make, shapes[0])
    named = inputs.items() if isinstance(inputs, dict) else ()
    for name, tensor in named:
        tensor.name = name
    return inputs


def _call_directly(layer: Any, *args: Any, **kwargs: Any) -> Any:
    if "training" in inspect.signature(layer.call).parameters and len(args) < 2:
        kwargs["training"] = False
    return layer.call(*args, **kwargs)


def _trace(model: Any, inputs: Any) -> Any:
    """Return a functional model with the same layers. The script's own classes, and inner models, are opened up."""
    keras = sys.modules["keras"]
    layers = list(model._flatten_layers())
    opened = {
        type(one) for one in layers if isinstance(one, keras.Model) or not type(one).__module__.startswith("keras.")
    }
    with ExitStack() as cleanup:
        for kind in opened:
            if "__call__" not in vars(kind):
                kind.__call__ = _call_directly
                cleanup.callback(delattr, kind, "__call__")
        outputs = _call_directly(model, inputs)
    flat = keras.tree.flatten(outputs)
    names = sorted(outputs) if isinstance(outputs, dict) and len(outputs) == len(flat) else None
    return keras.Model(keras.tree.flatten(inputs), flat), names


def _locate_weights(model: Any) -> dict[int, str]:
    """Return the name that each variable has in a saved file, by the variable's id."""
    saving = sys.modules["keras.src.saving.saving_lib"]
    groups: dict[str, dict[str, Any]] = {}
    store = object.__new__(saving.H5IOStore)
    store.h5_file = True  # Keras tests the store by its file, and none is to be written.
    store.make = lambda path, **_: groups.setdefault(path, {})
    saving._save_state(model, weights_store=store, assets_store=None, inner_path="", visited_saveables=set())
    return {id(value): f"{path}/vars/{key}" for path, group in groups.items() for key, value in group.items()}


def _make_up(tensor: dict[str, Any], batch: int) -> Any:
    import numpy

    shape = [batch, *(_CHECKED_LENGTH if size < 0 else size for size in tensor["shape"][1:])]
    numbers = numpy.random.default_rng(batch).random(shape)
    # Only 0 and 1 are sure to be in a vocabulary.
    return (numbers if "float" in tensor["dtype"] else numbers.round()).astype(tensor["dtype"])


def _check(model: Any, inputs: Any, fields: dict[str, Any]) -> None:
    """Build the export as a server will, from a save of the present weights, and compare the answers."""
    import computeai_layers
    import numpy

    keras = sys.modules["keras"]
    saving = sys.modules["keras.src.saving.saving_lib"]
    try:
        computeai_layers.check_is_stock(fields["graph"])
    except ValueError as error:
        raise NotExportedError(error) from None
    with tempfile.TemporaryDirectory() as folder:
        saving.save_weights_only(model, f"{folder}/check.weights.h5")
        rebuilt = computeai_layers.build(fields["graph"], f"{folder}/check.weights.h5")
    for batch in _CHECKED_BATCHES:
        arrays = [keras.ops.convert_to_tensor(_make_up(tensor, batch)) for tensor in fields["inputs"]]
        own = keras.tree.flatten(model(keras.tree.pack_sequence_as(inputs, arrays), training=False))
        for pair in zip(own, keras.tree.flatten(rebuilt(arrays, training=False))):
            first, second = (keras.ops.convert_to_numpy(answer).astype("float64") for answer in pair)
            margin = _TOLERANCE * numpy.abs(first).max()
            if first.shape != second.shape or not numpy.allclose(first, second, rtol=0, atol=margin):
                raise NotExportedError(f"the export did not give the model's own answers at a size of {batch}")


def _export(model: Any) -> dict[str, Any]:
    keras = sys.modules["keras"]
    inputs = _make_inputs(model)
    flat_inputs = keras.tree.flatten(inputs)
    if any(tensor.dtype == "string" for tensor in flat_inputs):
        raise NotExportedError("it takes text")
    traced, names = _trace(model, inputs)
    held = {id(weight) for weight in traced.weights}
    for layer in model._flatten_layers():
        for weight in (*layer._trainable_variables, *layer._non_trainable_variables):
            # A graph would have such a weight's last value, and not that of the checkpoint.
            if id(weight) not in held and not type(layer).__module__.startswith("keras."):
                raise NotExportedError(f"its own class {type(layer).__name__} has weights, and not only layers")
    places = _locate_weights(model)
    config = keras.saving.serialize_keras_object(traced)["config"]
    graph = {"config": config, "weights": [places[id(weight)] for weight in traced.weights]}
    graph["backend"] = keras.backend.backend()
    numbered = [f"output_{at}" for at in range(len(traced.outputs))]
    names = names or (["output"] if len(numbered) == 1 else numbered)
    fields = {
        "inputs": [_describe(_name_input(tensor, flat_inputs), tensor) for tensor in flat_inputs],
        "outputs": [_describe(name, tensor) for name, tensor in zip(names, traced.outputs)],
        "weights": [],
        "graph": json.loads(json.dumps(graph, allow_nan=False)),
    }
    _check(model, inputs, fields)
    return fields


def _name_input(tensor: Any, inputs: list[Any]) -> str:
    """Return the name that the script gave an input, or else a plain one."""
    if not tensor.name.startswith(("keras_tensor", "input_layer")):
        return str(tensor.name)
    place = [id(other) for other in inputs].index(id(tensor))
    return "input" if len(inputs) == 1 else f"input_{place}"
