"""Optional help for a training script. Standard library only; Python 3.8 and newer.

Every job can import this file. Copy it beside your script to run without computeai too: then nothing is
logged, there is nothing to resume from, and no stop is ever requested.
"""

from __future__ import annotations

import json
import math
import os
import shutil
import signal
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Iterator, SupportsFloat

__all__ = ["checkpoint", "log", "resume_checkpoint", "resume_epoch", "stop_requested"]

_stop: bool | None = None  # This is None until the handler of SIGTERM is installed.


def _rank() -> str:
    if "RANK" in os.environ:
        return os.environ["RANK"]
    # The processes that Lightning starts have only a local rank.
    return max(os.environ.get("LOCAL_RANK", "0"), os.environ.get("COMPUTEAI_RANK", "0"))


def log(epoch: int | None = None, step: int | None = None, **metrics: SupportsFloat) -> None:
    """Record numbers for `computeai metrics`: log(epoch=3, loss=0.41)."""
    numbers = {name.lower(): float(value) for name, value in metrics.items()}
    folder = os.environ.get("COMPUTEAI_ATTEMPT_DIR")
    if folder:
        row = {
            "epoch": None if epoch is None else int(epoch),
            "step": None if step is None else int(step),
            "values": {name: value if math.isfinite(value) else None for name, value in numbers.items()},
        }
        path = Path(folder, f"logged-{_rank()}.jsonl")
        with suppress(OSError), path.open("a", encoding="ascii") as file:  # A full disk must not end training.
            file.write("\n" + json.dumps(row))


@contextmanager
def checkpoint(name: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a path to write a file or folder to, which takes its name only once it is whole.

    with computeai.checkpoint(f"epoch_{epoch}.pt") as path:
        torch.save(state, path)

    A relative name is in $CHECKPOINT_DIR, or outside a job in the current folder.
    """
    final = Path(os.environ.get("CHECKPOINT_DIR", "."), name)
    # The draft is in a folder so that it can have its final name, by which libraries choose the format.
    staging = final.parent / f".tmp-{os.urandom(6).hex()}"
    staging.mkdir(parents=True)
    draft = staging / final.name
    try:
        yield draft
        if not draft.exists() and _rank() != "0":  # Many libraries save only on rank 0.
            return
        _flush(draft)
        ranks = os.environ.get("WORLD_SIZE") or os.environ.get("COMPUTEAI_RANKS", "1")
        if draft.is_dir() and int(ranks) > 1:
            _merge(draft, final)
        else:
            if final.is_dir():
                final.rename(staging / f"{final.name}.replaced")
            draft.replace(final)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _flush(draft: Path) -> None:
    """Write a file, or all the files of a folder, through to the disk."""
    paths = draft.rglob("*") if draft.is_dir() else [draft]
    for path in paths:
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())


def _merge(draft: Path, final: Path) -> None:
    """Move a folder into place, or its entries if the place is taken, since each rank may bring its own part."""
    try:
        draft.rename(final)
    except OSError:
        if not (draft.is_dir() and final.is_dir()):
            raise
        for part in list(draft.iterdir()):
            _merge(part, final / part.name)


def resume_checkpoint() -> Path | None:
    """Return the newest intact checkpoint, or None on a fresh start."""
    path = os.environ.get("COMPUTEAI_RESUME_CHECKPOINT")
    return Path(path) if path else None


def resume_epoch() -> int | None:
    """Return the highest completed epoch, as the script numbered it. Go on with the next."""
    epoch = os.environ.get("COMPUTEAI_RESUME_EPOCH")
    return int(epoch) if epoch else None


def stop_requested() -> bool:
    """Return whether to save and exit. From the first call on, SIGTERM no longer ends the process."""
    global _stop
    if _stop is None and "COMPUTEAI_ATTEMPT" in os.environ and threading.current_thread() is threading.main_thread():
        _stop = False
        earlier = signal.getsignal(signal.SIGTERM)

        def note(number: int, frame: FrameType | None) -> None:
            global _stop
            _stop = True
            if callable(earlier):
                earlier(number, frame)

        signal.signal(signal.SIGTERM, note)
    return bool(_stop)
