"""What a model takes, by Triton's own configuration, and the check of a request against it."""

import math
import re
from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from computeai_hpc.serving.gateway.http.errors import HttpError
from computeai_hpc.spec.tensors import TRITON_TYPES, Tensor
from computeai_hpc.storage.file_formats import arrays
from computeai_hpc.storage.file_formats.arrays import Array
from computeai_hpc.storage.file_formats.protobuf import ProtobufMessage

DTYPES = {triton: own for own, triton in TRITON_TYPES.items()}
_LONGEST_REMEMBERED = 1000
_MOST_REMEMBERED = 32
_TYPED: dict[str, type] = dict.fromkeys(("priority", "timeout", "classification"), int)
_TYPED |= dict.fromkeys(("binary_data", "binary_data_output", "sequence_start", "sequence_end"), bool)
_EMPTY_ROW = re.compile(rb"\[\s*\]")
_SHARED_MEMORY = "shared memory is closed: send the tensors in the request"
# The field of a gRPC request's contents that holds each type's values, and the width of each where that is fixed.
_CONTENTS = {"BOOL": (1, 0), "INT64": (3, 0), "UINT64": (5, 0), "FP32": (6, 4), "FP64": (7, 8)}


def width_of(datatype: str) -> int:
    """0 for strings."""
    return 1 if datatype == "BOOL" else int(bits[0]) // 8 if (bits := re.search(r"\d+", datatype)) else 0


class Slot(NamedTuple):
    datatype: str
    shape: list[int]  # with the batch
    width: int
    optional: bool = False
    is_batched: bool = False


class InputTensor(NamedTuple):
    name: str
    datatype: str
    shape: list[int]
    size: int | None = None  # in bytes, if they came raw
    values: int | None = None


_Parameters = dict[str, bool | int | float | str]


class _Tensor(msgspec.Struct):
    name: str
    parameters: _Parameters = {}


class _Input(_Tensor, kw_only=True):
    shape: list[int]
    datatype: str
    data: msgspec.Raw = msgspec.Raw()


class _Inference(msgspec.Struct):
    inputs: list[_Input]
    outputs: list[_Tensor] = []
    id: str = ""
    parameters: _Parameters = {}


_DECODER = msgspec.json.Decoder(_Inference)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in names) or "none"


