"""Write an update into the files of a submission, which are what supervisors, successors and `resume` read."""

from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from computeai_hpc.common import files
from computeai_hpc.errors import InputError
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Plan
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder, Workspace
from computeai_hpc.storage.workspace.records import Submission
from computeai_hpc.storage.workspace.updates import Replaced


class Rewrite(NamedTuple):
    """A submission, and what it is to become."""

    job: JobFolder
    number: int
    before: Submission
    time: float
    spec: JobSpec
    plan: Plan
    script: bytes

    @property
    def kept_suffix(self) -> str:
        """Return the suffix under which the present sbatch file is kept."""
        return f"before-{len(self.before.replaced) + 1}.sbatch"


def can_be_read_by_job(workspace: Workspace, task: TaskRecords) -> bool:
    """Return whether the job's copy of the package knows of updates."""
    bundle = workspace.toolkits / (task.submission.toolkit or "")
    return (bundle / "computeai_hpc/storage/workspace/updates.py").exists()


def claim(rewrite: Rewrite) -> None:
    """Keep the present sbatch file under another name. Only one of two updates at once gets that name."""
    job = rewrite.job
    kept = job.request(rewrite.number, rewrite.kept_suffix)
    try:
        kept.hardlink_to(job.request(rewrite.number, "sbatch"))
    except FileExistsError:
        name = rewrite.plan.name
        detail = f"If no other command is at work, one was killed, and has left {kept}."
        raise InputError(f"another command is changing {name}", detail, "again, or delete that file") from None


def write(rewrite: Rewrite, changed: set[int], is_unconfirmed: bool) -> None:
    """Give these tasks the new request. The submission's other tasks keep the one that they have."""
    before = rewrite.before
    with_newest = set(before.plan.array.tasks) if before.plan.array else set()
    replaced = []
    for earlier in before.replaced:
        keeping = set(TaskSet(earlier.tasks))
        with_newest -= keeping
        replaced.append(replace(earlier, tasks=TaskSet.from_numbers(keeping - changed).runs))
    newest = Replaced(
        time=rewrite.time,
        spec=before.spec,
        plan=before.plan,
        script=rewrite.kept_suffix,
        tasks=TaskSet.from_numbers(with_newest - changed).runs,
        is_unconfirmed=is_unconfirmed,
    )
    _replace_bytes(rewrite.job.request(rewrite.number, "sbatch"), rewrite.script)
    after = replace(before, spec=rewrite.spec, plan=rewrite.plan, replaced=[*replaced, newest])
    files.replace(rewrite.job.request(rewrite.number), after)


def restore(rewrite: Rewrite) -> None:
    """Put the submission's files back as they were before `claim`."""
    job = rewrite.job
    kept = job.request(rewrite.number, rewrite.kept_suffix)
    files.replace(job.request(rewrite.number), rewrite.before)
    kept.replace(job.request(rewrite.number, "sbatch"))
    kept.unlink(missing_ok=True)  # A rename does nothing if both names are links to one file.


def _replace_bytes(path: Path, data: bytes) -> None:
    with files.draft(path) as temporary:
        temporary.write_bytes(data)
        temporary.replace(path)
