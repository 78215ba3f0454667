"""Run the probe's export of a job's model, with the weights of the checkpoint beside it. Runs in the user's Python."""

import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Callable

import computeai_checkpoints
import computeai_gpus as gpus
import computeai_inject
from computeai_names import pair_up
from computeai_stages import BadInputError

Run = Callable[["dict[str, Any]"], Any]
Settings = Any


def _read_export(settings: Settings) -> Any:
    return json.loads(Path(settings["path"] + ".export.json").read_bytes())


def _list_names(tensors: "list[Any]") -> "list[str]":
    return [tensor["name"] for tensor in tensors]


def _check_sizes(arrays: "dict[str, Any]", limits: "list[Any]") -> None:
    """Refuse a size at which the model's own code might have done something else."""
    for name, dimension, least, most in limits:
        size = arrays[name].shape[dimension]
        if size < least or (most is not None and size > most):
            allowed = f"at least {least}" if most is None else f"from {least} to {most}"
            raise BadInputError(f'dimension {dimension} of input "{name}" is {size}, and must be {allowed}')


def _list_vocabularies(steps: "list[Any]") -> "list[tuple[str, int]]":
    """Return each input that goes straight into an embedding, with the number of that embedding's rows."""
    found = []
    for step in steps:
        if step.get("call") == "aten.embedding.default":
            table, tokens = (steps[argument["step"]] for argument in step["args"][:2])
            if "weight" in table and "input" in tokens:
                found.append((tokens["input"], table["weight"]["shape"][0]))
    return found


def _check_tokens(arrays: "dict[str, Any]", vocabularies: "list[tuple[str, int]]") -> None:
    """Refuse a token outside the vocabulary, which would fail its whole batch and leave a GPU unusable."""
    for name, size in vocabularies:
        outside = arrays[name][(arrays[name] < 0) | (arrays[name] >= size)]
        if outside.size:
            raise BadInputError(f'input "{name}" has the token {outside[0]}, and tokens are from 0 to {size - 1}')


def _with_own_names(call: "Callable[[list[Any]], Any]", export: Any, settings: Settings) -> Run:
    """Wrap a function that takes and gives the export's tensors in order. The user may have renamed them."""
    inputs = pair_up(_list_names(export["inputs"]), _list_names(settings["inputs"]))
    if len(inputs) < len(export["inputs"]):
        raise TypeError(f"the model takes these inputs: {', '.join(_list_names(export['inputs']))}")
    own_outputs = _list_names(export["outputs"])
    places = [own_outputs.index(own) for own in pair_up(_list_names(settings["outputs"]), own_outputs).values()]
    vocabularies = _list_vocabularies(export["graph"].get("steps", []))

    def run(given: "dict[str, Any]") -> Any:
        arrays = {own: given[name] for own, name in inputs.items()}
        _check_sizes(arrays, export["graph"].get("limits", []))
        _check_tokens(arrays, vocabularies)
        results = call(list(arrays.values()))
        return tuple(results[place] for place in places)

    return run


def _restore_batch(result: Any, shape: "list[int]") -> Any:
    """Undo what a model's squeeze() does to a batch of one."""
    if result.ndim < len(shape) and shape.count(-1) == 1:
        return result.reshape(shape)
    return result


def load_pytorch(settings: Settings) -> Run:
    import torch

    export = _read_export(settings)
    device = gpus.for_torch(settings)
    torch.set_num_threads(settings["threads"])
    saved = computeai_checkpoints.read_tensors(Path(settings["path"]), set(export["names"].values()))
    weights = {name: saved[saved_name] for name, saved_name in export["names"].items()}
    module = computeai_inject.load("computeai_graph").build(export["graph"], weights, device)

    def call(arrays: "list[Any]") -> Any:
        with torch.no_grad():
            results = module(*(torch.from_numpy(array).to(device) for array in arrays))
        return [_restore_batch(result, tensor["shape"]) for result, tensor in zip(results, export["outputs"])]

    return _with_own_names(call, export, settings)


def load_keras(settings: Settings) -> Run:
    export = _read_export(settings)
    backend = export["graph"]["backend"]
    if backend in ("tensorflow", "jax", "torch") and find_spec(backend):  # The script may have chosen it in its code.
        os.environ.setdefault("KERAS_BACKEND", backend)
    import keras

    if keras.backend.backend() == "tensorflow":
        gpus.for_tensorflow(settings)
    else:
        gpus.check_imported(settings)
    model = computeai_inject.load("computeai_layers").build(export["graph"], settings["path"])

    def call(arrays: "list[Any]") -> Any:
        return keras.tree.flatten(model.predict_on_batch(keras.tree.pack_sequence_as(model.input, arrays)))

    return _with_own_names(call, export, settings)
