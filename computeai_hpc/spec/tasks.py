"""Sets of task numbers, kept as runs so that a million cost no more than ten."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, groupby

from computeai_hpc.errors import InputError

Runs = list[tuple[int, int, int]]  # Each has a start, a stop and a step. They ascend, and do not overlap.
MAX_TASKS = 1_000_000


def too_many(count: str) -> InputError:
    """Return the error for a job with more than MAX_TASKS."""
    return InputError(f"that is {count} tasks", f"The limit is {MAX_TASKS:,}.", "split the sweep")


def _parse_range(item: str) -> range | None:
    """Read FIRST[-LAST[:STEP]], or return None if the text is no such range."""
    match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,18})(?::([1-9][0-9]{0,8}))?)?", item)
    if match is None:
        return None
    first = int(match[1])
    last = int(match[2] or first)
    if last < first:
        return None
    return range(first, last + 1, int(match[3] or 1))


def _format_range(run: range) -> str:
    if len(run) == 1:
        return str(run[0])
    if run.step == 1:
        return f"{run[0]}-{run[-1]}"
    if len(run) == 2:
        return f"{run[0]},{run[1]}"
    return f"{run[0]}-{run[-1]}:{run.step}"


class TaskSet:
    """Task numbers in ascending order, which can be counted and indexed without being listed."""

    def __init__(self, runs: Runs) -> None:
        self.runs = runs
        self._ranges = [range(*run) for run in runs]
        self._starts = [run[0] for run in runs]
        self._tasks_before = [0, *accumulate(map(len, self._ranges))]

    @classmethod
    def from_numbers(cls, numbers: Iterable[int]) -> "TaskSet":
        """Return the set of these numbers, which may come in any order."""
        runs: Runs = []
        for number in sorted(set(numbers)):
            if runs:
                start, stop, step = runs[-1]
                last = stop - 1
                # A run of one number takes any step.
                if last == start or number == last + step:
                    runs[-1] = (start, number + 1, number - last)
                    continue
            runs.append((number, number + 1, 1))
        return cls(runs)

    @classmethod
    def parse(cls, text: str) -> "TaskSet":
        """Read the value of sbatch's --array, without its % and the number after that."""
        ranges = []
        for item in text.replace(" ", "").split(","):
            numbers = _parse_range(item)
            if numbers is None:
                raise InputError(f'--array "{text}" is not a list of indexes', fix="--array 0-9, 1,3,5 or 0-99:10%4")
            ranges.append(numbers)
        count = sum(map(len, ranges))
        if count > MAX_TASKS:
            raise too_many(f"{count:,}")
        if len(ranges) > 1:
            return cls.from_numbers(chain(*ranges))
        only = ranges[0]
        return cls([(only.start, only[-1] + 1, only.step)])

    def __len__(self) -> int:
        return self._tasks_before[-1]

    def __iter__(self) -> Iterator[int]:
        return chain(*self._ranges)

    def __contains__(self, number: int) -> bool:
        return bool(self.runs) and number in self._ranges[self._find_run(number)]

    def __getitem__(self, position: int) -> int:
        run = bisect_right(self._tasks_before, position) - 1
        return self._ranges[run][position - self._tasks_before[run]]

    def _find_run(self, number: int) -> int:
        return bisect_right(self._starts, number) - 1

    def position(self, number: int) -> int:
        """Return how many tasks of the set come before this one."""
        run = self._find_run(number)
        return self._tasks_before[run] + self._ranges[run].index(number)

    def __str__(self) -> str:
        return ",".join(map(_format_range, self._ranges))


def join_elements(slurm_ids: Iterable[str]) -> list[str]:
    """Return ids such as 7_1 and 7_2 as 7_[1-2], for which scancel needs one request and not one for each."""
    indexes: dict[str, list[int]] = {}
    for slurm_id in slurm_ids:
        array_id, _, index = slurm_id.partition("_")
        indexes.setdefault(array_id, []).append(int(index))
    return [f"{array_id}_[{_format_spans(numbers)}]" for array_id, numbers in indexes.items()]


def _format_spans(numbers: list[int]) -> str:
    """Return numbers as ranges with no step, since scancel takes none."""
    spans = []
    # Consecutive numbers are equally far from their positions.
    for _, pairs in groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0]):
        span = [number for _, number in pairs]
        spans.append(_format_range(range(span[0], span[-1] + 1)))
    return ",".join(spans)
