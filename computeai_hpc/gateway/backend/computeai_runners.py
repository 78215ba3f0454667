"""For each format, a function from input arrays to the model's outputs. Runs in the user's Python."""

import importlib
import inspect
import sys
from functools import reduce
from typing import Any, Callable

Run = Callable[["dict[str, Any]"], Any]
Settings = Any


def _without_gpu(settings: Settings, library: str) -> None:
    if settings["gpus"]:
        print(
            f"computeai warning: {library} in {sys.executable} finds no GPU, so the model runs on the CPU.", flush=True
        )


def onnx(settings: Settings) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings["threads"]
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Triton and the gateway need CPUs too
    providers: list[Any] = ["CPUExecutionProvider"]
    if settings["gpus"] and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": settings["device"]}))
    session = onnxruntime.InferenceSession(settings["path"], options, providers=providers)
    if "CUDAExecutionProvider" not in session.get_providers():
        _without_gpu(settings, "onnxruntime")
    names = [tensor["name"] for tensor in settings["outputs"]]
    return lambda given: session.run(names, {name: _as_text(array) for name, array in given.items()})


def _as_text(array: Any) -> Any:
    if array.dtype == object:
        array.flat[:] = [item.decode() for item in array.flat]
    return array


def _torch_device(settings: Settings) -> str:
    import torch

    torch.set_num_threads(settings["threads"])
    if settings["gpus"] and torch.cuda.is_available():
        return f"cuda:{settings['device'] % torch.cuda.device_count()}"
    _without_gpu(settings, "torch")
    return "cpu"


def _with_torch(call: Run, device: str) -> Run:
    import torch

    def run(given: "dict[str, Any]") -> Any:
        with torch.no_grad():
            return call(
                {n: _as_text(a) if a.dtype == object else torch.from_numpy(a).to(device) for n, a in given.items()}
            )

    return run


def torchscript(settings: Settings) -> Run:
    import torch

    device = _torch_device(settings)
    module = torch.jit.load(settings["path"], map_location=device).eval()
    return _with_torch(lambda given: module(*given.values()), device)


def pt2(settings: Settings) -> Run:
    import torch
    from torch.export.passes import move_to_device_pass
    from torch.utils._pytree import tree_leaves, tree_unflatten

    device = _torch_device(settings)
    program = move_to_device_pass(torch.export.load(settings["path"]), device)
    module, constants = program.module(), program.graph_signature.user_inputs

    def call(given: "dict[str, Any]") -> Any:
        tensors = iter(given.values())
        flat = [next(tensors) if isinstance(value, str) else value for value in constants]
        arguments, keywords = tree_unflatten(flat, program.call_spec.in_spec)
        return [leaf for leaf in tree_leaves(module(*arguments, **keywords)) if torch.is_tensor(leaf)]

    return _with_torch(call, device)


def _with_keras(model: Any) -> Run:
    by_name = isinstance(getattr(model, "input", None), dict)
    return lambda given: model.predict_on_batch(
        given if by_name else list(given.values()) if len(given) > 1 else next(iter(given.values()))
    )


def _set_up_tensorflow(settings: Settings) -> None:
    import tensorflow

    gpus = tensorflow.config.list_physical_devices("GPU")
    if not gpus:
        return _without_gpu(settings, "TensorFlow")
    own = gpus[settings["device"] % len(gpus)]
    tensorflow.config.set_visible_devices(own, "GPU")
    tensorflow.config.experimental.set_memory_growth(own, True)  # so that the next version fits beside this one
    return None


def keras(settings: Settings) -> Run:
    import keras

    if "tensorflow" in sys.modules:
        _set_up_tensorflow(settings)
    return _with_keras(keras.models.load_model(settings["path"], compile=False))


def savedmodel(settings: Settings) -> Run:
    import tensorflow

    _set_up_tensorflow(settings)
    loaded = tensorflow.saved_model.load(settings["path"])
    name = "serving_default" if "serving_default" in loaded.signatures else min(loaded.signatures)
    return lambda given: loaded.signatures[name](**{n: tensorflow.constant(array) for n, array in given.items()})


def _load_weights(module: Any, path: str) -> None:
    import torch

    if path.endswith(".safetensors"):
        state = importlib.import_module("safetensors.torch").load_file(path)
    else:
        state = torch.load(path, map_location="cpu", weights_only=True)
    inner = (state[key] for key in ("model", "state_dict", "model_state_dict", "model_state", "net") if key in state)
    state = next((found for found in inner if isinstance(found, dict)), state)
    for prefix in ("module.", "_orig_mod.", "module.", "model."):  # as DDP, torch.compile and Lightning wrap a model
        if state.keys() != module.state_dict().keys() and all(name.startswith(prefix) for name in state):
            state = {name[len(prefix) :]: value for name, value in state.items()}
    module.load_state_dict(state)


def loader(settings: Settings) -> Run:
    module_name, _, attribute = settings["loader"].partition(":")
    build: Any = reduce(getattr, attribute.split("."), importlib.import_module(module_name))
    first = next(iter(inspect.signature(build).parameters.values()), None)
    is_positional = first is not None and first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD)
    takes_path = first is not None and is_positional and (first.default is first.empty or "path" in first.name)
    model = build(settings["path"]) if takes_path else build()
    if not callable(model):
        raise TypeError(f"the loader {settings['loader']} returns {type(model).__name__}, which cannot be called")
    if hasattr(model, "predict_on_batch"):
        if not takes_path:
            model.load_weights(settings["path"])
        return _with_keras(model)
    is_torch = hasattr(model, "load_state_dict")
    try:
        parameters = set(inspect.signature(model.forward if is_torch else model).parameters)
    except (ValueError, TypeError):
        parameters = set()
    by_name = parameters >= {tensor["name"] for tensor in settings["inputs"]}

    def call(given: "dict[str, Any]") -> Any:
        return model(**given) if by_name else model(*given.values())

    if not is_torch:
        return lambda given: call({name: _as_text(array) for name, array in given.items()})
    if not takes_path:
        _load_weights(model, settings["path"])
    device = _torch_device(settings)
    model.to(device).eval()
    return _with_torch(call, device)
