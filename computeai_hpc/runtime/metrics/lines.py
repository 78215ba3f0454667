"""Read metrics from the lines that training scripts print. A value whose place or data is in doubt is left out.

A line's place is its epoch or step. A split is the data that a number was measured on, such as "val".
"""

import math

from computeai_hpc.runtime.metrics import line_kinds, pairs, places, rows, wordings
from computeai_hpc.runtime.metrics.columns import Box, Columns
from computeai_hpc.runtime.metrics.epoch_state import EpochState
from computeai_hpc.runtime.metrics.pairs import Pair
from computeai_hpc.runtime.metrics.places import Count, TrainingPosition
from computeai_hpc.runtime.metrics.rows import MetricsRow
from computeai_hpc.spec import goals
from computeai_hpc.spec.goals import Metrics

_LONGEST_HEADING = 120


class LineReader:
    """Remembers the epoch and the data in use, which many scripts name on one line and measure on the next."""

    def __init__(self) -> None:
        self._epoch: int | None = None
        self._step: Count | None = None
        self._now = EpochState()
        self._before = EpochState()
        self._heading: str | None = None  # A line has said that numbers on this held-out split follow.
        self._has_named_an_epoch = False
        self._before_any_epoch: set[str] = set()  # The training gave these metrics before a line named an epoch.
        self._has_evaluated_before_any_epoch = False
        self._names_epochs_afterwards = False
        self._is_training_over = False
        self._messages = line_kinds.MessageFilter()
        self._columns = Columns()
        self._box = Box()

    def read(self, line: str) -> MetricsRow | None:
        """Return the row that a line gives, if any. Call this for each line in turn."""
        line = line_kinds.COLOUR.sub("", line)
        table_row = self._box.read(line) or self._columns.read(line)
        if table_row:
            return table_row
        if self._messages.is_message(line) or not line_kinds.WORTH_READING.search(line.lower()):
            return None
        return self._read_text(wordings.tidy(line))

    def _read_text(self, line: str) -> MetricsRow | None:
        found = pairs.find_pairs(line)
        place = places.find_position(line, [pair.span for pair in found])
        found = _drop_logger_prefix(found, place)
        if self._ends_training(line):
            self._is_training_over = True
        if self._is_about_the_past(line, place):
            return None
        if not found:
            return self._read_heading(line, place)
        if place.epoch and line_kinds.TRAINER_DICTIONARY.search(line):
            return self._read_trainer_dictionary(found, place, place.epoch.at)
        return self._read_values(line, found, place)

    def _ends_training(self, line: str) -> bool:
        if line_kinds.TRAINING_IS_OVER.search(line):
            return True
        return bool(self._now.evaluated and line_kinds.LOADS_WEIGHTS.search(line))

    def _is_about_the_past(self, line: str, place: TrainingPosition) -> bool:
        """Return whether this tells of an earlier epoch, as "best epoch: 1" and "resumed from step 100" do."""
        count = place.epoch or place.step
        if count is None:
            return False
        remark = line_kinds.ABOUT_THE_PAST.search(line, 0, count.start)
        if remark is None:
            return False
        is_present = place.epoch is not None and place.epoch.at == self._epoch
        return not (remark[0].lower() == "best" and is_present)

    def _read_heading(self, line: str, place: TrainingPosition) -> MetricsRow | None:
        """Read a line that has no values. An empty row tells an evaluation that named no epoch which one it is of."""
        if not line_kinds.REMARK.search(line):
            self._follow_heading(line, place)
        if self._has_evaluated_before_any_epoch and place.epoch and not place.counter:
            return MetricsRow(self._epoch)
        return None

    def _follow_heading(self, line: str, place: TrainingPosition) -> None:
        split = pairs.last_split(line[-_LONGEST_HEADING:])
        if place.epoch:
            says_it_is_over = line_kinds.EPOCH_IS_OVER.search(line) is not None
            self._enter_epoch(math.ceil(place.epoch.at), says_it_is_over)
        elif place.step and not goals.split_in(split or ""):
            self._enter_step(place.step)
        if line_kinds.ONLY_AN_EPOCH.fullmatch(line):  # The epoch's means follow, one to a line.
            self._now.placed.clear()
        if split or place.epoch:
            self._heading = goals.split_in(split or "")

    def _enter_epoch(self, epoch: int, says_it_is_over: bool) -> None:
        if not self._has_named_an_epoch:
            self._has_named_an_epoch = True
            self._names_epochs_afterwards = bool(self._before_any_epoch) and says_it_is_over
            self._has_evaluated_before_any_epoch &= says_it_is_over
        if epoch != self._epoch:
            self._epoch = epoch
            self._step = None
            self._begin_anew()

    def _enter_step(self, step: Count) -> None:
        if self._epoch is None and (self._step is None or step.at != self._step.at):
            self._begin_anew()
        self._step = step

    def _begin_anew(self) -> None:
        if self._now.has_rows:
            self._before = self._now
        self._now = EpochState()
        self._heading = None
        self._is_training_over = False

    def _read_trainer_dictionary(self, found: list[Pair], place: TrainingPosition, epochs_done: float) -> MetricsRow:
        """Read a line of Hugging Face's Trainer. A second evaluation at one place is of the best model."""
        values = {pair.name: pair.value for pair in found}
        if self._is_training_over and self._now.held_out.keys() & values.keys():
            values = _mark_final(values)
        self._is_training_over |= "train_runtime" in values
        if not self._is_training_over:
            self._now.held_out = _held_out_among(values)
        step = int(place.step.at) if place.step else None
        return rows.make_trainer_row(MetricsRow(None, step, values), epochs_done)

    def _read_values(self, line: str, found: list[Pair], place: TrainingPosition) -> MetricsRow | None:
        qualities = [pair for pair in found if goals.is_quality(pair.name)]
        if not (place.epoch or place.step or _is_measurement(line, qualities)):
            return None
        if place.epoch:
            self._enter_epoch(math.ceil(place.epoch.at), says_it_is_over=not (place.step or place.counter))
        return self._read_by_split(line, found, place, telling=qualities or found)

    def _read_by_split(
        self, line: str, found: list[Pair], place: TrainingPosition, telling: list[Pair]
    ) -> MetricsRow | None:
        """Read a line as the training's or as an evaluation's. The names in `telling` decide which it is."""
        is_labelled = any(pair.is_labelled for pair in telling)
        if not is_labelled and self._heading and self._ends_heading(telling, place):
            self._heading = None
        if not is_labelled and self._heading:
            found = [pair._replace(name=goals.on_split(pair.name, self._heading)) for pair in found]
            return self._read_evaluation(line, found, place)
        if all(goals.is_held_out(pair.name) for pair in telling):
            return self._read_evaluation(line, found, place)
        return self._read_training(line, found, place, is_labelled)

    def _ends_heading(self, found: list[Pair], place: TrainingPosition) -> bool:
        """Return whether a line that names no split is the training's again, after a heading such as "Validation"."""
        if place.step:
            return True
        if place.counter:
            return self._now.is_later_training_batch(place.counter)
        is_repeat = any(f"{self._heading}_{pair.name}" in self._now.placed for pair in found)
        is_summary_of_epoch = place.epoch is not None and not self._now.has_placed_any(found)
        return is_repeat or is_summary_of_epoch

    def _counts_held_out_batches(self, line: str, step: Count) -> bool:
        """Return whether a step is one of an evaluation's own, and not the point that the training has reached."""
        if self._step is None:
            return False
        if step.total != self._step.total and step.total is not None:
            return True
        follows_split = line_kinds.ENDS_WITH_SPLIT.search(line, 0, step.start) is not None
        is_going_on = self._now.counts_held_out_steps and follows_split
        self._now.counts_held_out_steps = step.at < self._step.at or is_going_on
        return self._now.counts_held_out_steps

    def _read_evaluation(self, line: str, found: list[Pair], place: TrainingPosition) -> MetricsRow | None:
        counter = place.counter
        step = place.step
        if step and self._counts_held_out_batches(line, step):
            counter = step
            step = None
        if counter:
            self._heading = next(filter(None, (goals.split_in(pair.name) for pair in found)), None)
            values = _values_of_whole_split(found, counter)
        else:
            values = _take_values(found, prefers_means="averaged" in line.lower())
        if step:
            self._enter_step(step)
        elif self._epoch is None:
            step = self._step
        if not values:
            return None
        if self._epoch is None and step is None:
            return self._make_unplaced_evaluation(values)
        return self._make_placed_evaluation(values, place, step, is_of_batches=counter is not None)

    def _make_unplaced_evaluation(self, values: Metrics) -> MetricsRow | None:
        if not self._has_named_an_epoch:
            self._has_evaluated_before_any_epoch = True
        if self._has_evaluated_before_any_epoch:
            return MetricsRow(values=values, is_adrift=True)
        return None

    def _make_placed_evaluation(
        self, values: Metrics, place: TrainingPosition, step: Count | None, is_of_batches: bool
    ) -> MetricsRow | None:
        if self._is_training_over:
            values = _mark_final(values)
        elif self._has_evaluated_before_any_epoch and not (place.epoch or step):
            return MetricsRow(self._epoch, values=values, is_adrift=True)
        elif not (is_of_batches or place.step):
            values = self._now.take_first_evaluation(values)
        if not is_of_batches:
            self._now.placed.update(values)
        return self._make_row(values, step, None)

    def _read_training(
        self, line: str, found: list[Pair], place: TrainingPosition, is_labelled: bool
    ) -> MetricsRow | None:
        if place.epoch is None and self._waits_for_its_epoch(found, place):
            return None
        step = self._follow_training_step(place, is_labelled)
        if self._epoch is None and step is None:
            return None
        is_doubtful = not (is_labelled or place.step)
        if is_doubtful and not self._is_training(line, found, place):
            return None
        return self._make_training_row(line, found, place, step)

    def _follow_training_step(self, place: TrainingPosition, is_labelled: bool) -> Count | None:
        """Return the step of a line of training: its own, or in a run without epochs the last that was named."""
        if place.step:
            self._enter_step(place.step)
            return place.step
        if self._epoch is None and not place.counter and is_labelled:
            return self._step
        return None

    def _waits_for_its_epoch(self, found: list[Pair], place: TrainingPosition) -> bool:
        """Note a line that names no epoch, and return whether it is of one that a later line will name."""
        names = {pair.name for pair in found}
        if not self._has_named_an_epoch:
            self._before_any_epoch |= names
        if not self._names_epochs_afterwards or self._epoch is None:
            return False
        if place.step or place.counter:
            self._epoch = None
            self._begin_anew()
            return False
        return bool(names & self._before_any_epoch)

    def _is_training(self, line: str, found: list[Pair], place: TrainingPosition) -> bool:
        """Tell the training's numbers from an evaluation's, on a line that names neither a split nor a step."""
        now = self._now
        if place.counter and now.batches is not None:
            return now.follow_counter(place.counter, names_epoch=place.epoch is not None)
        if place.epoch:
            return place.counter is not None or not now.is_another_summary(line, found)
        if self._is_training_over or self._names_epochs_afterwards:
            return False
        has_validated = bool(now.held_out) and not place.counter
        return not has_validated and not now.has_placed_any(found)

    def _make_training_row(
        self, line: str, found: list[Pair], place: TrainingPosition, step: Count | None
    ) -> MetricsRow | None:
        counter = place.counter
        is_within_epoch = bool(counter or step)
        values = _take_values(found, prefers_means=is_within_epoch or "averaged" in line.lower())
        self._heading = None
        self._now.evaluated = set() if is_within_epoch else set(filter(goals.is_held_out, values))
        self._now.counts_held_out_steps = False
        if "v_num=" in line:
            values = self._drop_stale_lightning_values(values, counter)
        if place.epoch or place.step:
            self._now.placed.update(values)
        if counter:
            self._now.batches = counter.total
            self._now.batch = counter.at
        return self._make_row(values, step, counter)

    def _drop_stale_lightning_values(self, values: Metrics, counter: Count | None) -> Metrics:
        """Drop what Lightning's bar still shows of the epoch before."""
        if counter and counter.at == 0:
            return {}
        earlier = self._before.held_out
        self._now.held_out |= {name: value for name, value in values.items() if name in earlier}
        return {name: value for name, value in values.items() if name not in earlier or earlier[name] != value}

    def _make_row(self, values: Metrics, step: Count | None, counter: Count | None) -> MetricsRow | None:
        if not values:
            return None
        self._now.has_rows = True
        self._now.held_out |= _held_out_among(values)
        if step:
            return MetricsRow(self._epoch, int(step.at), values)
        if counter is None:
            return MetricsRow(self._epoch, None, values)
        batch = None if counter.is_of_samples else int(counter.at)
        progress = round(counter.at / counter.total, 6) if counter.total else None
        return MetricsRow(self._epoch, None, values, batch, progress)


