"""All the pickles of one submission in one file, so that a thousand tasks cost no more files than one."""

import pickle
import struct
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import cloudpickle

_FORMAT = b"computeai bundle 1\n"
_OFFSETS = struct.Struct("<QQ")


def write(path: Path, items: Sequence[object], most: float) -> None:
    pickles, size = [], 0
    for item in items:
        pickles.append(cloudpickle.dumps(item, pickle.HIGHEST_PROTOCOL))
        if (size := size + len(pickles[-1])) * len(items) / len(pickles) > most and len(pickles) in (1, len(items)):
            raise RuntimeError(
                f"The functions and their arguments come to over {most / 2**30:g} GB of pickles. "
                "Pass paths rather than data, or raise the executor's max_pickle_size_gb."
            )
    offsets = list(accumulate(map(len, pickles), initial=len(_FORMAT) + 8 * (len(pickles) + 1)))
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.writelines([_FORMAT, struct.pack(f"<{len(offsets)}Q", *offsets), *pickles])


def read(path: Path, index: int) -> bytes:
    with path.open("rb") as file:
        if file.read(len(_FORMAT)) != _FORMAT:
            raise ValueError(f"{path} was not written by this version of computeai")
        file.seek(len(_FORMAT) + 8 * index)
        start, end = _OFFSETS.unpack(file.read(_OFFSETS.size))
        file.seek(start)
        return file.read(end - start)
