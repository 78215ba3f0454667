"""The metrics that go with a checkpoint."""

from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint
from computeai_hpc.runtime.metrics import table
from computeai_hpc.workspace.history import History


class Scores:
    def __init__(self, history: History, logs: list[str], checkpoints: list[Checkpoint]) -> None:
        self._epochs = {row.epoch: row.values for row in table.of_task(history, logs, "epoch")}
        self._steps = {row.step: row.values for row in table.of_task(history, logs, "step")}
        self._shift = self._find_shift(history, checkpoints)

    def _find_shift(self, history: History, checkpoints: list[Checkpoint]) -> int:
        """Scripts print epoch + 1 and save epoch, or the reverse; Keras counts its CSV from 0 and files from 1."""
        saved = {checkpoint.epoch for checkpoint in checkpoints if checkpoint.epoch is not None}
        saved |= {epoch for attempt in history.attempts for epoch in attempt.first_epochs_saved}
        logged = [epoch for epoch in self._epochs if epoch is not None]
        if not saved or not logged:
            return 0
        if min(saved) == 0:
            return int(min(logged) == 1)
        # A script that saves from its second epoch on looks the same, until its last epoch is one too high.
        every_epoch = {1, 2} <= saved and min(logged) == 0
        return -1 if every_epoch and max(saved) >= max(logged) else 0

    def is_loss_finite(self, checkpoint: Checkpoint, exactly: bool = False) -> bool | None:
        """Judge the last loss that was logged at or before a checkpoint, or return None if there is none."""
        rows, at = self._steps, checkpoint.step
        if checkpoint.epoch is not None:
            rows, at = self._epochs, checkpoint.epoch + self._shift
        for place in reversed(rows):
            if at is None or place is None or place > at:
                continue
            if exactly and place < at:
                return None
            if losses := [value for name, value in rows[place].items() if "loss" in name]:
                return None not in losses
        return None

    def of(self, checkpoint: Checkpoint) -> dict[str, float | None]:
        if checkpoint.epoch is not None:
            return self._epochs.get(checkpoint.epoch + self._shift, {})
        return self._steps.get(checkpoint.step, {}) if checkpoint.step is not None else {}
