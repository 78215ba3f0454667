"""Files over a stream, in either direction: only those that are lacking, from where they were cut, and checked."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Literal, NamedTuple

from computeai_hpc.client.remote.rpc.streams import Stream
from computeai_hpc.common import files
from computeai_hpc.common.progress import ProgressMeter
from computeai_hpc.errors import ComputeAIError

_CHUNK = 2**19
_MOST_IN_A_BATCH = 256
Piece = tuple[int, bytes, str | None]  # of which item; with its last comes the whole file's SHA-256


class TransferItem(NamedTuple):
    path: str
    kind: Literal["file", "folder", "link", "unsent"] = "file"
    size: int = 0
    stamp: str = ""  # changes with its content. Of a link, its target.
    executable: bool = False


def _hash_start(file: IO[bytes], size: int) -> "hashlib._Hash":
    digest = hashlib.sha256()
    while size and (data := file.read(min(size, _CHUNK))):
        digest.update(data)
        size -= len(data)
    return digest


def _pieces(index: int, source: str, item: TransferItem, offset: int, expected: str) -> Iterator[Piece]:
    with open(source, "rb") as file:
        before, digest, left = os.fstat(file.fileno()), _hash_start(file, offset), item.size - offset
        while left > _CHUNK and (data := file.read(_CHUNK)):
            digest.update(data)
            left -= len(data)
            yield index, data, None
        digest.update(data := file.read(left))
        after = os.fstat(file.fileno())
    if len(data) != left or (
        after.st_size == before.st_size and after.st_mtime_ns != before.st_mtime_ns
    ):  # a log may grow
        raise ComputeAIError(f"{source} changed while it was being sent", fix="again, once it is written")
    if expected not in ("", digest.hexdigest()):
        raise ComputeAIError(
            f"{item.path} has been altered since it was stored", fix="add it again, or leave that file out with --only"
        )
    yield index, data, digest.hexdigest()


def send(
    stream: Stream,
    items: list[TransferItem],
    sources: list[str],
    meter: ProgressMeter,
    stamps_are_digests: bool = False,
) -> int:
    """How many files were lacking."""
    stream.put(items)
    wanted: list[tuple[int, int]] = stream.get()
    meter.begin("sending", sum(items[index].size - offset for index, offset in wanted))
    batch, size = list[Piece](), 0
    for index, offset in wanted:
        for piece in _pieces(index, sources[index], items[index], offset, items[index].stamp * stamps_are_digests):
            batch.append(piece)
            size += len(piece[1])
            if size >= _CHUNK or len(batch) >= _MOST_IN_A_BATCH:
                stream.put(batch)
                meter.advance(size)
                batch, size = [], 0
    if wanted:
        stream.put(batch)
        stream.put(None)
    return len(wanted)


def checked(items: list[TransferItem]) -> list[TransferItem]:
    links = {item.path for item in items if item.kind == "link"}
    for item in items:
        parts = item.path.split("/")
        if {"", ".", ".."} & set(parts) or (
            links and any("/".join(parts[:depth]) in links for depth in range(len(parts)))
        ):
            raise ComputeAIError(f"{item.path!r} is not a path inside its folder", "Nothing was copied.")
    return items


def _partial(root: Path, item: TransferItem) -> str:
    key = hashlib.sha256(os.fsencode(f"{item.path} {item.size} {item.stamp}")).hexdigest()[:16]
    return os.path.join(root, os.path.dirname(item.path), f".computeai-{key}.part")


def receive(
    stream: Stream,
    root: Path,
    items: list[TransferItem],
    lacking: list[int],
    meter: ProgressMeter,
    done: Callable[[TransferItem], object] = lambda _: None,
) -> None:
    """`lacking` are positions among the `items` that the sender has named."""
    wanted = {}
    for folder in {os.path.dirname(items[index].path) for index in lacking} | {""}:
        (root / folder).mkdir(parents=True, exist_ok=True)
    for index, item in ((index, items[index]) for index in lacking):
        if item.kind == "file":
            wanted[index] = min(item.size, files.size(Path(_partial(root, item)))) if item.size > _CHUNK else 0
            continue
        if item.kind == "folder":
            (root / item.path).mkdir(exist_ok=True)
        else:
            (root / item.path).unlink(missing_ok=True)
            (root / item.path).symlink_to(item.stamp)
        done(item)
    stream.put(list(wanted.items()))
    meter.begin("receiving", sum(items[index].size - offset for index, offset in wanted.items()))
    pieces = (piece for batch in iter(stream.get, None) for piece in batch)
    for index, offset in wanted.items():
        _take(root, items[index], offset, pieces, meter)
        done(items[index])
    if wanted:
        next(pieces, None)


def _take(root: Path, item: TransferItem, offset: int, pieces: Iterator[Piece], meter: ProgressMeter) -> None:
    partial, expected = _partial(root, item), None
    if item.size <= _CHUNK:  # not worth resuming, and two submits may send it at once
        partial += os.urandom(4).hex()
    flags, mode = os.O_RDWR | os.O_CREAT, 0o777 if item.executable else 0o666
    with open(os.open(partial, flags, mode), "r+b") as file:
        digest = _hash_start(file, offset)
        while expected is None:
            _, data, expected = next(pieces)
            digest.update(data)
            meter.advance(file.write(data))
    if digest.hexdigest() != expected:
        with suppress(FileNotFoundError):
            os.unlink(partial)
        raise ComputeAIError(
            f"{item.path} did not arrive as it was sent", "Its checksum differs, so it was thrown away.", "again"
        )
    os.replace(partial, os.path.join(root, item.path))
