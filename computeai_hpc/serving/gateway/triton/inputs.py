"""Read the tensors of an inference request, as far as a check needs them and without copying their values."""

import re
from itertools import zip_longest
from typing import NamedTuple

import msgspec

from computeai_hpc.serving.gateway.http.errors import HttpError
from computeai_hpc.storage.file_formats.protobuf import ProtobufMessage

_SHARED_MEMORY = "shared memory is closed: send the tensors in the request"
_PARAMETER_TYPES: dict[str, type] = {
    **dict.fromkeys(("priority", "timeout", "classification"), int),
    **dict.fromkeys(("binary_data", "binary_data_output", "sequence_start", "sequence_end"), bool),
}
_EMPTY_ROW = re.compile(rb"\[\s*\]")
_ONLY_STRINGS = re.compile(rb'(?:[\[\],\s]++|"[^"]*+")*+')

# These are the numbers of fields in Triton's grpc_service.proto. The first three are a ModelInferRequest's.
_INPUTS = 5
_OUTPUTS = 6
_RAW_CONTENTS = 7
_NAME = 1
_DATATYPE = 2
_SHAPE = 3
_INPUT_PARAMETERS = 4
_CONTENTS = 5
_OUTPUT_PARAMETERS = 2
_INT_CONTENTS = 2
_UINT_CONTENTS = 4
_BYTES_CONTENTS = 8
# Each type has the field of the contents that holds its values, and the width of a value where that is fixed.
_TYPED_CONTENTS = {"BOOL": (1, 0), "INT64": (3, 0), "UINT64": (5, 0), "FP32": (6, 4), "FP64": (7, 8)}
_CONTINUATION_BYTES = bytes(range(128, 256))

_Parameters = dict[str, bool | int | float | str]


class InputTensor(NamedTuple):
    """What a request says of one input, in either protocol."""

    name: str
    datatype: str
    shape: list[int]
    size: int | None = None  # This is the number of bytes, if they came raw.
    values: int | None = None  # Otherwise this is the number of values.


class JsonOutput(msgspec.Struct):
    name: str
    parameters: _Parameters = {}


class JsonInput(JsonOutput, kw_only=True):
    """An input in a JSON request. Its data stays unparsed."""

    shape: list[int]
    datatype: str
    data: msgspec.Raw = msgspec.Raw()


class JsonInference(msgspec.Struct):
    """The JSON of an inference request."""

    inputs: list[JsonInput]
    outputs: list[JsonOutput] = []
    id: str = ""
    parameters: _Parameters = {}


_DECODER = msgspec.json.Decoder(JsonInference)


def get_width(datatype: str) -> int:
    """Return the bytes in one value of a Triton datatype, or 0 for strings."""
    if datatype == "BOOL":
        return 1
    bits = re.search(r"\d+", datatype)
    return int(bits[0]) // 8 if bits else 0


def make_input_error(name: str, problem: str) -> HttpError:
    return HttpError(400, f'input "{name}": {problem}')


def read_json_request(text: memoryview) -> tuple[JsonInference, list[InputTensor]]:
    """Return a request in JSON and its inputs, or raise HttpError."""
    try:
        request = _DECODER.decode(text)
        tensors = [_read_json_tensor(tensor) for tensor in request.inputs]
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        expected = 'expected JSON with "inputs", each with a name, shape, datatype and data'
        raise HttpError(400, f"{expected}: {error}") from None
    _check_parameters(request.parameters)
    for output in request.outputs:
        _check_parameters(output.parameters)
    if any("shared_memory_region" in output.parameters for output in request.outputs):
        raise HttpError(400, _SHARED_MEMORY)
    return request, tensors


def _check_parameters(parameters: _Parameters) -> None:
    """Refuse a parameter of the wrong type, to which Triton would answer 500."""
    for name in parameters.keys() & _PARAMETER_TYPES:
        value = parameters[name]
        expected_type = _PARAMETER_TYPES[name]
        if type(value) is not expected_type or not 0 <= int(value) < 2**63:
            expected = "a count" if expected_type is int else "true or false"
            raise HttpError(400, f'expected "{name}" to be {expected}')


def _read_json_tensor(tensor: JsonInput) -> InputTensor:
    if "shared_memory_region" in tensor.parameters:
        raise HttpError(400, _SHARED_MEMORY)
    size = tensor.parameters.get("binary_data_size")
    if type(size) is int and size >= 0:
        return InputTensor(tensor.name, tensor.datatype, tensor.shape, size=size)
    data = bytes(tensor.data)
    if not data.startswith(b"["):
        raise make_input_error(tensor.name, 'expected a list as "data", or binary_data_size')
    count = _count_strings(tensor, data) if tensor.datatype == "BYTES" else _count_numbers(tensor, data)
    return InputTensor(tensor.name, tensor.datatype, tensor.shape, values=count)


