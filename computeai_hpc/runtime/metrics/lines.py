"""Read metrics from the lines that training scripts print. A value whose place or data is in doubt is left out."""

import math
import re
from dataclasses import dataclass, field

from computeai_hpc.runtime.metrics import pairs, places, rows, wordings
from computeai_hpc.runtime.metrics.columns import Box, Columns
from computeai_hpc.runtime.metrics.pairs import Pair
from computeai_hpc.runtime.metrics.places import Count, TrainingPosition
from computeai_hpc.runtime.metrics.rows import MetricsRow
from computeai_hpc.spec import goals
from computeai_hpc.spec.goals import Metrics

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x08+")
_WORTH_READING = re.compile(
    r"ep|step|iter|loss|acc|top|val|test|train|ppl|perplexity|err|mae|mse|auc|f1|bleu|iou|map|reward|prec|recall|dice"
)
_MESSAGE = re.compile(
    r"\w(?:Error|Exception|Warning)\b[:(]|\b(?:ERROR|FATAL|CRITICAL)\b(?![:=]? ?\d*\.\d)|^Traceback |Namespace\("
    r"|(?i:\b(?:nan|inf)\b.*\bskip)"
    r"|^(?:computeai|srun|slurmstepd)\b|/micro_step="  # DeepSpeed's timer counts epochs of its own.
)
_OF_THE_PAST = re.compile(r"\b(?:resum(?:e|ed|ing)|load(?:ed|ing)|restor(?:ed|ing)|best|config\w*|args)\b", re.I)
_REMARK = re.compile(r"\b(?:best|improved?|sav(?:ed|ing)|every|max(?:imum)?|initial|load(?:ed|ing))\b", re.I)
_TRAINING_IS_OVER = re.compile(
    r"(?:restor|load)\w* .{0,40}best|end of training|finished training|training (?:complete|finished|done)"
    r"|\bfinal (?:eval|val)",
    re.IGNORECASE,
)
_LOADS_WEIGHTS = re.compile(r"\b(?:restor|(?:re)?load)\w* .{0,20}(?:checkpoint|weights)", re.IGNORECASE)
_SUMS_UP = re.compile(r"\b(?:average\w*|avg|mean|total|summary|finished|done|completed?|end)\b", re.IGNORECASE)
_ONLY_AN_EPOCH = re.compile(r"\s*epoch\s+: \d+\s*")
_BATCH_OF_A_SPLIT = re.compile(rf"\b(?:{wordings.SPLIT_WORD}) \Z", re.IGNORECASE)
_EPOCH_IS_OVER = re.compile(r"\b(?:finished|done|completed?|end|took|time)\b", re.I)
_OF_THE_TRAINER = re.compile(r"""\{['"](?:loss|eval_\w+|train_runtime)['"]: .*['"]epoch['"]""")


@dataclass
class _Epoch:
    """What has been read since the epoch or the step last changed."""

    batches: int | None = None  # The training's count goes up to this.
    batch: float = -1
    placed: set[str] = field(default_factory=set)  # These came on a line that named its place.
    held_out: Metrics = field(default_factory=dict)
    has_rows: bool = False
    judged: set[str] = field(default_factory=set)  # An evaluation has given these since the last line of training.
    counts_held_out_steps: bool = False
    summaries: list[str] = field(default_factory=list)  # The shapes of the first two lines that named only the epoch.
    has_counted_again: bool = False  # A second loop has counted batches, and has not said what it is.


