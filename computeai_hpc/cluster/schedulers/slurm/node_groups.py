"""The cluster's nodes by name, for requests that must include or exclude whole kinds of node."""

import itertools
import re
from collections.abc import Iterable, Mapping

import msgspec

from computeai_hpc.cluster.schedulers.slurm import discovery
from computeai_hpc.cluster.schedulers.slurm.discovery import NodeKind


class NodeGroup(msgspec.Struct, frozen=True):
    """The nodes of one kind."""

    kind: NodeKind
    names: str  # This is a list such as n[1-4].


def query(environ: Mapping[str, str]) -> list[NodeGroup]:
    """Return the nodes of each kind, or nothing if the site keeps its nodes private."""
    names_by_kind: dict[NodeKind, list[str]] = {}
    for row in discovery.node_rows(environ):
        names_by_kind.setdefault(discovery.node_kind(row), []).append(row["NodeName"])
    return [
        NodeGroup(msgspec.structs.replace(kind, count=len(names)), shorten(names))
        for kind, names in names_by_kind.items()
    ]


def shorten(names: Iterable[str]) -> str:
    """Return these nodes as a list such as n[01-04],login. Thousands of names would not fit in one argument."""
    plain = []
    numbers_by_form: dict[tuple[str, int], list[int]] = {}
    for name in names:
        numbered = re.fullmatch(r"(.*?)(\d{1,9})", name, re.ASCII)
        if numbered:
            prefix, digits = numbered.groups()
            numbers_by_form.setdefault((prefix, len(digits)), []).append(int(digits))
        else:
            plain.append(name)
    lists = [_join_numbers(prefix, width, numbers) for (prefix, width), numbers in numbers_by_form.items()]
    return ",".join([*lists, *plain])


def _join_numbers(prefix: str, width: int, numbers: list[int]) -> str:
    if len(numbers) == 1:
        return f"{prefix}{numbers[0]:0{width}}"
    ranges = []
    # Consecutive numbers are all the same distance from their positions.
    for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        texts = [f"{number:0{width}}" for _, number in run]
        ranges.append(texts[0] if len(texts) == 1 else f"{texts[0]}-{texts[-1]}")
    return f"{prefix}[{','.join(ranges)}]"
