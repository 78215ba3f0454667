"""The processes that hold a model, in the user's own Python.

They run on the host, where that Python and its libraries are, even if Triton is in a container.
"""

import os
import socket
import subprocess
from pathlib import Path

import msgspec

from computeai_hpc.serving.gateway.child import ChildProcess
from computeai_hpc.serving.gateway.triton import repository
from computeai_hpc.storage.deployments.records import Revision

# Else glibc hands a large batch's activations back to the kernel, and faults them in again each time.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**30)}


def _choose_python(revision: Revision) -> str:
    if revision.spare_python is None:
        return revision.python
    tried = subprocess.run([revision.python, "-c", "import onnxruntime"], capture_output=True, check=False)
    return revision.spare_python if tried.returncode else revision.python


class Workers:
    """The worker processes of one revision, one for each copy of the model."""

    def __init__(self, revision: Revision, gpus: int, folder: Path) -> None:
        self.folder = folder
        self._revision = revision
        self._gpus = gpus
        self._processes: list[ChildProcess] = []

    def _write_files(self) -> None:
        revision = self._revision
        self.folder.mkdir(exist_ok=True)
        for inner, code in revision.usage.loader_files.items():
            path = self.folder / "loader" / inner
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(code)
        settings = {
            "path": revision.path,
            "format": revision.format,
            "loader": revision.usage.loader,
            "inputs": revision.usage.inputs,
            "outputs": revision.usage.outputs,
            "may_batch": repository.may_batch(revision),
            "gpus": self._gpus,
            "threads": repository.count_threads(revision, self._gpus),
        }
        (self.folder / "settings.json").write_bytes(msgspec.json.encode(settings))

    def start(self) -> None:
        """Start the workers unless they run. Each answers on its socket once it has loaded the model."""
        if self._processes:
            return
        self._write_files()
        program = [_choose_python(self._revision), str(repository.BACKEND / "computeai_worker.py"), str(self.folder)]
        for number in range(repository.count_copies(self._revision, self._gpus)):
            path = self.folder / f"{number}.sock"
            path.unlink(missing_ok=True)
            path.with_suffix(".error").unlink(missing_ok=True)
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(str(path))
                listener.listen()
                argv = [*program, str(number), str(listener.fileno())]
                self._processes.append(ChildProcess(argv, KEEP_MEMORY | os.environ, fds=[listener.fileno()]))

    def find_problem(self) -> str | None:
        """Return why a worker has ended, or None while all run."""
        for number, process in enumerate(self._processes):
            # A worker writes this before Triton hears of its failure, and may take a while to end.
            error_file = self.folder / f"{number}.error"
            if error_file.exists():
                return error_file.read_text(encoding="utf-8")[:2000]
            if process.status is not None:
                return process.describe_exit("The model's process")
        return None

    async def stop(self) -> None:
        while self._processes:
            await self._processes.pop().stop()
