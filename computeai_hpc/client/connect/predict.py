"""Run arrays through a deployment, as its owner or with a key, in as many requests as its limits need."""

import asyncio
import json
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import numpy

from computeai_hpc.client import Client
from computeai_hpc.client.connect.target import CallTarget, find_target
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.serving.gateway.balancer import Balancer, Locate
from computeai_hpc.serving.gateway.http.errors import HttpError
from computeai_hpc.serving.gateway.http.listening import in_background
from computeai_hpc.serving.gateway.kinds import get_kind
from computeai_hpc.serving.gateway.triton.schema import Schema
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
    # Latin-1 has one character for each byte, so this finds the byte at which the JSON ends.
    _, end = json.JSONDecoder().raw_decode(body.decode("latin-1"))
    if status != 200:
        kind = InputError if status < 500 else ComputeAIError
        raise kind(f"{deployment} answers {status}", json.loads(body)["error"])
    return json.loads(body[:end]), body[end:]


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


async def _infer_all(balancer: Balancer, model: str, files: Inputs, encoding: str | None) -> list[dict[str, Array]]:
    caller = _ModelCaller(balancer, model)
    schema = await caller.read_schema()
    if any(slot.datatype == "BF16" for slot in schema.inputs.values()):
        raise InputError(f"{model} takes bfloat16, which no such file holds", fix="tritonclient")
    if files:
        inputs = await asyncio.to_thread(arrays.read, files, schema.tensors, schema.optional, encoding)
    else:
        inputs = arrays.made_up(schema.tensors)
    requests = _split_into_requests(inputs, schema, balancer.limit)
    return await asyncio.gather(*(caller.infer(request, schema) for request in requests))


def predict(
    find_servers: Callable[[], Directory],
    locate: Locate,
    model: str,
    files: Inputs,
    encoding: str | None = None,
) -> dict[str, Array]:
    """Return a model's outputs for the inputs in some files, each with its input's name. Without files, send zeros."""

    async def run() -> list[dict[str, Array]]:
        balancer = Balancer(find_servers, locate)
        in_background(balancer.follow())
        try:
            return await _infer_all(balancer, model, files, encoding)
        finally:
            await balancer.close()

    results = asyncio.run(run())
    try:
        return {name: numpy.concatenate([result[name] for result in results]) for name in results[0]}
    except ValueError:
        title = "the outputs for the parts of this input differ in shape"
        raise ComputeAIError(title, fix="a file with one batch") from None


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
    client: Client, deployment: str, model: str | None, inputs: Inputs, encoding: str | None
) -> dict[str, Array]:
    """Return the outputs of a deployment that is ready. `model` chooses among those of a Triton repository."""
    target = _find_ready(client, deployment)
    return predict(target.find_servers, client.locate, model or target.name, inputs, encoding)
