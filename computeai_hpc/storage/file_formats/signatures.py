"""A model's inputs and outputs, as far as its file has them. A size that varies is -1."""

import json
import re
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from computeai_hpc.spec.tensors import Tensor
from computeai_hpc.storage.file_formats import field_numbers as fields
from computeai_hpc.storage.file_formats import weights
from computeai_hpc.storage.file_formats.protobuf import MAP_KEY, MAP_VALUE, ProtobufMessage

# Each format numbers the types in its own way.
_ONNX_TYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 8: "string", 9: "bool",
    10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 16: "bfloat16",
}  # fmt: skip
_TORCH_TYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64", 12: "bool",
    13: "bfloat16",
}  # fmt: skip
_TENSORFLOW_TYPES = {
    1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 7: "string", 9: "int64", 10: "bool",
    14: "bfloat16", 17: "uint16", 19: "float16",
}  # fmt: skip
_EXPORTED_PROGRAM_MEMBERS = ("/models/model.json", "serialized_exported_program.json")
_SHAPE_KEEPING_LAYER = re.compile(r"Activation|Softmax|\w*Dropout\w*|\w*ReLU|\w+Normalization")

_KerasLayer = dict[str, Any]


class Signature(NamedTuple):
    inputs: list[Tensor] = []  # noqa: RUF012
    outputs: list[Tensor] = []  # noqa: RUF012
    needs_loader: bool = False


def onnx(path: Path) -> Signature:
    model = ProtobufMessage.from_file(path)
    if fields.OnnxModelProto.GRAPH not in model:
        raise ValueError("it has no graph")
    graph = model.child(fields.OnnxModelProto.GRAPH)
    # Older files list their weights among the inputs.
    weight_names = {one.text(fields.OnnxTensorProto.NAME) for one in graph.each(fields.OnnxGraphProto.INITIALIZER)}

    def read_tensors(field: int) -> list[Tensor]:
        tensors = map(_describe_onnx_value, graph.each(field))
        return [tensor for tensor in tensors if tensor.name not in weight_names]

    return Signature(read_tensors(fields.OnnxGraphProto.INPUT), read_tensors(fields.OnnxGraphProto.OUTPUT))


def _describe_onnx_value(value: ProtobufMessage) -> Tensor:
    tensor_type = value.child(fields.OnnxValueInfoProto.TYPE).child(fields.OnnxTypeProto.TENSOR_TYPE)
    dimensions = tensor_type.child(fields.OnnxTensorType.SHAPE).each(fields.OnnxTensorShapeProto.DIM)
    shape = [dimension.number(fields.OnnxDimension.DIM_VALUE) or -1 for dimension in dimensions]
    dtype = _ONNX_TYPES.get(tensor_type.number(fields.OnnxTensorType.ELEM_TYPE), "other")
    return Tensor(value.text(fields.OnnxValueInfoProto.NAME), dtype, shape)


def onnx_weight_files(path: Path) -> set[str]:
    """Return the files beside an ONNX model in which it keeps its weights."""
    graph = ProtobufMessage.from_file(path).child(fields.OnnxModelProto.GRAPH)
    locations = set()
    for tensor in graph.each(fields.OnnxGraphProto.INITIALIZER):
        for entry in tensor.each(fields.OnnxTensorProto.EXTERNAL_DATA):
            if entry.text(MAP_KEY) == "location":
                locations.add(entry.text(MAP_VALUE))
    return locations


def saved_model(path: Path) -> Signature:
    """Return the default signature of a TensorFlow SavedModel, or else its first public one."""
    meta_graph = ProtobufMessage.from_file(path / "saved_model.pb").child(fields.TfSavedModel.META_GRAPHS)
    signatures = meta_graph.mapping(fields.TfMetaGraphDef.SIGNATURE_DEF)
    public = [signatures[name] for name in sorted(signatures) if not name.startswith("__")]
    chosen = signatures.get("serving_default", next(iter(public), ProtobufMessage(b"")))

    def read_tensors(field: int) -> list[Tensor]:
        return [_describe_tensor_info(name, info) for name, info in sorted(chosen.mapping(field).items())]

    return Signature(read_tensors(fields.TfSignatureDef.INPUTS), read_tensors(fields.TfSignatureDef.OUTPUTS))


def _describe_tensor_info(name: str, info: ProtobufMessage) -> Tensor:
    dimensions = info.child(fields.TfTensorInfo.TENSOR_SHAPE).each(fields.TfTensorShapeProto.DIM)
    dtype = _TENSORFLOW_TYPES.get(info.number(fields.TfTensorInfo.DTYPE), "other")
    return Tensor(name, dtype, [dimension.number(fields.TfDim.SIZE) for dimension in dimensions])


