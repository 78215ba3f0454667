"""Loads the model in the user's Python, 3.8 or newer, and runs batches until Triton goes."""

import json
import signal
import socket
import sys
import traceback
from pathlib import Path
from typing import Any, Mapping

import computeai_runners
import numpy
from computeai_frames import receive, send

_HERE = Path(__file__).parent


def _as_array(value: Any, tensor: Any, rows: "int | None") -> Any:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat" in str(value.dtype) else value
    if tensor["dtype"] == "string":
        array = numpy.array(value, object)
        array.flat[:] = [item if isinstance(item, bytes) else str(item).encode() for item in array.flat]
    else:
        array = numpy.asarray(value)
        if array.dtype.kind == "f" and not tensor["dtype"].startswith("float"):
            raise TypeError(
                f'output "{tensor["name"]}" is said to be {tensor["dtype"]}, but the model gives {array.dtype}'
            )
        array = array.astype(tensor["dtype"], copy=False)
    shape = tensor["shape"] if rows is None else [rows, *tensor["shape"][1:]]
    if rows is not None and array.ndim == len(shape) and len(array) != rows:
        raise ValueError(f'output "{tensor["name"]}" has no row for each example. Try: --max-batch-size 0')
    if array.ndim != len(shape) or any(own not in (-1, size) for own, size in zip(shape, array.shape)):
        raise ValueError(
            f'output "{tensor["name"]}" is said to have shape {shape}, but the model gives {list(array.shape)}'
        )
    return array[..., None] if array.ndim == (rows is not None) else array  # Triton has no scalars


def _outputs(result: Any, settings: Any, rows: "int | None") -> "list[Any]":
    tensors = settings["outputs"]
    if isinstance(result, Mapping):
        by_name = all(tensor["name"] in result for tensor in tensors)
        if not by_name and len(result) > len(tensors):
            raise ValueError(f"the outputs must be named among those that the model gives: {', '.join(result)}")
        values = [result[tensor["name"]] for tensor in tensors] if by_name else list(result.values())
    else:
        is_several = isinstance(result, tuple) or (isinstance(result, list) and result and hasattr(result[0], "shape"))
        values = list(result) if is_several else [result]
    if len(values) < len(tensors):
        raise ValueError(f"the model is said to have {len(tensors)} outputs, but gives {len(values)}")
    return [_as_array(value, tensor, rows) for value, tensor in zip(values, tensors)]


def _told(error: Exception) -> str:
    traceback.print_exc()
    where = f" in {sys.executable}. Give --python, --conda or --module" if isinstance(error, ImportError) else ""
    return f"{type(error).__name__}: {error}{where}"


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm's reaches us too, with batches still to answer
    link = socket.socket(fileno=int(sys.argv[1])).makefile("rwb")
    settings = json.loads((_HERE / "settings.json").read_bytes())
    settings["device"] = int(sys.argv[2]) % max(settings["gpus"], 1)
    sys.path[0] = str(_HERE / "loader")  # in place of this folder, whose model.py would hide the user's
    try:
        run = getattr(computeai_runners, "loader" if settings["loader"] else settings["format"])(settings)
    except Exception as error:
        send(link, error=_told(error))
        return
    send(link)
    while True:
        try:
            arrays = receive(link)[1]
        except (EOFError, OSError):
            return
        try:
            rows = len(arrays[0]) if settings["batched"] else None
            given = {
                t["name"]: a[..., 0] if a.ndim > len(t["shape"]) else a for t, a in zip(settings["inputs"], arrays)
            }
            results = _outputs(run(given), settings, rows)
        except Exception as error:
            send(link, error=_told(error))
        else:
            send(link, results)


if __name__ == "__main__":
    main()
