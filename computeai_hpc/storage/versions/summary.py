"""What a version holds, counted once as it is made, so that showing it reads no list of files."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import msgspec

from computeai_hpc.storage.versions.manifest import FOLDER, ManifestEntry

NAME = "summary.json"
_IMAGES = {"jpg", "jpeg", "png", "bmp", "gif", "webp", "tif", "tiff", "ppm", "pgm"}
_MOST_KINDS = _MOST_GROUPS = 30


class FileKind(msgspec.Struct):
    extension: str
    files: int
    size: int
    first: bytes  # a name need not be text


class Summary(msgspec.Struct, frozen=True):
    kinds: list[FileKind] = []
    classes: list[tuple[bytes, list[tuple[bytes, int]]]] = []  # for each folder of classes, their counts of images


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def summarise(entries: Iterable[ManifestEntry]) -> Summary:
    kinds: dict[str, FileKind] = {}
    images = Counter[str]()
    for entry in entries:
        if entry.digest == FOLDER:
            continue
        folder, _, name = entry.path.rpartition("/")
        stem, _, extension = name.lower().removesuffix(".gz").rpartition(".")
        extension = extension.partition("-")[0] if stem and extension.isascii() else ""  # tfrecord-00001-of-00008
        kind = kinds.get(extension) or kinds.setdefault(extension, FileKind(extension, 0, 0, _raw(entry.path)))
        kind.files, kind.size = kind.files + 1, kind.size + entry.size
        if folder and extension in _IMAGES:
            images[folder] += 1
    groups = defaultdict(list)
    for folder, count in sorted(images.items()):
        parent, _, name = folder.rpartition("/")
        groups[_raw(parent)].append((_raw(name), count))
    classes = [(parent, counts) for parent, counts in groups.items() if len(counts) > 1]
    return Summary(sorted(kinds.values(), key=lambda kind: -kind.size)[:_MOST_KINDS], classes[:_MOST_GROUPS])
