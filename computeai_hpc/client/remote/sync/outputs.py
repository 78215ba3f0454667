"""Copy a job's outputs to a folder, from this machine or over a stream.

The folder keeps a record of what was copied. That tells an earlier copy, which may be updated, from a user's own file.
"""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

import msgspec

from computeai_hpc.client.remote.rpc.streams import Stream
from computeai_hpc.client.remote.sync import transfer
from computeai_hpc.client.remote.sync.transfer import TransferItem
from computeai_hpc.common import files
from computeai_hpc.common.progress import ProgressMeter
from computeai_hpc.errors import ComputeAIError, InputError, printable
from computeai_hpc.jobs.results.outputs import OutputFile, OutputListing
from computeai_hpc.storage.snapshots.copied_outputs import CopyRecord, read_record
from computeai_hpc.storage.snapshots.file_kinds import GET_MARK, GET_RECORD

_MOST_PASSES = 3
_MOST_NAMES_SHOWN = 5
_SLOW_TO_COMPARE = 2**28
_NOTHING_COPIED = "Nothing was copied."
# Such a file is only ever appended to, so its beginning is worth having while it grows.
_LOG_SUFFIXES = (".log", ".txt", ".out", ".err", ".csv", ".tsv", ".jsonl")
_EVENT_FILE = "events.out.tfevents."

OnArrival = Callable[[TransferItem], object]


