"""A file of inputs, or a program's values, as the arrays that a model takes."""

import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from computeai_hpc.common.encoding import decode
from computeai_hpc.common.units import format_size
from computeai_hpc.errors import InputError
from computeai_hpc.spec.tensors import Tensor
from computeai_hpc.storage.file_formats import csv_inputs
from computeai_hpc.storage.file_formats.preview import as_sentence, reading

Array = numpy.ndarray[Any, Any]
_LARGEST_TEXT = 2**28
_KINDS = ".npy, .npz, .json, .csv or .tsv"
_NUMPY_SUFFIXES = (".npy", ".npz")
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")


class InMemory(NamedTuple):
    """Values that a program gives in place of a file."""

    values: object

    def __str__(self) -> str:
        return "the data"


Inputs = Sequence[tuple[str | None, Path | InMemory]]  # Each source comes with the name of its input, or with None.


def _read_text(path: Path, encoding: str | None) -> str:
    size = path.stat().st_size
    if size > _LARGEST_TEXT:
        raise ValueError(f"it has {format_size(size)}, and text may have {format_size(_LARGEST_TEXT)}: save it as .npy")
    return decode(path.read_bytes(), str(path), encoding)


def _is_list_of_records(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(record, dict) for record in value)


def _unpack_json(value: Any) -> Any:
    """Turn a list of records, or a KServe request, into values by input name. Anything else stays as it is."""
    if value and _is_list_of_records(value):
        return _records_to_columns(value)
    if isinstance(value, dict) and _is_list_of_records(value.get("inputs")):
        return {one["name"]: numpy.array(one["data"], object).reshape(one["shape"]) for one in value["inputs"]}
    return value


def _records_to_columns(records: list[dict[str, Any]]) -> dict[str, list[Any]]:
    if any(record.keys() != records[0].keys() for record in records):
        raise ValueError("its records do not all have the same fields")
    return {name: [record[name] for record in records] for name in records[0]}


def _split_lines(text: str) -> Array:
    """Return the lines that an editor shows. `splitlines` also splits at characters that scraped text often has."""
    if not text:
        raise ValueError("it is empty")
    return numpy.array([line.removesuffix("\n") for line in io.StringIO(text, newline=None)], object)


def _load(path: Path, wanted: list[Tensor], encoding: str | None) -> Any:
    """Return what a file holds: the values of one input, or a mapping of values by name."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise InputError(f"there is no file {path}", fix=f"--input with a {_KINDS} file")
    if suffix not in (*_NUMPY_SUFFIXES, ".json", *_TABLE_SUFFIXES):
        if csv_inputs.takes_only_text(wanted):  # A picture or a sound is one example, as it is.
            return numpy.array([path.read_bytes()], object)
        raise InputError(f"{path} is not of a known kind", f"An input is a {_KINDS} file.")
    with reading(str(path), "correct it"):
        if suffix in _NUMPY_SUFFIXES:
            loaded = numpy.load(path, mmap_mode="r", allow_pickle=False)
            return loaded if isinstance(loaded, numpy.ndarray) else dict(loaded)
        text = _read_text(path, encoding)
        if suffix == ".json":
            return _unpack_json(json.loads(text))
        if suffix == ".txt" and csv_inputs.takes_only_text(wanted):
            return _split_lines(text)
        return csv_inputs.read_table(text, str(path), wanted)


def _convert(value: Any, tensor: Tensor) -> Array:
    """Return the values in the tensor's type. Raises ValueError if that would change any, beyond rounding a float."""
    if tensor.dtype == "string":
        return _as_strings(value)
    given = numpy.asarray(value)
    if given.dtype.kind in "OUS":  # These are NumPy's kinds for objects, text and bytes.
        given = _parse_numbers(given, tensor.dtype)
    if given.dtype.kind not in "biuf":  # These are booleans, integers, unsigned integers and floats.
        raise ValueError(f"it has values of type {given.dtype}")
    with numpy.errstate(all="ignore"):
        converted = given.astype(tensor.dtype, copy=False)
    if converted is given:
        return converted
    is_float = converted.dtype.kind == "f"
    is_intact = numpy.isfinite(converted) == numpy.isfinite(given) if is_float else converted == given
    if not is_intact.all():
        raise ValueError(f"{given[~is_intact].flat[0]} is no {tensor.dtype}")
    return converted


def _as_strings(value: Any) -> Array:
    strings = numpy.asarray(value, object)
    if any(isinstance(item, list | dict | None) for item in strings.flat):
        raise ValueError("its values are not all text")
    return strings


def _parse_numbers(given: Array, dtype: str) -> Array:
    if any(item is None for item in given.flat):
        raise ValueError("it has a null")
    # A large integer would lose digits as a float.
    is_whole = "int" in dtype and all(re.fullmatch(r"[-+]?\d{1,18}", str(item)) for item in given.flat)
    return given.astype("int64" if is_whole else "float64")


def _reshape(array: Array, shape: list[int], is_table: bool) -> Array:
    """Return the array in the first of its possible readings that fits a model's shape."""
    readings = [array]
    if shape[0] in (-1, 1):
        readings.append(array[None])  # The array may be one example.
        if shape[-1] == 1:
            readings.append(array[..., None])  # Each value may be a vector of one.
    if is_table and array.ndim == 2 and -1 not in shape[1:] and array.shape[1] == numpy.prod(shape[1:]):
        readings.append(array.reshape(-1, *shape[1:]))  # A row of pixels may be an image.
    for candidate in readings:
        if _has_shape(candidate, shape):
            return candidate
    raise ValueError(f"expected shape {shape}, got {list(array.shape)}")


