"""Run a batch so that no row's answer depends on the others, and rank its labels. Runs in the user's Python."""

from typing import Any, Callable, Hashable, Sequence

import numpy

# Padding may reach only the few tokens before it, so the first text is as short as can be.
_TRIAL_TEXTS = ["a", "a good film", "it is not what I had hoped for, and yet I would see it again"]


def run_in_groups(rows: Sequence[Any], key: Callable[[Any], Hashable], run: Callable[[Any], Any]) -> "list[Any]":
    """Run the rows that have the same key together, and return all answers in the rows' order."""
    groups: dict[Hashable, list[int]] = {}
    for place, row in enumerate(rows):
        groups.setdefault(key(row), []).append(place)
    answers: dict[int, Any] = {}
    for places in groups.values():
        answers.update(zip(places, run([rows[place] for place in places])))
    return [answers[place] for place in range(len(rows))]


def ignores_padding(answer: Callable[["list[str]"], Any], is_float32: bool) -> bool:
    """Return whether a text gets the same answer beside a longer one. Some models take no mask, or pad on the left."""
    alone = numpy.concatenate([answer([text]) for text in _TRIAL_TEXTS])
    try:
        padded = answer(_TRIAL_TEXTS)
    except ValueError:  # The libraries raise this for a model that has no token to pad with.
        return False
    rounding = 1e-4 if is_float32 else 2e-2
    return bool(numpy.abs(alone - padded).max() <= rounding * numpy.abs(alone).max())


def rank_labels(scores: Any, names: Sequence[str], settings: Any) -> "dict[str, Any]":
    """Return each row's best labels with their scores, as many as the outputs are declared to have."""
    scores = numpy.asarray(scores)
    count = settings["outputs"][0]["shape"][1]
    order = numpy.argsort(-scores, axis=1, kind="stable")
    if count > 0:
        order = order[:, :count]
    return {"labels": numpy.asarray(names, object)[order], "scores": numpy.take_along_axis(scores, order, axis=1)}


def gives_labels(settings: Any) -> bool:
    return settings["outputs"][0]["name"] in ("labels", "scores")
