"""For each format, a function from input arrays to the model's outputs. Runs in the user's Python.

`load` looks each public function up by the name of its format.
"""

import importlib
import inspect
import sys
from functools import reduce
from pathlib import Path
from typing import Any, Callable, Collection

import computeai_exports
import computeai_gpus as gpus
import computeai_hub
from computeai_names import is_numbered, pair_up
from computeai_stages import BadInputError, Stages

Run = Callable[["dict[str, Any]"], Any]
Settings = Any


def _get_input_names(settings: Settings) -> "list[str]":
    return [tensor["name"] for tensor in settings["inputs"]]


def _decode_text(name: str, array: Any) -> Any:
    if array.dtype == object:
        try:
            array.flat[:] = [item.decode() for item in array.flat]
        except UnicodeDecodeError:
            problem = f'input "{name}" is not UTF-8 text. A loader gets raw bytes from {name}:bytes'
            raise BadInputError(problem) from None
    return array


def _with_text(call: Run, settings: Settings) -> Run:
    """Decode the inputs that are strings. Those that are bytes stay as they came."""
    raw = {tensor["name"] for tensor in settings["inputs"] if tensor["dtype"] == "bytes"}
    return lambda given: call(
        {name: array if name in raw else _decode_text(name, array) for name, array in given.items()}
    )


def _refuse_a_guess(pairs: "dict[str, str]", parameters: "list[str]", optional: "Collection[str]") -> None:
    """Raise TypeError if an input may be meant for any of several optional parameters.

    That can happen where only some of the inputs have the model's own names.
    """
    left = [name for name in pairs if name not in parameters and not is_numbered(name)]
    free = [name for name in parameters if name not in pairs]
    for name in left:
        if len(left) < min(len(pairs), len(free)) and pairs[name] in optional:
            raise TypeError(f'the input "{name}" may be any of {", ".join(free)}. Declare it under one of those names')


def _make_call_by_name(
    function: Any, parameters: "list[str]", settings: Settings, optional: "Collection[str]" = ()
) -> Run:
    """Return a call with each input as the parameter of that name. Without enough parameters, they go in order."""
    pairs = pair_up(_get_input_names(settings), parameters)
    if len(pairs) < len(settings["inputs"]):
        return lambda given: function(*given.values())
    _refuse_a_guess(pairs, parameters, optional)
    inputs = {parameter: name for name, parameter in pairs.items()}
    leading = parameters[: len(inputs)]
    if set(leading) == set(inputs):  # These may be parameters that take no keyword.
        return lambda given: function(*(given[inputs[parameter]] for parameter in leading))
    return lambda given: function(**{parameter: given[name] for parameter, name in inputs.items()})


def onnx(settings: Settings) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings["threads"]
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Triton and the gateway need CPUs too.
    session = onnxruntime.InferenceSession(settings["path"], options, providers=gpus.for_onnxruntime(settings))
    if settings["gpus"] and session.get_providers() == ["CPUExecutionProvider"]:
        raise gpus.NoGpuError("onnxruntime", "it finds no driver or libraries that suit it")
    session.disable_fallback()  # After an error on the GPU, it would go on with the CPU.
    names = [tensor["name"] for tensor in settings["outputs"]]
    return lambda given: session.run(names, {name: _decode_text(name, array) for name, array in given.items()})


def _with_torch(call: Run, device: str, settings: Settings) -> Run:
    import torch

    torch.set_num_threads(settings["threads"])

    def run(given: "dict[str, Any]") -> Any:
        tensors = {name: torch.from_numpy(array).to(device) for name, array in given.items() if array.dtype != object}
        with torch.no_grad():
            return call({**given, **tensors})

    return _with_text(run, settings)


def torchscript(settings: Settings) -> Run:
    import torch

    device = gpus.for_torch(settings)
    module = torch.jit.load(settings["path"], map_location=device).eval()
    return _with_torch(_make_call(module, module.forward, settings), device, settings)