def _has_shape(array: Array, shape: list[int]) -> bool:
    if array.ndim != len(shape) or not array.size:
        return False
    if any(wanted not in (-1, size) for wanted, size in zip(shape[1:], array.shape[1:], strict=True)):
        return False
    # The first size may be a multiple of the model's. The array is then sent in parts.
    return shape[0] == -1 or len(array) % shape[0] == 0


def fit_row(value: Any, tensor: Tensor) -> Array:
    """Return one row of a dataset as a batch of one, or else as the whole input. Raises ValueError if it is neither."""
    array = _convert(value, tensor)
    readings = [array[None], array[None, ..., None]]
    if array.ndim == 1 and -1 not in tensor.shape[1:] and array.size == numpy.prod(tensor.shape[1:]):
        readings.append(array.reshape(1, *tensor.shape[1:]))  # A row of pixels may be an image.
    for candidate in (*readings, array):
        if _has_shape(candidate, tensor.shape) and tensor.shape[0] in (-1, len(candidate)):
            return candidate
    raise ValueError(f"expected a row of shape {tensor.shape}, got {list(array.shape)}")


def _fit_to_input(value: Any, tensor: Tensor, source: Path | InMemory) -> Array:
    is_table = isinstance(source, Path) and source.suffix.lower() in _TABLE_SUFFIXES
    try:
        return _reshape(_convert(value, tensor), tensor.shape, is_table)
    except (ValueError, TypeError, OverflowError) as error:
        title = f'{source} does not fit the input "{tensor.name}"'
        raise InputError(title, as_sentence(error), f"data for {tensor}") from None


def _name_values(loaded: Any, name: str | None, wanted: list[Tensor], optional: frozenset[str]) -> Mapping[str, Any]:
    """Return a file's values by input name. A single array is for the named input, or for the only required one."""
    values: Mapping[str, Any] = loaded if isinstance(loaded, Mapping) else {name or "": loaded}
    if len(values) != 1 or next(iter(values)) in optional:
        return values
    (value,) = values.values()
    if name:
        return {name: value}
    if len(wanted) - len(optional) == 1:
        return {next(tensor.name for tensor in wanted if tensor.name not in optional): value}
    return values


def _example_options(wanted: list[Tensor]) -> str:
    return " ".join(f"--input {tensor.name}=FILE" for tensor in wanted)


def _check_name(name: str, source: Path | InMemory, wanted: list[Tensor], is_repeated: bool) -> None:
    if is_repeated:
        given = f'an input "{name}" again'
    elif any(tensor.name == name for tensor in wanted):
        return
    elif name:
        given = f'an input "{name}"'
    else:
        given = "one array"
    detail = f"The model takes: {' '.join(map(str, wanted))}."
    raise InputError(f"{source} gives {given}", detail, _example_options(wanted))


def read(
    typed: Inputs,
    wanted: list[Tensor],
    optional: frozenset[str] = frozenset(),
    encoding: str | None = None,
) -> dict[str, Array]:
    """Read files, or take a program's values, as a model's inputs."""
    by_name = {tensor.name: tensor for tensor in wanted}
    found: dict[str, Array] = {}
    for name, source in typed:
        tensors = [by_name[name]] if name in by_name else wanted
        loaded = source.values if isinstance(source, InMemory) else _load(source, tensors, encoding)
        values = _name_values(loaded, name, wanted, optional)
        for key in values:
            _check_name(key, source, wanted, is_repeated=key in found)
        for key, value in values.items():
            found[key] = _fit_to_input(value, by_name[key], source)
    for name in by_name:
        if name not in found and name not in optional:
            raise InputError(f'the input "{name}" is missing', fix=_example_options(wanted))
    return found


def made_up(wanted: list[Tensor], size: int = 32, value: int = 0, length: int = 1) -> dict[str, Array]:
    """Return arrays of one value. A first size that varies is `length`, and any other is `size`."""
    made = {}
    for tensor in wanted:
        first, *others = tensor.shape
        shape = [first if first > 0 else length, *(own if own > 0 else size for own in others)]
        if tensor.dtype == "string":
            made[tensor.name] = numpy.full(shape, str(value), object)
        else:
            made[tensor.name] = numpy.full(shape, value, tensor.dtype)
    return made


def raw(array: Array) -> bytes:
    """Return an array's bytes as KServe's binary extension has them: each string comes after its length."""
    if array.dtype != object:
        return array.tobytes()
    items = (item if isinstance(item, bytes) else str(item).encode(errors="replace") for item in array.flat)
    return b"".join(len(item).to_bytes(4, "little") + item for item in items)


def decode_raw(data: bytes, dtype: str, shape: list[int]) -> Array:
    """Undo `raw`. Strings stay bytes, and bfloat16 becomes float32."""
    if dtype == "bfloat16":
        data = (numpy.frombuffer(data, "uint16").astype("uint32") << 16).tobytes()
        dtype = "float32"
    if dtype != "string":
        return numpy.frombuffer(data, dtype).reshape(shape)
    items = []
    at = 0
    while at < len(data):
        end = at + 4 + int.from_bytes(data[at : at + 4], "little")
        items.append(data[at + 4 : end])
        at = end
    return numpy.array(items, object).reshape(shape)
