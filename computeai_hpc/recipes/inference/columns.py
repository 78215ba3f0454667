"""Decide which files of a dataset are read, and which of their columns are the model's inputs and the id."""

import math
import os
import re
from collections import Counter
from itertools import chain, islice
from pathlib import Path

from msgspec.structs import replace

from computeai_hpc.common.units import plural
from computeai_hpc.errors import InputError, printable
from computeai_hpc.recipes.inference.shard import examples, sources
from computeai_hpc.recipes.inference.shard.sources import fold
from computeai_hpc.spec.tensors import Tensor
from computeai_hpc.storage.file_formats.media import MEDIA_SUFFIXES
from computeai_hpc.storage.inference.records import ModelSettings, RowSource, TableFile

_ANY_MEDIA = MEDIA_SUFFIXES["image"] + MEDIA_SUFFIXES["audio"]
_TABLE = re.compile(r"(?i)(?!dataset_(infos?|dict)\.json$|state\.json$).*\.((jsonl?|ndjson|[ct]sv)(\.gz)?|parquet|npy)")
_LINES = re.compile(r"(?i)(?!readme|licen[cs]e).*\.txt(\.gz)?")
_NOT_DATA = ("", ".md")
_PROMPTS = ("messages", "conversations", "prompt", "text")
_INDEX = re.compile(r"|unnamed: 0|__index_level_\d+__")  # pandas saves its index under these names.
_SAMPLE_ROWS = 100
_MOST_TABLES_CHECKED = 50
_MOST_NAMES = 20


def _choose_suffixes(suffixes: Counter[str], tensor: Tensor, has_tables: bool) -> list[str]:
    """Return the suffixes of the files that are rows for an input of bytes."""
    media = [suffix for suffix in MEDIA_SUFFIXES.get(tensor.name, _ANY_MEDIA) if suffix in suffixes]
    if media or has_tables or tensor.name in MEDIA_SUFFIXES:
        return media
    return [suffix for suffix in suffixes if suffix not in _NOT_DATA]


def _describe_table(root: str, path: str) -> TableFile:
    if printable(path) != path:
        raise InputError(f'the name of "{printable(path)}" is not text', fix="rename the file")
    status = Path(root, path).stat()
    return TableFile(path, status.st_size, status.st_mtime_ns)


def _refuse_files(label: str, settings: ModelSettings, suffixes: Counter[str]) -> InputError:
    detail = f"The model takes {' '.join(map(str, settings.inputs))}."
    if settings.generation:
        detail = "The model takes prompts."
    fix = "a folder of pictures or sounds for a model that takes files; or CSV, JSON lines or Parquet"
    if examples.is_numeric(settings) and suffixes.keys() & set(_ANY_MEDIA):
        detail += "\nNothing says how a file becomes those numbers."
        fix = "a --loader that decodes files, with --input-tensor image:bytes:-1"
    return InputError(f"{label} has no rows for this model", detail, fix)


def choose_files(source: RowSource, label: str, settings: ModelSettings, wants_table: bool) -> tuple[RowSource, str]:
    """Return the source with the files that are read, and a sentence about them."""
    suffixes = Counter[str]()
    found: list[str] = []
    texts: list[str] = []
    kinds = ["string"] if settings.generation else [tensor.dtype for tensor in settings.inputs]
    for path in sources.list_paths(Path(source.manifest), source.inner):
        suffixes[Path(path).suffix.lower()] += 1
        if _TABLE.fullmatch(os.path.basename(path)):
            found.append(path)
        elif kinds == ["string"] and _LINES.fullmatch(os.path.basename(path)):
            texts.append(path)
    if not suffixes:
        raise InputError(f"{label} has no files", fix=f"computeai data show {label.partition('/')[0]}")
    found = found or texts
    takes_files = kinds == ["bytes"] and not wants_table
    if takes_files and (chosen := _choose_suffixes(suffixes, settings.inputs[0], bool(found))):
        source = replace(source, suffixes=chosen)
        count = sum(suffixes[suffix] for suffix in chosen)
        sentence = f"It reads {plural(count, 'file')} ({' '.join(chosen)})."
    elif found:
        source = replace(source, tables=[_describe_table(source.root, path) for path in found])
        count = len(found)
        sentence = f"It reads {_join(found, 3)}."
    else:
        raise _refuse_files(label, settings, suffixes)
    if others := suffixes.total() - count:
        sentence += f" It passes over {plural(others, 'other file')}."
    return source, sentence


def _join(names: list[str], most: int = _MOST_NAMES) -> str:
    text = printable(", ".join(names[:most]))
    return f"{text} and {len(names) - most:,} more" if len(names) > most else text


def _read_columns(source: RowSource, table: TableFile, settings: ModelSettings) -> list[str] | None:
    """Return the columns of a table's first rows, or None if it has no rows."""
    if not source.encoding and sources.get_suffix(table.path) not in (".parquet", ".npy"):
        # A file in another encoding is refused, since most of its rows would be bad.
        sources.check_encoding(source, table)
    rows = list(islice(sources.read_table(source, table, examples.is_numeric(settings)), _SAMPLE_ROWS))
    if rows and all(row.problem for row in rows):
        raise InputError(f"the rows of {table.path} cannot be read", f"Of the first, {rows[0].problem}.", "correct it")
    return list(dict.fromkeys(chain(*(row.cells for row in rows)))) if rows else None


