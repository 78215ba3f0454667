"""Match the tensors that a user has named with those that a model takes or gives."""

import re
from typing import Sequence


def pair_up(named: Sequence[str], own: Sequence[str]) -> "dict[str, str]":
    """Return the model's `own` name for each of `named`, as far as it has enough.

    Equal names go together, and Triton's NAME__N means place N. The rest go in order.
    """
    pairs = {name: name for name in named if name in own}
    for name in named:
        numbered = re.fullmatch(r".*__(\d+)", name)
        if name not in pairs and numbered and int(numbered[1]) < len(own):
            meant = own[int(numbered[1])]
            if meant not in pairs.values():
                pairs[name] = meant
    free = [name for name in own if name not in pairs.values()]
    pairs.update(zip([name for name in named if name not in pairs], free))
    return {name: pairs[name] for name in named if name in pairs}
