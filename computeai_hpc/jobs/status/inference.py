"""How far an `infer` job has come, over all of its shards."""

import msgspec

from computeai_hpc.cluster.schedulers.slurm.states import JobState
from computeai_hpc.common import files
from computeai_hpc.common.units import format_duration, plural
from computeai_hpc.jobs.status.task_state import TaskState
from computeai_hpc.spec.job_kinds import INFERS
from computeai_hpc.storage.workspace.history import TaskRecords


class RowProgress(msgspec.Struct, frozen=True, kw_only=True):
    """The rows of an `infer` job, or of one shard."""

    rows: int | None = None  # It is None until they have been counted.
    done: int = 0  # Bad rows are among these.
    bad: int = 0
    rows_per_second: float | None = None
    seconds_left: float | None = None
    dataset: str | None = None  # This version holds the results.

    def describe(self) -> str:
        if self.rows is None:
            return "the rows have not been counted yet"
        parts = [f"{self.done:,} of {plural(self.rows, 'row')} ({100 * self.done // self.rows if self.rows else 100}%)"]
        if self.bad:
            parts.append(f"{self.bad:,} bad")
        if self.rows_per_second:
            digits = 0 if self.rows_per_second >= 10 else 2
            parts.append(f"{self.rows_per_second:,.{digits}f} a second")
        if self.seconds_left is not None:
            parts.append(f"{format_duration(max(self.seconds_left, 1))} left")
        return ", ".join(parts)


def report_rows(tasks: list[tuple[TaskRecords, TaskState]], is_whole_job: bool) -> RowProgress | None:
    """Add up the shards' records, if the job is that of `infer`. The time left is at the pace of those that run."""
    first = tasks[0][0]
    if INFERS not in first.plan.program.variables:
        return None
    from computeai_hpc.storage.inference.records import InferenceFolder

    folder = InferenceFolder(first.folder)
    indexes = first.records.tasks if is_whole_job else [first.index]
    shards = {index: progress for index in indexes if (progress := folder.read_progress(index))}
    if not shards:
        return RowProgress()
    example = next(iter(shards.values()))
    rows = sum(example.counts) if is_whole_job else example.rows
    done = sum(progress.done for progress in shards.values())
    attempts = {task.index: task.last.number for task, state in tasks if task.last and state.state is JobState.RUNNING}
    running = [shard for index, shard in shards.items() if shard.attempt == attempts.get(index) and shard.is_under_way]
    rate = sum(progress.rate for progress in running)
    seconds_left = None
    if running:
        slowest = max((progress.rows - progress.done) / progress.rate for progress in running)
        seconds_left = round(max(slowest, (rows - done) / rate), 1)
    return RowProgress(
        rows=rows,
        done=done,
        bad=sum(progress.bad for progress in shards.values()),
        rows_per_second=rate or None,
        seconds_left=seconds_left,
        dataset=files.read_if_whole(folder.published, str),
    )