def _parse_typed(typed: list[str], wanted: list[Tensor], columns: list[str]) -> dict[str, list[str]]:
    """Return the columns that the --column options give to each input."""
    names = [tensor.name for tensor in wanted]
    given: dict[str, list[str]] = {}
    for text in typed:
        name, _, listed = text.partition("=")
        if name not in names or not listed:
            if len(names) > 1:
                raise InputError(
                    f'--column "{text}" names no input', f"The model takes: {_join(names)}.", "INPUT=COLUMN"
                )
            name = names[0]
            listed = text
        parts = [listed] if fold(listed) in columns else listed.split(",")
        given.setdefault(name, []).extend(map(fold, parts))
    return given


def _guess_columns(tensor: Tensor, settings: ModelSettings, free: list[str], table: str) -> list[str]:
    """Return the columns of an input for which none is given, or refuse if that is not clear."""
    usual = [fold(tensor.name)]
    if settings.generation:
        usual = list(_PROMPTS)
        free = [column for column in free if column not in examples.BESIDE_A_PROMPT]
    if named := next((column for column in usual if column in free), None):
        return [named]
    is_alone = len(settings.inputs) == 1
    fills_a_row = examples.is_numeric(settings) and min(tensor.shape[1:], default=-1) > 0
    if is_alone and (len(free) == 1 or (fills_a_row and len(free) == math.prod(tensor.shape[1:]))):
        return free
    what = "the prompt" if settings.generation else f"the input {tensor}"
    fix = "--column NAME, or --column A,B,C for several" if is_alone else f"--column {tensor.name}=NAME"
    raise InputError(f"it is not clear which column is {what}", f"{table} has: {_join(free)}.", fix)


def _match_inputs(
    settings: ModelSettings, typed: list[str], columns: list[str], id_column: str | None, table: str
) -> dict[str, list[str]]:
    chosen = _parse_typed(typed, settings.inputs, columns)
    free = [column for column in columns if not _INDEX.fullmatch(column)]
    for tensor in settings.inputs:
        if tensor.name not in chosen:
            # A column that is named after an input may be the id too.
            others = [column for column in free if column != id_column or column == fold(tensor.name)]
            chosen[tensor.name] = _guess_columns(tensor, settings, others or free, table)
        takes_a_file = tensor.dtype == "bytes" and not settings.generation
        if takes_a_file and len(chosen[tensor.name]) > 1:
            raise InputError(f'the input "{tensor.name}" takes one file', fix="--column with one name")
    return chosen


def _check_header(table: str, columns: list[str], settings: ModelSettings) -> None:
    """Refuse a CSV file of one column if nothing shows that its first line is a header, and not a row."""
    has_one_column = sources.get_suffix(table) in (".csv", ".tsv") and not any(columns[1:])
    usual = _PROMPTS if settings.generation else (fold(settings.inputs[0].name),)
    if has_one_column and columns[0] not in usual and not examples.is_numeric(settings):
        fix = f'--column with that name, if it is a header; or else a new first line "{settings.inputs[0].name}"'
        title = f"the first line of {table} may be a header or a row"
        raise InputError(title, f'It is "{printable(columns[0][:80])}".', fix)


def _check_present(needed: list[str], columns: list[str], table: str) -> None:
    if missing := [column for column in needed if column not in columns]:
        fix = "--column or --id with one of those; or --data NAME/PATH, for only some of the files"
        raise InputError(f'{table} has no column "{printable(missing[0])}"', f"It has: {_join(columns)}.", fix)


def choose_columns(
    source: RowSource, label: str, settings: ModelSettings, typed: list[str], typed_id: str | None
) -> tuple[RowSource, str]:
    """Return the source with the columns that are read, and a sentence about them."""
    headers = {table.path: _read_columns(source, table, settings) for table in source.tables[:_MOST_TABLES_CHECKED]}
    present = {path: columns for path, columns in headers.items() if columns is not None}
    if not present:
        raise InputError(f"{label} has no rows", fix=f"computeai data show {label.partition('/')[0]}")
    first, columns = next(iter(present.items()))
    id_column = "id" if "id" in columns else None
    if typed_id is not None:
        id_column = fold(typed_id)
        _check_present([id_column], columns, first)
    elif not typed:
        _check_header(first, columns, settings)
    chosen = _match_inputs(settings, typed, columns, id_column, first)
    needed = list(chain(*chosen.values()))
    sentence = f"The input is {_join(needed, 6)}, and the id is {id_column or 'FILE:ROW'}."
    for path, own in present.items():
        _check_present([*needed, id_column] if id_column else needed, own, path)
    if settings.generation:
        chosen |= {name: [name] for name in examples.BESIDE_A_PROMPT if name not in needed}
    return replace(source, columns=chosen, id_column=id_column), sentence