def _count_strings(tensor: JsonInput, data: bytes) -> int:
    without_escapes = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    if not _ONLY_STRINGS.fullmatch(without_escapes):  # Triton would answer 500.
        raise make_input_error(tensor.name, "expected strings, got a number, null or another value among them")
    return without_escapes.count(b'"') // 2


def _count_numbers(tensor: JsonInput, data: bytes) -> int:
    """Return the number of values in a JSON list, however they are nested, without parsing them."""
    if all(tensor.shape) and _EMPTY_ROW.search(data, 1):
        raise make_input_error(tensor.name, "expected values, got an empty list among them")
    if b'"' in data or b"n" in data or b"{" in data:
        raise make_input_error(tensor.name, f"expected numbers of {tensor.datatype}, got text, null or an object")
    is_empty = not data.strip(b"[] \t\r\n")
    return 0 if is_empty else data.count(b",") + 1


def check_json_values(tensor: JsonInput) -> None:
    """Refuse values that the input's datatype cannot hold. Triton would wrap 300 round to 44."""
    if tensor.datatype == "BYTES":
        return
    data = bytes(tensor.data)
    if not tensor.datatype.startswith(("FP", "BF")):
        _check_integers(tensor, data)
    elif b"t" in data or b"f" in data:
        raise make_input_error(tensor.name, f"expected numbers of {tensor.datatype}, got true or false")


def _check_integers(tensor: JsonInput, data: bytes) -> None:
    flat = b"[%b]" % data.translate(None, b"[]")
    try:
        values = msgspec.json.decode(flat, type=list[bool] if tensor.datatype == "BOOL" else list[int])
    except msgspec.DecodeError as error:
        raise make_input_error(tensor.name, f"expected values of {tensor.datatype}: {error}") from None
    bits = 8 * get_width(tensor.datatype)
    least = -(2 ** (bits - 1)) if tensor.datatype.startswith("INT") else 0
    most = least + 2**bits - 1
    for value in (min(values, default=0), max(values, default=0)):
        if not least <= value <= most:
            raise make_input_error(tensor.name, f"expected values from {least} to {most}, got {value}")


def read_grpc_request(request: ProtobufMessage) -> tuple[list[InputTensor], list[str]]:
    """Return the inputs of a gRPC request and the names of the outputs that it wants, or raise HttpError."""
    inputs = list(request.each(_INPUTS))
    outputs = list(request.each(_OUTPUTS))
    raw_contents = request.blobs(_RAW_CONTENTS)
    parameters = [tensor.mapping(_INPUT_PARAMETERS) for tensor in inputs]
    parameters += [tensor.mapping(_OUTPUT_PARAMETERS) for tensor in outputs]
    if any("shared_memory_region" in own for own in parameters):
        raise HttpError(400, _SHARED_MEMORY)
    if raw_contents and len(raw_contents) != len(inputs):
        raise HttpError(400, f"expected raw contents for {len(inputs)} inputs, got {len(raw_contents)}")
    sizes = [len(raw) for raw in raw_contents]
    tensors = [_read_grpc_tensor(tensor, size) for tensor, size in zip_longest(inputs, sizes)]
    return tensors, [tensor.text(_NAME) for tensor in outputs]


def _read_grpc_tensor(tensor: ProtobufMessage, raw_size: int | None) -> InputTensor:
    datatype = tensor.text(_DATATYPE)
    count = _count_grpc_values(tensor.child(_CONTENTS), datatype) if raw_size is None else None
    return InputTensor(tensor.text(_NAME), datatype, tensor.numbers(_SHAPE), raw_size, count)


def _count_grpc_values(contents: ProtobufMessage, datatype: str) -> int:
    if datatype == "BYTES":
        return len(contents.blobs(_BYTES_CONTENTS))
    small_integers = _UINT_CONTENTS if datatype.startswith("U") else _INT_CONTENTS
    field, width = _TYPED_CONTENTS.get(datatype, (small_integers, 0))
    packed = contents.blobs(field)
    if width:
        return sum(map(len, packed)) // width
    if not packed:
        return len(contents.numbers(field))
    # Each packed number ends in a byte below 128. Counting those is quick however many there are.
    return sum(len(bytes(blob).translate(None, _CONTINUATION_BYTES)) for blob in packed)
