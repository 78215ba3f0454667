"""The gateway's own inferences, which show that a model answers."""

import asyncio
import base64
import json
import math
from collections.abc import Iterator
from urllib.parse import quote

import numpy

from computeai_hpc.common import log
from computeai_hpc.serving.gateway.http import connections
from computeai_hpc.serving.gateway.triton import samples
from computeai_hpc.serving.gateway.triton.inputs import get_width
from computeai_hpc.serving.gateway.triton.schema import Schema, split_reply
from computeai_hpc.storage.file_formats import arrays
from computeai_hpc.storage.file_formats.arrays import Array

Tensors = dict[str, Array]
_INFERENCE_TIMEOUT = 600
_SIZES_TO_TRY = (1, 32, 224)  # These are for a size that varies, since a convolution needs more than one pixel.
_MOST_TYPED = 32  # So many values fit on a command line that somebody will read.
_LONGEST_TYPED = 100 * _MOST_TYPED
_NEEDS_AN_EXAMPLE = "If it is the made-up input that the model refuses, give --example FILE."


class TrialError(Exception):
    """A test inference has failed."""


def _as_json(value: object) -> object:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value


class Trial:
    """Sends test inferences to one model, with the user's example or else with made-up inputs."""

    def __init__(self, http: connections.ConnectionPool, model: str, schema: Schema, example: Tensors | None) -> None:
        self.schema = schema
        self.example = example
        self._http = http
        self._model = model
        self._target = f"/v2/models/{quote(model)}/infer".encode()

    async def infer(self, given: Tensors) -> Tensors:
        """Return the model's outputs, or raise TrialError."""
        head, data = self.schema.binary_request(given)
        header = b"Inference-Header-Content-Length: %d\r\n" % len(head)
        try:
            async with asyncio.timeout(_INFERENCE_TIMEOUT):
                answer = await self._http.send(b"POST", self._target, header, head + data)
            reply, tensors = split_reply(answer.body)
        except (OSError, ValueError) as error:
            raise TrialError(str(error) or "it gave no answer") from None
        if answer.status != 200:
            raise TrialError(str(reply.get("error")))
        if not reply["outputs"]:
            raise TrialError("it gave no outputs")
        for output in reply["outputs"]:  # Under the wrong numpy, Triton answers with empty tensors.
            size = output.get("parameters", {}).get("binary_data_size", 0)
            if size < math.prod(output["shape"]) * get_width(output["datatype"]):
                raise TrialError(f'output "{output["name"]}" has {size} bytes for shape {output["shape"]}')
        return self.schema.binary_outputs(reply, tensors)

    def sizes(self) -> tuple[int, ...]:
        """Return the sizes to try for the dimensions that vary."""
        varies = any(-1 in slot.shape[1:] for slot in self.schema.inputs.values())
        return _SIZES_TO_TRY if varies else _SIZES_TO_TRY[:1]

    def _make_up_inputs(self) -> Iterator[Tensors]:
        if sample := samples.make_row(self.schema, 0):
            yield sample
        first_varies = any(slot.shape[:1] == [-1] for slot in self.schema.inputs.values())
        lengths = _SIZES_TO_TRY[:2] if first_varies and not self.schema.max_batch_size else _SIZES_TO_TRY[:1]
        for length in lengths:
            for size in self.sizes():
                for value in (0, 1):
                    yield arrays.made_up(self.schema.tensors, size, value, length)

    async def answered_inputs(self) -> Tensors:
        """Return inputs that the model has just answered, or raise TrialError."""
        if self.example:
            given = self.example
            if self.schema.max_batch_size:
                given = {name: array[:1] for name, array in given.items()}
            try:
                await self.infer(given)
            except TrialError as error:
                raise TrialError(f"a test inference on --example failed: {error}") from None
            return given
        problems = []
        for given in self._make_up_inputs():
            try:
                await self.infer(given)
            except TrialError as error:
                problems.append(error)
            else:
                return given
        raise TrialError(f"a test inference on {self._model} failed: {problems[0]}\n{_NEEDS_AN_EXAMPLE}")

    async def _understands_base64(self, given: Tensors) -> bool:
        """Return whether any files among these inputs get the same answer in base64, as JSON must carry them."""
        files = {name: array for name, array in given.items() if any(isinstance(one, bytes) for one in array.flat)}
        if not files:
            return True
        encoded = {name: numpy.vectorize(_as_json, [object])(array) for name, array in files.items()}
        try:
            expected = await self.infer(given)
            found = await self.infer(given | encoded)
        except TrialError:
            return False
        return all(numpy.array_equal(array, found[name]) for name, array in expected.items())

    async def typed_request(self, given: Tensors) -> str | None:
        """Return these inputs as a short request in JSON, if the model answers that in JSON."""
        if sum(array.size for array in given.values()) > _MOST_TYPED:
            return None
        inputs = [
            {"name": name, "datatype": self.schema.inputs[name].datatype, "shape": array.shape}
            | {"data": [_as_json(value) for value in array.ravel().tolist()]}
            for name, array in given.items()
        ]
        try:
            body = json.dumps({"inputs": inputs}, allow_nan=False)
        except (TypeError, ValueError):  # JSON has no place for NaN.
            return None
        if len(body) >= _LONGEST_TYPED or not await self._understands_base64(given):
            return None
        try:
            async with asyncio.timeout(_INFERENCE_TIMEOUT):
                answer = await self._http.send(b"POST", self._target, b"", body.encode())
        except OSError as error:
            log.warning("a test inference in JSON got no answer: %r", error)
            return None
        # Triton refuses 16-bit floats in JSON.
        return body if answer.status == 200 else None