class CopiedOutputs(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    folder: str
    files: list[str]  # These are all the chosen outputs that the folder has now, by their paths within it.
    copied: list[str]  # Of those, these were not there yet, or not as they are now.
    updated: list[str]  # Of the copied files, these took the place of an earlier copy.
    replaced: list[str]  # These took the place of a different file, by force.
    missed: list[str]  # These changed each time that they were read, and were not copied.
    size: int  # The copied files have so many bytes.
    notes: list[str]


class OutputSource(Protocol):
    """One listing of outputs, and the means to read them. `hash` and then `copy` are each called once."""

    listing: OutputListing

    def hash(self, positions: list[int]) -> list[str]: ...

    def copy(self, folder: Path, positions: list[int], meter: ProgressMeter, on_arrival: OnArrival) -> None: ...


def _list_items(listing: OutputListing) -> list[TransferItem]:
    return [
        TransferItem(file.path, "file", file.size, str(file.modified_ns), file.executable) for file in listing.files
    ]


def _is_as_listed(item: TransferItem, status: os.stat_result) -> bool:
    """Return whether what was read of a file is the version that was listed."""
    name = os.path.basename(item.path)
    is_log = name.endswith(_LOG_SUFFIXES) or name.startswith(_EVENT_FILE)
    if is_log and status.st_size > item.size:
        return True
    return status.st_size == item.size and str(status.st_mtime_ns) == item.stamp


def _hash_if_present(path: str) -> str:
    with suppress(FileNotFoundError):
        return files.hash_file(path)
    return ""


class LocalOutputs:
    """Outputs on this machine's own file systems."""

    def __init__(self, listing: OutputListing, folder: Path) -> None:
        real_folder = Path(os.path.realpath(folder))
        if any(map(real_folder.is_relative_to, listing.own_folders)):
            title = f"{folder} is inside the folders of {listing.name}"
            raise InputError(title, "The copy would count among the job's outputs.", "-o with another folder")
        # A job that runs in place may have its earlier copy in its working folder.
        earlier = {os.path.join(real_folder, path) for path in read_record(folder)}
        own = [file for file in listing.files if file.source not in earlier]
        self.listing = msgspec.structs.replace(listing, files=own)

    def hash(self, positions: list[int]) -> list[str]:
        return [_hash_if_present(self.listing.files[position].source) for position in positions]

    def copy(self, folder: Path, positions: list[int], meter: ProgressMeter, on_arrival: OnArrival) -> None:
        items = _list_items(self.listing)
        chosen = [(items[position], self.listing.files[position].source) for position in positions]
        transfer.copy_here(chosen, folder, meter, on_arrival, _is_as_listed)


class RemoteOutputs:
    """Outputs at the other end of a stream, where `send` serves them."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.listing = stream.get(OutputListing)

    def hash(self, positions: list[int]) -> list[str]:
        self._stream.put(positions)
        return self._stream.get(list[str])

    def copy(self, folder: Path, positions: list[int], meter: ProgressMeter, on_arrival: OnArrival) -> None:
        # The listing's paths have been checked, so the sender's second list of the same files is not used.
        self._stream.get(list[TransferItem])
        if positions:
            transfer.receive(self._stream, folder, _list_items(self.listing), positions, meter, on_arrival)


def send(stream: Stream, listing: OutputListing) -> None:
    """Offer outputs to a laptop, and send those that it wants."""
    stream.put(listing)
    sources = [file.source for file in listing.files]
    stream.put([_hash_if_present(sources[position]) for position in stream.get(list[int])])
    transfer.send(stream, _list_items(listing), sources, ProgressMeter(None), is_as_listed=_is_as_listed)


def _describe_paths(paths: list[str]) -> str:
    lines = [printable(path).replace("\n", r"\n") for path in paths[:_MOST_NAMES_SHOWN]]
    if len(paths) > _MOST_NAMES_SHOWN:
        lines.append(f"and {len(paths) - _MOST_NAMES_SHOWN:,} more")
    return "\n".join(lines)


@contextmanager
def _explaining_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = f": {os.fsdecode(error.filename)}" if error.filename else ""
        detail = "The files that were copied are whole, and the same command goes on from there."
        fix = "check the space and permissions there, or -o with another folder"
        raise ComputeAIError(f"{error.strerror}{place}", detail, fix) from None


class OutputsCopy:
    """One `get` into one folder. It takes another pass if files changed under it, or the connection dropped."""

    def __init__(self, folder: Path, force: bool, meter: ProgressMeter) -> None:
        self._folder = folder
        self._force = force
        self._meter = meter
        self._sizes: dict[str, int] = {}  # These files have arrived.
        self._updated: set[str] = set()
        self._replaced: set[str] = set()

    def complete(self, take_pass: Callable[[], CopiedOutputs], is_whole_job: bool) -> CopiedOutputs:
        """Take passes until no file is missed. `take_pass` lists the outputs afresh, and calls `take_from`."""
        for _ in range(_MOST_PASSES):
            result = take_pass()
            if not result.missed:
                break
        # What a cut copy has left by now was part of a file that the job has since rewritten or pruned.
        if is_whole_job:
            for folder in {os.path.dirname(path) for path in result.files}:
                transfer.delete_partial_files(self._folder / folder)
        return result

    def take_from(self, source: OutputSource) -> CopiedOutputs:
        """Copy what the folder lacks of one listing. Refuse before anything is written, if a file is in the way."""
        listing = source.listing
        transfer.check_paths(_list_items(listing))
        by_path = {file.path: file for file in listing.files}
        with _explaining_os_errors():
            self._check_folders(listing.files)
            positions = self._find_missing(source)
            missing = {listing.files[position].path for position in positions}

            def note_arrival(item: TransferItem) -> None:
                missing.discard(item.path)
                self._sizes[item.path] = item.size
                self._record(listing.job_id, by_path[item.path])

            if positions:
                self._make_folder()
            source.copy(self._folder, positions, self._meter, note_arrival)
        return CopiedOutputs(
            name=listing.name,
            folder=str(self._folder),
            files=[path for path in by_path if path not in missing],
            copied=sorted(self._sizes),
            updated=sorted(self._updated & self._sizes.keys()),
            replaced=sorted(self._replaced & self._sizes.keys()),
            missed=sorted(missing),
            size=sum(self._sizes.values()),
            notes=listing.notes,
        )

    def _make_folder(self) -> None:
        """Make the folder, and mark what is new of it, so that the next submit does not freeze it as code."""
        new = [path for path in (self._folder, *self._folder.parents) if not os.path.lexists(path)]
        if new:
            self._folder.mkdir(parents=True, exist_ok=True)
            (new[-1] / GET_MARK).touch()

    def _check_folders(self, outputs: list[OutputFile]) -> None:
        """Refuse a file or a link where a folder is needed. Only the user's own choice of folder may be a link."""
        nearest = next(path for path in (self._folder, *self._folder.parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise InputError(f"{nearest} is not a folder", _NOTHING_COPIED, "-o with another folder")
        inner = {folder for file in outputs for folder in Path(file.path).parents if folder.name}
        for path in sorted(self._folder / name for name in inner | {Path(GET_RECORD)}):
            if path.is_symlink():
                detail = f"It could lead the copy out of {self._folder}. {_NOTHING_COPIED}"
                raise InputError(f"{path} is a link", detail, "-o with another folder")
            if path.name != GET_RECORD and path.is_file():
                raise InputError(f"{path} is not a folder", _NOTHING_COPIED, "-o with another folder")

    def _find_missing(self, source: OutputSource) -> list[int]:
        """Return the positions of the outputs to copy."""
        outputs = source.listing.files
        record = read_record(self._folder)
        missing = []
        unknown = []
        in_the_way = []
        for position, file in enumerate(outputs):
            status = self._look_at(file)
            earlier = record.get(file.path)
            if status is None:
                missing.append(position)
            elif earlier and _is_untouched_copy(earlier, source.listing.job_id, file, status):
                if (earlier.size, earlier.source_modified_ns) != (file.size, file.modified_ns):
                    self._updated.add(file.path)
                    missing.append(position)
            elif stat.S_ISREG(status.st_mode) and status.st_size == file.size:
                unknown.append(position)
            else:
                in_the_way.append(position)
        in_the_way += self._find_different(source, unknown)
        self._replace_or_refuse(source.listing, [outputs[position].path for position in sorted(in_the_way)])
        return sorted(missing + in_the_way)

    def _look_at(self, file: OutputFile) -> os.stat_result | None:
        path = self._folder / file.path
        try:
            status = path.lstat()
        except FileNotFoundError:
            return None
        if stat.S_ISDIR(status.st_mode):
            raise InputError(f"{path} is a folder", _NOTHING_COPIED, "-o with another folder")
        return status

    def _find_different(self, source: OutputSource, positions: list[int]) -> list[int]:
        """Compare files of the right size that the record does not vouch for."""
        if sum(source.listing.files[position].size for position in positions) > _SLOW_TO_COMPARE:
            self._meter.announce("comparing")
        different = []
        for position, digest in zip(positions, source.hash(positions), strict=True):
            if files.hash_file(self._folder / source.listing.files[position].path) != digest:
                different.append(position)
        return different

    def _replace_or_refuse(self, listing: OutputListing, paths: list[str]) -> None:
        if paths and not self._force:
            raise InputError(
                f"{self._folder} has files that differ from the outputs of {listing.name}",
                f"{_describe_paths(paths)}\n{_NOTHING_COPIED}",
                "-o with another folder, or --force to replace them",
            )
        self._replaced.update(paths)

    def _record(self, job_id: str, file: OutputFile) -> None:
        modified_ns = (self._folder / file.path).stat().st_mtime_ns
        source = os.fsencode(file.source)
        line = CopyRecord(os.fsencode(file.path), job_id, source, file.size, file.modified_ns, modified_ns)
        files.append(self._folder / GET_RECORD, line)


def _is_untouched_copy(earlier: CopyRecord, job_id: str, file: OutputFile, status: os.stat_result) -> bool:
    is_of_this_file = earlier.job_id == job_id and earlier.source == os.fsencode(file.source)
    return is_of_this_file and (status.st_size, status.st_mtime_ns) == (earlier.size, earlier.modified_ns)
