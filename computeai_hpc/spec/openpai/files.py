"""Read an OpenPAI job file: JSON with comments, or YAML of a bounded size."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from computeai_hpc.common.encoding import SAVE_AS_UTF8, decode
from computeai_hpc.common.problems import Problems
from computeai_hpc.errors import InputError
from computeai_hpc.spec.openpai import v1, v2
from computeai_hpc.spec.openpai.common import Converted

MOST_BYTES = 2**20
MOST_VALUES = 50_000
DEEPEST = 32
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*"?)|//[^\n]*|/\*.*?(?:\*/|\Z)', re.S)


def _refuse_repeated_keys(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if str(key) in table:
            raise ValueError(f'"{key}" is given twice')
        table[str(key)] = value
    return table


def _keep_string(found: re.Match[str]) -> str:
    """Return a string as it is, and of a comment only its line breaks, so that errors name the right line."""
    return found[1] or "\n" * found[0].count("\n")


def _check_size(text: str) -> None:
    """Refuse YAML that would expand too far. This reads the parser's events, so that no alias is followed."""
    count = 0
    sizes: dict[str | None, int] = {}  # An alias of each anchor stands for this many values.
    opened: list[tuple[str | None, int]] = []  # Each open collection has its anchor, and the count at its start.
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, count_before = opened.pop()
            sizes[anchor] = count - count_before
        elif isinstance(event, yaml.AliasEvent):
            count += _measure_alias(event.anchor, sizes, opened)
        elif isinstance(event, yaml.ScalarEvent):
            # A long text counts as one more value for each 100 characters, since an alias repeats all of it.
            sizes[event.anchor] = 1 + len(event.value) // 100
            count += sizes[event.anchor]
        if count > MOST_VALUES or len(opened) > DEEPEST:
            raise ValueError(f"it expands past {MOST_VALUES:,} values, or nests past {DEEPEST} levels")


def _measure_alias(anchor: str | None, sizes: dict[str | None, int], opened: list[tuple[str | None, int]]) -> int:
    """Return how many values an alias stands for. An unknown alias counts as none, because the loader refuses it."""
    if anchor in sizes:
        return sizes[anchor]
    is_inside_itself = anchor in dict(opened)
    return MOST_VALUES if is_inside_itself else 0


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, and makes every key text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value == "<<":
                continue
            if key.value in seen:
                raise ValueError(f'"{key.value}" is given twice, again in line {key.start_mark.line + 1}')
            seen.add(key.value)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


# Values stay as they were typed. YAML 1.1 would make 1.10 into 1.1, 010 into 8, and "no" into False.
for _kind in ("bool", "float", "int", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _parse(path: Path) -> Any:
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise ValueError("it is over 1 MB")
    text = decode(data, str(path), fix=SAVE_AS_UTF8)
    if _is_json(path):
        without_comments = _STRING_OR_COMMENT.sub(_keep_string, text)
        return json.loads(without_comments, object_pairs_hook=_refuse_repeated_keys, strict=False)
    _check_size(text)
    return yaml.load(text, _Loader)


def read(path: Path) -> Converted:
    """Return the job in an OpenPAI file of either version, or raise one error with all of the file's problems."""
    try:
        table = _parse(path)
    except OSError as error:
        raise InputError(f"cannot read {path}", f"{error.strerror}.") from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        kind = "JSON" if _is_json(path) else "YAML"
        detail = str(error).replace('"<unicode string>", ', "")[:600]
        raise InputError(f"{path} cannot be read as {kind}", detail) from None
    if not isinstance(table, dict) or not table.keys() & {"taskRoles", "jobName", "protocolVersion"}:
        fix = f"computeai run train.py --config {path}"
        raise InputError(f"{path} is not an OpenPAI job file", "It has no taskRoles.", fix)
    is_version_2 = "protocolVersion" in table or isinstance(table.get("taskRoles"), dict)
    convert = v2.convert if is_version_2 else v1.convert
    problems = Problems(f"{path} cannot be run")
    converted = convert(table, problems)
    problems.check()
    return converted
