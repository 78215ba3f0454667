"""List what might be a task's checkpoints and metric logs. Only names are read, and only so many are kept."""

import heapq
import os
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from operator import itemgetter
from typing import NamedTuple

from computeai_hpc.common import log
from computeai_hpc.runtime.checkpoints import folders, names, search, trackers
from computeai_hpc.runtime.checkpoints.name_patterns import DIGITS, NUMBER, TRAINER_FOLDER, WEIGHTS_SUFFIX
from computeai_hpc.runtime.checkpoints.names import Shape, Tier
from computeai_hpc.runtime.checkpoints.search import Search
from computeai_hpc.runtime.probe_events.ledger import ProbeLog
from computeai_hpc.runtime.probe_events.writes import Write
from computeai_hpc.storage.model_suffixes import INTACT_COPY
from computeai_hpc.storage.workspace.history import TaskRecords

_SKIPPED = {"__pycache__", "node_modules", "site-packages", "wandb", "pretrained", "hub", "cache", "conda-meta", "pkgs"}
_DRAFT = re.compile(r"^\.|(?<![a-z])tmp(?![a-z])")
_END_MARK = re.compile(r"(?<![a-z])(done|finished|completed?)(?![a-z])", re.IGNORECASE)
_DEPTH = 8
_MOST_FOLDERS = 20_000  # A job may run in place in a whole home.
_DATASET = 5000  # Outside the task's own folders, one that begins with so many other files is not listed to its end.
_MOST_FILES = 20_000
_MOST_MODELS = 1000
_MOST_NOTES = 2000

Found = tuple[tuple[int, ...], str, Shape]  # The numbers to order by, the name, and its shape.


class ModelKey(NamedTuple):
    """Names the checkpoints of one model in one folder."""

    folder: str
    name: str
    is_dedicated: bool


def scan_task(history: TaskRecords, probe_log: ProbeLog | None = None) -> "Scan":
    """Scan a task's folders. The probe's events are read too, unless the caller has them already."""
    return Scan(search.plan_search(history, probe_log or ProbeLog(history.task)))


def find_logs(history: TaskRecords) -> list[str]:
    """Return the files of a task that may hold metrics."""
    return scan_task(history, ProbeLog()).logs


