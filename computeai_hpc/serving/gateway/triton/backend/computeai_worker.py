"""Loads the model in the user's Python, 3.8 or newer, and runs the batches that Triton sends."""

import json
import signal
import socket
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, Mapping

import computeai_runners
import numpy
from computeai_frames import receive, send
from computeai_gpus import NoGpuError
from computeai_names import pair_up


def _convert_type(value: Any, tensor: Any) -> Any:
    """Return an output as a numpy array of the type that it is declared to have."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if "bfloat" in str(value.dtype):
            value = value.float()
    dtype = tensor["dtype"]
    if dtype in ("string", "bytes"):
        array = numpy.array(value, object)
        array.flat[:] = [item if isinstance(item, bytes) else str(item).encode() for item in array.flat]
        return array
    array = numpy.asarray(value)
    if array.dtype.kind == "f" and not dtype.startswith("float"):
        raise TypeError(f'output "{tensor["name"]}" is said to be {dtype}, but the model gives {array.dtype}')
    return array.astype(dtype, copy=False)


def _convert_output(value: Any, tensor: Any, may_batch: bool) -> Any:
    """Return an output as Triton takes it, or raise an error if it is not as declared."""
    array = _convert_type(value, tensor)
    shape = tensor["shape"]
    if array.ndim != len(shape) or any(own not in (-1, size) for own, size in zip(shape, array.shape)):
        raise ValueError(
            f'output "{tensor["name"]}" is said to have shape {shape}, but the model gives {list(array.shape)}'
        )
    if array.ndim == 0 or (array.ndim == 1 and may_batch):  # Triton has no scalars.
        return array[..., None]
    return array


def _pick_by_name(result: "Mapping[str, Any]", names: "list[str]") -> "list[Any]":
    if len(result) > len(names) and not all(name in result for name in names):
        raise ValueError(f"the outputs must be named among those that the model gives: {', '.join(result)}")
    return [result[own] for own in pair_up(names, list(result)).values()]


def _list_values(result: Any, names: "list[str]") -> "list[Any]":
    """Return the outputs in their declared order, from whatever the model has returned."""
    if hasattr(result, "_asdict") and set(names) & set(result._fields):
        result = result._asdict()
    if isinstance(result, Mapping):
        return _pick_by_name(result, names)
    is_list_of_arrays = isinstance(result, list) and result and hasattr(result[0], "shape")
    if isinstance(result, tuple) or is_list_of_arrays:
        return list(result)
    return [result]


def _convert_outputs(result: Any, settings: Any) -> "list[Any]":
    tensors = settings["outputs"]
    values = _list_values(result, [tensor["name"] for tensor in tensors])
    if len(values) < len(tensors):
        raise ValueError(f"the model is said to have {len(tensors)} outputs, but gives {len(values)}")
    return [_convert_output(value, tensor, settings["may_batch"]) for value, tensor in zip(values, tensors)]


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
            results = _convert_outputs(run(given), settings)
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
        run = getattr(computeai_runners, "loader" if settings["loader"] else settings["format"])(settings)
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
