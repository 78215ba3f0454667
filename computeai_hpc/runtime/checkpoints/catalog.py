"""Put a task's checkpoints in order, and find the one to resume from. Files are opened only as needed."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import groupby, islice
from operator import itemgetter
from typing import NamedTuple

from computeai_hpc.runtime.checkpoints import containers, folders, names
from computeai_hpc.runtime.checkpoints.names import Kind, Shape, Tier
from computeai_hpc.runtime.checkpoints.scan import Found, Scan
from computeai_hpc.workspace.records import ResumePoint

_TIMESTAMP = 10**7  # no epoch is so high


class Part(NamedTuple):
    path: str
    shape: Shape
    words: list[str]
    size: int
    modified: float
    inside: list[str] | None  # for a folder

    def number(self, position: int | None) -> int | None:
        return None if position is None else int(self.words[position])

    @property
    def rank(self) -> int | None:
        return self.number(self.shape.rank)


class Checkpoint:
    """The files of one save: often one, else a part for each rank, or a model and its optimizer."""

    def __init__(self, series: "Series", index: int, order: tuple[int, ...], parts: list[Part]) -> None:
        self._series, self._index = series, index
        self.order = order
        self.parts = sorted(parts, key=lambda part: (part.shape.role != "model", part.rank or 0, part.path))
        main = self.main = self.parts[0]
        self.tier, self.kind = series.tier, series.kind
        self.path = main.path.removesuffix(".index")  # TensorFlow is given the prefix
        epoch = main.number(main.shape.epoch)
        self.epoch = epoch if epoch is not None and epoch < _TIMESTAMP else None
        self.step = main.number(main.shape.step)
        self.modified = max(part.modified for part in parts)

    @property
    def paths(self) -> list[str]:
        paths = [part.path for part in self.parts]
        if self.main.path.endswith(".index"):
            folder, prefix = os.path.split(self.path)
            paths += [f"{folder}/{name}" for name in os.listdir(folder) if name.startswith(f"{prefix}.data-")]
        return paths

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts) + sum(map(os.path.getsize, self.paths[len(self.parts) :]))

    def _earlier(self) -> list["Checkpoint"]:
        following = islice(self._series.from_index(self._index + 1), 8) if self.order else ()
        return [other for other in following if other.order < self.order][:2]

    @cached_property
    def problem(self) -> str | None:
        """None when intact. Raises OSError where a file cannot be read."""
        problems = (self._problem_of(part) for part in self.parts)
        return next(filter(None, problems), None) or self._missing_rank() or self._missing_companion()

    def _problem_of(self, part: Part) -> str | None:
        number, is_newest = self.order[0] if self.order else None, self._index == 0
        if part.inside is not None:
            earlier = [other.main.path for other in self._earlier() if other.main.inside is not None]
            return folders.problem(part.path, part.inside, earlier, number, is_newest)
        if part.path.endswith(".index"):
            return folders.tensorflow_problem(part.path, number, is_newest)
        verdict = containers.check(part.path)
        if verdict.checked or verdict.problem:
            return verdict.problem
        # Of a format that we do not know, all that can be said is how it differs from those before it.
        alike = [p for other in self._earlier() for p in other.parts if p.shape.series == part.shape.series]
        copy = part.path + names.COPY_SUFFIX
        known = [p.path for p in alike[:1]] or ([copy] if os.path.exists(copy) else [])
        if known and containers.check(known[0]) == containers.Verdict():
            return "not in the format of the one before"
        sizes = {p.size for p in alike}
        return (
            "shorter than those before" if len(alike) > 1 and len(sizes) == 1 and part.size < 0.9 * min(sizes) else None
        )

    def _shards(self) -> list[tuple[Shape, list[str]]]:
        if self.main.inside is None:
            return [(part.shape, part.words) for part in self.parts if part.rank is not None]
        words = (names.DIGITS.split(name) for name in self.main.inside if "/" not in name)
        shaped = ((names.of_file(names.template(word), dedicated=True), word) for word in words)
        return [(shape, word) for shape, word in shaped if shape and shape.rank]

    @cached_property
    def ranks(self) -> set[int]:
        return {int(words[shape.rank or 0]) for shape, words in self._shards()}

    def _missing_rank(self) -> str | None:
        if not self.ranks:
            return None
        earlier = self._earlier()
        totals = [int(words[shape.total]) for shape, words in self._shards() if shape.total]
        world = self._series.scan.ranks_at(self.modified)
        if totals:
            needed = max(totals)
        elif len(self.ranks) == world > 1 or (self.main.inside and self.main.shape.series == "global_step/"):
            return None
        elif earlier:  # some scripts save from rank 0 alone, under a name that says so
            needed = max(len(other.ranks) for other in earlier)
        elif self.ranks == {0} and (self._index > 0 or not self.order) and len(self._series.ranks_seen) == 1:
            return None
        else:
            needed = world
        return f"has {len(self.ranks)} of {needed} ranks' parts" if len(self.ranks) < needed else None

    def _missing_companion(self) -> str | None:
        roles = [{part.shape.role for part in other.parts} for other in (self, *self._earlier())]
        missing = set.intersection(*roles[1:]) - roles[0] - {"ema"} if roles[1:] else set()
        return f"lacks its {min(missing)} file" if missing else None

    def point(self) -> ResumePoint:
        own = {part.rank: part.path for part in self.parts if part.shape.series == self.main.shape.series}
        shards = {rank: path for rank, path in own.items() if rank is not None and not self.main.shape.total}
        return ResumePoint(path=self.path, epoch=self.epoch, step=self.step, modified=self.modified, shards=shards)


class Series:
    """Checkpoints that are numbered in one way, highest first; or those with no number, newest first."""

    def __init__(self, scan: Scan, tier: Tier, kind: Kind) -> None:
        self.scan, self.tier, self.kind = scan, tier, kind
        self._made: list[Checkpoint] = []
        self._rest = self._saves(scan.found[tier, kind])

    def __iter__(self) -> Iterator[Checkpoint]:
        return self.from_index(0)

    def from_index(self, index: int) -> Iterator[Checkpoint]:
        while True:
            while index >= len(self._made):
                if (save := next(self._rest, None)) is None:
                    return
                self._made.append(Checkpoint(self, len(self._made), *save))
            yield self._made[index]
            index += 1

    @cached_property
    def ranks_seen(self) -> set[int]:
        found = self.scan.found[self.tier, self.kind]
        return {int(words[shape.rank]) for _, _, _, shape, words in found if shape.rank} or {0}

    def _saves(self, found: list[Found]) -> Iterator[tuple[tuple[int, ...], list[Part]]]:
        for order, group in groupby(sorted(found, key=itemgetter(0), reverse=True), key=itemgetter(0)):
            parts = sorted(filter(None, map(self._part, group)), key=lambda part: part.modified, reverse=True)
            saves: list[tuple[object, list[Part]]] = []
            for part in parts:
                # Files with no number belong together only as the shards of one name.
                key = (os.path.dirname(part.path), None if order else part.shape.series)
                slot = (part.shape.series, part.rank)
                fitting = (s for k, s in saves if k == key and all((p.shape.series, p.rank) != slot for p in s))
                if (save := next(fitting, None)) is None:
                    saves.append((key, [part]))
                else:
                    save.append(part)
            yield from ((order, save) for _, save in saves)

    def _part(self, found: Found) -> Part | None:
        _, folder, name, shape, words = found
        path = f"{folder}/{name}"
        with suppress(FileNotFoundError):  # the script prunes too
            statuses, inside = [os.lstat(path)], None
            if stat.S_ISDIR(statuses[0].st_mode):
                inside = folders.contents(path)
                if not folders.is_checkpoint(path, inside) and "{" not in shape.series:
                    return None
                statuses = [os.lstat(f"{path}/{leaf}") for leaf in inside] or statuses
            modified = max(status.st_mtime for status in statuses)
            if self.scan.is_ours(path, modified):
                return Part(path, shape, words, sum(status.st_size for status in statuses), modified, inside)
        return None


class Choice(NamedTuple):
    point: ResumePoint | None
    chosen: Checkpoint | None
    torn: list[Checkpoint]  # those that a script's own search for the latest would trip over


class Catalog:
    def __init__(self, scan: Scan) -> None:
        self.series = [Series(scan, tier, kind) for tier, kind in sorted(scan.found)]

    def all(self) -> list[Checkpoint]:
        return [checkpoint for series in self.series for checkpoint in series]

    def choose(self) -> Choice:
        torn: list[Checkpoint] = []
        for _, tier in groupby(self.series, key=lambda series: series.tier):
            heads = [head for series in tier if (head := _first_intact(series, torn))]
            if heads:
                # Between ways of numbering only time can tell; at the same instant `last` is at least as new.
                chosen = max(heads, key=lambda head: (head.modified, not head.order))
                point = chosen.point()
                numbered = next((head for head in heads if head.kind == "epoch"), None)
                if numbered and not chosen.order and chosen.tier is Tier.SURE:
                    point = ResumePoint(
                        path=point.path, epoch=numbered.epoch, modified=point.modified, shards=point.shards
                    )
                return Choice(point, chosen, torn)
        return Choice(None, None, torn)


def _first_intact(series: Series, torn: list[Checkpoint]) -> Checkpoint | None:
    for checkpoint in series:
        with suppress(FileNotFoundError):
            if checkpoint.problem is None:
                return checkpoint
            torn.append(checkpoint)
    return None