class Scan:
    """One look through the folders of a search."""

    def __init__(self, where: Search) -> None:
        self.search = where
        self.found: dict[ModelKey, list[Found]] = {}
        self.copies: list[str] = []
        self.trackers: list[str] = []
        self.end_marks: list[str] = []  # Files such as fold0.done.
        self.links: list[str] = []
        self._logs: list[str] = []
        self._room_for_files = _MOST_FILES
        self._visited = set(where.skip)
        self._seen = _index_seen_saves(where)
        for place in where.places:
            self._room_for_folders = len(self._visited) + _MOST_FOLDERS
            self._visit(str(place.folder), place.is_dedicated, _DEPTH)
        for folder in self._seen.keys() - self._visited:
            if not self._is_in_a_checkpoint(folder):
                self._list(folder, is_dedicated=False, only=self._seen[folder])

    @property
    def logs(self) -> list[str]:
        """Return the files that may hold metrics, and that this task wrote."""
        present = filter(os.path.exists, self._logs)
        return [path for path in present if self.search.is_ours(path, os.path.getmtime(path))]

    def _is_in_a_checkpoint(self, folder: str) -> bool:
        while len(folder) > 1:
            folder, name = os.path.split(folder)
            if (folder in self._visited or name in self._seen.get(folder, ())) and names.is_checkpoint_folder(name):
                return True
        return False

    def _visit(self, folder: str, is_dedicated: bool, depth: int) -> None:
        if folder in self._visited or len(self._visited) > self._room_for_folders or not folder.isprintable():
            return
        self._visited.add(folder)
        subfolders = self._list(folder, is_dedicated)
        if depth:
            for name in subfolders:
                self._visit(f"{folder}/{name}", is_dedicated, depth - 1)

    def _list(self, folder: str, is_dedicated: bool, only: Collection[str] | None = None) -> list[str]:
        """Note the checkpoints in a folder, or those named in `only`, and return the subfolders to go on with."""
        listing = _Listing(folder, is_dedicated, self._seen.get(folder, {}), self.search.pattern)
        try:
            self._take_entries(listing, only)
        except OSError as error:  # A folder may not exist yet, and another user's may be closed to us.
            if not isinstance(error, FileNotFoundError):
                log.debug("cannot look for checkpoints in %s: %s", folder, error)
        if only is None and not self.search.pattern and folders.is_one_save(listing.marks):
            self._take_as_one_save(listing)
            return []
        return listing.subfolders

    def _take_entries(self, listing: "_Listing", only: Collection[str] | None) -> None:
        is_own = f"{listing.folder}/".startswith(self.search.own)
        may_be_dataset = not (listing.is_dedicated or is_own or listing.seen)
        with os.scandir(listing.folder) as entries:
            for count, entry in enumerate(entries):
                if only is None or entry.name in only or entry.name in trackers.NAMES:
                    self._take(entry, listing)
                if may_be_dataset and count > _DATASET and not listing.models:
                    break

    def _take(self, entry: "os.DirEntry[str]", listing: "_Listing") -> None:
        name = entry.name
        if name[0] == "." or not name.isprintable():
            return
        parts = DIGITS.split(name)
        template = NUMBER.join(parts[::2])
        if template in folders.LAYOUT_TEMPLATES:
            listing.marks.add(template)
        if entry.is_file(follow_symlinks=False):
            shape = listing.shape_of_file(name, template)
            if shape is None:
                self._note_other_file(entry.path, name)
        elif entry.is_dir(follow_symlinks=False):
            shape = listing.shape_of_folder(name, template)
            if template == TRAINER_FOLDER:
                self._note_other_file(f"{entry.path}/trainer_state.json", "trainer_state.json")
        else:
            self._note_link(entry, template)
            return
        if shape:
            listing.models.add(self._add(listing.folder, listing.is_dedicated, name, parts, shape))
        if len(listing.models) > _MOST_FILES // 2:  # The models that were dropped to make room are forgotten here too.
            listing.models &= self.found.keys()

    def _note_link(self, entry: "os.DirEntry[str]", template: str) -> None:
        if len(self.links) < _MOST_NOTES and _may_name_a_model(entry.name, template):
            self.links.append(entry.path)

    def _add(self, folder: str, is_dedicated: bool, name: str, parts: list[str], shape: Shape) -> ModelKey:
        is_plain = shape.order and not shape.identity
        model_name = shape.template if is_plain else names.name_model(shape, parts)
        model = ModelKey(folder, model_name, is_dedicated)
        order = tuple([int(parts[at]) for at in shape.order])
        self.found.setdefault(model, []).append((order, name, shape))
        self._room_for_files -= 1
        if self._room_for_files == 0 or len(self.found) > 2 * _MOST_MODELS:
            self._make_room()
        return model

    def _take_as_one_save(self, listing: "_Listing") -> None:
        """Note a folder as one checkpoint, in the place of its files. Numbered checkpoints in it stay on their own."""
        for model in listing.models & self.found.keys():
            first_order, _, _ = self.found[model][0]
            if not first_order or any(shape.rank for _, _, shape in self.found[model]):
                del self.found[model]
        parent, name = os.path.split(listing.folder)
        is_noted_already = _is_folder_save(self._seen.get(parent, {}).get(name))
        if not is_noted_already:
            parts = DIGITS.split(name)
            shape = names.guess_marked_folder_shape(NUMBER.join(parts[::2]))
            self._add(parent, listing.is_dedicated, name, parts, shape)

    def _note_other_file(self, path: str, name: str) -> None:
        if name.endswith((".csv", ".tsv")) or name.startswith(("trainer_state.json", "events.out.tfevents.")):
            notes = self._logs
        elif name.endswith(INTACT_COPY):
            notes = self.copies
        elif name in trackers.NAMES:
            notes = self.trackers
        elif _END_MARK.search(name):
            notes = self.end_marks
        else:
            return
        if len(notes) < _MOST_NOTES:
            notes.append(path)

    def _make_room(self) -> None:
        """Keep the likeliest and newest models, and the highest numbers of each, in half of the room."""
        if len(self.found) > _MOST_MODELS:
            self.found = {model: self.found[model] for model in heapq.nsmallest(_MOST_MODELS, self.found, self._rank)}
        each = _MOST_FILES // 2
        while sum(min(len(files), each) for files in self.found.values()) > _MOST_FILES // 2:
            each = each * 3 // 4
        for model, files in self.found.items():
            if len(files) > each:
                self.found[model] = heapq.nlargest(each, files, key=itemgetter(0))
        self._room_for_files = _MOST_FILES - sum(map(len, self.found.values()))

    def _rank(self, model: ModelKey) -> tuple[bool, Tier, float]:
        _, name, shape = max(self.found[model], key=itemgetter(0))
        modified = 0.0
        with log.on_error("cannot read a checkpoint's time", OSError), suppress(FileNotFoundError):
            modified = os.lstat(f"{model.folder}/{name}").st_mtime
        return not model.is_dedicated, shape.tier, -modified


