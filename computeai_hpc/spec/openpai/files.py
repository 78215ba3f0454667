"""Read one: JSON with comments, or YAML of a bounded size."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from computeai_hpc.common.encoding import SAVE_AS_UTF8, text_of
from computeai_hpc.common.problems import Problems
from computeai_hpc.errors import InputError
from computeai_hpc.spec.openpai import v1, v2
from computeai_hpc.spec.openpai.common import Converted

MOST_BYTES, MOST_VALUES, DEEPEST = 2**20, 50_000, 32
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*"?)|//[^\n]*|/\*.*?(?:\*/|\Z)', re.S)


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if str(key) in table:
            raise ValueError(f'"{key}" is given twice')
        table[str(key)] = value
    return table


def _check_size(text: str) -> None:
    """From its events, before any alias is followed."""
    values, sizes, opened = 0, dict[str | None, int](), list[tuple[str | None, int]]()
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        elif isinstance(event, yaml.AliasEvent):
            values += sizes.get(event.anchor, MOST_VALUES * any(event.anchor == anchor for anchor, _ in opened))
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // 100
            values += sizes[event.anchor]
        if values > MOST_VALUES or len(opened) > DEEPEST:
            raise ValueError(f"it expands past {MOST_VALUES:,} values, or nests past {DEEPEST} levels")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<" and (key.value in seen or seen.add(key.value)):  # type: ignore[func-returns-value]
                raise ValueError(f'"{key.value}" is given twice, again in line {key.start_mark.line + 1}')
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


# As typed: YAML 1.1 would make 1.10 into 1.1, 010 into 8, and "no" into False.
for _kind in ("bool", "float", "int", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def _parse(path: Path) -> Any:
    with path.open("rb") as file:
        if len(data := file.read(MOST_BYTES + 1)) > MOST_BYTES:
            raise ValueError("it is over 1 MB")
    text = text_of(data, str(path), fix=SAVE_AS_UTF8)
    if path.suffix.lower() == ".json":
        plain = _STRING_OR_COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
        return json.loads(plain, object_pairs_hook=_without_repeats, strict=False)
    _check_size(text)
    return yaml.load(text, _Loader)


def read(path: Path) -> Converted:
    try:
        table = _parse(path)
    except OSError as error:
        raise InputError(f"cannot read {path}", f"{error.strerror}.") from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        kind = "JSON" if path.suffix.lower() == ".json" else "YAML"
        raise InputError(
            f"{path} cannot be read as {kind}", str(error).replace('"<unicode string>", ', "")[:600]
        ) from None
    if not isinstance(table, dict) or not table.keys() & {"taskRoles", "jobName", "protocolVersion"}:
        raise InputError(
            f"{path} is not an OpenPAI job file", "It has no taskRoles.", f"computeai run train.py --config {path}"
        )
    is_second = "protocolVersion" in table or isinstance(table.get("taskRoles"), dict)
    problems = Problems(f"{path} cannot be run")
    converted: Converted = (v2 if is_second else v1).convert(table, problems)
    problems.check()
    return converted
