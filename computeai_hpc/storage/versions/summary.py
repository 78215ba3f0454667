"""What a version holds, counted once as it is made, so that showing it reads no list of files."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import msgspec

from computeai_hpc.storage.versions.manifest import FOLDER, ManifestEntry

NAME = "summary.json"
_IMAGES = {"jpg", "jpeg", "png", "bmp", "gif", "webp", "tif", "tiff", "ppm", "pgm"}
_MOST_KINDS = 30
_MOST_CLASS_FOLDERS = 30


class FileKind(msgspec.Struct):
    extension: str
    files: int
    size: int
    first: bytes  # The path of the first such file, which need not be text.


class Summary(msgspec.Struct, frozen=True):
    kinds: list[FileKind] = []
    # Each folder whose subfolders are classes of images, with the number of images in each class.
    classes: list[tuple[bytes, list[tuple[bytes, int]]]] = []


def summarise(entries: Iterable[ManifestEntry]) -> Summary:
    """Count a version's files by their extension, and its images by their folder."""
    kinds: dict[str, FileKind] = {}
    images_by_folder = Counter[str]()
    for entry in entries:
        if entry.digest == FOLDER:
            continue
        folder, _, name = entry.path.rpartition("/")
        extension = _find_extension(name)
        if extension not in kinds:
            kinds[extension] = FileKind(extension, files=0, size=0, first=_encode_path(entry.path))
        kinds[extension].files += 1
        kinds[extension].size += entry.size
        if folder and extension in _IMAGES:
            images_by_folder[folder] += 1
    largest_first = sorted(kinds.values(), key=lambda kind: -kind.size)
    return Summary(largest_first[:_MOST_KINDS], _group_classes(images_by_folder)[:_MOST_CLASS_FOLDERS])


def _encode_path(path: str) -> bytes:
    return path.encode(errors="surrogateescape")


def _find_extension(name: str) -> str:
    """Return a file's extension without .gz, and without the shard's number of .tfrecord-00001-of-00008."""
    stem, _, extension = name.lower().removesuffix(".gz").rpartition(".")
    if not stem or not extension.isascii():
        return ""
    return extension.partition("-")[0]


def _group_classes(images_by_folder: Counter[str]) -> list[tuple[bytes, list[tuple[bytes, int]]]]:
    """Return the folders that have images in several subfolders, with the count for each subfolder."""
    groups = defaultdict(list)
    for folder, count in sorted(images_by_folder.items()):
        parent, _, name = folder.rpartition("/")
        groups[_encode_path(parent)].append((_encode_path(name), count))
    return [(parent, counts) for parent, counts in groups.items() if len(counts) > 1]
