"""Get every row's answer, and tell a bad row from a model that has stopped working.

A row that the model fails on is bad only if it fails alone, twice, and the model answers a control row after each time.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy

from computeai_hpc.recipes.inference.shard.examples import Arrays, RowInput
from computeai_hpc.recipes.inference.shard.model_process import BatchReply, ModelFaultError, ModelProcess
from computeai_hpc.spec.tensors import Tensor

_LARGEST_BATCH = 2**26  # These are bytes.
_MOST_ROWS_HELD = 10_000


class RowAnswer(NamedTuple):
    """A row's outputs as plain values, or the reason why it is bad."""

    id: str
    outputs: list[Any]
    problem: str | None = None


def get_shapes(example: RowInput) -> list[tuple[int, ...]]:
    return [array.shape for array in example.given.values()]


def join(rows: list[RowInput]) -> Arrays:
    """Return rows as one batch."""
    return {name: numpy.concatenate([row.given[name] for row in rows]) for name in rows[0].given}


def _measure(example: RowInput) -> int:
    size = 0
    for array in example.given.values():
        size += array.nbytes
        if array.dtype == object:
            size += sum(len(item) for item in array.flat if isinstance(item, bytes))
    return size


def _select_sound(rows: list[RowInput]) -> list[RowInput]:
    return [row for row in rows if row.problem is None]


def _make_plain(value: Any) -> Any:
    """Return an output that has bytes with text in their place."""
    if isinstance(value, list):
        return list(map(_make_plain, value))
    return value.decode(errors="backslashreplace")


class Answerer:
    """Runs one model over rows. `control` is a row that the model has answered."""

    def __init__(self, model: ModelProcess, outputs: list[Tensor], control: RowInput, batch_size: int) -> None:
        self.batch_size = batch_size
        self._model = model
        self._outputs = outputs
        self._control = control

    def _cut_batches(self, rows: Iterable[RowInput]) -> Iterator[list[RowInput]]:
        """Yield the rows in order, in batches whose sound rows have one shape."""
        batch: list[RowInput] = []
        shapes: list[tuple[int, ...]] = []
        count = size = 0
        for row in rows:
            own = get_shapes(row) or shapes
            is_full = count >= self.batch_size or size > _LARGEST_BATCH or len(batch) >= _MOST_ROWS_HELD
            # A row that is a whole sequence would be taken for several rows.
            can_join = not count or (own == shapes and all(shape[0] == 1 for shape in own))
            if is_full or not can_join:
                yield batch
                batch = []
                count = size = 0
            batch.append(row)
            shapes = own
            count += row.problem is None
            size += _measure(row)
        if batch:
            yield batch

    def _split_output(self, tensor: Tensor, reply: BatchReply, rows: list[RowInput]) -> list[Any]:
        array = reply.outputs[tensor.name]
        values = _make_plain(array.tolist()) if array.dtype == object else array.tolist()
        is_one_example = all(shape[0] == 1 for shape in get_shapes(rows[0]))
        if is_one_example and array.shape[:1] == (len(rows),):
            return list(values)
        if len(rows) > 1:
            raise ValueError(f'output "{tensor.name}" has shape {list(array.shape)} for {len(rows)} rows')
        return [values]

    def _read_answers(self, rows: list[RowInput], reply: BatchReply) -> list[RowAnswer]:
        """Return the answer of each row, or raise ValueError if the reply has none."""
        if reply.error is not None:
            raise ValueError(reply.error)
        taken = [row for at, row in enumerate(rows) if at not in reply.refused]
        columns = [self._split_output(tensor, reply, taken) for tensor in self._outputs if taken]
        outputs = zip(*columns, strict=True)
        return [
            RowAnswer(row.id, [], reply.refused[at]) if at in reply.refused else RowAnswer(row.id, list(next(outputs)))
            for at, row in enumerate(rows)
        ]

    def check_model(self) -> None:
        """Raise ModelFaultError unless the model still answers, if need be after loading it again."""
        for _ in range(2):
            reply = self._model.ask(self._control.given)
            problem = reply.error or reply.refused.get(0)
            if not problem:
                return
            self._model.stop()  # One bad row can leave a GPU unusable for the rest of its process's life.
        title = f'the model no longer answers the row "{self._control.id}", which it has answered before: {problem}'
        raise ModelFaultError(title, reply.trace)

    def _answer_alone(self, row: RowInput) -> RowAnswer:
        for _ in range(2):
            reply = self._model.ask(row.given)
            if reply.error is None:
                return self._read_answers([row], reply)[0]
            self.check_model()
        return RowAnswer(row.id, [], reply.error)

    def _answer_carefully(self, rows: list[RowInput]) -> list[RowAnswer]:
        """Answer a batch that has failed, or that was on its way during a crash."""
        if len(rows) == 1:
            return [self._answer_alone(rows[0])]
        reply = self._model.ask(join(rows))
        try:
            return self._read_answers(rows, reply)
        except ValueError as error:
            problem = str(error)
        self.check_model()
        if reply.has_crashed:  # Each crash costs a load of the model, so the rows are not halved again and again.
            answers = list(map(self._answer_alone, rows))
        else:
            half = len(rows) // 2
            answers = self._answer_carefully(rows[:half]) + self._answer_carefully(rows[half:])
        if not any(answer.problem for answer in answers) and len(rows) // 2 < self.batch_size:
            self.batch_size = len(rows) // 2
            print(f"computeai: batches now have {self.batch_size} rows, since {len(rows)} gave {problem}", flush=True)
        return answers

    def _collect(self, batch: list[RowInput]) -> list[RowAnswer]:
        sound = _select_sound(batch)
        answers: list[RowAnswer] = []
        if sound:
            try:
                answers = self._read_answers(sound, self._model.receive())
            except ValueError:
                answers = self._answer_carefully(sound)
        in_turn = iter(answers)
        return [next(in_turn) if row.problem is None else RowAnswer(row.id, [], row.problem) for row in batch]

    def answer(self, rows: Iterable[RowInput]) -> Iterator[list[RowAnswer]]:
        """Yield the answers in the order of the rows, a batch at a time. Later batches are prepared meanwhile."""
        waiting: deque[list[RowInput]] = deque()
        for batch in self._cut_batches(rows):
            if sound := _select_sound(batch):
                self._model.send(join(sound))
            waiting.append(batch)
            if len(waiting) >= self._model.capacity:
                yield self._collect(waiting.popleft())
        while waiting:
            yield self._collect(waiting.popleft())
