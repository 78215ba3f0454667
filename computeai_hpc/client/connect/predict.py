"""Run arrays through a deployment, as its owner or with a key, in as many requests as its limits need."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

import numpy

from computeai_hpc.client import Client
from computeai_hpc.client.connect import examples
from computeai_hpc.client.connect.examples import Gathered
from computeai_hpc.client.connect.target import CallTarget, find_target
from computeai_hpc.client.text.predictions import shorten
from computeai_hpc.common.units import plural
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.serving.gateway.balancer import Balancer, Locate
from computeai_hpc.serving.gateway.http.errors import HttpError
from computeai_hpc.serving.gateway.http.listening import in_background
from computeai_hpc.serving.gateway.kinds import get_kind
from computeai_hpc.serving.gateway.triton.schema import Schema, split_reply
from computeai_hpc.storage.deployments.records import Directory
from computeai_hpc.storage.file_formats import arrays
from computeai_hpc.storage.file_formats.arrays import Array, Inputs
from computeai_hpc.storage.file_formats.arrays import InMemory as InMemory

if TYPE_CHECKING:
    from computeai_hpc.client.types import DeploymentStatus

_REQUESTS_AT_ONCE = 4
_RESTART_TIMEOUT = 60  # A server may restart in the middle of a file.
_HEADER_BYTES_PER_INPUT = 512  # A request's JSON takes no more than this for each input.
_UNAVAILABLE = 503
_BAD_INPUT = (400, 413)
_MOST_NAMED = 10


class RefusedInputError(InputError):
    """A request that has failed for what it holds, and not for its key or its route."""


class RefusedRow(NamedTuple):
    source: str
    reason: str


class Prediction(NamedTuple):
    """A model's outputs. For a model of pictures, sounds or texts, `sources` has the file or text of each row."""

    outputs: dict[str, Array]
    sources: Sequence[str] = ()
    refused: Sequence[RefusedRow] = ()
    notes: Sequence[str] = ()

    def require_all(self) -> dict[str, Array]:
        """Return the outputs, or raise InputError with the inputs that the model has refused."""
        if not self.refused:
            return self.outputs
        lines = [f"{shorten(source)}: {reason}" for source, reason in self.refused[:_MOST_NAMED]]
        if self.refused[_MOST_NAMED:]:
            lines.append(f"and {len(self.refused) - _MOST_NAMED:,} more")
        total = plural(len(self.refused) + len(self.sources), "input")
        raise InputError(f"the model has refused {len(self.refused):,} of {total}", "\n".join(lines))


def _decode_strings(array: Array) -> Array:
    """Return strings as text. Bytes that are not UTF-8 become escapes."""
    if array.dtype != object:
        return array
    return numpy.array([item.decode(errors="backslashreplace") for item in array.flat], str).reshape(array.shape)


class _ModelCaller:
    """Calls one model of a deployment by Triton's HTTP protocol, with the owner's secret or a member's key."""

    def __init__(self, balancer: Balancer, model: str) -> None:
        self._balancer = balancer
        self._model = model
        self._slots = asyncio.Semaphore(_REQUESTS_AT_ONCE)

    async def _send(self, route: str, header: bytes = b"", data: bytes = b"") -> tuple[Any, bytes]:
        """Send a request of JSON and binary data, and return the same two parts of the answer."""
        deployment = self._balancer.directory.deployment
        deadline = time.monotonic() + _RESTART_TIMEOUT
        method = b"POST" if header else b"GET"
        target = f"/v2/models/{quote(self._model, safe='')}/{route}".encode()
        headers = f"Authorization: Bearer {deployment.secret}\r\n"
        if header:
            headers += f"Inference-Header-Content-Length: {len(header)}\r\n"
        while True:
            try:
                answer = await self._balancer.send(method, target, headers.encode(), header + data)
            except HttpError as error:
                if error.status != _UNAVAILABLE or self._balancer.directory.is_over or time.monotonic() > deadline:
                    raise ComputeAIError(error.message, fix=f"computeai deployments show {deployment.name}") from None
                await asyncio.sleep(0.5)
            else:
                return _split_answer(deployment.name, answer.status, answer.body)

    async def read_schema(self) -> Schema:
        config, _ = await self._send("config")
        return Schema(config)

    async def infer(self, inputs: dict[str, Array], schema: Schema) -> dict[str, Array]:
        async with self._slots:
            header, data = await self._send("infer", *schema.binary_request(inputs))
        return {name: _decode_strings(array) for name, array in schema.binary_outputs(header, data).items()}


