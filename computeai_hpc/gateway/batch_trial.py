"""Show that rows sent together get the answers that they get apart, before callers' rows are joined.

A first size of -1 proves nothing. In a recurrent network it counts steps in time, and in a graph it counts nodes.
"""

import time
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import NamedTuple

import numpy

from computeai_hpc.formats import arrays
from computeai_hpc.formats.arrays import Array
from computeai_hpc.gateway.trial import Tensors, Trial, TrialError

Pair = tuple[Tensors, Tensors]
_PAIRS = 16  # A label may stay the same by chance, so a model that gives only labels is asked so often.
_PAIRS_WITH_FLOATS = 3
_MOST_REFUSED = 2
_TRIAL_TAKES = 60
_WORDS = ("the", "a", "good", "bad", "film", "I", "love", "hate", "not", "very", "what", "is", "42", "Paris", "great")
_MIXED = "rows that were sent together got other answers than the same rows sent apart"
_UNSTEADY = "the model answers the same input differently each time, so it cannot be shown that rows stay apart"
_NOT_SHOWN = (
    "the test inputs did not show that rows stay apart. "
    "With --example FILE of several rows that get different answers, they can"
)


class Rounding(NamedTuple):
    """The differences that rounding explains, as shares of an output's largest value."""

    same_size: float  # Batches of one size take the same path through the arithmetic.
    other_size: float


_FULL_PRECISION = Rounding(1e-6, 1e-3)
_LOW_PRECISION = Rounding(1e-3, 2e-2)  # GPUs multiply in fewer bits, and add in any order.


def _random_like(array: Array, random: numpy.random.Generator, turn: int) -> tuple[Array, Array]:
    if array.dtype == object:
        texts = [" ".join(random.choice(_WORDS, random.integers(1, 9))) for _ in range(2 * array.size)]
        first, second = numpy.array(texts, object).reshape(2, *array.shape)
    elif array.dtype.kind == "f":
        draw = random.standard_normal if turn % 2 else random.random
        first, second = draw((2, *array.shape)).astype(array.dtype)
    elif array.dtype == "uint8":
        first, second = random.integers(256, size=(2, *array.shape), dtype="uint8")
    else:  # A larger number may be outside a vocabulary.
        bits = random.integers(2, size=array.shape)
        first, second = bits.astype(array.dtype), (1 - bits).astype(array.dtype)
    return first, second


def _random_pairs(like: Tensors, varied: list[str]) -> Iterator[Pair]:
    random = numpy.random.default_rng(0)
    for turn in range(_PAIRS):
        first, second = dict(like), dict(like)
        for name in varied:
            first[name], second[name] = _random_like(like[name], random, turn)
        yield first, second


def _example_pairs(example: Tensors) -> Iterator[Pair]:
    count = min(map(len, example.values()))
    rows = ({name: array[at : at + 1] for name, array in example.items()} for at in range(count))
    return islice(pairwise(rows), _PAIRS)


def _sources(trial: Trial, answered: Tensors) -> Iterator[Iterator[Pair]]:
    """Yield ways to make pairs of rows, the most telling first."""
    if trial.example:
        yield _example_pairs(trial.example)
    if len(trial.sizes()) > 1 and not trial.example:
        longer = arrays.made_up(trial.schema.tensors, trial.sizes()[1])
        yield _random_pairs(longer, list(longer))
    yield _random_pairs(answered, list(answered))
    if len(answered) > 1:  # The other inputs may be masks or kinds, which take only certain values.
        yield _random_pairs(answered, list(answered)[:1])


def _agree(one: Tensors, other: Tensors, share: float) -> bool:
    for name, array in one.items():
        if array.shape != other[name].shape:
            return False
        if array.dtype.kind == "f":
            scale = float(numpy.abs(array[numpy.isfinite(array)]).max(initial=0))
            is_same = numpy.allclose(array, other[name], rtol=0, atol=share * scale, equal_nan=True)
        else:
            is_same = numpy.array_equal(array, other[name])
        if not is_same:
            return False
    return True


async def _together(trial: Trial, first: Tensors, second: Tensors) -> Pair:
    answers = await trial.infer({name: numpy.concatenate([first[name], second[name]]) for name in first})
    return {name: array[:1] for name, array in answers.items()}, {name: array[1:] for name, array in answers.items()}


async def _problem_with(trial: Trial, rows: Pair, apart: Pair, rounding: Rounding) -> str | None:
    first, second = rows
    try:
        mixed = await _together(trial, first, second)
        # Beside a copy of itself, each row has the same place in a batch of the same size.
        unmixed = (await _together(trial, first, first))[0], (await _together(trial, second, second))[1]
        for alone, beside_other, beside_itself in zip(apart, mixed, unmixed, strict=True):
            is_apart = _agree(beside_itself, beside_other, rounding.same_size)
            if not is_apart or not _agree(alone, beside_other, rounding.other_size):
                return _MIXED if _agree(apart[0], await trial.infer(first), rounding.same_size) else _UNSTEADY
    except TrialError as error:
        return f"two rows that the model answers apart failed together ({str(error)[:300].rstrip('.')})"
    return None


async def problem(trial: Trial, answered: Tensors, has_gpus: bool) -> str | None:
    """Return why callers' rows must not be joined, or None if they may. The model is known to answer `answered`."""
    datatypes = {slot.datatype for slot in trial.schema.outputs.values()}
    rounding = _LOW_PRECISION if has_gpus or "FP16" in datatypes else _FULL_PRECISION
    needed = _PAIRS_WITH_FLOATS if datatypes & {"FP16", "FP32", "FP64"} else _PAIRS
    deadline = time.monotonic() + _TRIAL_TAKES
    telling = 0  # Rows that get the same answer anyway would show no mixing.
    for pairs in _sources(trial, answered):
        refused = 0
        for rows in pairs:
            try:
                apart = await trial.infer(rows[0]), await trial.infer(rows[1])
            except TrialError:
                refused += 1
                if refused == _MOST_REFUSED:
                    break
                continue
            if found := await _problem_with(trial, rows, apart, rounding):
                return found
            telling += not _agree(*apart, rounding.same_size)
            if telling >= needed or time.monotonic() > deadline:
                return None if telling else _NOT_SHOWN
    return None if telling else _NOT_SHOWN
