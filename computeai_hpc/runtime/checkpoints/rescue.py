"""Before a script starts: put whole versions back, and move torn checkpoints out of its sight."""

import os
from contextlib import suppress

from computeai_hpc.common import log
from computeai_hpc.runtime.checkpoints import flaws, rollback
from computeai_hpc.runtime.checkpoints.aside import AsideFolder
from computeai_hpc.runtime.checkpoints.catalog import Catalog, CheckpointChoice
from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint
from computeai_hpc.runtime.checkpoints.scan import Scan
from computeai_hpc.runtime.checkpoints.search import Search
from computeai_hpc.runtime.probe_events.writes import stamp_of
from computeai_hpc.storage.model_suffixes import INTACT_COPY

_MOST_PASSES = 10


class Rescue:
    """Mends a task's checkpoints. A file that cannot be moved is only passed over, so that the job goes on."""

    def __init__(self, search: Search, aside: AsideFolder, checksums: bool = False) -> None:
        self.set_aside: list[str] = []
        self.put_back: list[str] = []
        self.incomplete: dict[str, float] = {}
        self._search = search
        self._aside = aside
        self._checksums = checksums

    def roll_back(self) -> None:
        """Undo the saves that the probe saw being cut short."""
        for save_round, held in list(rollback.held_versions(self._search.writes)):
            for kept in rollback.to_put_back(self._search, save_round, held, self._checksums):
                self._restore(kept.copy, kept.path)

    def choose(self, needs_epoch: bool = False) -> tuple[Catalog, CheckpointChoice]:
        """Set torn checkpoints aside until none is left, and choose the one to resume from."""
        for _ in range(_MOST_PASSES):
            moves = len(self.set_aside)
            catalog = Catalog(Scan(self._search))
            choice = catalog.choose(needs_epoch)
            for checkpoint in catalog.flawed():
                self._mend(checkpoint, checkpoint.flaw)
            if self._checksums and choice.chosen and len(self.set_aside) == moves:
                self._mend(choice.chosen, flaws.find_damage(choice.chosen, checksums=True))
            if len(self.set_aside) == moves:
                break
        return catalog, choice

    def _mend(self, checkpoint: Checkpoint, flaw: flaws.Flaw | None) -> None:
        if flaw is None or not flaw.damaged:
            return
        paths = [part.path for part in checkpoint.parts]
        if all(os.path.isfile(path + INTACT_COPY) for path in paths):
            self._restore_copies(paths, flaw.damaged)
            return
        for path in flaw.damaged:
            self._set_aside(path)
        if checkpoint.main.path not in flaw.damaged:
            self.incomplete[checkpoint.path] = checkpoint.modified
            self._search.incomplete[checkpoint.path] = checkpoint.modified

    def _restore_copies(self, paths: list[str], damaged: tuple[str, ...]) -> None:
        """Put back each copy that differs from its file, so that all the files are of one save again."""
        for path in paths:
            if path in damaged or stamp_of(path) != stamp_of(path + INTACT_COPY):
                self._restore(path + INTACT_COPY, path)

    def _set_aside(self, path: str) -> None:
        with log.on_error(f"cannot set {path} aside", OSError), suppress(FileNotFoundError):
            self.set_aside.append(self._aside.take(path))

    def _restore(self, copy: str, path: str) -> None:
        self._set_aside(path)
        with log.on_error(f"cannot put back the previous version of {path}", OSError):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.replace(copy, path)
            self.put_back.append(path)
