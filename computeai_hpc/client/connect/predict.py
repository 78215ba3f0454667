"""Run arrays through a deployment, as its owner, in as many requests as its limits need."""

import asyncio
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy

from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.serving.gateway.balancer import Balancer, Locate
from computeai_hpc.serving.gateway.http.errors import HttpError
from computeai_hpc.serving.gateway.http.listening import in_background
from computeai_hpc.serving.gateway.triton.schema import Schema
from computeai_hpc.storage.deployments.records import Directory
from computeai_hpc.storage.file_formats import arrays
from computeai_hpc.storage.file_formats.arrays import Array

_AT_ONCE = 4
_WAITS_FOR = 60  # a restart, in the middle of a file
_FOR_THE_HEAD = 512  # bytes for each input, at most


def _shown(array: Array) -> Array:
    """Return strings as text. Bytes that are not UTF-8 become escapes."""
    if array.dtype != object:
        return array
    return numpy.array([item.decode(errors="backslashreplace") for item in array.flat], str).reshape(array.shape)


class _Caller:
    def __init__(self, balancer: Balancer, model: str) -> None:
        self._balancer, self._model = balancer, model
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def _send(self, route: str, head: bytes = b"", data: bytes = b"") -> tuple[Any, bytes]:
        from urllib.parse import quote

        deadline, deployment = time.monotonic() + _WAITS_FOR, self._balancer.directory.deployment
        headers = (
            f"Authorization: Bearer {deployment.secret}\r\n"
            + f"Inference-Header-Content-Length: {len(head)}\r\n" * bool(head)
        )
        target = f"/v2/models/{quote(self._model, safe='')}/{route}".encode()
        while True:
            try:
                answer = await self._balancer.send(b"POST" if head else b"GET", target, headers.encode(), head + data)
                break
            except HttpError as refusal:
                if refusal.status != 503 or self._balancer.directory.is_over or time.monotonic() > deadline:
                    raise ComputeAIError(refusal.message, fix=f"computeai deployments show {deployment.name}") from None
                await asyncio.sleep(0.5)
        body = answer.body
        reply, end = json.JSONDecoder().raw_decode(body.decode("latin-1"))
        if answer.status != 200:
            kind = InputError if answer.status < 500 else ComputeAIError
            raise kind(f"{deployment.name} answers {answer.status}", json.loads(body)["error"])
        return json.loads(body[:end]) if reply else reply, body[end:]

    async def schema(self) -> Schema:
        return Schema((await self._send("config"))[0])

    async def infer(self, given: dict[str, Array], schema: Schema) -> dict[str, Array]:
        async with self._turns:
            reply, data = await self._send("infer", *schema.binary_request(given))
        return {name: _shown(array) for name, array in schema.binary_outputs(reply, data).items()}


def _parts(given: dict[str, Array], schema: Schema, limit: int) -> list[dict[str, Array]]:
    lengths = {name: len(array) for name, array in given.items()}
    if schema.max_batch_size:
        if len(set(lengths.values())) > 1:
            raise InputError(
                "the inputs differ in their number of rows",
                ", ".join(f"{name} has {n:,}" for name, n in lengths.items()),
            )
        row = sum(
            max(len(arrays.raw(a[i : i + 1])) for i in range(len(a) if a.dtype == object else 1))
            for a in given.values()
        )
        steps = dict.fromkeys(given, max(1, min(schema.max_batch_size, (limit - _FOR_THE_HEAD * len(given)) // row)))
    else:
        steps = {name: own if (own := schema.inputs[name].shape[0]) > 0 else lengths[name] for name in given}
    counts = {-(-lengths[name] // steps[name]) for name in given}
    if len(counts) > 1:
        raise InputError("the inputs do not divide into the same number of requests", fix="one request's inputs")
    return [
        {name: array[at * steps[name] :][: steps[name]] for name, array in given.items()} for at in range(counts.pop())
    ]


def predict(
    look: Callable[[], Directory],
    locate: Locate,
    model: str,
    files: list[tuple[str | None, Path]],
    encoding: str | None = None,
) -> dict[str, Array]:
    """With no files, zeros are sent."""

    async def run() -> list[dict[str, Array]]:
        balancer = Balancer(look, locate)
        in_background(balancer.follow())
        try:
            schema = await (caller := _Caller(balancer, model)).schema()
            if any(slot.datatype == "BF16" for slot in schema.inputs.values()):
                raise InputError(f"{model} takes bfloat16, which no such file holds", fix="tritonclient")
            wanted, optional = schema.tensors, schema.optional
            if files:
                given = await asyncio.to_thread(arrays.read, files, wanted, optional, encoding)
            else:
                given = arrays.made_up(wanted)
            return await asyncio.gather(*(caller.infer(part, schema) for part in _parts(given, schema, balancer.limit)))
        finally:
            await balancer.close()

    results = asyncio.run(run())
    try:
        return {name: numpy.concatenate([result[name] for result in results]) for name in results[0]}
    except ValueError:
        raise ComputeAIError(
            "the outputs for the parts of this input differ in shape", fix="a file with one batch"
        ) from None
