"""Rows with which to try a model, each a batch of one."""

from collections.abc import Iterator

import numpy

from computeai_hpc.serving.gateway.triton import samples
from computeai_hpc.serving.gateway.triton.trial import Tensors, Trial
from computeai_hpc.storage.file_formats import arrays
from computeai_hpc.storage.file_formats.arrays import Array

_WORDS = ("the", "a", "good", "bad", "film", "I", "love", "hate", "not", "very", "what", "is", "42", "Paris", "great")
_VOCABULARIES = (5, 30, 1000)


def _make_random_array(array: Array, random: numpy.random.Generator, below: int) -> Array:
    if array.dtype == object:
        texts = [" ".join(random.choice(_WORDS, random.integers(1, 9))) for _ in range(array.size)]
        return numpy.array(texts, object).reshape(array.shape)
    if array.dtype.kind == "f":
        # A model may look at the range of its whole input, as one that takes pictures in either scale does.
        low, high = random.choice([(0, 1), (-3, 3), (0, 255)])
        return numpy.array(random.uniform(low, high, array.shape), array.dtype)
    if array.dtype == "bool":
        return numpy.array(random.integers(2, size=array.shape), bool)
    most = 256 if array.dtype == "uint8" and below > 2 else min(below, numpy.iinfo(array.dtype).max)
    return numpy.array(random.integers(most, size=array.shape), array.dtype)


def _generate_random_rows(like: Tensors, varied: list[str], below: int) -> Iterator[Tensors]:
    """Yield rows without end, in which the `varied` inputs are random. Integers stay under `below`."""
    random = numpy.random.default_rng(below)
    while True:
        yield like | {name: _make_random_array(like[name], random, below) for name in varied}


def _split_example(example: Tensors) -> Iterator[Tensors]:
    for at in range(min(map(len, example.values()))):
        yield {name: array[at : at + 1] for name, array in example.items()}


def _choose_template(trial: Trial, answered: Tensors) -> Tensors:
    """Return a row with the shapes for random rows. Rows of a single value would show little."""
    if len(trial.sizes()) == 1 or trial.example:
        return answered
    longer = arrays.made_up(trial.schema.tensors, trial.sizes()[1])
    return max(answered, longer, key=lambda row: sum(array.size for array in row.values()))


def _takes_files(trial: Trial, answered: Tensors) -> bool:
    """Return whether the model has answered a picture or a sound, so that random words would only be refused."""
    if samples.make_row(trial.schema, 0) is None:
        return False
    (array,) = answered.values()
    return isinstance(array.flat[0], bytes)


def generate_sources(trial: Trial, answered: Tensors) -> Iterator[Iterator[Tensors]]:
    """Yield each kind of row, the safest first. A number outside a vocabulary may leave a GPU unusable."""
    if trial.example:
        yield _split_example(trial.example)
    if _takes_files(trial, answered):
        yield filter(None, (samples.make_row(trial.schema, number) for number in range(samples.COUNT)))
        return
    like = _choose_template(trial, answered)
    names = list(like)
    yield _generate_random_rows(like, names, 2)
    if like is not answered:
        yield _generate_random_rows(answered, names, 2)
    if len(names) > 1:  # The other inputs may be masks or kinds, which take only certain values.
        yield _generate_random_rows(like, names[:1], 2)
    if integers := [name for name in names if like[name].dtype.kind in "iu"]:
        for below in _VOCABULARIES:
            yield _generate_random_rows(like, integers[:1], below)
