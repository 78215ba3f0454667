"""Sets of task numbers, kept as runs so that a million cost no more than ten."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain

from computeai_hpc.errors import InputError

Runs = list[tuple[int, int, int]]  # start, stop and step; ascending, and apart
MAX_TASKS = 1_000_000


def too_many(count: str) -> InputError:
    return InputError(f"that is {count} tasks", f"The limit is {MAX_TASKS:,}.", "split the sweep")


class TaskSet:
    def __init__(self, runs: Runs) -> None:
        self.runs = runs
        self._ranges = [range(*run) for run in runs]
        self._starts = [run[0] for run in runs]
        self._before = [0, *accumulate(map(len, self._ranges))]

    @classmethod
    def from_numbers(cls, numbers: Iterable[int]) -> "TaskSet":
        runs: Runs = []
        for number in sorted(set(numbers)):
            start, stop, step = runs[-1] if runs else (0, 0, 0)
            if runs and (stop - start == 1 or number == stop - 1 + step):
                runs[-1] = (start, number + 1, number - stop + 1)
            else:
                runs.append((number, number + 1, 1))
        return cls(runs)

    @classmethod
    def parse(cls, text: str) -> "TaskSet":
        """As sbatch's --array, without the %."""
        ranges = []
        for item in text.replace(" ", "").split(","):
            match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,18})(?::([1-9][0-9]{0,8}))?)?", item)
            if not match or int(match[2] or match[1]) < int(match[1]):
                raise InputError(f'--array "{text}" is not a list of indexes', fix="--array 0-9, 1,3,5 or 0-99:10%4")
            ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)))
        if (count := sum(map(len, ranges))) > MAX_TASKS:
            raise too_many(f"{count:,}")
        first = ranges[0]
        return cls([(first.start, first[-1] + 1, first.step)]) if len(ranges) == 1 else cls.from_numbers(chain(*ranges))

    def __len__(self) -> int:
        return self._before[-1]

    def __iter__(self) -> Iterator[int]:
        return chain(*self._ranges)

    def __contains__(self, number: int) -> bool:
        return bool(self.runs) and number in self._ranges[bisect_right(self._starts, number) - 1]

    def __getitem__(self, position: int) -> int:
        run = bisect_right(self._before, position) - 1
        return self._ranges[run][position - self._before[run]]

    def position(self, number: int) -> int:
        run = bisect_right(self._starts, number) - 1
        return self._before[run] + self._ranges[run].index(number)

    def __str__(self) -> str:
        def spelt(run: range) -> str:
            if len(run) < 3 and (len(run) == 1 or run.step > 1):
                return ",".join(map(str, run))
            return f"{run[0]}-{run[-1]}" + (f":{run.step}" if run.step > 1 else "")

        return ",".join(map(spelt, self._ranges))
