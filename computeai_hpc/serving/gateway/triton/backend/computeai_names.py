"""Match the tensors that a user has named with those that a model takes or gives."""

import re
from typing import Sequence


def is_numbered(name: str) -> bool:
    """Return whether a name has Triton's form NAME__N."""
    return re.fullmatch(r".*__\d+", name) is not None


def _pair_numbered(named: Sequence[str], own: Sequence[str], pairs: "dict[str, str]") -> None:
    for name in filter(is_numbered, named):
        place = int(name.rpartition("__")[2])
        if name not in pairs and place < len(own) and own[place] not in pairs.values():
            pairs[name] = own[place]


def pair_up(named: Sequence[str], own: Sequence[str]) -> "dict[str, str]":
    """Return the model's `own` name for each of `named`, as far as it has enough.

    Equal names go together, and Triton's NAME__N means place N. The rest go in order.
    """
    pairs = {name: name for name in named if name in own}
    _pair_numbered(named, own, pairs)
    unpaired = [name for name in named if name not in pairs]
    free = [name for name in own if name not in pairs.values()]
    pairs.update(zip(unpaired, free))
    return {name: pairs[name] for name in named if name in pairs}