class Schema:
    def __init__(self, config: dict[str, Any]) -> None:
        self.max_batch_size: int = config.get("max_batch_size", 0)
        self.inputs, self.outputs = (self._slots(config.get(side, [])) for side in ("input", "output"))
        self._passed: set[tuple[bytes, int]] = set()
        self.steps = [step["model_name"] for step in config.get("ensemble_scheduling", {}).get("step", [])]
        self.is_stateful = "sequence_batching" in config or config.get("model_transaction_policy", {}).get("decoupled")

    @property
    def tensors(self) -> list[Tensor]:
        """Its inputs. numpy has no bfloat16, so those are bits."""
        return [
            Tensor(name, DTYPES[slot.datatype.replace("BF16", "UINT16")], slot.shape)
            for name, slot in self.inputs.items()
        ]

    @property
    def optional(self) -> frozenset[str]:
        return frozenset(name for name, slot in self.inputs.items() if slot.optional)

    def _slots(self, tensors: list[dict[str, Any]]) -> dict[str, Slot]:
        slots = {}
        for tensor in tensors:
            datatype = tensor["data_type"].removeprefix("TYPE_").replace("STRING", "BYTES")
            is_batched = bool(self.max_batch_size) and not tensor.get("is_shape_tensor")
            shape = [-1] * is_batched + [int(size) for size in tensor["dims"]]
            slots[tensor["name"]] = Slot(datatype, shape, width_of(datatype), tensor.get("optional", False), is_batched)
        return slots

    def binary_request(self, given: dict[str, Array]) -> tuple[bytes, bytes]:
        """Return the JSON and the data of a request with these inputs."""
        raws = {name: arrays.raw(array) for name, array in given.items()}
        inputs = [
            {
                "name": name,
                "datatype": self.inputs[name].datatype,
                "shape": given[name].shape,
                "parameters": {"binary_data_size": len(raw)},
            }
            for name, raw in raws.items()
        ]
        head = msgspec.json.encode({"inputs": inputs, "parameters": {"binary_data_output": True}})
        return head, b"".join(raws.values())

    @staticmethod
    def binary_outputs(reply: dict[str, Any], data: bytes) -> dict[str, Array]:
        results = {}
        at = 0
        for output in reply["outputs"]:
            end = at + output.get("parameters", {}).get("binary_data_size", 0)
            results[output["name"]] = arrays.decode_raw(data[at:end], DTYPES[output["datatype"]], output["shape"])
            at = end
        return results

    def check(self, given: list[InputTensor], wanted: Iterable[str]) -> None:
        names = [tensor.name for tensor in given]
        if names != list(self.inputs):
            needed = {name for name, slot in self.inputs.items() if not slot.optional}
            if len(set(names)) < len(names) or not needed <= set(names) <= self.inputs.keys():
                raise HttpError(400, f"expected the inputs {_listed(self.inputs)}, got {_listed(names)}")
        for tensor in given:
            self._check_tensor(tensor, self.inputs[tensor.name])
        sizes = {tensor.shape[0] for tensor in given if self.inputs[tensor.name].is_batched}
        if sizes and (len(sizes) > 1 or not 1 <= max(sizes) <= self.max_batch_size):
            got = " and ".join(map(str, sorted(sizes)))
            raise HttpError(400, f"expected one batch size from 1 to {self.max_batch_size}, got {got}")
        for name in wanted:
            if name not in self.outputs:
                raise HttpError(400, f'expected outputs among {_listed(self.outputs)}, got "{name}"')

    @staticmethod
    def _check_tensor(tensor: InputTensor, slot: Slot) -> None:
        if tensor.datatype != slot.datatype:
            problem = f"expected datatype {slot.datatype}, got {tensor.datatype}"
        elif len(tensor.shape) != len(slot.shape) or any(
            size < 0 or own not in (-1, size) for size, own in zip(tensor.shape, slot.shape, strict=True)
        ):
            problem = f"expected shape {slot.shape}, got {tensor.shape}"
        elif tensor.size is not None and slot.width and tensor.size != math.prod(tensor.shape) * slot.width:
            problem = (
                f"expected {math.prod(tensor.shape) * slot.width} bytes for shape {tensor.shape}, got {tensor.size}"
            )
        elif tensor.size is not None and not slot.width and tensor.size < math.prod(tensor.shape) * 4:
            problem = f"expected {math.prod(tensor.shape)} strings for shape {tensor.shape}, got {tensor.size} bytes"
        elif tensor.values is not None and tensor.values != math.prod(tensor.shape):
            problem = f"expected {math.prod(tensor.shape)} values for shape {tensor.shape}, got {tensor.values}"
        else:
            return
        raise HttpError(400, f'input "{tensor.name}": {problem}')

    def check_http(self, body: bytes, header_length: bytes | None) -> None:
        if header_length is not None and not (
            header_length.isdigit() and len(header_length) < 12 and 0 < int(header_length) <= len(body)
        ):
            raise HttpError(
                400, f"expected Inference-Header-Content-Length from 1 to {len(body)}, the size of the body"
            )
        split = int(header_length) if header_length else len(body)
        if split >= min(_LONGEST_REMEMBERED, len(body)):
            self._check_json(body, split)
        elif (head := (body[:split], len(body))) not in self._passed:  # binary tensors mostly come under the same one
            self._check_json(body, split)
            self._passed = {*islice(self._passed, _MOST_REMEMBERED), head}

    def _check_json(self, body: bytes, split: int) -> None:
        try:
            request = _DECODER.decode(memoryview(body)[:split])
            given = list(map(_read_json_tensor, request.inputs))
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise HttpError(
                400, f'expected JSON with "inputs", each with a name, shape, datatype and data: {error}'
            ) from None
        for own in (request.parameters, *(tensor.parameters for tensor in request.outputs)):
            for name in own.keys() & _TYPED:  # Triton would answer 500
                if type(value := own[name]) is not _TYPED[name] or not 0 <= int(value) < 2**63:
                    raise HttpError(
                        400, f'expected "{name}" to be {"a count" if _TYPED[name] is int else "true or false"}'
                    )
        if any("shared_memory_region" in tensor.parameters for tensor in request.outputs):
            raise HttpError(400, _SHARED_MEMORY)
        self.check(given, (tensor.name for tensor in request.outputs))
        for tensor, found in zip(request.inputs, given, strict=True):
            if found.values:
                _check_values(tensor, bytes(tensor.data))
        if (declared := sum(tensor.size or 0 for tensor in given)) != len(body) - split:
            raise HttpError(400, f"expected {declared} bytes of binary data after the JSON, got {len(body) - split}")

    def check_rpc(self, request: ProtobufMessage) -> None:
        inputs = list(request.each(5))
        outputs = list(request.each(6))
        raw = request.blobs(7)
        parameters = (*(tensor.mapping(4) for tensor in inputs), *(tensor.mapping(2) for tensor in outputs))
        if any("shared_memory_region" in own for own in parameters):
            raise HttpError(400, _SHARED_MEMORY)
        if raw and len(raw) != len(inputs):
            raise HttpError(400, f"expected raw contents for {len(inputs)} inputs, got {len(raw)}")
        given = [
            InputTensor(t.text(1), t.text(2), t.numbers(3), len(raw[at]) if raw else None, None if raw else _count(t))
            for at, t in enumerate(inputs)
        ]
        self.check(given, (tensor.text(1) for tensor in outputs))


