"""Put back the previous versions that the probe kept, where an interruption has left a round of saves half done."""

import os
from collections.abc import Iterator
from contextlib import suppress

from computeai_hpc.runtime.checkpoints import integrity, names
from computeai_hpc.runtime.checkpoints.search import Search
from computeai_hpc.runtime.probe_events.events import Previous
from computeai_hpc.runtime.probe_events.writes import Round, Writes, stamp_of

_LONGEST_PAUSE = 60  # Seconds between two files of one save.


def held_versions(writes: Writes) -> Iterator[tuple[Round, list[Previous]]]:
    """Yield each round of which previous versions are still on disk, with those versions."""
    # Each path has one place for its copy, which belongs to the last round that used it.
    owners = {kept.copy: one for one in writes.rounds.values() for kept in one.previous.values()}
    for one in dict.fromkeys(owners.values()):
        own = [kept for kept in one.previous.values() if owners[kept.copy] is one]
        if held := [kept for kept in own if stamp_of(kept.copy) == kept.stamp]:
            yield one, held


def to_put_back(search: Search, one: Round, held: list[Previous], checksums: bool) -> list[Previous]:
    """Choose the versions that make the round's files whole, and of one save, again."""
    torn = {path for path in one.paths if _is_torn(search.writes, path, checksums)}
    is_broken = not one.is_settled and (any(map(_is_part_of_a_save, torn)) or _lacks_a_file(search, one))
    chosen = []
    for kept in held:
        folder = next((path for path in one.paths if kept.path.startswith(f"{path}/")), None)
        # With only some of the previous versions, the files would be of two saves.
        goes_with_round = is_broken and (one.is_protected or names.is_best(os.path.basename(kept.path)))
        if ((folder or kept.path) in torn or goes_with_round) and _may_replace(search, kept, folder):
            chosen.append(kept)
    return chosen


def _is_torn(writes: Writes, path: str, checksums: bool) -> bool:
    if not os.path.isfile(path):
        return writes.is_unfinished(path)
    with suppress(OSError):
        verdict = integrity.check(path, checksums)
        return verdict.problem is not None or (not verdict.checked and writes.is_unfinished(path))
    return False


def _is_part_of_a_save(path: str) -> bool:
    return not names.is_result(os.path.basename(path))


def _lacks_a_file(search: Search, one: Round) -> bool:
    """Say whether the round was cut short before a rank's part or an optimizer that has always come with its files."""
    writes = search.writes
    earlier = [
        other.paths
        for other in writes.rounds.values()
        if other.attempt == one.attempt and other.is_settled and other.name < one.name and other.paths & one.paths
    ]
    if not earlier:
        return False
    written = list(filter(None, map(writes.by_path.get, one.paths)))
    is_self_contained = any(write.holds >= {"weights", "optimizer"} for write in written)
    for missing in filter(None, map(writes.by_path.get, set.intersection(*earlier) - one.paths)):
        name = os.path.basename(missing.path)
        alike = [write for write in written if names.template(write.path) == names.template(missing.path)]
        # A name that differs in a number is another rank's part, or else the same file of an earlier epoch.
        if alike and all(write.process != missing.process for write in alike):
            return True
        if alike or is_self_contained or names.is_best(name) or names.is_result(name):
            continue
        shape = names.guess_file_shape(names.template(name), True)
        is_optimizer = "optimizer" in missing.holds or (shape and shape.role.startswith("opt"))
        if is_optimizer and not _has_gone_on(search, one):
            return True
    return False


def _has_gone_on(search: Search, one: Round) -> bool:
    """Say whether the script was done with the round, as with a final save of the weights alone."""
    written = max((stamp[1] / 1e9 for stamp in map(stamp_of, one.paths) if stamp), default=0)
    ended = search.end_of_attempt_at(written)
    is_writing = any(map(search.writes.is_unfinished, one.paths))
    return one.is_followed_by_exit or (not is_writing and ended - written > _LONGEST_PAUSE)


def _may_replace(search: Search, kept: Previous, folder: str | None) -> bool:
    """Say whether the file is still this task's. One that the script has removed stays removed."""
    try:
        status = os.stat(kept.path)
    except FileNotFoundError:
        return folder is not None and search.writes.is_unfinished(folder)
    is_untouched = (status.st_size, status.st_mtime_ns) == kept.stamp
    return not is_untouched and search.is_ours(kept.path, status.st_mtime)