def exported_program(path: Path) -> Signature:
    """Return the signature of a file that torch.export wrote."""
    with zipfile.ZipFile(path) as archive:
        name = next((name for name in archive.namelist() if name.endswith(_EXPORTED_PROGRAM_MEMBERS)), None)
        if name is None:
            raise ValueError("it has no exported program; a package compiled by AOTInductor has none")
        module = json.loads(archive.read(name))["graph_module"]
    return Signature(_read_exported_tensors(module, "input"), _read_exported_tensors(module, "output"))


def _read_exported_tensors(module: dict[str, Any], side: str) -> list[Tensor]:
    tensors = []
    for spec in module["signature"][f"{side}_specs"]:
        if f"user_{side}" not in spec:  # It is a parameter or a buffer.
            continue
        argument = spec[f"user_{side}"]["arg"]
        if "as_tensor" in argument:
            name = argument["as_tensor"]["name"]
            value = module["graph"]["tensor_values"][name]
            shape = [size.get("as_int", -1) for size in value["sizes"]]
            tensors.append(Tensor(name, _TORCH_TYPES.get(value["dtype"], "other"), shape))
    return tensors


def keras(path: Path) -> Signature:
    """Return the signature of a .keras or .h5 file. The outputs are left out unless all of them are known."""
    model = _read_keras_config(path)
    if model is None:  # The file holds only weights.
        return Signature(needs_loader=True)
    config = model["config"]
    layers = config.get("layers")
    if not layers:  # The model is a subclass, whose code is not in the file.
        return Signature(needs_loader=True)
    inputs = _read_keras_inputs(config, layers)
    names = _layer_names(config.get("output_layers") or [layers[-1]["config"]["name"]])
    outputs = [_guess_keras_output(layers, name, inputs) for name in names]
    has_own_code = any(map(_is_custom_layer, layers))
    if None in outputs:
        return Signature(inputs, [], has_own_code)
    return Signature(inputs, list(filter(None, outputs)), has_own_code)


def _read_keras_config(path: Path) -> Any:
    if path.suffix == ".keras":
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read("config.json"))
    weights.require_h5py()
    import h5py

    with h5py.File(path, "r", locking=False) as file:
        return json.loads(file.attrs.get("model_config", "null"))


def _is_custom_layer(layer: _KerasLayer) -> bool:
    return layer["class_name"] == "Lambda" or layer.get("module", "keras") is None


def _layer_names(links: Any) -> list[str]:
    """Return the names in a link such as ["x", 0, 0], or in a list or a dictionary of links."""
    if isinstance(links, list) and links and isinstance(links[0], str):
        return [links[0]]
    if isinstance(links, dict):
        links = links.values()
    return [name for link in links for name in _layer_names(link)]


def _sizes(shape: list[int | None]) -> list[int]:
    return [size or -1 for size in shape]


def _read_keras_inputs(config: dict[str, Any], layers: list[_KerasLayer]) -> list[Tensor]:
    by_name = {layer["config"]["name"]: layer["config"] for layer in layers}
    inputs = []
    for name in _layer_names(config.get("input_layers") or [layers[0]["config"]["name"]]):
        shape = by_name[name].get("batch_shape") or by_name[name].get("batch_input_shape")
        if shape:
            dtype = by_name[name].get("dtype")
            inputs.append(Tensor(name, dtype if isinstance(dtype, str) else "float32", _sizes(shape)))
    return inputs


def _guess_keras_output(layers: list[_KerasLayer], name: str, inputs: list[Tensor]) -> Tensor | None:
    """Work out the shape that leaves a layer. Keras stores only those that go in, so only the usual ones are known."""
    last = [layer["config"]["name"] for layer in layers].index(name)
    for at in range(last, -1, -1):
        layer = layers[at]
        shape = _input_shape(layer)
        if layer["class_name"] == "Dense":
            if not shape and _is_flat(layers[:at], inputs):
                shape = [None, None]
            if not shape:
                return None
            return Tensor(name, "float32", [*_sizes(shape[:-1]), layer["config"]["units"]])
        if not _SHAPE_KEEPING_LAYER.fullmatch(layer["class_name"]):
            return None
        if shape:
            return Tensor(name, "float32", _sizes(shape))
    return None


def _input_shape(layer: _KerasLayer) -> Any:
    in_node = re.search(r'"shape": (\[[^\]]*\])', json.dumps(layer.get("inbound_nodes", [])))
    if in_node:
        return json.loads(in_node[1])
    return layer.get("build_config", {}).get("input_shape")


def _is_flat(earlier_layers: list[_KerasLayer], inputs: list[Tensor]) -> bool:
    """Return whether each example is a plain vector after these layers."""
    is_flattened = any(re.match("Flatten|Global", layer["class_name"]) for layer in earlier_layers)
    return is_flattened or [len(tensor.shape) for tensor in inputs] == [2]


READERS = {"onnx": onnx, "savedmodel": saved_model, "pt2": exported_program, "keras": keras}
