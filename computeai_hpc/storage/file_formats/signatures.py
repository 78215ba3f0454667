"""A model's inputs and outputs, as far as its file has them."""

import json
import re
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from computeai_hpc.spec.tensors import Tensor
from computeai_hpc.storage.file_formats.protobuf import ProtobufMessage


def _numbered(words: str) -> dict[int, str]:
    return {number: word for number, word in enumerate(words.split(), 1) if word != "-"}


_ONNX = _numbered("float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64 - - bfloat16")
_TORCH = _numbered("uint8 int8 int16 int32 int64 float16 float32 float64 - - - bool bfloat16")
_TENSORFLOW = _numbered(
    "float32 float64 int32 uint8 int16 int8 string - int64 bool - - - bfloat16 - - uint16 - float16"
)
_KEEP_THE_SHAPE = re.compile(r"Activation|Softmax|\w*Dropout\w*|\w*ReLU|\w+Normalization")


class Signature(NamedTuple):
    inputs: list[Tensor] = []  # noqa: RUF012
    outputs: list[Tensor] = []  # noqa: RUF012
    needs_loader: bool = False


def onnx(path: Path) -> Signature:
    model = ProtobufMessage.from_file(path)
    if 7 not in model:
        raise ValueError("it has no graph")
    graph = model.child(7)
    weights = {initializer.text(8) for initializer in graph.each(5)}  # older files list these as inputs too

    def tensors(number: int) -> list[Tensor]:
        found = []
        for value in (value for value in graph.each(number) if value.text(1) not in weights):
            kind = value.child(2).child(1)
            shape = [size.number(1, -1) or -1 for size in kind.child(2).each(1)]
            found.append(Tensor(value.text(1), _ONNX.get(kind.number(1), "other"), shape))
        return found

    return Signature(tensors(11), tensors(12))


def onnx_weight_files(path: Path) -> set[str]:
    initializers = ProtobufMessage.from_file(path).child(7).each(5)
    return {pair.text(2) for tensor in initializers for pair in tensor.each(13) if pair.text(1) == "location"}


def saved_model(path: Path) -> Signature:
    signatures = ProtobufMessage.from_file(path / "saved_model.pb").child(2).mapping(5)
    offered = [signatures[name] for name in sorted(signatures) if not name.startswith("__")]
    chosen = signatures.get("serving_default", next(iter(offered), ProtobufMessage(b"")))

    def tensors(number: int) -> list[Tensor]:
        return [
            Tensor(name, _TENSORFLOW.get(info.number(2), "other"), [size.number(1) for size in info.child(3).each(2)])
            for name, info in sorted(chosen.mapping(number).items())
        ]

    return Signature(tensors(1), tensors(2))


def exported_program(path: Path) -> Signature:
    with zipfile.ZipFile(path) as archive:
        layouts = ("/models/model.json", "serialized_exported_program.json")
        name = next((name for name in archive.namelist() if name.endswith(layouts)), None)
        if name is None:
            raise ValueError("it has no exported program; a package compiled by AOTInductor has none")
        module = json.loads(archive.read(name))["graph_module"]

    def tensors(side: str) -> list[Tensor]:
        arguments = [
            spec[f"user_{side}"]["arg"] for spec in module["signature"][f"{side}_specs"] if f"user_{side}" in spec
        ]
        names = [argument["as_tensor"]["name"] for argument in arguments if "as_tensor" in argument]
        values = module["graph"]["tensor_values"]
        return [
            Tensor(
                name, _TORCH.get(values[name]["dtype"], "other"), [s.get("as_int", -1) for s in values[name]["sizes"]]
            )
            for name in names
        ]

    return Signature(tensors("input"), tensors("output"))


def _keras_config(path: Path) -> Any:
    if path.suffix == ".keras":
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read("config.json"))
    import h5py

    with h5py.File(path, "r", locking=False) as file:
        return json.loads(file.attrs.get("model_config", "null"))


def _layer_names(links: Any) -> list[str]:
    """["x", 0, 0], or a list or a dictionary of such."""
    if isinstance(links, list) and links and isinstance(links[0], str):
        return [links[0]]
    return [name for link in (links.values() if isinstance(links, dict) else links) for name in _layer_names(link)]


def _sizes(shape: list[int | None]) -> list[int]:
    return [size or -1 for size in shape]


def _keras_output(layers: list[Any], name: str, inputs: list[Tensor]) -> Tensor | None:
    """Keras stores the shapes that go into layers, so only those of the usual last layers can be told."""
    at = next(at for at, layer in enumerate(layers) if layer["config"]["name"] == name)
    while at >= 0:
        layer, at = layers[at], at - 1
        given = layer.get("build_config", {}).get("input_shape")
        if node := re.search(r'"shape": (\[[^\]]*\])', json.dumps(layer.get("inbound_nodes", []))):
            given = json.loads(node[1])
        if layer["class_name"] == "Dense":
            flat = any(re.match("Flatten|Global", other["class_name"]) for other in layers[: at + 1])
            given = given or ([None, None] if flat or [len(tensor.shape) for tensor in inputs] == [2] else None)
            return Tensor(name, "float32", [*_sizes(given[:-1]), layer["config"]["units"]]) if given else None
        if not _KEEP_THE_SHAPE.fullmatch(layer["class_name"]):
            break
        if given:
            return Tensor(name, "float32", _sizes(given))
    return None


def keras(path: Path) -> Signature:
    model = _keras_config(path)
    if model is None:  # weights alone
        return Signature(needs_loader=True)
    config = model["config"]
    layers = config.get("layers") or []
    if not layers:  # a subclass, whose code is not in the file
        return Signature(needs_loader=True)
    by_name = {layer["config"]["name"]: layer["config"] for layer in layers}
    inputs = []
    for name in _layer_names(config.get("input_layers") or [layers[0]["config"]["name"]]):
        if shape := by_name[name].get("batch_shape") or by_name[name].get("batch_input_shape"):
            dtype = by_name[name].get("dtype")
            inputs.append(Tensor(name, dtype if isinstance(dtype, str) else "float32", _sizes(shape)))
    names = _layer_names(config.get("output_layers") or [layers[-1]["config"]["name"]])
    outputs = [_keras_output(layers, name, inputs) for name in names]
    has_own_code = any(layer["class_name"] == "Lambda" or layer.get("module", "keras") is None for layer in layers)
    return Signature(inputs, [] if None in outputs else list(filter(None, outputs)), has_own_code)


READERS = {"onnx": onnx, "savedmodel": saved_model, "pt2": exported_program, "keras": keras}
