"""Put a task's checkpoints in order, and find the one to resume from. Files are opened only as needed."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import groupby, islice
from operator import itemgetter
from typing import NamedTuple

import msgspec

from computeai_hpc.runtime.checkpoints import folders, integrity, names
from computeai_hpc.runtime.checkpoints.names import Kind, Shape, Tier
from computeai_hpc.runtime.checkpoints.scan import Found, Scan
from computeai_hpc.workspace.records import ResumePoint

_STRIDE = 100  # hardly anyone saves only every hundredth epoch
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


def _prominence(part: Part) -> tuple[bool, bool, int, str]:
    return part.shape.role != "model", not names.says_model(part.shape.series), part.rank or 0, part.path


class Checkpoint:
    """The files of one save: often one, else a part for each rank, or a model and its optimizer."""

    def __init__(self, series: "Series", index: int, order: tuple[int, ...], parts: list[Part]) -> None:
        self._series, self._index = series, index
        self.order = order
        self.parts = sorted(parts, key=_prominence)
        main = self.main = self.parts[0]
        self.tier, self.kind, self.lineage = series.tier, series.kind, series.lineage
        self.path = main.path.removesuffix(".index")  # TensorFlow is given the prefix
        self.modified = max(part.modified for part in parts)

    @cached_property
    def _counts_steps(self) -> bool:
        """ckpt_10000.pt does, and checkpoint_3.pt does not."""
        if not self.main.shape.bare or self.kind != "epoch" or not self.order or self.order[0] < _STRIDE:
            return False
        before = [other.order[0] for other in self._earlier()]
        return self.order[0] - before[0] >= _STRIDE if before else self.order[0] >= 10 * _STRIDE - 1

    @property
    def epoch(self) -> int | None:
        epoch = self.main.number(self.main.shape.epoch)
        return None if epoch is None or epoch >= _TIMESTAMP or self._counts_steps else epoch

    @property
    def step(self) -> int | None:
        bare_step = self._counts_steps and self.order[0] < _TIMESTAMP
        return self.order[0] if bare_step else self.main.number(self.main.shape.step)

    @property
    def completed_epoch(self) -> int | None:
        """A script that saves several times in an epoch has not finished the one in the name."""
        if len(self.order) < 2 or not (earlier := self._earlier()) or self.epoch is None:
            return self.epoch
        midway = len({other.epoch for other in (self, *earlier)}) <= len(earlier)
        return (self.epoch - 1 if self.epoch else None) if midway else self.epoch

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
        verdict = integrity.check(part.path)
        if verdict.checked or verdict.problem:
            return verdict.problem
        # Of a format that we do not know, all that can be said is how it differs from those before it.
        alike = [p for other in self._earlier() for p in other.parts if p.shape.series == part.shape.series]
        copy = part.path + names.COPY_SUFFIX
        known = [p.path for p in alike[:1]] or ([copy] if os.path.exists(copy) else [])
        if known and integrity.check(known[0]) == integrity.Verdict():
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
        elif 0 not in self.ranks:
            needed = world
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
        if self.main.shape.role not in ("model", "ema") and self.order:
            return "lacks its model file"
        own, *earlier = (
            {p.shape.series for p in other.parts if p.shape.role != "ema"} for other in (self, *self._earlier())
        )
        usual = set.intersection(*earlier) if earlier else own
        return f"lacks its {min(usual - own).replace(names.NUMBER, 'N')}" if own and own < usual else None

    def point(self) -> ResumePoint:
        own = {part.rank: part.path for part in self.parts if part.shape.series == self.main.shape.series}
        shards = {rank: path for rank, path in own.items() if rank is not None and not self.main.shape.total}
        return ResumePoint(
            path=self.path, epoch=self.completed_epoch, step=self.step, modified=self.modified, shards=shards
        )


class Series:
    """Checkpoints that are numbered in one way, highest first; or those with no number, newest first."""

    def __init__(self, scan: Scan, tier: Tier, kind: Kind, lineage: str) -> None:
        self.scan, self.tier, self.kind, self.lineage = scan, tier, kind, lineage
        self._found = scan.found[tier, kind, lineage]
        self._made: list[Checkpoint] = []
        self._rest = self._saves(self._found)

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
        return {int(words[shape.rank]) for _, _, _, shape, words in self._found if shape.rank} or {0}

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
        self.series = [Series(scan, *key) for key in sorted(scan.found)]

    def all(self) -> list[Checkpoint]:
        return [checkpoint for series in self.series for checkpoint in series]

    def choose(self) -> Choice:
        companions = (series for series in self.series if series.tier is Tier.COMPANION)
        torn = [checkpoint for series in companions for checkpoint in series if checkpoint.problem]
        for tier, group in groupby(self.series, key=lambda series: series.tier):
            heads = [head for series in group if tier < Tier.COMPANION and (head := _first_intact(series, torn))]
            # Between sequences only time can tell; at the same instant `last` is at least as new.
            heads.sort(key=lambda head: (head.modified, not head.order), reverse=True)
            if heads:
                point = heads[0].point()
                numbered = next((head for head in heads if head.kind == "epoch"), None)
                if numbered and not heads[0].order and tier is Tier.SURE:
                    point = msgspec.structs.replace(point, epoch=numbered.completed_epoch)
                return Choice(point, heads[0], torn)
        return Choice(None, None, torn)


def _first_intact(series: Series, torn: list[Checkpoint]) -> Checkpoint | None:
    for checkpoint in series:
        with suppress(FileNotFoundError):
            if checkpoint.problem is None:
                return checkpoint
            torn.append(checkpoint)
    return None