class _Listing:
    """What has been found so far in one folder."""

    def __init__(self, folder: str, is_dedicated: bool, seen: dict[str, Write | None], pattern: str | None) -> None:
        self.folder = folder
        self.is_dedicated = is_dedicated
        self.seen = seen
        self.models: set[ModelKey] = set()
        self.marks: set[str] = set()  # The templates that belong to the layout of a library's save.
        self.subfolders: list[str] = []
        self._pattern = pattern

    def shape_of_file(self, name: str, template: str) -> Shape | None:
        if self._pattern:
            return names.match_pattern(self._pattern, name)
        write = self.seen.get(name)
        if write and write.holds:
            return names.guess_seen_model_shape(template)
        return names.guess_file_shape(template, self.is_dedicated)

    def shape_of_folder(self, name: str, template: str) -> Shape | None:
        """Return the shape of a subfolder that is a checkpoint, and note whether to look inside the subfolder."""
        shape = self._guess_folder_shape(name, template)
        is_worth_a_visit = name not in _SKIPPED and not _DRAFT.search(name) and len(self.subfolders) < _MOST_FOLDERS
        # A script may save its last state into the folder that has its numbered ones.
        if is_worth_a_visit and (shape is None or not shape.order) and not name.endswith(".ckpt"):
            self.subfolders.append(name)
        return shape

    def _guess_folder_shape(self, name: str, template: str) -> Shape | None:
        if self._pattern:
            return names.match_pattern(self._pattern, name)
        shape = names.guess_folder_shape(template)
        if shape:
            return shape
        is_seen = _is_folder_save(self.seen.get(name)) and not _DRAFT.search(name)
        if is_seen or (template == NUMBER and folders.is_numbered_save(f"{self.folder}/{name}")):
            return names.guess_marked_folder_shape(template)
        return None


def _is_folder_save(write: Write | None) -> bool:
    return write is not None and write.is_whole_folder


def _may_name_a_model(name: str, template: str) -> bool:
    """Tell a link such as `best` or final.pt from the many that a folder of data may have."""
    return "." not in name or names.is_best(name) or WEIGHTS_SUFFIX.search(template) is not None


def _index_seen_saves(where: Search) -> dict[str, dict[str, Write | None]]:
    """Index the saves that the probe saw. A file in a folder such as epoch_3 is a part of that folder."""
    seen: defaultdict[str, dict[str, Write | None]] = defaultdict(dict)
    for path, write in where.writes.by_path.items():
        folder, name = os.path.split(path)
        parent, folder_name = os.path.split(folder)
        is_download = not write.holds and {".cache", *_SKIPPED} & set(folder.split("/"))
        is_draft = _DRAFT.search(folder_name) and folder != "/tmp"
        if write.round is None or is_download or is_draft:
            continue
        if names.is_checkpoint_folder(folder_name) and not where.pattern:
            seen[parent].setdefault(folder_name, None)
        else:
            seen[folder][name] = write
    return seen
