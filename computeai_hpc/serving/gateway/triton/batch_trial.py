"""Show that rows sent together get the answers that they get apart, before callers' rows are joined.

A first size of -1 proves nothing. In a recurrent network it counts steps in time, and in a graph it counts nodes.
"""

import random
import time
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy

from computeai_hpc.serving.gateway.triton import trial_rows
from computeai_hpc.serving.gateway.triton.trial import Tensors, Trial, TrialError
from computeai_hpc.storage.file_formats import arrays

_MOST_ROWS = 64
_MOST_BYTES = 2**25
_FIRST_REFUSALS = 4  # After so many more refusals than answers, a kind of row is given up.
_PAIRS = 3
_ORDERS_FOR_LABELS = 8  # A label may stay the same by chance.
_ODD_LABELS = 3
_TIME_LIMIT = 60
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
_PADDED = Rounding(1e-4, 1e-3)  # Texts are padded to the longest, so even batches of one size differ inside.
_LOW_PRECISION = Rounding(1e-3, 2e-2)  # GPUs multiply in fewer bits, and add in any order.


class TrialRow(NamedTuple):
    given: Tensors
    alone: Tensors  # This is the model's answer when the row is sent by itself.


class _MixedError(Exception):
    pass


def _agree(answer: Tensors, other: Tensors, share: float) -> bool:
    """Return whether two answers are the same, but for rounding by this share of the largest value."""
    for name, array in answer.items():
        if array.shape != other[name].shape:
            return False
        if name == "labels" and "scores" in answer:  # Rounding may swap two labels whose scores all but tie.
            continue
        if array.dtype.kind == "f":
            scale = float(numpy.abs(array[numpy.isfinite(array)]).max(initial=0))
            is_same = numpy.allclose(array, other[name], rtol=0, atol=share * scale, equal_nan=True)
        else:
            is_same = numpy.array_equal(array, other[name])
        if not is_same:
            return False
    return True


def _encode_row(row: Tensors) -> bytes:
    return b"".join(map(arrays.raw, row.values()))


class BatchTrial:
    """Sends a model rows apart and together, and compares the answers."""

    def __init__(self, trial: Trial, has_gpus: bool) -> None:
        self.was_refused = False  # The model has failed on one of the rows.
        self._trial = trial
        self._deadline = time.monotonic() + _TIME_LIMIT
        self._random = random.Random(0)
        outputs = {slot.datatype for slot in trial.schema.outputs.values()}
        self._gives_floats = bool(outputs & {"FP16", "FP32", "FP64"})
        if has_gpus or "FP16" in outputs:
            self._rounding = _LOW_PRECISION
        elif any(slot.datatype == "BYTES" for slot in trial.schema.inputs.values()):
            self._rounding = _PADDED
        else:
            self._rounding = _FULL_PRECISION

    async def _answer_rows(self, source: Iterator[Tensors]) -> list[TrialRow]:
        """Return those of the first rows that the model answers."""
        rows: list[TrialRow] = []
        refused = size = 0
        for given in islice(source, _MOST_ROWS):
            size += len(_encode_row(given))
            if len(rows) >= 2 and (size > _MOST_BYTES or time.monotonic() > self._deadline):
                break
            try:
                rows.append(TrialRow(given, await self._trial.infer(given)))
            except TrialError:
                self.was_refused = True
                refused += 1
                if refused >= len(rows) + _FIRST_REFUSALS:
                    break
        return rows

    async def _answer_together(self, rows: list[TrialRow]) -> list[Tensors]:
        """Return each row's answer from one batch, which must be its answer alone."""
        batch = {name: numpy.concatenate([row.given[name] for row in rows]) for name in rows[0].given}
        joined = await self._trial.infer(batch)
        answers = [{name: array[at : at + 1] for name, array in joined.items()} for at in range(len(rows))]
        for row, answer in zip(rows, answers, strict=True):
            if not _agree(row.alone, answer, self._rounding.other_size):
                raise _MixedError
        return answers

    async def _check_pair(self, first: TrialRow, second: TrialRow) -> None:
        """Find a faint influence. Beside a copy of itself, each row has the same place in a batch of the same size."""
        mixed = await self._answer_together([first, second])
        for at, row in enumerate((first, second)):
            beside_itself = await self._answer_together([row, row])
            if not _agree(beside_itself[at], mixed[at], self._rounding.same_size):
                raise _MixedError

    async def _check(self, rows: list[TrialRow]) -> None:
        for first, second in islice(zip(rows[::2], rows[1::2], strict=False), _PAIRS):
            await self._check_pair(first, second)
        # Whole batches find an influence that reaches over several rows.
        size = self._trial.schema.max_batch_size
        order = list(rows)
        order_count = 2 if self._gives_floats else _ORDERS_FOR_LABELS
        for _ in range(order_count):
            for start in range(0, len(order), size):
                await self._answer_together(order[start : start + size])
            if time.monotonic() > self._deadline:
                break
            self._random.shuffle(order)

    def _count_distinguishable(self, rows: list[TrialRow]) -> int:
        """Count the different rows that lack the commonest answer. Rows that all get one answer show no mixing."""
        distinct = list({_encode_row(row.given): row for row in rows}.values())
        share = self._rounding.same_size
        return min(sum(not _agree(row.alone, other.alone, share) for other in distinct) for row in distinct[:8])

    async def find_problem(self, answered: Tensors) -> str | None:
        """Return why callers' rows must not be joined, or None if they may. The model answers `answered`."""
        distinguishable = 0
        needed = 1 if self._gives_floats else _ODD_LABELS
        for source in trial_rows.generate_sources(self._trial, answered):
            if time.monotonic() > self._deadline:
                break
            rows = await self._answer_rows(source)
            if len(rows) < 2:
                continue
            try:
                await self._check(rows)
            except _MixedError:
                return _MIXED if await self._is_steady(rows) else _UNSTEADY
            except TrialError as error:
                return f"rows that the model answers apart failed together ({str(error)[:300].rstrip('.')})"
            distinguishable += self._count_distinguishable(rows)
        return None if distinguishable >= needed else _NOT_SHOWN

    async def _is_steady(self, rows: list[TrialRow]) -> bool:
        """Return whether the model gives the first row the same answer a second time."""
        again = await self._answer_rows(iter([rows[0].given]))
        return bool(again) and _agree(rows[0].alone, again[0].alone, self._rounding.same_size)
