"""The options of a whole sweep, some of whose tasks may have been resumed with others."""

from msgspec.structs import replace

from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.workspace.history import TaskRecords, find_latest


def find_common(tasks: list[TaskRecords]) -> TaskRecords:
    """Return a task as it was after the latest submission that covered all of these tasks."""
    shared = set(tasks[0].submissions).intersection(*(task.submissions for task in tasks))
    number = max(shared)
    return find_latest(
        task if task.number == number else TaskRecords(task.records, task.index, number) for task in tasks
    )


def _describe_request(task: TaskRecords) -> tuple[object, ...]:
    """Return what a task was asked to do, without the options that every resume spells anew."""
    spec = replace(task.submission.spec, data=None, model=None, account=None, after=None)
    return spec, task.submission.words, task.plan.inputs, task.plan.code.snapshot


def note_changed_tasks(tasks: list[TaskRecords], common: TaskRecords) -> list[str]:
    """Return a note on the tasks that have since been resumed with something other than `common` has."""
    usual = _describe_request(common)
    changed = [task.index for task in tasks if task.number > common.number and _describe_request(task) != usual]
    if not changed:
        return []
    names = f"{common.job.name}/{TaskSet.from_numbers(changed)}"
    return [f"What a resume has changed only for {names} is left out. Name one such task to get its own options."]
