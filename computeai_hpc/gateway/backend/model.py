"""Triton's Python backend runs this. It joins a batch, and hands it to a worker in the user's own Python.

Triton's wheel needs numpy 1 and a Python of its own, while a model needs the libraries that it was trained with.
"""

import json
import os
import socket
import subprocess
from pathlib import Path
from typing import Any

import numpy
import triton_python_backend_utils as triton
from computeai_frames import receive, send

_HERE = Path(__file__).parent


class TritonPythonModel:
    def initialize(self, arguments: "dict[str, str]") -> None:
        self.settings = settings = json.loads((_HERE / "settings.json").read_bytes())
        environ = {name: value for name, value in {**os.environ, **settings["environ"]}.items() if value is not None}
        # Else glibc hands a large batch's activations back to the kernel, and faults them in again each time.
        environ = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**30), **environ}
        ours, theirs = socket.socketpair()
        instance = arguments["model_instance_name"].rpartition("_")[2]
        command = [settings["python"], str(_HERE / "computeai_worker.py"), str(theirs.fileno()), instance]
        self.worker = subprocess.Popen(command, env=environ, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
        theirs.close()
        self.link = ours.makefile("rwb")
        ours.close()
        self._hear()

    def _hear(self) -> "list[Any]":
        try:
            error, arrays = receive(self.link)
        except (EOFError, OSError):
            error = f"the model's process has ended, with status {self.worker.wait()}"
        if error:
            raise triton.TritonModelException(error)
        return list(arrays)

    def _answer(self, requests: "list[Any]") -> "list[Any]":
        given = [
            [triton.get_input_tensor_by_name(r, t["name"]).as_numpy() for r in requests]
            for t in self.settings["inputs"]
        ]
        send(self.link, [numpy.concatenate(parts) if len(parts) > 1 else parts[0] for parts in given])
        results, ends = self._hear(), numpy.cumsum([len(part) for part in given[0]])
        pieces = [numpy.split(result, ends[:-1]) if len(requests) > 1 else [result] for result in results]
        names = [tensor["name"] for tensor in self.settings["outputs"]]
        return [
            triton.InferenceResponse([triton.Tensor(name, parts[at]) for name, parts in zip(names, pieces)])
            for at in range(len(requests))
        ]

    def execute(self, requests: "list[Any]") -> "list[Any]":
        try:
            return self._answer(requests)
        except (triton.TritonModelException, OSError) as error:
            if len(requests) > 1:  # one caller's bad values must not fail the others'
                return [self.execute([request])[0] for request in requests]
            return [triton.InferenceResponse([], error=triton.TritonError(str(error)))]

    def finalize(self) -> None:
        self.worker.kill()