def pt2(settings: Settings) -> Run:
    import torch
    from torch.export.passes import move_to_device_pass
    from torch.utils._pytree import tree_leaves, tree_unflatten

    device = gpus.for_torch(settings)
    program = move_to_device_pass(torch.export.load(settings["path"]), device)
    module = program.module()
    # A tensor stands here as its name, and any other argument as its value.
    inputs = program.graph_signature.user_inputs
    outputs = program.graph_signature.user_outputs
    names = [value for value in inputs if isinstance(value, str)]
    named_outputs = [tensor["name"] for tensor in settings["outputs"]]

    def call(*tensors: Any) -> Any:
        by_name = dict(zip(names, tensors))
        flat = [by_name[value] if isinstance(value, str) else value for value in inputs]
        arguments, keywords = tree_unflatten(flat, program.call_spec.in_spec)
        leaves = tree_leaves(module(*arguments, **keywords))
        results = {name: leaf for name, leaf in zip(outputs, leaves) if torch.is_tensor(leaf)}
        return tuple(results[own] for own in pair_up(named_outputs, list(results)).values())

    return _with_torch(_make_call_by_name(call, names, settings), device, settings)


def _with_keras(model: Any, settings: Settings) -> Run:
    takes_dict = isinstance(getattr(model, "input", None), dict)
    parameters = [tensor.name for tensor in getattr(model, "inputs", None) or []]
    outputs = getattr(model, "output_names", None) or []
    named_outputs = [tensor["name"] for tensor in settings["outputs"]]

    def predict(*arrays: Any) -> Any:
        return model.predict_on_batch(list(arrays) if len(arrays) > 1 else arrays[0])

    call = model.predict_on_batch if takes_dict else _make_call_by_name(predict, parameters, settings)

    def run(given: "dict[str, Any]") -> Any:
        results = call(given)
        if isinstance(results, (list, tuple)) and len(results) == len(outputs):
            return tuple(results[outputs.index(own)] for own in pair_up(named_outputs, outputs).values())
        return results

    return run


def keras(settings: Settings) -> Run:
    import keras

    if "tensorflow" in sys.modules and keras.backend.backend() == "tensorflow":
        gpus.for_tensorflow(settings)
    else:
        gpus.check_imported(settings)
    return _with_keras(keras.models.load_model(settings["path"], compile=False), settings)


def savedmodel(settings: Settings) -> Run:
    import tensorflow

    gpus.for_tensorflow(settings)
    loaded = tensorflow.saved_model.load(settings["path"])
    name = "serving_default" if "serving_default" in loaded.signatures else min(loaded.signatures)
    return lambda given: loaded.signatures[name](**{n: tensorflow.constant(array) for n, array in given.items()})


def huggingface(settings: Settings) -> Run:
    run: Run = computeai_hub.load(settings)
    return run


def pytorch_export(settings: Settings) -> Run:
    run: Run = computeai_exports.load_pytorch(settings)
    return run


def keras_export(settings: Settings) -> Run:
    run: Run = computeai_exports.load_keras(settings)
    return run


def _read_weights(path: Path) -> "dict[str, Any]":
    import torch

    if path.is_dir():  # Hugging Face's folders have the weights in one file, or in shards.
        shards = sorted(path.glob("*.safetensors")) or sorted(path.glob("*model*.bin"))
        return {name: value for shard in shards for name, value in _read_weights(shard).items()}
    if path.suffix == ".safetensors":
        return dict(importlib.import_module("safetensors.torch").load_file(path))
    return dict(torch.load(path, map_location="cpu", weights_only=True))


def _unwrap_checkpoint(checkpoint: "dict[str, Any]") -> "dict[str, Any]":
    """Return the weights, which a training checkpoint keeps under one of several names."""
    for key in ("model", "state_dict", "model_state_dict", "model_state", "net"):
        inner = checkpoint.get(key)
        if isinstance(inner, dict):
            return inner
    return checkpoint


