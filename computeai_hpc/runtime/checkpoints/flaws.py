"""Tell whether a checkpoint is whole.

Damage is a fact: bytes fail their check, or a save was seen not to end. Only that lets a file be moved. A doubt is a
guess from names and counts, which makes us pass a checkpoint over and leave it where it is.
"""

import os
from typing import TYPE_CHECKING, NamedTuple

from computeai_hpc.runtime.checkpoints import folders, integrity, names

if TYPE_CHECKING:
    from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint, CheckpointPart

_UNFINISHED = "its save did not end"
_SHORT = 0.9


class Flaw(NamedTuple):
    text: str
    damaged: tuple[str, ...] = ()  # What may be set aside. A doubt has nothing here.


def find_flaw(checkpoint: "Checkpoint") -> Flaw | None:
    if found := damage(checkpoint):
        return found
    if checkpoint.series.search.incomplete.get(checkpoint.path, 0) >= checkpoint.modified:
        return Flaw("a part of it was torn, and set aside")
    if checkpoint is checkpoint.series.tracked or _was_seen_to_end(checkpoint):
        return None
    doubts = (_doubt(checkpoint, part) for part in checkpoint.parts)
    doubt = next(filter(None, doubts), None) or _missing_rank(checkpoint) or _missing_file(checkpoint)
    return Flaw(doubt) if doubt else None


def damage(checkpoint: "Checkpoint", checksums: bool = False) -> Flaw | None:
    found = []
    for part in checkpoint.parts:
        of_part = _of_file if part.inside is None else _of_folder
        if flaw := of_part(checkpoint, part, checksums):
            found.append((part, flaw))
    if not found:
        return None
    damaged = [path for _, flaw in found for path in flaw.damaged]
    # The other files of a save that was seen to be cut short go with it.
    cut_short = {write.round for part, _ in found for write in part.writes if write.round}
    for part in checkpoint.parts:
        write = checkpoint.series.search.writes.of(part.path)
        if write and write.round in cut_short and write.save.is_new and not (write.round and write.round.is_settled):
            damaged.append(part.path)
    return Flaw(found[0][1].text, tuple(dict.fromkeys(damaged)))


def _of_file(checkpoint: "Checkpoint", part: "CheckpointPart", checksums: bool) -> Flaw | None:
    verdict = integrity.check(part.path, checksums)
    if verdict.problem:
        return Flaw(verdict.problem, (part.path,))
    if not verdict.checked and checkpoint.series.search.writes.is_unfinished(part.path):
        return Flaw(_UNFINISHED, (part.path,))
    return None


def _of_folder(checkpoint: "Checkpoint", part: "CheckpointPart", checksums: bool) -> Flaw | None:
    writes, inside = checkpoint.series.search.writes, part.inside or {}
    write = writes.of(part.path)
    # A folder with no number may be one that the script uses for other things too.
    is_one_save = (write and write.save.is_new) or (checkpoint.order and (write or folders.is_a_librarys(inside)))
    problems = {name: integrity.check(f"{part.path}/{name}", checksums).problem for name in folders.checkable(inside)}
    if torn := [name for name, problem in problems.items() if problem]:
        damaged = [part.path] if is_one_save else [f"{part.path}/{name}" for name in torn]
        return Flaw(f"{torn[0]}: {problems[torn[0]]}", tuple(damaged))
    # A library may go on after its marker, to delete older saves.
    is_complete = checkpoint is checkpoint.series.tracked or folders.is_marked_whole(part.path, inside)
    if writes.is_unfinished(part.path) and not is_complete:
        return Flaw(_UNFINISHED, (part.path,) if is_one_save else ())
    return None


def _was_seen_to_end(checkpoint: "Checkpoint") -> bool:
    """Say whether training went on after the save, or a library finished its folder on every rank."""
    for part in checkpoint.parts:
        if not part.writes:
            return False
        whole = part.writes[0]
        is_librarys_folder = part.inside is not None and whole.path == part.path and whole.save.library
        has_gone_on = all(write.round and write.round.is_followed_by_step for write in part.writes)
        if not has_gone_on and not (is_librarys_folder and whole.save.library != "save_pretrained"):
            return False
    return True


