"""Loads the model in the user's Python, 3.8 or newer, and runs the batches that Triton sends.

Each of Triton's connections has a thread that receives and prepares its batches. The model itself runs only on the
main thread, which loaded it, since frameworks keep the device and other settings for each thread.
"""

import json
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import computeai_runners
from computeai_frames import open_link, receive, send, send_error
from computeai_gpus import NoGpuError
from computeai_outputs import convert_outputs
from computeai_stages import BadInputError, Stages, as_stages, describe_exception


def _report_error(error: Exception) -> str:
    """Print an error's traceback to the log, and return its message for the caller."""
    if isinstance(error, BadInputError):
        return str(error) or "the input cannot be used"
    traceback.print_exc()
    if isinstance(error, NoGpuError):
        return str(error)
    text: str = describe_exception(error)
    return text


def _refuse(link: Any, error: Exception) -> None:
    send_error(link, _report_error(error), isinstance(error, BadInputError))


class ModelWorker:
    """One loaded model, and the batches that wait for it. Triton sends one batch at a time on each connection."""

    def __init__(self, stages: Stages, settings: Any) -> None:
        self._stages = stages
        self._settings = settings
        self._prepared: SimpleQueue[tuple[Any, Any]] = SimpleQueue()
        self._preparing = threading.Lock()  # A tokenizer cannot be used by two threads at once.

    def accept_all(self, listener: socket.socket) -> None:
        """Take connections for ever. Triton starts again if the model turns out not to take batches."""
        while True:
            connection, _ = listener.accept()
            threading.Thread(target=self._receive_all, args=(connection,), daemon=True).start()

    def _receive_all(self, connection: socket.socket) -> None:
        """Tell Triton that the model has loaded, and then prepare its batches until it disconnects."""
        with suppress(EOFError, OSError), connection:
            link = open_link(connection)
            try:
                send(link)
                while True:
                    self._prepare(link, receive(link).arrays)
            finally:
                connection.shutdown(socket.SHUT_RDWR)  # Triton must not wait for an answer that will never come.

    def _prepare(self, link: Any, arrays: "list[Any]") -> None:
        given = {}
        for tensor, array in zip(self._settings["inputs"], arrays):
            given[tensor["name"]] = array[..., 0] if array.ndim > len(tensor["shape"]) else array
        try:
            with self._preparing:
                batch = self._stages.prepare(given)
        except Exception as error:
            _refuse(link, error)
        else:
            self._prepared.put((link, batch))

    def run_all(self) -> None:
        """Run the prepared batches, in turn and for ever."""
        while True:
            with suppress(OSError):  # Triton has gone.
                self._answer(*self._prepared.get())

    def _answer(self, link: Any, batch: Any) -> None:
        try:
            results = convert_outputs(self._stages.finish(batch), self._settings)
        except Exception as error:
            _refuse(link, error)
        else:
            send(link, results)


def main(folder: Path, number: int, listener: socket.socket) -> int:
    """Load the model, and serve Triton on the listener. If it does not load, write the reason to NUMBER.error."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm's reaches us too, with batches still to answer.
    settings = json.loads((folder / "settings.json").read_bytes())
    settings["device"] = number % max(settings["gpus"], 1)
    sys.path[0] = str(folder / "loader")  # This file's own folder has a model.py, which would hide the user's.
    try:
        run = computeai_runners.load(settings)
    except Exception as error:
        draft = folder / f"{number}.draft"
        draft.write_bytes(_report_error(error).encode(errors="replace"))
        draft.rename(draft.with_suffix(".error"))
        return 1
    worker = ModelWorker(as_stages(run), settings)
    threading.Thread(target=worker.accept_all, args=(listener,), daemon=True).start()
    worker.run_all()
    return 0


if __name__ == "__main__":
    own_socket = socket.socket(fileno=int(sys.argv[3]))
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2]), own_socket))
