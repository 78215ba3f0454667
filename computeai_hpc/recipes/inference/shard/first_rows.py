"""Try the model on the dataset's first rows, to see whether it answers at all, and whether rows may go together."""

import asyncio
from collections.abc import Iterable

from computeai_hpc.recipes.inference.shard.answering import get_shapes, join
from computeai_hpc.recipes.inference.shard.examples import RowInput
from computeai_hpc.recipes.inference.shard.model_process import ModelFaultError, ModelProcess
from computeai_hpc.serving.gateway.triton.batch_trial import BatchTrial
from computeai_hpc.serving.gateway.triton.schema import Schema
from computeai_hpc.serving.gateway.triton.trial import Tensors, Trial, TrialError
from computeai_hpc.spec.tensors import TRITON_TYPES, Tensor
from computeai_hpc.storage.inference.records import ModelSettings

_MOST_CRASHES = 5
_TRIAL_ROWS = 16


def find_control(model: ModelProcess, rows: Iterable[RowInput]) -> RowInput:
    """Return the first row that the model answers, or raise ModelFaultError if there is none."""
    first_problem = trace = ""
    count = crashes = 0
    for row in rows:
        count += 1
        problem = row.problem
        if problem is None:
            reply = model.ask(row.given)
            problem = reply.error or reply.refused.get(0)
            if problem is None:
                return row
            trace = trace or reply.trace
            # After such an error, every later row would fail in the same process.
            if reply.has_crashed or "device-side assert" in problem:
                model.stop()
                crashes += 1
        first_problem = first_problem or f'"{row.id}": {problem}'
        if crashes >= _MOST_CRASHES:
            break
    raise ModelFaultError(f"the model answers none of the first {count:,} rows. The first is {first_problem}", trace)


def _describe_slots(tensors: list[Tensor]) -> list[dict[str, object]]:
    types = {dtype: f"TYPE_{triton.replace('BYTES', 'STRING')}" for dtype, triton in TRITON_TYPES.items()}
    return [{"name": tensor.name, "data_type": types[tensor.dtype], "dims": tensor.shape[1:]} for tensor in tensors]


class _ProcessTrial(Trial):
    """Gives a deployment's trial of batches the model's own process, in place of Triton."""

    def __init__(self, model: ModelProcess, settings: ModelSettings, batch_size: int, example: Tensors) -> None:
        slots = {"input": _describe_slots(settings.inputs), "output": _describe_slots(settings.outputs)}
        self.schema = Schema({"max_batch_size": batch_size, **slots})
        self.example = example
        self._process = model

    async def infer(self, given: Tensors) -> Tensors:
        reply = self._process.ask(given)
        if reply.error or reply.refused:
            raise TrialError(reply.error or next(iter(reply.refused.values())))
        if {len(array) for array in reply.outputs.values()} != {len(array) for array in given.values()}:
            raise TrialError("the outputs do not have one row for each input")
        return reply.outputs


def find_batching_problem(
    model: ModelProcess, settings: ModelSettings, control: RowInput, rows: Iterable[RowInput], size: int, has_gpus: bool
) -> str | None:
    """Return why rows must go through the model one at a time, or None if they may go together."""
    if any(tensor.shape[:1] != [-1] for tensor in (*settings.inputs, *settings.outputs)):
        return "not every tensor has -1 as its first size"
    if any(shape[0] != 1 for shape in get_shapes(control)):
        return "each row is a whole input"
    alike = []
    for row in rows:
        if get_shapes(row) == get_shapes(control):
            alike.append(row)
        if len(alike) == _TRIAL_ROWS:
            break
    trial = _ProcessTrial(model, settings, size, join(alike or [control]))
    problem = asyncio.run(BatchTrial(trial, has_gpus).find_problem(control.given))
    return problem and problem.partition(". With --example")[0]