def _split_answer(deployment: str, status: int, body: bytes) -> tuple[Any, bytes]:
    """Return an answer's JSON and the binary data after it, or raise the error that the answer reports."""
    reply, data = split_reply(body)
    if status != 200:
        kind = InputError if status < 500 else ComputeAIError
        if status in _BAD_INPUT:
            kind = RefusedInputError
        raise kind(f"{deployment} answers {status}", reply["error"])
    return reply, data


def _measure_largest_row(array: Array) -> int:
    """Return the bytes of an array's largest row. Only rows of strings differ in size."""
    count = len(array) if array.dtype == object else 1
    return max(len(arrays.raw(array[row : row + 1])) for row in range(count))


def _choose_batch_size(inputs: dict[str, Array], schema: Schema, limit: int) -> int:
    """Return how many rows fit both the model's batch and a request of `limit` bytes."""
    if len({len(array) for array in inputs.values()}) > 1:
        detail = ", ".join(f"{name} has {len(array):,}" for name, array in inputs.items())
        raise InputError("the inputs differ in their number of rows", detail)
    row_bytes = sum(map(_measure_largest_row, inputs.values()))
    rows_that_fit = (limit - _HEADER_BYTES_PER_INPUT * len(inputs)) // row_bytes
    return max(1, min(schema.max_batch_size, rows_that_fit))


def _choose_rows_per_request(inputs: dict[str, Array], schema: Schema, limit: int) -> dict[str, int]:
    if schema.max_batch_size:
        return dict.fromkeys(inputs, _choose_batch_size(inputs, schema, limit))
    rows = {}
    for name, array in inputs.items():
        fixed_length = schema.inputs[name].shape[0]
        rows[name] = fixed_length if fixed_length > 0 else len(array)
    return rows


def _split_into_requests(inputs: dict[str, Array], schema: Schema, limit: int) -> list[dict[str, Array]]:
    rows = _choose_rows_per_request(inputs, schema, limit)
    counts = {math.ceil(len(array) / rows[name]) for name, array in inputs.items()}
    if len(counts) > 1:
        raise InputError("the inputs do not divide into the same number of requests", fix="one request's inputs")
    requests = []
    for index in range(counts.pop()):
        requests.append({name: array[index * rows[name] : (index + 1) * rows[name]] for name, array in inputs.items()})
    return requests


def _join(results: list[dict[str, Array]]) -> dict[str, Array]:
    if not results:
        return {}
    try:
        return {name: numpy.concatenate([result[name] for result in results]) for name in results[0]}
    except ValueError:
        title = "the outputs for the parts of this input differ in shape"
        raise ComputeAIError(title, fix="a file with one batch") from None


async def _infer_examples(caller: _ModelCaller, schema: Schema, given: Gathered, limit: int) -> Prediction:
    """Run files or texts through a model. A batch that is refused is sent again row by row, to find the bad ones."""
    ((name, slot),) = schema.inputs.items()
    rows = numpy.array([example.value for example in given.examples], object).reshape(slot.shape)
    reasons: dict[int, str] = {}

    async def infer(start: int, end: int) -> list[dict[str, Array]]:
        try:
            return [await caller.infer({name: rows[start:end]}, schema)]
        except RefusedInputError as error:
            if end - start == 1:
                reasons[start] = str(error.detail).removeprefix(f"{name}: ")
                return []
        return [result for row in range(start, end) for result in await infer(row, row + 1)]

    size = _choose_batch_size({name: rows}, schema, limit)
    parts = await asyncio.gather(*(infer(start, min(start + size, len(rows))) for start in range(0, len(rows), size)))
    sources = [example.source for example in given.examples]
    return Prediction(
        outputs=_join([result for part in parts for result in part]),
        sources=[source for row, source in enumerate(sources) if row not in reasons],
        refused=[RefusedRow(sources[row], reasons[row]) for row in sorted(reasons)],
        notes=given.notes,
    )


