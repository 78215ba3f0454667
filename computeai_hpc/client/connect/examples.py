"""Gather the pictures, sounds or texts for a model that takes one of them in each row."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from computeai_hpc.common.units import format_size
from computeai_hpc.errors import InputError
from computeai_hpc.serving.gateway.triton import samples
from computeai_hpc.serving.gateway.triton.schema import Schema, Slot
from computeai_hpc.storage.file_formats import arrays
from computeai_hpc.storage.file_formats.arrays import InMemory, Inputs
from computeai_hpc.storage.file_formats.media import MEDIA_SUFFIXES

MOST_FILES = 10_000
MOST_BYTES = 2**30
_HUB_INPUTS = ({"image"}, {"audio"}, {"text"}, {"text", "text_pair"})
_HUB_OUTPUTS = (
    {"labels": "BYTES", "scores": "FP32"},
    {"embedding": "FP32"},
    {"embedding": "FP32", "tokens": "INT32"},
    {"transcript": "BYTES"},
)
_JSON_LINES = (".jsonl", ".ndjson")
_SUFFIXES = MEDIA_SUFFIXES | {"text": (".txt",)}
_TOO_MUCH = "computeai infer, which runs a model over a whole dataset"


class Example(NamedTuple):
    """One row of a model's input, with the words by which its user knows it."""

    source: str
    value: object


class Gathered(NamedTuple):
    examples: list[Example]
    notes: list[str]


def _has_one_string_a_row(slot: Slot) -> bool:
    return slot.datatype == "BYTES" and slot.shape in ([-1], [-1, 1])


def takes_examples(schema: Schema) -> bool:
    """Return whether a model has one input, with one file or one text in each row."""
    slots = list(schema.inputs.values())
    return len(slots) == 1 and _has_one_string_a_row(slots[0])


def answers_as_hub_model(schema: Schema) -> bool:
    """Return whether a model has just the tensors of a hub's model. A user's own may share only their names."""
    outputs = schema.outputs
    if set(schema.inputs) not in _HUB_INPUTS or not all(map(_has_one_string_a_row, schema.inputs.values())):
        return False
    if {name: slot.datatype for name, slot in outputs.items()} not in _HUB_OUTPUTS:
        return False
    if "labels" in outputs and outputs["labels"].shape != outputs["scores"].shape:
        return False
    if "embedding" in outputs and len(outputs["embedding"].shape) != 2:
        return False
    return all(slot.shape[0] == -1 for slot in outputs.values())


def _refuse_unreadable(error: OSError) -> None:
    raise InputError(f"cannot read {error.filename}", f"{error.strerror}.")


def _walk(folder: Path) -> Iterator[Path]:
    for top, subfolders, names in os.walk(folder, onerror=_refuse_unreadable):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (Path(top, name) for name in sorted(names) if not name.startswith("."))


class _Gatherer:
    """Reads one source after another, and refuses more than fits in memory."""

    def __init__(self, schema: Schema, encoding: str | None) -> None:
        self.gathered = Gathered([], [])
        self._tensors = schema.tensors
        self._input = self._tensors[0].name
        self._takes_text = answers_as_hub_model(schema) and self._input == "text"
        self._takes_files = answers_as_hub_model(schema) and not self._takes_text
        self._encoding = encoding
        self._bytes = 0

    def _read(self, name: str | None, source: Path | InMemory) -> list[object]:
        values = list(arrays.read([(name, source)], self._tensors, encoding=self._encoding)[self._input].flat)
        if self._takes_files and not isinstance(values[0], bytes | str):
            detail = f"It has values of type {type(values[0]).__name__}, and the model takes whole files."
            raise InputError(f'{source} does not fit the input "{self._input}"', detail, "a file, or its bytes")
        return values

    def add_path(self, name: str | None, path: Path) -> None:
        for file in self._list_folder(path) if path.is_dir() else [path]:
            try:
                self._add_file(name, file)
            except OSError as error:
                _refuse_unreadable(error)

    def _list_folder(self, folder: Path) -> list[Path]:
        suffixes = _SUFFIXES.get(self._input)
        found = []
        others = []
        for path in _walk(folder):
            if suffixes is None or path.suffix.lower() in suffixes:
                found.append(path)
            else:
                others.append(path)
            if len(found) + len(others) > MOST_FILES:
                raise InputError(f"{folder} has over {MOST_FILES:,} files", fix=_TOO_MUCH)
        if not found:
            detail = f"Its name must end in {', '.join(suffixes)}." if suffixes else ""
            raise InputError(f"{folder} has no file for the model", detail)
        if others:
            more = f" and {len(others) - 1:,} more" if others[1:] else ""
            self.gathered.notes.append(f"left out for its suffix: {others[0]}{more}")
        return found

    def _add_file(self, name: str | None, path: Path) -> None:
        if not path.is_file():
            raise InputError(f"there is no file {path}", fix="--input with a file or a folder")
        if self._takes_text and path.suffix.lower() in _JSON_LINES:  # The whole file would pass for one text.
            raise InputError(f"{path} is JSON lines", "predict reads text from .txt, CSV and JSON files.", _TOO_MUCH)
        self._bytes += path.stat().st_size
        if self._bytes > MOST_BYTES:
            raise InputError(f"the files have over {format_size(MOST_BYTES)} in all", fix=_TOO_MUCH)
        values = self._read(name, path)
        for number, value in enumerate(values, 1):
            self.gathered.examples.append(Example(f"{path}:{number}" if len(values) > 1 else str(path), value))

    def add_values(self, name: str | None, values: object) -> None:
        items = list(values) if isinstance(values, list | tuple) else [values]
        if not items:
            raise InputError("there are no inputs", "The list is empty.")
        for item in items:
            if isinstance(item, os.PathLike) or (self._takes_files and isinstance(item, str)):
                self.add_path(name, Path(item).expanduser())
                continue
            rows = [item] if isinstance(item, str | bytes | int | float) else item
            for value in self._read(name, InMemory(rows)):
                source = value if isinstance(value, str) else f"row {len(self.gathered.examples) + 1}"
                self.gathered.examples.append(Example(source, value))

    def add_text(self, text: str) -> None:
        if self._takes_files:
            raise InputError(f'the model takes files as "{self._input}", and no text', fix="--input FILE")
        self.gathered.examples.append(Example(text, text))


def gather(inputs: Inputs, texts: list[str], schema: Schema, encoding: str | None) -> Gathered:
    """Return the examples in files, folders and a program's values, followed by the texts, or else a made-up one."""
    if not inputs and not texts:
        (row,) = (samples.make_row(schema, 0) or arrays.made_up(schema.tensors)).values()
        return Gathered([Example("a made-up input", row.flat[0])], [])
    gatherer = _Gatherer(schema, encoding)
    for name, source in inputs:
        if isinstance(source, InMemory):
            gatherer.add_values(name, source.values)
        else:
            gatherer.add_path(name, source)
    for text in texts:
        gatherer.add_text(text)
    return gatherer.gathered
