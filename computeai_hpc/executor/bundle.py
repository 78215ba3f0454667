"""All the pickles of one submission in one file, so that a thousand tasks cost no more files than one."""

import pickle
import struct
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import cloudpickle

_FORMAT = b"computeai bundle 1\n"
_OFFSET_SIZE = 8
_START_AND_END = struct.Struct("<QQ")


def write(path: Path, items: Sequence[object], most_bytes: float) -> None:
    """Write the format's line, the offsets between which each pickle lies, and the pickles."""
    pickles: list[bytes] = []
    for item in items:
        pickles.append(cloudpickle.dumps(item, pickle.HIGHEST_PROTOCOL))
        if len(pickles) == 1:
            # The first pickle gives an estimate, so that a huge submission is refused before it fills the memory.
            _check_size(len(pickles[0]) * len(items), most_bytes)
    _check_size(sum(map(len, pickles)), most_bytes)
    header_size = len(_FORMAT) + _OFFSET_SIZE * (len(pickles) + 1)
    offsets = list(accumulate(map(len, pickles), initial=header_size))
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.writelines([_FORMAT, struct.pack(f"<{len(offsets)}Q", *offsets), *pickles])


def _check_size(size: int, most_bytes: float) -> None:
    if size > most_bytes:
        raise RuntimeError(
            f"The functions and their arguments come to over {most_bytes / 2**30:g} GB of pickles. "
            "Pass paths rather than data, or raise the executor's max_pickle_size_gb."
        )


def read(path: Path, index: int) -> bytes:
    """Return one task's pickle."""
    with path.open("rb") as file:
        if file.read(len(_FORMAT)) != _FORMAT:
            raise ValueError(f"{path} was not written by this version of computeai")
        file.seek(len(_FORMAT) + _OFFSET_SIZE * index)
        start, end = _START_AND_END.unpack(file.read(_START_AND_END.size))
        file.seek(start)
        return file.read(end - start)