def _count(tensor: ProtobufMessage) -> int:
    contents = tensor.child(5)
    datatype = tensor.text(2)
    if datatype == "BYTES":
        return len(contents.blobs(8))
    number, width = _CONTENTS.get(datatype, (4 if datatype.startswith("U") else 2, 0))
    if width:
        return sum(map(len, contents.blobs(number))) // width
    # Each packed number ends in a byte below 128. Counting those is quick however many there are.
    packed = contents.blobs(number)
    return (
        sum(len(bytes(b).translate(None, bytes(range(128, 256)))) for b in packed)
        if packed
        else len(contents.numbers(number))
    )


def _check_values(tensor: _Input, data: bytes) -> None:
    """Triton would wrap 300 round to 44."""
    flat = b"[%b]" % data.translate(None, b"[]")
    bits = 8 * width_of(tensor.datatype)
    if tensor.datatype[0] in "FB" and tensor.datatype != "BOOL":
        if tensor.datatype == "BYTES" or (b"t" not in data and b"f" not in data):
            return
        raise HttpError(400, f'input "{tensor.name}": expected numbers of {tensor.datatype}, got true or false')
    least = -(2 ** (bits - 1)) if tensor.datatype.startswith("INT") else 0
    try:
        values = msgspec.json.decode(flat, type=list[bool] if tensor.datatype == "BOOL" else list[int])
    except msgspec.DecodeError as error:
        raise HttpError(400, f'input "{tensor.name}": expected values of {tensor.datatype}: {error}') from None
    for value in (min(values, default=0), max(values, default=0)):
        if not least <= value < least + 2**bits:
            raise HttpError(
                400, f'input "{tensor.name}": expected values from {least} to {least + 2**bits - 1}, got {value}'
            )


def _read_json_tensor(tensor: _Input) -> InputTensor:
    if "shared_memory_region" in tensor.parameters:
        raise HttpError(400, _SHARED_MEMORY)
    if type(size := tensor.parameters.get("binary_data_size")) is int and size >= 0:
        return InputTensor(tensor.name, tensor.datatype, tensor.shape, size=size)
    data = bytes(tensor.data)
    if not data.startswith(b"["):
        raise HttpError(400, f'input "{tensor.name}": expected a list as "data", or binary_data_size')
    if tensor.datatype != "BYTES" and all(tensor.shape) and _EMPTY_ROW.search(data, 1):
        raise HttpError(400, f'input "{tensor.name}": expected values, got an empty list among them')
    if tensor.datatype == "BYTES":
        count = data.replace(b"\\\\", b"").replace(b'\\"', b"").count(b'"') // 2
    elif b'"' in data or b"n" in data or b"{" in data:
        raise HttpError(
            400, f'input "{tensor.name}": expected numbers of {tensor.datatype}, got text, null or an object'
        )
    else:
        count = data.count(b",") + 1 if data.strip(b"[] \t\r\n") else 0  # however they are nested
    return InputTensor(tensor.name, tensor.datatype, tensor.shape, values=count)