def _drop_logger_prefix(found: list[Pair], place: TrainingPosition) -> list[Pair]:
    """Drop a logger's own numbers, such as the line of train.py:140. They are whole, and come before the place."""
    count = place.epoch or place.step
    if count is None:
        return found
    return [pair for pair in found if pair.span[0] >= count.start or not _may_be_line_number(pair)]


def _may_be_line_number(pair: Pair) -> bool:
    return pair.value is not None and pair.value.is_integer() and not goals.is_quality(pair.name)


def _is_measurement(line: str, qualities: list[Pair]) -> bool:
    """Return whether a line that names no place has a loss or a score, and is no remark such as "best loss: 0.4"."""
    return bool(qualities) and not line_kinds.REMARK.search(line, 0, qualities[0].span[1])


def _mark_final(values: Metrics) -> Metrics:
    return {goals.FINAL + name: value for name, value in values.items()}


def _held_out_among(values: Metrics) -> Metrics:
    return {name: value for name, value in values.items() if goals.is_held_out(name)}


def _take_values(found: list[Pair], prefers_means: bool) -> Metrics:
    """Return each number, or the running mean beside it. A number that is NaN is never hidden by its mean."""
    values: Metrics = {}
    for pair in found:
        takes_mean = prefers_means and pair.mean is not None and pair.value is not None
        values[pair.name] = pair.mean if takes_mean else pair.value
    return values


def _values_of_whole_split(found: list[Pair], counter: Count) -> Metrics:
    """Take from a line of an evaluation in progress only what holds for all of its batches."""
    if counter.total is None or counter.at < counter.total - 1:
        return {}
    means: Metrics = {pair.name: pair.mean for pair in found if pair.mean is not None}
    if means:
        return means
    # With no mean beside it, a loss is most often that of the last batch, and so are the numbers beside that.
    if counter.at < counter.total or any(goals.is_loss(pair.name) for pair in found):
        return {}
    return {pair.name: pair.value for pair in found}
