"""Copy files over a stream, in either direction. Only missing files are sent, a cut one goes on, and each is checked.

The sender names all of its items. The receiver answers with those that it wants, each with the offset to start from.
"""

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
_MOST_PIECES_IN_A_BATCH = 256
_WITHDRAWN = "withdrawn"  # In the place of a digest, this says that the file has changed or gone since it was offered.


class TransferItem(NamedTuple):
    path: str
    kind: Literal["file", "folder", "link", "unsent"] = "file"
    size: int = 0
    stamp: str = ""  # A file's stamp changes with its content. A link's is its target.
    executable: bool = False


class _FilePiece(NamedTuple):
    data: bytes
    digest: str | None = None  # The last piece has the SHA-256 of the whole file.


class _ChangedError(ComputeAIError):
    """A file has changed while it was being sent."""


IsAsListed = Callable[[TransferItem, os.stat_result], bool]


def _hash_start(file: IO[bytes], size: int) -> "hashlib._Hash":
    """Read the first bytes of a file into a new hash."""
    digest = hashlib.sha256()
    while size and (data := file.read(min(size, _CHUNK))):
        digest.update(data)
        size -= len(data)
    return digest


def _read_pieces(
    source: str, item: TransferItem, offset: int, expected_digest: str, is_as_listed: IsAsListed = lambda *_: True
) -> Iterator[_FilePiece]:
    with open(source, "rb") as file:
        before = os.fstat(file.fileno())
        digest = _hash_start(file, offset)
        left = item.size - offset
        while left > _CHUNK and (data := file.read(_CHUNK)):
            digest.update(data)
            left -= len(data)
            yield _FilePiece(data)
        data = file.read(left)
        digest.update(data)
        after = os.fstat(file.fileno())
    # A file that has only grown, as a log does, is sent at the size that it had.
    was_rewritten = after.st_size == before.st_size and after.st_mtime_ns != before.st_mtime_ns
    if len(data) != left or was_rewritten or not is_as_listed(item, after):
        raise _ChangedError(f"{source} changed while it was being sent", fix="again, once the file is written")
    if expected_digest not in ("", digest.hexdigest()):
        raise ComputeAIError(
            f"{item.path} has been altered since it was stored", fix="add it again, or leave that file out with --only"
        )
    yield _FilePiece(data, digest.hexdigest())


def _read_or_withdraw(source: str, item: TransferItem, offset: int, is_as_listed: IsAsListed) -> Iterator[_FilePiece]:
    try:
        yield from _read_pieces(source, item, offset, "", is_as_listed)
    except (_ChangedError, FileNotFoundError):
        yield _FilePiece(b"", _WITHDRAWN)


def send(
    stream: Stream,
    items: list[TransferItem],
    sources: list[str],
    meter: ProgressMeter,
    stamps_are_digests: bool = False,
    is_as_listed: IsAsListed | None = None,
) -> None:
    """Offer the items, and send those that the receiver wants. `sources` has each item's path on this machine.

    `is_as_listed` is for files that a job may be writing. One that fails that test is withdrawn, and the rest go on.
    """
    stream.put(items)
    wanted = stream.get(list[tuple[int, int]])
    meter.begin("sending", sum(items[index].size - offset for index, offset in wanted))
    if not wanted:
        return
    batch: list[_FilePiece] = []
    batch_size = 0
    for index, offset in wanted:
        item = items[index]
        if is_as_listed:
            pieces = _read_or_withdraw(sources[index], item, offset, is_as_listed)
        else:
            pieces = _read_pieces(sources[index], item, offset, item.stamp if stamps_are_digests else "")
        for piece in pieces:
            batch.append(piece)
            batch_size += len(piece.data)
            if batch_size >= _CHUNK or len(batch) >= _MOST_PIECES_IN_A_BATCH:
                stream.put(batch)
                meter.advance(batch_size)
                batch = []
                batch_size = 0
    stream.put(batch)
    stream.put(None)


def check_paths(items: list[TransferItem]) -> None:
    """Refuse items that would be written outside their folder, or through a link."""
    links = {item.path for item in items if item.kind == "link"}
    for item in items:
        parts = item.path.split("/")
        is_under_link = links and any("/".join(parts[:depth]) in links for depth in range(len(parts)))
        if {"", ".", ".."} & set(parts) or is_under_link:
            raise ComputeAIError(f"{item.path!r} is not a path inside its folder", "Nothing was copied.")


