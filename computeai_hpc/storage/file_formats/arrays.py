"""A file of inputs, as the arrays that a model takes."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy

from computeai_hpc.common.csv_file import CsvFile
from computeai_hpc.common.encoding import text_of
from computeai_hpc.common.units import format_size
from computeai_hpc.errors import InputError
from computeai_hpc.spec.tensors import Tensor
from computeai_hpc.storage.file_formats.preview import reading

Array = numpy.ndarray[Any, Any]
_LARGEST_TEXT = 2**28
_KINDS = ".npy, .npz, .json, .csv or .tsv"


def _text(path: Path, encoding: str | None) -> str:
    if (size := path.stat().st_size) > _LARGEST_TEXT:
        raise ValueError(f"it has {format_size(size)}, and text may have {format_size(_LARGEST_TEXT)}: save it as .npy")
    return text_of(path.read_bytes(), str(path), encoding)


def _of_json(value: Any) -> Any:
    if isinstance(value, list) and value and all(isinstance(record, dict) for record in value):
        if any(record.keys() != value[0].keys() for record in value):
            raise ValueError("its records do not all have the same fields")
        return {name: [record[name] for record in value] for name in value[0]}
    if not isinstance(value, dict):
        return value
    if isinstance(inputs := value.get("inputs"), list) and all(isinstance(one, dict) for one in inputs):  # a request
        return {one["name"]: numpy.array(one["data"], object).reshape(one["shape"]) for one in inputs}
    return value


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"(?i)[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|[-+]?inf|nan|true|false", cell) is not None


def _of_texts(text: str, file_name: str, name: str) -> Array | None:
    """Read a single column, in which a comma is no separator."""
    if next(iter(text.split(maxsplit=1)), "").strip('"') != name:
        return None
    rows = [",".join(row.cells) for row in CsvFile(text, file_name, ",").rows(keep_spaces=True)]
    return numpy.array(rows[1:], object) if rows[0].strip() == name else None


def _header(rows: list[list[str]], wanted: list[Tensor]) -> tuple[list[str] | None, bool]:
    """And whether its columns are named after the inputs."""
    first = rows[0]
    if all(tensor.name in first and math.prod(tensor.shape[1:]) == 1 for tensor in wanted):
        return first, True
    if text := next((tensor.name for tensor in wanted if tensor.dtype == "string"), None):
        raise ValueError(
            f'its first row may be a header or an example. Call the column "{text}", or save the lines as .txt'
        )
    # pandas numbers the columns that have no name, with or without its index before them.
    numbered = first[not first[0] :] == list(map(str, range(len(first) - (not first[0]))))
    has_fractions = len(first) > 1 and len(rows) > 1 and all(re.search("[.,]", cell) for cell in rows[1])
    return first if (numbered and (not first[0] or has_fractions)) or not any(map(_is_number, first)) else None, False


def _of_csv(text: str, file_name: str, wanted: list[Tensor]) -> Any:
    names = [tensor.name for tensor in wanted]
    if [tensor.dtype for tensor in wanted] == ["string"] and (
        texts := _of_texts(text, file_name, names[0])
    ) is not None:
        return texts
    if not re.search(r"[,;|\t]", text):  # as numpy.savetxt writes
        text = re.sub(r"(?<=\d) +(?=[-+.\d])", "\t", re.sub(r"(?m)^#.*$", "", text))
    file = CsvFile(text, file_name)
    rows = [row.cells for row in file.rows()]
    if not rows:
        raise ValueError("it has no rows")
    used = sorted({at for row in rows for at, cell in enumerate(row) if cell})
    rows, width = [[row[at] if at < len(row) else "" for at in used] for row in rows], len(used)
    header, by_name = _header(rows, wanted)
    rows = rows[bool(header) :]
    kept = [at for at in range(width) if not header or header[at] or at]  # pandas saves its index under no name
    numeric = [header.index(t.name) for t in wanted if t.dtype != "string"] if header and by_name else kept
    for number, row in enumerate(rows, 1):
        for at in numeric:
            if not _is_number(row[at]):
                raise ValueError(f'column {at + 1} of data row {number} has "{row[at][:40]}", which is not a number')
            if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", row[at]) and file.delimiter != ";":
                raise ValueError(f'"{row[at]}" in data row {number} may have a decimal comma or a thousands separator')
            row[at] = {"true": "1", "false": "0"}.get(row[at].lower(), row[at].replace(",", "."))
    table = numpy.array(rows, object).reshape(len(rows), width)
    return {name: table[:, header.index(name)] for name in names} if header and by_name else table[:, kept]


def _load(path: Path, wanted: list[Tensor], encoding: str | None) -> Any:
    suffix = path.suffix.lower()
    if not path.is_file():
        raise InputError(f"there is no file {path}", fix=f"--input with a {_KINDS} file")
    if suffix not in (".npy", ".npz", ".json", ".csv", ".tsv", ".txt"):
        if [tensor.dtype for tensor in wanted] == ["string"]:  # A picture or a sound is one example, as it is.
            return numpy.array([path.read_bytes()], object)
        raise InputError(f"{path} is not of a known kind", f"An input is a {_KINDS} file.")
    with reading(str(path), "correct it"):
        if suffix in (".npy", ".npz"):
            loaded = numpy.load(path, mmap_mode="r", allow_pickle=False)
            return loaded if isinstance(loaded, numpy.ndarray) else dict(loaded)
        text = _text(path, encoding)
        if suffix == ".txt" and [tensor.dtype for tensor in wanted] == ["string"]:
            return numpy.array(text.splitlines(), object)
        return _of_json(json.loads(text)) if suffix == ".json" else _of_csv(text, str(path), wanted)


def _typed(value: Any, tensor: Tensor) -> Array:
    given = numpy.asarray(value, object if tensor.dtype == "string" else None)
    if tensor.dtype == "string":
        if any(isinstance(item, list | dict | None) for item in given.flat):
            raise ValueError("its values are not all text")
        return given
    if given.dtype.kind in "OUS":
        is_whole = "int" in tensor.dtype and all(re.fullmatch(r"[-+]?\d{1,18}", str(item)) for item in given.flat)
        if any(item is None for item in given.flat):
            raise ValueError("it has a null")
        given = given.astype("int64" if is_whole else "float64")
    if given.dtype.kind not in "biuf":
        raise ValueError(f"it has values of type {given.dtype}")
    with numpy.errstate(all="ignore"):
        typed = given.astype(tensor.dtype, copy=False)
    intact = numpy.isfinite(typed) == numpy.isfinite(given) if typed.dtype.kind == "f" else typed == given
    if typed is not given and not intact.all():
        raise ValueError(f"{given[~intact].flat[0]} is no {tensor.dtype}")
    return typed


def _shaped(array: Array, tensor: Tensor, is_table: bool) -> Array:
    shape, options = tensor.shape, [array]
    if shape[0] in (-1, 1):
        options += [array[None]] + [array[..., None]] * (shape[-1] == 1)
    if is_table and array.ndim == 2 and -1 not in shape[1:] and array.shape[1] == numpy.prod(shape[1:]):
        options.append(array.reshape(-1, *shape[1:]))  # a row of pixels is an image
    for option in options:
        # The first size may be a multiple of the model's: it is then sent in parts.
        if (
            option.ndim == len(shape)
            and all(own in (-1, size) for own, size in zip(shape[1:], option.shape[1:], strict=True))
            and option.size
            and (shape[0] == -1 or len(option) % shape[0] == 0)
        ):
            return option
    raise ValueError(f"expected shape {shape}, got {list(array.shape)}")


def read(
    typed: list[tuple[str | None, Path]],
    wanted: list[Tensor],
    optional: frozenset[str] = frozenset(),
    encoding: str | None = None,
) -> dict[str, Array]:
    """Each file comes with the name of its input, or with None."""
    by_name, found = {tensor.name: tensor for tensor in wanted}, {}
    example = " ".join(f"--input {name}=FILE" for name in by_name)
    for name, path in typed:
        loaded = _load(path, [by_name[name]] if name in by_name else wanted, encoding)
        if not isinstance(loaded, Mapping):
            loaded = {name or "": loaded}
        if len(loaded) == 1 and (name or len(wanted) - len(optional) == 1) and next(iter(loaded)) not in optional:
            loaded = {name or next(n for n in by_name if n not in optional): next(iter(loaded.values()))}
        if unknown := [key for key in loaded if key not in by_name or key in found]:
            given = f'an input "{unknown[0]}"{" again" * (unknown[0] in found)}' if unknown[0] else "one array"
            raise InputError(f"{path} gives {given}", f"The model takes: {' '.join(map(str, wanted))}.", example)
        for key, value in loaded.items():
            try:
                found[key] = _shaped(
                    _typed(value, by_name[key]), by_name[key], path.suffix.lower() in (".csv", ".tsv", ".txt")
                )
            except (ValueError, TypeError, OverflowError) as error:
                raise InputError(
                    f'{path} does not fit the input "{key}"',
                    f"{str(error)[0].upper()}{str(error)[1:300]}.",
                    f"data for {by_name[key]}",
                ) from None
    if missing := [name for name in by_name if name not in found and name not in optional]:
        raise InputError(f'the input "{missing[0]}" is missing', fix=example)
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
    """As KServe's binary extension has it."""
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
