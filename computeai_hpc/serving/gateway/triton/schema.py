"""What a model takes, by Triton's own configuration, and the check of a request against it."""

import json
import math
from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from computeai_hpc.serving.gateway.http.errors import HttpError
from computeai_hpc.serving.gateway.triton import inputs
from computeai_hpc.serving.gateway.triton.inputs import InputTensor
from computeai_hpc.spec.tensors import TRITON_TYPES, Tensor
from computeai_hpc.storage.file_formats import arrays
from computeai_hpc.storage.file_formats.arrays import Array
from computeai_hpc.storage.file_formats.protobuf import ProtobufMessage

DTYPES = {triton: own for own, triton in TRITON_TYPES.items()}
_LONGEST_REMEMBERED = 1000
_MOST_REMEMBERED = 32
_BYTES_BEFORE_A_STRING = 4  # These hold its length.


class Slot(NamedTuple):
    """One input or output of a model."""

    datatype: str
    shape: list[int]  # This includes the batch.
    width: int
    optional: bool = False
    is_batched: bool = False


def _quote_all(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in names) or "none"


def _has_shape(tensor: InputTensor, shape: list[int]) -> bool:
    if len(tensor.shape) != len(shape):
        return False
    return all(size >= 0 and expected in (-1, size) for size, expected in zip(tensor.shape, shape, strict=True))


def _find_mismatch(tensor: InputTensor, slot: Slot) -> str | None:
    """Return how an input differs from what the model takes, if it does."""
    if tensor.datatype != slot.datatype:
        return f"expected datatype {slot.datatype}, got {tensor.datatype}"
    if not _has_shape(tensor, slot.shape):
        return f"expected shape {slot.shape}, got {tensor.shape}"
    count = math.prod(tensor.shape)
    if tensor.size is None:
        if tensor.values != count:
            return f"expected {count} values for shape {tensor.shape}, got {tensor.values}"
    elif slot.width:
        if tensor.size != count * slot.width:
            return f"expected {count * slot.width} bytes for shape {tensor.shape}, got {tensor.size}"
    elif tensor.size < count * _BYTES_BEFORE_A_STRING:
        return f"expected {count} strings for shape {tensor.shape}, got {tensor.size} bytes"
    return None


def _find_json_length(size: int, header: bytes | None) -> int:
    """Return how much of a body is JSON, by its Inference-Header-Content-Length. Binary tensors follow the JSON."""
    if header is None:
        return size
    if header.isdigit() and len(header) < 12 and 0 < int(header) <= size:
        return int(header)
    raise HttpError(400, f"expected Inference-Header-Content-Length from 1 to {size}, the size of the body")


def split_reply(body: bytes) -> tuple[Any, bytes]:
    """Return the JSON of an answer of Triton's, and the binary tensors after it."""
    # Latin-1 has one character for each byte, so this finds the byte at which the JSON ends.
    _, end = json.JSONDecoder().raw_decode(body.decode("latin-1"))
    return json.loads(body[:end]), body[end:]