def _doubt(checkpoint: "Checkpoint", part: "CheckpointPart") -> str | None:
    if part.inside is not None:
        tracked = checkpoint.series.tracked
        if tracked and tracked.order < checkpoint.order:
            return "is newer than the one that its project names as the latest"
        return folders.doubt(part.path, part.inside, _earlier_contents(checkpoint))
    if part.path.endswith(".index"):
        return folders.tensorflow_doubt(part.path, checkpoint.order[0] if checkpoint.order else None)
    if integrity.is_known(part.path):
        return None
    # Of a format that we do not know, all that can be said is how it differs from those before it.
    alike = [other for save in checkpoint.earlier for other in save.parts if other.model == part.model]
    if alike and integrity.is_known(alike[0].path):
        return "is not in the format of the one before"
    sizes = {other.size for other in alike}
    is_short = len(alike) > 1 and len(sizes) == 1 and part.size < _SHORT * min(sizes)
    return "is shorter than those before" if is_short else None


def _comparable(checkpoint: "Checkpoint") -> list["Checkpoint"]:
    """Return the saves before it that were made by as many ranks."""
    ranks_at = checkpoint.series.search.ranks_at
    return [other for other in checkpoint.earlier if ranks_at(other.modified) == ranks_at(checkpoint.modified)]


def _earlier_contents(checkpoint: "Checkpoint") -> list[folders.Contents]:
    return [other.main.inside for other in _comparable(checkpoint) if other.main.inside]


def _ranks(checkpoint: "Checkpoint") -> tuple[set[int], int | None]:
    """Return the ranks that its files name, and the total if they name one."""
    if checkpoint.main.inside is None:
        shaped = [(part.shape, os.path.basename(part.path)) for part in checkpoint.parts]
    else:
        leaves = [name for name in checkpoint.main.inside if "/" not in name]
        shaped = [(shape, name) for name in leaves if (shape := names.guess_file_shape(names.template(name), True))]
    numbered = [(shape, names.DIGITS.split(name)) for shape, name in shaped]
    ranks = {int(words[shape.rank]) for shape, words in numbered if shape.rank}
    return ranks, max((int(words[shape.total]) for shape, words in numbered if shape.total), default=None)


def _missing_rank(checkpoint: "Checkpoint") -> str | None:
    ranks, total = _ranks(checkpoint)
    if not ranks:
        return None
    needed = total or _ranks_needed(checkpoint, ranks)
    return f"has {len(ranks)} of {needed} ranks' parts" if len(ranks) < needed else None


def _ranks_needed(checkpoint: "Checkpoint", ranks: set[int]) -> int:
    world = checkpoint.series.search.ranks_at(checkpoint.modified)
    if min(ranks) >= world:  # Then the number is a setting, such as an adapter's rank.
        return 0
    if ranks != set(range(len(ranks))):
        return world
    if earlier := _comparable(checkpoint):
        return max(len(_ranks(other)[0]) for other in earlier)
    # With model parallelism, only one group of ranks writes parts.
    if len(ranks) > 1 and world % len(ranks) == 0:
        return 0
    # Some scripts save from rank 0 alone, under a name that says so.
    is_superseded = checkpoint.index > 0 or not checkpoint.order
    if ranks == {0} and is_superseded and _ranks(checkpoint.series.head or checkpoint)[0] == {0}:
        return 0
    return world


def _missing_file(checkpoint: "Checkpoint") -> str | None:
    """Compare a save of several files with those before it."""
    own, *earlier = (
        {part.shape.template for part in save.parts if part.shape.role != "ema"}
        for save in (checkpoint, *checkpoint.earlier)
    )
    missing = set.intersection(*earlier) - own if earlier else set()
    # A file that was seen to hold everything needs no other.
    if not missing or checkpoint.main.holds >= {"weights", "optimizer"}:
        return None
    return f"lacks its {min(missing).replace(names.NUMBER, 'N')}"