def _locate_partial_file(root: Path, item: TransferItem) -> str:
    key = hashlib.sha256(os.fsencode(f"{item.path} {item.size} {item.stamp}")).hexdigest()[:16]
    return os.path.join(root, os.path.dirname(item.path), f".computeai-{key}.part")


def delete_partial_files(folder: Path) -> None:
    """Delete what cut copies have left in one folder."""
    for path in folder.glob(".computeai-*.part*"):
        path.unlink(missing_ok=True)


def _count_arrived_bytes(root: Path, item: TransferItem) -> int:
    if item.size <= _CHUNK:
        return 0
    return min(item.size, files.size(Path(_locate_partial_file(root, item))))


def _make_folder_or_link(path: Path, item: TransferItem) -> None:
    if item.kind == "folder":
        path.mkdir(exist_ok=True)
    else:
        path.unlink(missing_ok=True)
        path.symlink_to(item.stamp)


def _receive_pieces(stream: Stream) -> Iterator[_FilePiece]:
    while (batch := stream.get(list[_FilePiece] | None)) is not None:
        yield from batch


def receive(
    stream: Stream,
    root: Path,
    items: list[TransferItem],
    missing: list[int],
    meter: ProgressMeter,
    on_arrival: Callable[[TransferItem], object] = lambda _: None,
) -> None:
    """Ask for the items at the `missing` positions in the sender's list, and write them under `root`."""
    for folder in {os.path.dirname(items[index].path) for index in missing} | {""}:
        (root / folder).mkdir(parents=True, exist_ok=True)
    offsets = {}
    for index in missing:
        item = items[index]
        if item.kind == "file":
            offsets[index] = _count_arrived_bytes(root, item)
        else:
            _make_folder_or_link(root / item.path, item)
            on_arrival(item)
    stream.put(list(offsets.items()))
    meter.begin("receiving", sum(items[index].size - offset for index, offset in offsets.items()))
    pieces = _receive_pieces(stream)
    for index, offset in offsets.items():
        if _receive_file(root, items[index], offset, pieces, meter):
            on_arrival(items[index])
    if offsets:
        next(pieces, None)  # This reads the mark that ends the last batch.


def copy_here(
    chosen: list[tuple[TransferItem, str]],
    root: Path,
    meter: ProgressMeter,
    on_arrival: Callable[[TransferItem], object],
    is_as_listed: IsAsListed,
) -> None:
    """Copy files that are on this machine, as `send` and `receive` would. Each item comes with its source."""
    offsets = [_count_arrived_bytes(root, item) for item, _ in chosen]
    meter.begin("copying", sum(item.size for item, _ in chosen) - sum(offsets))
    for (item, source), offset in zip(chosen, offsets, strict=True):
        (root / item.path).parent.mkdir(parents=True, exist_ok=True)
        if _receive_file(root, item, offset, _read_or_withdraw(source, item, offset, is_as_listed), meter):
            on_arrival(item)


def _receive_file(
    root: Path, item: TransferItem, offset: int, pieces: Iterator[_FilePiece], meter: ProgressMeter
) -> bool:
    """Write one file, which takes its name only when it is whole. Return False if the sender has withdrawn it."""
    partial_file = _locate_partial_file(root, item)
    if item.size <= _CHUNK:  # A small file is not worth resuming, and two submits may send it at once.
        partial_file += os.urandom(4).hex()
    mode = 0o777 if item.executable else 0o666
    expected_digest = None
    with open(os.open(partial_file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, mode), "r+b") as file:
        digest = _hash_start(file, offset)
        while expected_digest is None:
            data, expected_digest = next(pieces)
            digest.update(data)
            meter.advance(file.write(data))
    if digest.hexdigest() != expected_digest:
        with suppress(FileNotFoundError):
            os.unlink(partial_file)
        if expected_digest == _WITHDRAWN:
            return False
        detail = "Its checksum differs, so the copy was thrown away."
        raise ComputeAIError(f"{item.path} did not arrive as it was sent", detail, "the same command again")
    os.replace(partial_file, os.path.join(root, item.path))
    return True
