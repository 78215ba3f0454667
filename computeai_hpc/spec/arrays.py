"""The sections of a plan that describe a job's tasks, and the Slurm arrays that run them."""

from functools import cached_property

import msgspec

from computeai_hpc.spec.search import Draws
from computeai_hpc.spec.tasks import Runs, TaskSet

# This is one value, or else the first number, the count, the step and the width of a range.
AxisItem = str | tuple[int, int, int, int]


class Axis(msgspec.Struct, frozen=True, kw_only=True):
    """The parameter of one --sweep, with its values."""

    name: str
    items: list[AxisItem]


class Sweep(msgspec.Struct, frozen=True, kw_only=True):
    """All of a job's tasks. A plain --array has no parameters."""

    tasks: Runs
    axes: list[Axis] = []
    columns: list[str] = []  # These come from the sweep file or the draws, whose rows are stored beside the plan.
    appended: list[str] = []  # These parameters have no placeholder, so they are added to the command as options.
    draws: Draws | None = None  # A sweep with --trials has these.

    @property
    def names(self) -> list[str]:
        """Return the names of all parameters."""
        return [*self.columns, *(axis.name for axis in self.axes)]


def _divide_rounding_up(count: int, size: int) -> int:
    return (count + size - 1) // size


class Array(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """The tasks of one submission.

    An element is one job of a Slurm array, and runs `pack` tasks: `tasks_per_gpu` at once, and the rest in turn.
    A part is one array, from one sbatch.
    """

    runs: Runs
    pack: int = 1
    tasks_per_gpu: int = 1
    part_size: int | None = None  # None means one array, whose indexes are the tasks' own numbers.
    max_parallel: int | None = None  # This counts tasks, and not elements.
    seconds: int | None = None  # This is the time limit of an element.

    @cached_property
    def tasks(self) -> TaskSet:
        return TaskSet(self.runs)

    @cached_property
    def _task_list(self) -> list[int]:
        return list(self.tasks)

    @property
    def elements(self) -> int:
        """Return the number of elements in all parts together."""
        return _divide_rounding_up(len(self.tasks), self.pack)

    @property
    def turns(self) -> int:
        """Return how many tasks an element runs one after another."""
        return _divide_rounding_up(self.pack, self.tasks_per_gpu)

    @property
    def all_turns(self) -> int:
        """Return the turns of all elements together. Each turn holds the job's resources for one task's time."""
        return _divide_rounding_up(len(self.tasks), self.tasks_per_gpu)

    @property
    def parts(self) -> int:
        """Return the number of parts."""
        if not self.part_size:
            return 1
        return _divide_rounding_up(self.elements, self.part_size)

    def place(self, task: int) -> tuple[int, int]:
        """Return the part that runs a task, and the index of the task's element in that part."""
        if not self.part_size:
            return 0, task
        element = self.tasks.position(task) // self.pack
        return divmod(element, self.part_size)

    def tasks_at(self, part: int, index: int) -> list[int]:
        """Return the tasks that one element runs."""
        if not self.part_size:
            return [index]
        start = (part * self.part_size + index) * self.pack
        stop = min(start + self.pack, len(self.tasks))
        return [self.tasks[position] for position in range(start, stop)]

    def tasks_in(self, part: int, elements: Runs) -> set[int]:
        """Return the tasks of many elements, faster than `tasks_at` would."""
        if not self.part_size:
            return set(TaskSet(elements))
        offset = part * self.part_size
        tasks: set[int] = set()
        for start, stop, step in elements:
            first = (offset + start) * self.pack
            end = (offset + stop) * self.pack
            for turn in range(self.pack):
                tasks.update(self._task_list[first + turn : end : step * self.pack])
        return tasks

    def indexes(self, part: int) -> str:
        """Return the value of sbatch's --array for one part."""
        if not self.part_size:
            return str(self.tasks)
        count = min(self.part_size, self.elements - part * self.part_size)
        return f"0-{count - 1}"
