"""Put back the previous versions that the probe kept, where an interruption has left a round of saves half done."""

import os
from collections.abc import Iterator

from computeai_hpc.common import log
from computeai_hpc.runtime.checkpoints import integrity, names
from computeai_hpc.runtime.checkpoints.name_patterns import template
from computeai_hpc.runtime.checkpoints.search import Search
from computeai_hpc.runtime.probe_events.events import Previous
from computeai_hpc.runtime.probe_events.writes import Round, Write, Writes, stamp_of

_LONGEST_PAUSE = 60  # Seconds between two files of one save.


def held_versions(writes: Writes) -> Iterator[tuple[Round, list[Previous]]]:
    """Yield each round of which previous versions are still on disk, with those versions."""
    # Each path has one place for its copy, which belongs to the last round that used it.
    owners = {kept.copy: save_round for save_round in writes.rounds.values() for kept in save_round.previous.values()}
    for save_round in dict.fromkeys(owners.values()):
        own = [kept for kept in save_round.previous.values() if owners[kept.copy] is save_round]
        held = [kept for kept in own if stamp_of(kept.copy) == kept.stamp]
        if held:
            yield save_round, held


def to_put_back(search: Search, save_round: Round, held: list[Previous], checksums: bool) -> list[Previous]:
    """Choose the versions that make the round's files whole, and of one save, again."""
    torn = {path for path in save_round.paths if _is_torn(search.writes, path, checksums)}
    is_broken = _is_broken(search, save_round, torn)
    chosen = []
    for kept in held:
        folder = _find_enclosing_folder(save_round, kept.path)
        is_torn = (folder or kept.path) in torn
        # With only some of the previous versions, the files would be of two saves.
        goes_with_round = is_broken and (save_round.is_protected or names.is_best(os.path.basename(kept.path)))
        if (is_torn or goes_with_round) and _may_replace(search, kept, folder):
            chosen.append(kept)
    return chosen


def _find_enclosing_folder(save_round: Round, path: str) -> str | None:
    return next((folder for folder in save_round.paths if path.startswith(f"{folder}/")), None)


def _is_broken(search: Search, save_round: Round, torn: set[str]) -> bool:
    """Return whether a round was cut short in a way that spoils its checkpoint. A torn file of results does not."""
    if save_round.is_settled:
        return False
    has_torn_part = any(not names.is_result(os.path.basename(path)) for path in torn)
    return has_torn_part or _lacks_a_file(search, save_round)


def _is_torn(writes: Writes, path: str, checksums: bool) -> bool:
    if not os.path.isfile(path):
        return writes.is_unfinished(path)
    with log.on_error(f"cannot check {path}", OSError):
        result = integrity.check(path, checksums)
        return result.problem is not None or (not result.checked and writes.is_unfinished(path))
    return False


def _lacks_a_file(search: Search, save_round: Round) -> bool:
    """Return whether the round ended before a rank's part or an optimizer that has always come with its files."""
    by_path = search.writes.by_path
    written = list(filter(None, map(by_path.get, save_round.paths)))
    missing_paths = _find_usual_paths(search.writes, save_round) - save_round.paths
    for missing in filter(None, map(by_path.get, missing_paths)):
        # A name that differs in a number is another rank's part, or else the same file of an earlier epoch.
        alike = [write for write in written if template(write.path) == template(missing.path)]
        if alike:
            if all(write.process != missing.process for write in alike):
                return True
        elif _is_needed_optimizer(missing, written) and not _has_gone_on(search, save_round):
            return True
    return False


def _find_usual_paths(writes: Writes, save_round: Round) -> set[str]:
    """Return the paths that were in every earlier round of the attempt that shares a file with this one."""
    settled = [other for other in writes.rounds.values() if other.attempt == save_round.attempt and other.is_settled]
    earlier = [other.paths for other in settled if other.name < save_round.name and other.paths & save_round.paths]
    return set.intersection(*earlier) if earlier else set()


def _is_needed_optimizer(missing: Write, written: list[Write]) -> bool:
    name = os.path.basename(missing.path)
    is_self_contained = any(write.holds >= {"weights", "optimizer"} for write in written)
    if is_self_contained or names.is_best(name) or names.is_result(name):
        return False
    if "optimizer" in missing.holds:
        return True
    shape = names.guess_file_shape(template(name), True)
    return shape is not None and shape.role.startswith("opt")


def _has_gone_on(search: Search, save_round: Round) -> bool:
    """Return whether the script was done with the round, as with a final save of the weights alone."""
    if save_round.is_followed_by_exit:
        return True
    if any(map(search.writes.is_unfinished, save_round.paths)):
        return False
    stamps = filter(None, map(stamp_of, save_round.paths))
    written_at = max((nanoseconds / 1e9 for _, nanoseconds in stamps), default=0)
    return search.end_of_attempt_at(written_at) - written_at > _LONGEST_PAUSE


def _may_replace(search: Search, kept: Previous, folder: str | None) -> bool:
    """Return whether the file is still this task's. One that the script has removed stays removed."""
    try:
        status = os.stat(kept.path)
    except FileNotFoundError:
        return folder is not None and search.writes.is_unfinished(folder)
    is_untouched = (status.st_size, status.st_mtime_ns) == kept.stamp
    return not is_untouched and search.is_ours(kept.path, status.st_mtime)
