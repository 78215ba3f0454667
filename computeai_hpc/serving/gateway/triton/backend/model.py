"""Triton's Python backend runs this. It joins a batch, and hands it to a worker in the user's own Python.

Triton's wheel needs numpy 1 and a Python of its own, while a model needs the libraries that it was trained with.
"""

import json
import socket
from pathlib import Path
from typing import Any, Sequence

import numpy
import triton_python_backend_utils as triton
from computeai_frames import receive, send

_HERE = Path(__file__).parent


def _get_arrays(requests: "list[Any]", name: str) -> "list[Any]":
    return [triton.get_input_tensor_by_name(request, name).as_numpy() for request in requests]


def _join(arrays: "list[Any]") -> Any:
    return numpy.concatenate(arrays) if len(arrays) > 1 else arrays[0]


class TritonPythonModel:
    """Triton looks for a class with this name, and calls its `initialize` and `execute`."""

    def initialize(self, arguments: "dict[str, str]") -> None:
        self.settings = json.loads((_HERE / "settings.json").read_bytes())
        number = arguments["model_instance_name"].rpartition("_")[2]
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(f"{self.settings['workers']}/{number}.sock")
            self.link = connection.makefile("rwb")
        self._receive()

    def _receive(self) -> "list[Any]":
        try:
            error, arrays = receive(self.link)
        except (EOFError, OSError):
            error = "the model's process has ended"
        if error:
            raise triton.TritonModelException(error)
        return list(arrays)

    def _check_rows(self, results: "list[Any]", row_count: int) -> None:
        for name, result in zip(self.settings["outputs"], results):
            if len(result) != row_count:
                message = f'output "{name}" has no row for each example. Try: --max-batch-size 0'
                raise triton.TritonModelException(message)

    def _make_response(self, results: "Sequence[Any]") -> Any:
        tensors = [triton.Tensor(name, result) for name, result in zip(self.settings["outputs"], results)]
        return triton.InferenceResponse(tensors)

    def _answer(self, requests: "list[Any]") -> "list[Any]":
        """Join the requests' inputs, run them as one batch, and give each request its own rows of the outputs."""
        inputs = [_get_arrays(requests, name) for name in self.settings["inputs"]]
        send(self.link, [_join(arrays) for arrays in inputs])
        results = self._receive()
        ends = numpy.cumsum([len(array) for array in inputs[0]])
        if self.settings["is_batched"]:
            self._check_rows(results, ends[-1])
        if len(requests) == 1:
            return [self._make_response(results)]
        by_output = [numpy.split(result, ends[:-1]) for result in results]
        return [self._make_response(own_results) for own_results in zip(*by_output)]

    def execute(self, requests: "list[Any]") -> "list[Any]":
        try:
            return self._answer(requests)
        except (triton.TritonModelException, OSError) as error:
            if len(requests) > 1:  # One caller's bad values must not fail the others'.
                return [self.execute([request])[0] for request in requests]
            return [triton.InferenceResponse([], error=triton.TritonError(str(error)))]