def _strip_prefixes(state: "dict[str, Any]", own: "dict[str, Any]") -> "dict[str, Any]":
    for prefix in ("module.", "_orig_mod.", "module.", "model."):  # DDP, torch.compile and Lightning wrap a model so.
        if not state.keys() <= own.keys() and all(name.startswith(prefix) for name in state):
            state = {name[len(prefix) :]: value for name, value in state.items()}
    return state


def _load_weights(module: Any, path: str) -> None:
    state = _unwrap_checkpoint(_read_weights(Path(path)))
    own = module.state_dict(keep_vars=True)
    state = _strip_prefixes(state, own)
    # safetensors keeps a weight that two layers share under one of its names.
    shared = {id(own[name]): value for name, value in state.items() if name in own}
    tied = {name: shared[id(weight)] for name, weight in own.items() if id(weight) in shared}
    module.load_state_dict({**tied, **state})


def _list_parameters(function: Any) -> "list[inspect.Parameter]":
    try:
        return list(inspect.signature(function).parameters.values())
    except (ValueError, TypeError):  # A function that is written in C may have no signature.
        return []


def _is_positional(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)


def _needs_keywords(parameters: "list[inspect.Parameter]", inputs: "list[str]") -> bool:
    """Return whether the inputs can reach a function only as keyword arguments."""
    if any(parameter.kind == parameter.KEYWORD_ONLY and parameter.name in inputs for parameter in parameters):
        return True
    kinds = {parameter.kind for parameter in parameters}
    has_room = sum(map(_is_positional, parameters)) >= len(inputs) or inspect.Parameter.VAR_POSITIONAL in kinds
    return inspect.Parameter.VAR_KEYWORD in kinds and not has_room


def _make_call(model: Any, function: Any, settings: Settings) -> Run:
    """Return a call of `model`, whose parameters are those of `function`."""
    if hasattr(function, "schema"):  # It is TorchScript.
        arguments = function.schema.arguments[1:]
        optional = [argument.name for argument in arguments if argument.has_default_value()]
        return _make_call_by_name(model, [argument.name for argument in arguments], settings, optional)
    parameters = _list_parameters(function)
    if _needs_keywords(parameters, _get_input_names(settings)):
        return lambda given: model(**given)
    positional = [parameter.name for parameter in parameters if _is_positional(parameter)]
    optional = [parameter.name for parameter in parameters if parameter.default is not parameter.empty]
    return _make_call_by_name(model, positional, settings, optional)


def _takes_path(build: Any) -> bool:
    """Return whether a loader reads the weights itself, from the path that it is given."""
    first = next(iter(inspect.signature(build).parameters.values()), None)
    if first is None or not _is_positional(first):
        return False
    return first.default is first.empty or "path" in first.name


def loader(settings: Settings) -> Run:
    """Load a model through the user's own function, which may return Keras, PyTorch or any other callable."""
    module_name, _, attribute = settings["loader"].partition(":")
    build: Any = reduce(getattr, attribute.split("."), importlib.import_module(module_name))
    takes_path = _takes_path(build)
    model = build(settings["path"]) if takes_path else build()
    if not callable(model):
        raise TypeError(f"the loader {settings['loader']} returns {type(model).__name__}, which cannot be called")
    if isinstance(model, Stages):
        gpus.check_imported(settings)
        staged: Run = Stages(_with_text(model.prepare, settings), gpus.checked_in_use(model.finish, settings))
        return staged
    if hasattr(model, "predict_on_batch"):
        gpus.check_imported(settings)
        if not takes_path:
            model.load_weights(settings["path"])
        return _with_keras(model, settings)
    if not hasattr(model, "load_state_dict"):
        gpus.check_imported(settings)
        run: Run = gpus.checked_in_use(_with_text(_make_call(model, model, settings), settings), settings)
        return run
    device = gpus.for_torch(settings)
    if not takes_path:
        _load_weights(model, settings["path"])
    model.to(device).eval()
    return _with_torch(_make_call(model, model.forward, settings), device, settings)


def load(settings: Settings) -> Run:
    """Load a model by its loader, or else by its format."""
    run: Run = globals()["loader" if settings["loader"] else settings["format"]](settings)
    return run
