"""What the reader of printed lines remembers of one epoch, to tell the training's numbers from an evaluation's."""

import math
import re
from dataclasses import dataclass, field

from computeai_hpc.runtime.metrics import line_kinds
from computeai_hpc.runtime.metrics.pairs import Pair
from computeai_hpc.runtime.metrics.places import Count
from computeai_hpc.spec import goals
from computeai_hpc.spec.goals import Metrics


@dataclass
class EpochState:
    """What has been read since the epoch or the step last changed."""

    batches: int | None = None  # The training's count of batches goes up to this.
    batch: float = -1
    placed: set[str] = field(default_factory=set)  # These metrics came on a line that named its epoch or step.
    held_out: Metrics = field(default_factory=dict)
    has_rows: bool = False
    evaluated: set[str] = field(default_factory=set)  # An evaluation has given these since the last line of training.
    counts_held_out_steps: bool = False
    summaries: list[str] = field(default_factory=list)  # The words of the first two lines that named only the epoch.
    has_counted_again: bool = False  # A second loop has counted batches, and has not said what it is.

    def has_placed_any(self, found: list[Pair]) -> bool:
        """Return whether one of these metrics has come already, on a line that named its epoch or step."""
        return not self.placed.isdisjoint(pair.name for pair in found)

    def is_later_training_batch(self, counter: Count) -> bool:
        return counter.total == self.batches and counter.at > self.batch

    def follow_counter(self, counter: Count, names_epoch: bool) -> bool:
        """Note a count of batches, and return whether it is the training loop's."""
        # A bar is drawn many times at one count, while the only batch of an epoch is followed by another loop's.
        is_redrawn = counter.at == self.batch and not self.held_out and counter.total != 1
        self.has_counted_again |= counter.at < self.batch
        goes_on = (counter.at > self.batch or is_redrawn) and not self.has_counted_again
        return counter.total == self.batches and (goes_on or names_epoch)

    def take_first_evaluation(self, values: Metrics) -> Metrics:
        """Drop a second evaluation with no training in between, which is of other weights or other data."""
        if any(name in self.evaluated and _differ(self.held_out.get(name), value) for name, value in values.items()):
            return {}
        self.evaluated.update(filter(goals.is_quality, values))
        return values

    def is_another_summary(self, line: str, found: list[Pair]) -> bool:
        """Note an epoch's summary, and return whether it repeats the first in other words, as for another split."""
        words = re.sub(r"[\d\W]+", "", line)
        is_repeat = any(pair.name in self.placed for pair in found if goals.is_quality(pair.name))
        has_other_words = len(self.summaries) == 1 and words != self.summaries[0]
        if has_other_words and is_repeat and not line_kinds.SUMS_UP.search(line):
            return True
        if len(self.summaries) < 2:
            self.summaries.append(words)
        return False


def _differ(value: float | None, other: float | None) -> bool:
    """Return whether two numbers differ by more than their rounding."""
    if value is None or other is None:
        return value != other
    return not math.isclose(value, other, rel_tol=0.001)