def _read_inputs(schema: Schema, files: Inputs, texts: list[str], encoding: str | None) -> dict[str, Array]:
    if not files and not texts:
        return arrays.made_up(schema.tensors)
    has_several = bool(texts or files[1:]) or any(isinstance(source, Path) and source.is_dir() for _, source in files)
    if has_several and examples.takes_examples(schema):
        values = [example.value for example in examples.gather(files, texts, schema, encoding).examples]
        files = [(None, InMemory(values))]
    elif texts:
        detail = f"It takes: {' '.join(map(str, schema.tensors))}."
        raise InputError("--text is for a model whose only input is text", detail, "--input FILE")
    return arrays.read(files, schema.tensors, schema.optional, encoding)


async def _infer_all(
    balancer: Balancer, model: str, files: Inputs, texts: list[str], encoding: str | None
) -> Prediction:
    caller = _ModelCaller(balancer, model)
    schema = await caller.read_schema()
    if any(slot.datatype == "BF16" for slot in schema.inputs.values()):
        raise InputError(f"{model} takes bfloat16, which no such file holds", fix="tritonclient")
    is_hub_model = examples.answers_as_hub_model(schema)
    if is_hub_model and examples.takes_examples(schema):
        given = await asyncio.to_thread(examples.gather, files, texts, schema, encoding)
        return await _infer_examples(caller, schema, given, balancer.limit)
    inputs = await asyncio.to_thread(_read_inputs, schema, files, texts, encoding)
    requests = _split_into_requests(inputs, schema, balancer.limit)
    outputs = _join(await asyncio.gather(*(caller.infer(request, schema) for request in requests)))
    if not is_hub_model or len({len(array) for array in inputs.values()}) > 1:
        return Prediction(outputs)
    pairs = zip(*(array.flat for array in inputs.values()), strict=True)
    return Prediction(outputs, [" | ".join(map(str, pair)) for pair in pairs])


def predict(
    find_servers: Callable[[], Directory],
    locate: Locate,
    model: str,
    files: Inputs,
    encoding: str | None = None,
    texts: Sequence[str] = (),
) -> Prediction:
    """Return a model's answers to texts, or to files with their inputs' names. With neither, make an input up."""

    async def run() -> Prediction:
        balancer = Balancer(find_servers, locate)
        in_background(balancer.follow())
        try:
            return await _infer_all(balancer, model, files, list(texts), encoding)
        finally:
            await balancer.close()

    return asyncio.run(run())


def _check_takes_tensors(status: "DeploymentStatus", name: str) -> None:
    """Refuse a deployment that is not ready, or that is not called with tensors."""
    if status.state != "READY":
        command = "start" if status.is_over else "show"
        raise ComputeAIError(
            f"{name} is {status.state}", status.summary, f"computeai deployments {command} {name} --wait"
        )
    if not status.takes_tensors:
        raise InputError(f"{name} takes no tensors", fix=f"computeai {status.use_command} {name}")


def _find_ready(client: Client, typed: str) -> CallTarget:
    """Return the user's own deployment or another member's, if it is ready and takes tensors."""
    target = find_target(client, typed)
    if target.shared is None:
        _check_takes_tensors(client.deployments.status(target.name), target.name)
        return target
    kind = get_kind(target.read_when_ready().deployment.kind)
    if not kind.uses_triton:
        raise InputError(f"{typed} takes no tensors", fix=f"computeai {kind.use_command} {typed}")
    return target


def call_deployment(
    client: Client, deployment: str, model: str | None, inputs: Inputs, encoding: str | None, texts: Sequence[str] = ()
) -> Prediction:
    """Return the answers of a deployment that is ready. `model` chooses among those of a Triton repository."""
    target = _find_ready(client, deployment)
    return predict(target.find_servers, client.locate, model or target.name, inputs, encoding, texts)
