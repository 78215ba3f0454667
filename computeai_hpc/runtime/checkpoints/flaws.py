"""Tell whether a checkpoint is whole.

Damage is a fact: bytes fail their check, or a save was seen not to end. Only that lets a file be moved. A doubt is a
guess from names and counts, which makes us pass a checkpoint over and leave it where it is.
"""

import os
from typing import TYPE_CHECKING, NamedTuple

from computeai_hpc.runtime.checkpoints import folders, integrity, names
from computeai_hpc.runtime.checkpoints.name_patterns import DIGITS, NUMBER, template

if TYPE_CHECKING:
    from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint, CheckpointPart

_UNFINISHED = "its save did not end"
_SHORT_SHARE = 0.9  # A file below this share of the usual size is in doubt.


class Flaw(NamedTuple):
    text: str
    damaged: tuple[str, ...] = ()  # What may be set aside. A doubt has nothing here.


def find_flaw(checkpoint: "Checkpoint") -> Flaw | None:
    """Return the checkpoint's damage, or else a doubt about it, or None if it is whole."""
    damage = find_damage(checkpoint)
    if damage:
        return damage
    if checkpoint.series.search.incomplete.get(checkpoint.path, 0) >= checkpoint.modified:
        return Flaw("a part of it was torn, and set aside")
    if checkpoint is checkpoint.series.tracked or all(map(_was_seen_to_end, checkpoint.parts)):
        return None
    for part in checkpoint.parts:
        doubt = _doubt_part(checkpoint, part)
        if doubt:
            return Flaw(doubt)
    doubt = _doubt_ranks(checkpoint) or _doubt_files(checkpoint)
    return Flaw(doubt) if doubt else None


def find_damage(checkpoint: "Checkpoint", checksums: bool = False) -> Flaw | None:
    """Return what is known to be wrong with a checkpoint, with all the paths that may be set aside for it."""
    flaws = []
    torn_parts = []
    for part in checkpoint.parts:
        check = _check_file if part.inside is None else _check_folder
        flaw = check(checkpoint, part, checksums)
        if flaw:
            flaws.append(flaw)
            torn_parts.append(part)
    if not flaws:
        return None
    damaged = [path for flaw in flaws for path in flaw.damaged]
    damaged += _find_rest_of_save(checkpoint, torn_parts)
    return Flaw(flaws[0].text, tuple(dict.fromkeys(damaged)))


def _find_rest_of_save(checkpoint: "Checkpoint", torn_parts: list["CheckpointPart"]) -> list[str]:
    """Return the new files of a save that was seen to be cut short. They are set aside with the torn ones."""
    rounds = {write.round for part in torn_parts for write in part.writes}
    cut_short = {one for one in rounds if one and not one.is_settled}
    paths = []
    for part in checkpoint.parts:
        write = checkpoint.series.search.writes.find(part.path)
        if write and write.round in cut_short and write.save.is_new:
            paths.append(part.path)
    return paths


def _check_file(checkpoint: "Checkpoint", part: "CheckpointPart", checksums: bool) -> Flaw | None:
    result = integrity.check(part.path, checksums)
    if result.problem:
        return Flaw(result.problem, (part.path,))
    if not result.checked and checkpoint.series.search.writes.is_unfinished(part.path):
        return Flaw(_UNFINISHED, (part.path,))
    return None


def _check_folder(checkpoint: "Checkpoint", part: "CheckpointPart", checksums: bool) -> Flaw | None:
    inside = part.inside or {}
    is_one_save = _is_one_save(checkpoint, part)
    problems = {}
    for name in folders.checkable(inside):
        problem = integrity.check(f"{part.path}/{name}", checksums).problem
        if problem:
            problems[name] = problem
    if problems:
        first = next(iter(problems))
        damaged = [part.path] if is_one_save else [f"{part.path}/{name}" for name in problems]
        return Flaw(f"{first}: {problems[first]}", tuple(damaged))
    if not checkpoint.series.search.writes.is_unfinished(part.path):
        return None
    # A library may go on after its marker, to delete older saves.
    if checkpoint is checkpoint.series.tracked or folders.is_marked_whole(part.path, inside):
        return None
    return Flaw(_UNFINISHED, (part.path,) if is_one_save else ())


def _is_one_save(checkpoint: "Checkpoint", folder: "CheckpointPart") -> bool:
    """Return whether a folder may be moved as a whole. One with no number may hold the script's other files too."""
    write = checkpoint.series.search.writes.find(folder.path)
    if write and write.save.is_new:
        return True
    if not checkpoint.order:
        return False
    return write is not None or folders.is_made_by_library(folder.inside or {})


def _was_seen_to_end(part: "CheckpointPart") -> bool:
    """Return whether training went on after the save, or a library finished its folder on every rank."""
    if not part.writes:
        return False
    if all(write.round and write.round.is_followed_by_step for write in part.writes):
        return True
    first = part.writes[0]
    is_save_of_folder = part.inside is not None and first.path == part.path
    return is_save_of_folder and first.is_whole_folder


