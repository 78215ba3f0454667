"""Triton's Python backend runs this. It hands each batch to a worker in the user's own Python.

Triton's wheel needs numpy 1 and a Python of its own, while a model needs the libraries that it was trained with.
"""

import json
import socket
from pathlib import Path
from typing import Any, Sequence

import numpy
import triton_python_backend_utils as triton
from computeai_frames import BatchFrame, open_link, receive, send_joined

_HERE = Path(__file__).parent
_ENDED = BatchFrame([], "the model's process has ended")


def _get_arrays(requests: "list[Any]", name: str) -> "list[Any]":
    return [triton.get_input_tensor_by_name(request, name).as_numpy() for request in requests]


def _make_refusal(frame: BatchFrame) -> Any:
    code = triton.TritonError.INVALID_ARG if frame.is_bad_input else triton.TritonError.INTERNAL
    return triton.InferenceResponse([], error=triton.TritonError(frame.error, code))


class TritonPythonModel:
    """Triton looks for a class with this name, and calls its `initialize` and `execute`."""

    def initialize(self, arguments: "dict[str, str]") -> None:
        self.settings = json.loads((_HERE / "settings.json").read_bytes())
        instance = int(arguments["model_instance_name"].rpartition("_")[2])
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(f"{self.settings['workers']}/{instance % self.settings['copies']}.sock")
            self.link = open_link(connection)
        try:
            receive(self.link)
        except (EOFError, OSError):
            raise triton.TritonModelException(_ENDED.error) from None

    def _run(self, inputs: "list[list[Any]]") -> BatchFrame:
        """Have the worker run the requests' inputs as one batch."""
        try:
            send_joined(self.link, inputs)
            frame = receive(self.link)
        except (EOFError, OSError):
            return _ENDED
        if self.settings["is_batched"]:
            row_count = sum(map(len, inputs[0]))
            for name, result in zip(self.settings["outputs"], frame.arrays):
                if len(result) != row_count:
                    return BatchFrame([], f'output "{name}" has no row for each example. Try: --max-batch-size 0')
        return frame

    def _make_response(self, results: "Sequence[Any]") -> Any:
        tensors = [triton.Tensor(name, result) for name, result in zip(self.settings["outputs"], results)]
        return triton.InferenceResponse(tensors)

    def execute(self, requests: "list[Any]") -> "list[Any]":
        inputs = [_get_arrays(requests, name) for name in self.settings["inputs"]]
        frame = self._run(inputs)
        if len(requests) == 1:
            return [_make_refusal(frame) if frame.error else self._make_response(frame.arrays)]
        if frame.error:  # One caller's bad values must not fail the others'.
            half = len(requests) // 2
            return self.execute(requests[:half]) + self.execute(requests[half:])
        ends = numpy.cumsum([len(array) for array in inputs[0]])
        by_output = [numpy.split(result, ends[:-1]) for result in frame.arrays]
        return [self._make_response(own_results) for own_results in zip(*by_output)]
