"""List what might be a task's checkpoints and metric logs. Only names are read, so 10,000 cost little."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from computeai_hpc.runtime import working_folder
from computeai_hpc.runtime.checkpoints import names
from computeai_hpc.runtime.checkpoints.names import Kind, Shape, Tier
from computeai_hpc.workspace.history import History

_SKIPPED = {"__pycache__", "node_modules", "site-packages", "wandb", "pretrained", "hub", "cache", "conda-meta", "pkgs"}
_ORBAX_MARKS = ("_CHECKPOINT_METADATA", "commit_success.txt", "default")
_DEPTH = 8
_MOST_FOLDERS = 20_000  # a job may run in place in a whole home
_DATASET = 5000  # a folder that begins with so many other files is not listed to its end

# The number to order by, the folder, the name, its shape, and the name split at its digits.
Found = tuple[tuple[int, ...], str, str, Shape, list[str]]


class Span(NamedTuple):
    """When an attempt ran, by the file server's clock."""

    start: float
    end: float
    ranks: int


class Search(NamedTuple):
    places: list[tuple[Path, bool]]  # each with whether it is there for checkpoints alone
    own: tuple[str, ...]  # where nobody else writes
    born: float = 0
    spans: Sequence[Span] = ()
    ranks: int = 1  # where no span says
    pattern: str | None = None
    skip: str = ""


def of_task(history: History) -> "Scan":
    rules, task = history.plan.checkpoints, history.task
    places = [(task.checkpoints, True), (task.output, False)]
    if history.plan.code.snapshot or not task.shares_folder.exists():
        places.append((working_folder.root(history), False))
    if rules.folder:
        places.insert(0, (Path(os.path.realpath(working_folder.of(history) / history.fill(rules.folder))), True))
    own, born = (f"{task.path}/", f"{task.checkpoints}/"), task.job.spec.stat().st_mtime
    return Scan(Search(places, own, born, _spans(history), pattern=rules.pattern, skip=str(task.job.workspace.root)))


class Scan:
    def __init__(self, search: Search) -> None:
        self.found: defaultdict[tuple[Tier, Kind, str], list[Found]] = defaultdict(list)  # by lineage too
        self.copies: list[str] = []
        self._logs: list[str] = []
        self._search, self._pattern = search, search.pattern
        self._shapes: dict[bool, dict[str, Shape | None]] = {True: {}, False: {}}
        self._seen = {search.skip}
        for folder, dedicated in search.places:
            self._room = len(self._seen) + _MOST_FOLDERS
            self._visit(str(folder), dedicated, _DEPTH)

    def is_ours(self, path: str, modified: float) -> bool:
        """Outside the task's own folders, others write too: there it must have been running at the time."""
        if path.startswith(self._search.own):
            return modified >= self._search.born
        return any(span.start <= modified <= span.end for span in self._search.spans)

    def ranks_at(self, modified: float) -> int:
        return next((span.ranks for span in reversed(self._search.spans) if span.start <= modified), self._search.ranks)

    @property
    def logs(self) -> list[str]:
        return [path for path in self._logs if os.path.exists(path) and self.is_ours(path, os.path.getmtime(path))]

    def _visit(self, folder: str, dedicated: bool, depth: int) -> None:
        if folder in self._seen or len(self._seen) > self._room or not folder.isprintable():
            return
        self._seen.add(folder)
        try:
            with os.scandir(folder) as listing:
                subfolders = self._list(folder, listing, dedicated)
        except OSError:
            return
        for name in subfolders if depth else ():
            self._visit(f"{folder}/{name}", dedicated, depth - 1)

    def _list(self, folder: str, listing: "os._ScandirIterator[str]", dedicated: bool) -> list[str]:
        shapes, split, join = self._shapes[dedicated], names.DIGITS.split, names.NUMBER.join
        subfolders, others, matched = [], 0, False
        lineage, all_best = names.lineage(folder), names.is_best(os.path.basename(folder)) and not self._pattern
        for entry in listing:
            name = entry.name
            parts = split(name)
            template = join(parts[::2])
            if name[0] == "." or not name.isprintable():
                continue
            shape = names.of_pattern(self._pattern, name) if self._pattern else None
            if entry.is_file(follow_symlinks=False):
                if template not in shapes:
                    shapes[template] = None if self._pattern else names.of_file(template, dedicated)
                if not (shape := shape or shapes[template]):
                    self._note(folder, name)
            elif entry.is_dir(follow_symlinks=False):
                if not (shape := shape or self._folder_shape(entry.path, template)) and name not in _SKIPPED:
                    subfolders.append(name)
                elif template == "checkpoint-/":
                    self._logs.append(f"{entry.path}/trainer_state.json")
            else:
                continue
            if shape:
                matched = True
                order = shape.order
                number = (int(parts[order[0]]),) if len(order) == 1 else tuple(int(parts[at]) for at in order)
                stage = shape.stage and shape.stage + "".join(parts[at] + "." for at in shape.stage_numbers)
                tier = max(shape.tier, Tier.BEST) if all_best else shape.tier
                self.found[tier, shape.kind, lineage + stage if order else ""].append(
                    (number, folder, name, shape, parts)
                )
            elif (others := others + 1) > _DATASET and not matched and not dedicated:
                break
        return [name for name in subfolders if not re.search(r"(?<![a-z])tmp(?![a-z])", name)]

    def _folder_shape(self, path: str, template: str) -> Shape | None:
        if self._pattern:
            return None
        if template == names.NUMBER and any(os.path.exists(f"{path}/{mark}") for mark in _ORBAX_MARKS):
            return names.ORBAX
        return names.of_folder(template)

    def _note(self, folder: str, name: str) -> None:
        if name.endswith(".csv") or name == "trainer_state.json":
            self._logs.append(f"{folder}/{name}")
        elif name.endswith(names.COPY_SUFFIX):
            self.copies.append(f"{folder}/{name}")
        elif name.endswith(".distcp") and not self._pattern:  # torch's distributed format, in a folder of any name
            parent, own = os.path.split(folder)
            parts = names.DIGITS.split(own)
            found: Found = ((), parent, own, Shape(Tier.SURE, "none", names.template(parts)), parts)
            if found not in (unnumbered := self.found[Tier.SURE, "none", ""]):
                unnumbered.append(found)


def _spans(history: History) -> list[Span]:
    spans = []
    for attempt in history.attempts:
        start, ended = attempt.started.file_time, attempt.ended
        # Ranks may go on saving for as long as Slurm lets them, after the ending is recorded.
        end = (ended.file_time or start + ended.seconds) + 90 if ended else float("inf")
        inner = history.submissions[attempt.started.request].plan
        ranks = inner.allocation.gpus if inner.program.launcher == "none" else attempt.started.ranks
        spans.append(Span(start, end, ranks))
    return spans