def _doubt_part(checkpoint: "Checkpoint", part: "CheckpointPart") -> str | None:
    if part.inside is not None:
        tracked = checkpoint.series.tracked
        if tracked and tracked.order < checkpoint.order:
            return "is newer than the one that its project names as the latest"
        return folders.find_doubt(part.path, part.inside, _earlier_contents(checkpoint))
    if part.path.endswith(".index"):
        return folders.find_tensorflow_doubt(part.path, checkpoint.order[0] if checkpoint.order else None)
    if integrity.is_known(part.path):
        return None
    return _doubt_unknown_format(checkpoint, part)


def _doubt_unknown_format(checkpoint: "Checkpoint", part: "CheckpointPart") -> str | None:
    """Compare a file that cannot be checked with the same model's files before it."""
    earlier = [other for save in checkpoint.earlier for other in save.parts if other.model == part.model]
    if earlier and integrity.is_known(earlier[0].path):
        return "is not in the format of the one before"
    sizes = {other.size for other in earlier}
    has_usual_size = len(earlier) > 1 and len(sizes) == 1
    if has_usual_size and part.size < _SHORT_SHARE * min(sizes):
        return "is shorter than those before"
    return None


def _earlier_with_same_ranks(checkpoint: "Checkpoint") -> list["Checkpoint"]:
    """Return the saves before it that were made by as many ranks."""
    ranks_at = checkpoint.series.search.ranks_at
    return [other for other in checkpoint.earlier if ranks_at(other.modified) == ranks_at(checkpoint.modified)]


def _earlier_contents(checkpoint: "Checkpoint") -> list[folders.Contents]:
    return [other.main.inside for other in _earlier_with_same_ranks(checkpoint) if other.main.inside]


def _list_shapes(checkpoint: "Checkpoint") -> list[tuple[str, names.Shape]]:
    """Return the name and shape of each of a checkpoint's files. Of a folder, only the top level counts."""
    if checkpoint.main.inside is None:
        return [(os.path.basename(part.path), part.shape) for part in checkpoint.parts]
    shapes = {name: names.guess_file_shape(template(name), True) for name in checkpoint.main.inside if "/" not in name}
    return [(name, shape) for name, shape in shapes.items() if shape]


def _read_ranks(checkpoint: "Checkpoint") -> tuple[set[int], int | None]:
    """Return the ranks that its files name, and the total if they name one."""
    ranks = set()
    totals = []
    for name, shape in _list_shapes(checkpoint):
        parts = DIGITS.split(name)
        if shape.rank:
            ranks.add(int(parts[shape.rank]))
        if shape.total:
            totals.append(int(parts[shape.total]))
    return ranks, max(totals, default=None)


def _doubt_ranks(checkpoint: "Checkpoint") -> str | None:
    ranks, total = _read_ranks(checkpoint)
    if not ranks:
        return None
    needed = total or _count_ranks_needed(checkpoint, ranks)
    return f"has {len(ranks)} of {needed} ranks' parts" if len(ranks) < needed else None


def _count_ranks_needed(checkpoint: "Checkpoint", ranks: set[int]) -> int:
    world_size = checkpoint.series.search.ranks_at(checkpoint.modified)
    if min(ranks) >= world_size:  # The number is then a setting, such as an adapter's rank.
        return 0
    if ranks != set(range(len(ranks))):
        return world_size
    earlier = _earlier_with_same_ranks(checkpoint)
    if earlier:
        return max(len(_read_ranks(other)[0]) for other in earlier)
    # With model parallelism, only one group of ranks writes parts.
    if len(ranks) > 1 and world_size % len(ranks) == 0:
        return 0
    if ranks == {0} and _saves_from_rank_zero_alone(checkpoint):
        return 0
    return world_size


def _saves_from_rank_zero_alone(checkpoint: "Checkpoint") -> bool:
    """Return whether the script has saved again, or saves in place, and still names no rank but 0."""
    is_superseded = checkpoint.index > 0 or not checkpoint.order
    return is_superseded and _read_ranks(checkpoint.series.head or checkpoint)[0] == {0}


def _doubt_files(checkpoint: "Checkpoint") -> str | None:
    """Compare a save of several files with those before it."""
    if not checkpoint.earlier:
        return None
    usual = set.intersection(*map(_templates, checkpoint.earlier))
    missing = usual - _templates(checkpoint)
    # A file that was seen to hold everything needs no other.
    if not missing or checkpoint.main.holds >= {"weights", "optimizer"}:
        return None
    return f"lacks its {min(missing).replace(NUMBER, 'N')}"


def _templates(checkpoint: "Checkpoint") -> set[str]:
    return {part.shape.template for part in checkpoint.parts if part.shape.role != "ema"}