class LineReader:
    """Remembers the epoch and the data in use, which many scripts name on one line and measure on the next."""

    def __init__(self) -> None:
        self._epoch: int | None = None
        self._step: Count | None = None
        self._now = _Epoch()
        self._before = _Epoch()
        self._heading: str | None = None  # A line has said that numbers on this held-out data follow.
        self._has_named_an_epoch = False
        self._before_any_epoch: set[str] = set()  # The training gave these before a line named an epoch.
        self._has_judged_unplaced = False
        self._names_epochs_afterwards = False
        self._is_over = False
        self._is_in_message = False
        self._columns = Columns()
        self._box = Box()

    def read(self, line: str) -> MetricsRow | None:
        line = _COLOUR.sub("", line)
        tabled = self._box.read(line) or self._columns.read(line)
        if tabled:
            return tabled
        if self._is_message(line) or not _WORTH_READING.search(line.lower()):
            return None
        line = wordings.tidy(line)
        found = pairs.find_pairs(line)
        place = places.find_position(line, [pair.span for pair in found])
        found = [pair for pair in found if not _is_in_prefix(pair, place)]
        self._is_over |= _TRAINING_IS_OVER.search(line) is not None
        self._is_over |= bool(self._now.judged and _LOADS_WEIGHTS.search(line))
        if self._is_of_the_past(line, place):
            return None
        if not found:
            self._read_heading(line, place)
            return MetricsRow(self._epoch) if self._has_judged_unplaced and place.epoch and not place.counter else None
        if _OF_THE_TRAINER.search(line) and place.epoch:
            return self._of_trainer(found, place, place.epoch.at)
        return self._read_values(line, found, place)

    def _is_message(self, line: str) -> bool:
        """Say whether this is an error or a warning, or the source code that Python prints below one."""
        if self._is_in_message and line.startswith("  ") and not re.search(r"\d/\d", line):
            return True
        is_message = _MESSAGE.search(line) is not None
        self._is_in_message = is_message and (line.startswith("Traceback") or "Warning: " in line)
        return is_message

    def _is_of_the_past(self, line: str, place: TrainingPosition) -> bool:
        """Say whether this tells of an earlier epoch, as "best epoch: 1" and "resumed from step 100" do."""
        count = place.epoch or place.step
        remark = _OF_THE_PAST.search(line, 0, count.start) if count else None
        if remark is None:
            return False
        is_present = place.epoch is not None and place.epoch.at == self._epoch
        return not (remark[0].lower() == "best" and is_present)

    def _read_heading(self, line: str, place: TrainingPosition) -> None:
        if _REMARK.search(line):
            return
        split = pairs.last_split(line[-120:])
        if place.epoch:
            self._enter_epoch(math.ceil(place.epoch.at), says_it_is_over=bool(_EPOCH_IS_OVER.search(line)))
        elif place.step and not goals.split_in(split or ""):
            self._enter_step(place.step)
        if _ONLY_AN_EPOCH.fullmatch(line):  # The epoch's means follow, one to a line.
            self._now.placed.clear()
        if split or place.epoch:
            self._heading = goals.split_in(split or "")

    def _enter_epoch(self, epoch: int, says_it_is_over: bool) -> None:
        if not self._has_named_an_epoch:
            self._has_named_an_epoch = True
            self._names_epochs_afterwards = bool(self._before_any_epoch) and says_it_is_over
            self._has_judged_unplaced &= says_it_is_over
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
        self._now = _Epoch()
        self._heading = None
        self._is_over = False

    def _of_trainer(self, found: list[Pair], place: TrainingPosition, epochs_done: float) -> MetricsRow:
        """Read one of the Trainer's dictionaries. A second evaluation at one place is of the best model."""
        values = {pair.name: pair.value for pair in found}
        if self._is_over and self._now.held_out.keys() & values.keys():
            values = {goals.FINAL + name: value for name, value in values.items()}
        self._is_over |= "train_runtime" in values
        if not self._is_over:
            self._now.held_out = {name: value for name, value in values.items() if goals.is_held_out(name)}
        return rows.make_trainer_row(MetricsRow(None, int(place.step.at) if place.step else None, values), epochs_done)

    def _read_values(self, line: str, found: list[Pair], place: TrainingPosition) -> MetricsRow | None:
        qualities = [pair for pair in found if goals.is_quality(pair.name)]
        is_placed = bool(place.epoch or place.step)
        if not is_placed and (not qualities or _REMARK.search(line, 0, qualities[0].span[1])):
            return None
        if place.epoch:
            self._enter_epoch(math.ceil(place.epoch.at), says_it_is_over=not (place.step or place.counter))
        judged = qualities or found
        if not any(pair.is_labelled for pair in judged) and self._is_under_heading(judged, place):
            found = [pair._replace(name=goals.on_split(pair.name, self._heading)) for pair in found]
            return self._held_out(line, found, place)
        if all(goals.is_held_out(pair.name) for pair in judged):
            return self._held_out(line, found, place)
        return self._training(line, found, place, is_labelled=any(pair.is_labelled for pair in judged))

    def _is_under_heading(self, found: list[Pair], place: TrainingPosition) -> bool:
        counter = place.counter
        is_training = counter and counter.total == self._now.batches and counter.at > self._now.batch
        is_repeat = not counter and any(f"{self._heading}_{pair.name}" in self._now.placed for pair in found)
        is_summary_of_epoch = place.epoch and not counter and not self._now.placed & {pair.name for pair in found}
        if place.step or is_training or is_repeat or is_summary_of_epoch:
            self._heading = None
        return self._heading is not None

    def _counts_held_out_batches(self, line: str, step: Count) -> bool:
        """Say whether a step is one of an evaluation's own, and not the point that the training has reached."""
        if self._step is None:
            return False
        if step.total != self._step.total and step.total is not None:
            return True
        follows_split = _BATCH_OF_A_SPLIT.search(line, 0, step.start) is not None
        is_going_on = self._now.counts_held_out_steps and follows_split
        self._now.counts_held_out_steps = step.at < self._step.at or is_going_on
        return self._now.counts_held_out_steps

    def _held_out(self, line: str, found: list[Pair], place: TrainingPosition) -> MetricsRow | None:
        counter, step = place.counter, place.step
        if step and self._counts_held_out_batches(line, step):
            counter, step = step, None
        if counter:
            self._heading = next(filter(None, (goals.split_in(pair.name) for pair in found)), None)
            values = _of_whole_split(found, counter)
        else:
            values = {pair.name: _mean_or_value(pair, "averaged" in line.lower()) for pair in found}
        if step:
            self._enter_step(step)
        elif self._epoch is None:
            step = self._step
        if not values:
            return None
        if self._epoch is None and step is None:
            self._has_judged_unplaced |= not self._has_named_an_epoch
            return MetricsRow(values=values, is_adrift=True) if self._has_judged_unplaced else None
        return self._placed_evaluation(values, place, step, is_of_batches=counter is not None)

    def _placed_evaluation(
        self, values: Metrics, place: TrainingPosition, step: Count | None, is_of_batches: bool
    ) -> MetricsRow | None:
        if self._is_over:
            values = {goals.FINAL + name: value for name, value in values.items()}
        elif self._has_judged_unplaced and not (place.epoch or step):
            return MetricsRow(self._epoch, values=values, is_adrift=True)
        elif not (is_of_batches or place.step):
            values = self._not_judged_yet(values)
        if not is_of_batches:
            self._now.placed.update(values)
        return self._row(values, step, None) if values else None

    def _not_judged_yet(self, values: Metrics) -> Metrics:
        """Drop a second evaluation with no training in between, which is of other weights or other data."""
        now = self._now
        if any(name in now.judged and _differ(now.held_out.get(name), value) for name, value in values.items()):
            return {}
        now.judged.update(filter(goals.is_quality, values))
        return values

    def _training(self, line: str, found: list[Pair], place: TrainingPosition, is_labelled: bool) -> MetricsRow | None:
        counter, step = place.counter, place.step
        if place.epoch is None and self._waits_for_its_epoch(found, place):
            return None
        if step:
            self._enter_step(step)
        elif self._epoch is None and not counter and is_labelled:
            step = self._step
        if (self._epoch is None and step is None) or not self._is_training(found, place, is_labelled):
            return None
        if place.epoch and not (counter or step or is_labelled) and self._is_another_summary(line, found):
            return None
        return self._training_row(line, found, place, step)

    def _waits_for_its_epoch(self, found: list[Pair], place: TrainingPosition) -> bool:
        """Note a line that names no epoch, and say whether it is of one that a later line will name."""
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

    def _training_row(
        self, line: str, found: list[Pair], place: TrainingPosition, step: Count | None
    ) -> MetricsRow | None:
        counter = place.counter
        self._heading = None
        self._now.judged = {pair.name for pair in found if goals.is_held_out(pair.name) and not (counter or step)}
        self._now.counts_held_out_steps = False
        has_means = bool(counter or step) or "averaged" in line.lower()
        values = {pair.name: _mean_or_value(pair, has_means) for pair in found}
        if "v_num=" in line:
            values = self._fresh_in_lightning(values, counter)
        if place.epoch or place.step:
            self._now.placed.update(values)
        if counter:
            self._now.batches, self._now.batch = counter.total, counter.at
        return self._row(values, step, counter) if values else None

    def _is_another_summary(self, line: str, found: list[Pair]) -> bool:
        """Say whether an epoch's one line is followed by the same names in other words, as for another split."""
        shapes = self._now.summaries
        shape = re.sub(r"[\d\W]+", "", line)
        is_repeat = any(pair.name in self._now.placed for pair in found if goals.is_quality(pair.name))
        if len(shapes) == 1 and shape != shapes[0] and is_repeat and not _SUMS_UP.search(line):
            return True
        if len(shapes) < 2:
            shapes.append(shape)
        return False

    def _is_training(self, found: list[Pair], place: TrainingPosition, is_labelled: bool) -> bool:
        """Tell the training's numbers from those of an evaluation that does not say what it is."""
        now, counter = self._now, place.counter
        if is_labelled or place.step:
            return True
        if counter and now.batches is not None:
            # A bar is drawn many times at one count, while the only batch of an epoch is followed by another loop's.
            is_redrawn = counter.at == now.batch and not now.held_out and counter.total != 1
            now.has_counted_again |= counter.at < now.batch
            goes_on = (counter.at > now.batch or is_redrawn) and not now.has_counted_again
            return counter.total == now.batches and (goes_on or place.epoch is not None)
        if place.epoch:
            return True
        if self._is_over or self._names_epochs_afterwards:
            return False
        has_validated = bool(now.held_out) and not counter
        return not has_validated and not now.placed.intersection(pair.name for pair in found)

    def _fresh_in_lightning(self, values: Metrics, counter: Count | None) -> Metrics:
        """Drop what Lightning's bar still shows of the epoch before."""
        if counter and counter.at == 0:
            return {}
        earlier = self._before.held_out
        self._now.held_out |= {name: value for name, value in values.items() if name in earlier}
        return {name: value for name, value in values.items() if name not in earlier or earlier[name] != value}

    def _row(self, values: Metrics, step: Count | None, counter: Count | None) -> MetricsRow:
        self._now.has_rows = True
        self._now.held_out |= {name: value for name, value in values.items() if goals.is_held_out(name)}
        if step or counter is None:
            return MetricsRow(self._epoch, int(step.at) if step else None, values)
        batch = None if counter.is_of_samples else int(counter.at)
        return MetricsRow(
            self._epoch, None, values, batch, round(counter.at / counter.total, 6) if counter.total else None
        )


def _is_in_prefix(pair: Pair, place: TrainingPosition) -> bool:
    """Say whether this is a logger's own number, such as the line of train.py:140."""
    count = place.epoch or place.step
    is_before = count is not None and pair.span[0] < count.start
    return is_before and pair.value is not None and pair.value.is_integer() and not goals.is_quality(pair.name)


def _differ(value: float | None, other: float | None) -> bool:
    """Say whether two numbers differ by more than their rounding."""
    return value != other and (value is None or other is None or not math.isclose(value, other, rel_tol=0.001))


def _mean_or_value(pair: Pair, has_means: bool) -> float | None:
    return pair.mean if has_means and pair.mean is not None and pair.value is not None else pair.value


def _of_whole_split(found: list[Pair], counter: Count) -> Metrics:
    """Take from a line of an evaluation in progress only what holds for all of its batches."""
    if counter.total is None or counter.at < counter.total - 1:
        return {}
    if any(pair.mean is not None for pair in found):
        return {pair.name: pair.mean for pair in found if pair.mean is not None}
    # With no mean beside it, a loss is most often that of the last batch, and so are the numbers beside that.
    if counter.at < counter.total or any(goals.is_loss(pair.name) for pair in found):
        return {}
    return {pair.name: pair.value for pair in found}