class Schema:
    """The inputs and outputs of one model, from the configuration that Triton reports."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.max_batch_size: int = config.get("max_batch_size", 0)
        self.inputs = {tensor["name"]: self._read_slot(tensor) for tensor in config.get("input", [])}
        self.outputs = {tensor["name"]: self._read_slot(tensor) for tensor in config.get("output", [])}
        self.steps = [step["model_name"] for step in config.get("ensemble_scheduling", {}).get("step", [])]
        self.is_stateful = "sequence_batching" in config or config.get("model_transaction_policy", {}).get("decoupled")
        self._passed: set[tuple[bytes, int]] = set()  # Each is the JSON and the size of a request that was sound.

    def _read_slot(self, tensor: dict[str, Any]) -> Slot:
        datatype = tensor["data_type"].removeprefix("TYPE_").replace("STRING", "BYTES")
        shape = [int(size) for size in tensor["dims"]]
        is_batched = bool(self.max_batch_size) and not tensor.get("is_shape_tensor")
        if is_batched:
            shape.insert(0, -1)
        return Slot(datatype, shape, inputs.get_width(datatype), tensor.get("optional", False), is_batched)

    @property
    def tensors(self) -> list[Tensor]:
        """Return the inputs with numpy's types. numpy has no bfloat16, so such an input is given as its bits."""
        return [
            Tensor(name, DTYPES[slot.datatype.replace("BF16", "UINT16")], slot.shape)
            for name, slot in self.inputs.items()
        ]

    @property
    def optional(self) -> frozenset[str]:
        """Return the names of the inputs that may be left out."""
        return frozenset(name for name, slot in self.inputs.items() if slot.optional)

    def binary_request(self, given: dict[str, Array]) -> tuple[bytes, bytes]:
        """Return the JSON and the data of a request with these inputs."""
        raws = {name: arrays.raw(array) for name, array in given.items()}
        described = [
            {
                "name": name,
                "datatype": self.inputs[name].datatype,
                "shape": given[name].shape,
                "parameters": {"binary_data_size": len(raw)},
            }
            for name, raw in raws.items()
        ]
        head = msgspec.json.encode({"inputs": described, "parameters": {"binary_data_output": True}})
        return head, b"".join(raws.values())

    @staticmethod
    def binary_outputs(reply: dict[str, Any], data: bytes) -> dict[str, Array]:
        """Return the outputs of a response, given its JSON and the data after that."""
        results = {}
        start = 0
        for output in reply["outputs"]:
            end = start + output.get("parameters", {}).get("binary_data_size", 0)
            results[output["name"]] = arrays.decode_raw(data[start:end], DTYPES[output["datatype"]], output["shape"])
            start = end
        return results

    def check_http(self, pieces: list[bytes], header_length: bytes | None) -> None:
        """Raise HttpError unless the model takes the inference request whose body is in these pieces."""
        size = sum(map(len, pieces))
        json_length = _find_json_length(size, header_length)
        start = pieces[0] if pieces and len(pieces[0]) >= json_length else b"".join(pieces)
        head = memoryview(start)[:json_length]
        if json_length >= min(_LONGEST_REMEMBERED, size):
            self._check_json(head, size - json_length)
            return
        # Requests with binary tensors mostly have the same short JSON, which need not be checked again.
        summary = (bytes(head), size)
        if summary not in self._passed:
            self._check_json(head, size - json_length)
            self._passed = {*islice(self._passed, _MOST_REMEMBERED), summary}

    def check_rpc(self, request: ProtobufMessage) -> None:
        """Raise HttpError unless the model takes this gRPC inference request."""
        self._check(*inputs.read_grpc_request(request))

    def _check_json(self, head: memoryview, sent: int) -> None:
        request, given = inputs.read_json_request(head)
        self._check(given, [output.name for output in request.outputs])
        for json_input, tensor in zip(request.inputs, given, strict=True):
            if tensor.values:
                inputs.check_json_values(json_input)
        declared = sum(tensor.size or 0 for tensor in given)
        if declared != sent:
            raise HttpError(400, f"expected {declared} bytes of binary data after the JSON, got {sent}")

    def _check(self, given: list[InputTensor], wanted: list[str]) -> None:
        self._check_names([tensor.name for tensor in given])
        for tensor in given:
            if mismatch := _find_mismatch(tensor, self.inputs[tensor.name]):
                raise inputs.make_input_error(tensor.name, mismatch)
        self._check_batch_size(given)
        for name in wanted:
            if name not in self.outputs:
                raise HttpError(400, f'expected outputs among {_quote_all(self.outputs)}, got "{name}"')

    def _check_names(self, names: list[str]) -> None:
        if names == list(self.inputs):
            return
        distinct = set(names)
        needed = self.inputs.keys() - self.optional
        if len(distinct) < len(names) or not needed <= distinct <= self.inputs.keys():
            raise HttpError(400, f"expected the inputs {_quote_all(self.inputs)}, got {_quote_all(names)}")

    def _check_batch_size(self, given: list[InputTensor]) -> None:
        sizes = {tensor.shape[0] for tensor in given if self.inputs[tensor.name].is_batched}
        if len(sizes) > 1 or any(not 1 <= size <= self.max_batch_size for size in sizes):
            got = " and ".join(map(str, sorted(sizes)))
            raise HttpError(400, f"expected one batch size from 1 to {self.max_batch_size}, got {got}")
