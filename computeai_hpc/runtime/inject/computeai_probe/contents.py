"""Tell what a saved or loaded object holds, from its types and keys. No tensor is read."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import islice

_DEPTH = 4
_BREADTH = 64
_WEIGHT_ENDINGS = ("weight", "bias", "kernel", "weight_hh_l0", "running_mean")
_WEIGHT_KEYS = ("model", "state_dict", "model_state_dict", "net", "module", "params")


def holds(value: object, depth: int = _DEPTH) -> set[str]:
    """Return which of "weights" and "optimizer" the object holds."""
    classes = {kind.__name__ for kind in type(value).__mro__}
    if "Optimizer" in classes:
        return {"optimizer"}
    if classes & {"Module", "Parameter"}:
        return {"weights"}
    found: set[str] = set()
    if depth and isinstance(value, Mapping):
        found = _in_mapping(value, depth)
    elif depth and isinstance(value, (list, tuple)):
        for item in value[:_BREADTH]:
            found |= holds(item, depth - 1)
    return found


def _in_mapping(mapping: Mapping[object, object], depth: int) -> set[str]:
    if "param_groups" in mapping:
        return {"optimizer"}
    found = set()
    # Large dictionaries of weights often have the optimizer added at their end.
    items = list(islice(mapping.items(), 100 * _BREADTH))
    for key, item in items[:_BREADTH] + items[_BREADTH:][-_BREADTH:]:
        if _is_weights(str(key), item):
            found.add("weights")
        found |= holds(item, depth - 1)
    # A module's state_dict() has this attribute.
    if hasattr(mapping, "_metadata"):
        found.add("weights")
    return found


def _is_weights(key: str, item: object) -> bool:
    if isinstance(item, Mapping):
        return key in _WEIGHT_KEYS and any(hasattr(leaf, "shape") for leaf in islice(item.values(), _BREADTH))
    return key.endswith(_WEIGHT_ENDINGS) and hasattr(item, "shape")
