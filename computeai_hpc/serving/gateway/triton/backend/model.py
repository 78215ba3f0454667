"""Triton's Python backend runs this. It joins a batch, and hands it to a worker in the user's own Python.

Triton's wheel needs numpy 1 and a Python of its own, while a model needs the libraries that it was trained with.
"""

import json
import socket
from pathlib import Path
from typing import Any

import numpy
import triton_python_backend_utils as triton
from computeai_frames import receive, send

_HERE = Path(__file__).parent


class TritonPythonModel:
    def initialize(self, arguments: "dict[str, str]") -> None:
        self.settings = json.loads((_HERE / "settings.json").read_bytes())
        number = arguments["model_instance_name"].rpartition("_")[2]
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(f"{self.settings['workers']}/{number}.sock")
            self.link = connection.makefile("rwb")
        self._hear()

    def _hear(self) -> "list[Any]":
        try:
            error, arrays = receive(self.link)
        except (EOFError, OSError):
            error = "the model's process has ended"
        if error:
            raise triton.TritonModelException(error)
        return list(arrays)

    def _answer(self, requests: "list[Any]") -> "list[Any]":
        names = self.settings["outputs"]
        given = [
            [triton.get_input_tensor_by_name(request, name).as_numpy() for request in requests]
            for name in self.settings["inputs"]
        ]
        send(self.link, [numpy.concatenate(parts) if len(parts) > 1 else parts[0] for parts in given])
        results = self._hear()
        ends = numpy.cumsum([len(part) for part in given[0]])
        for name, result in zip(names, results):
            if self.settings["is_batched"] and len(result) != ends[-1]:
                raise triton.TritonModelException(
                    f'output "{name}" has no row for each example. Try: --max-batch-size 0'
                )
        pieces = [numpy.split(result, ends[:-1]) if len(requests) > 1 else [result] for result in results]
        return [
            triton.InferenceResponse([triton.Tensor(name, parts[at]) for name, parts in zip(names, pieces)])
            for at in range(len(requests))
        ]

    def execute(self, requests: "list[Any]") -> "list[Any]":
        try:
            return self._answer(requests)
        except (triton.TritonModelException, OSError) as error:
            if len(requests) > 1:  # One caller's bad values must not fail the others'.
                return [self.execute([request])[0] for request in requests]
            return [triton.InferenceResponse([], error=triton.TritonError(str(error)))]
