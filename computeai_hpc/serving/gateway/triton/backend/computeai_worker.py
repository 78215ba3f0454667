"""Loads the model in the user's Python, 3.8 or newer, and runs the batches that Triton sends."""

import json
import signal
import socket
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import computeai_runners
from computeai_frames import receive, send
from computeai_gpus import NoGpuError
from computeai_outputs import convert_outputs


def _report_error(error: Exception) -> str:
    """Print an error's traceback to the log, and return its message for the caller."""
    traceback.print_exc()
    if isinstance(error, NoGpuError):
        return str(error)
    where = f" in {sys.executable}. Give --python, --conda or --module" if isinstance(error, ImportError) else ""
    return f"{type(error).__name__}: {error}{where}"


def _answer_all(link: Any, run: computeai_runners.Run, settings: Any) -> None:
    """Tell Triton that the model has loaded, and then answer its batches until it disconnects."""
    send(link)
    while True:
        given = {}
        for tensor, array in zip(settings["inputs"], receive(link)[1]):
            given[tensor["name"]] = array[..., 0] if array.ndim > len(tensor["shape"]) else array
        try:
            results = convert_outputs(run(given), settings)
        except Exception as error:
            send(link, error=_report_error(error))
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
    while True:  # Triton starts again if the model turns out not to take batches.
        with suppress(EOFError, OSError), listener.accept()[0] as connection:
            _answer_all(connection.makefile("rwb"), run, settings)


if __name__ == "__main__":
    own_socket = socket.socket(fileno=int(sys.argv[3]))
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2]), own_socket))
