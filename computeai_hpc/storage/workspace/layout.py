"""Where everything is in a workspace."""

import heapq
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from computeai_hpc.common import files, log
from computeai_hpc.common.files import names_in
from computeai_hpc.errors import ComputeAIError

if TYPE_CHECKING:
    from computeai_hpc.storage.workspace.search import SearchRecords

FORMAT = 1
PICKLED_STATE = "submitit_state.pkl"  # In $CHECKPOINT_DIR, this is what a function's checkpoint() has returned.
# The probe gives a task its own version of a linked folder under a name that begins so. It cannot import this module.
OWN_FOLDER_PREFIX = ".own-"


def make_private(folder: Path) -> None:
    """Make a folder that only this user can enter. Raises ComputeAIError if it is another user's."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.getuid():
        raise ComputeAIError(
            f"{folder} belongs to another user",
            "A workspace is private, so each user needs their own.",
            "export COMPUTEAI_WORKSPACE=/a/folder/of/yours",
        )
    if stat.S_IMODE(status.st_mode) & 0o777 != 0o700:
        # This keeps the setgid bit, by which some sites charge files to a group's quota.
        folder.chmod(status.st_mode & stat.S_ISGID | 0o700)


class Workspace:
    """A user's folder on scratch. `durable` is the part that no purge takes, if the site has such a place."""

    def __init__(self, root: Path, durable: Path | None = None) -> None:
        self.root = root
        self.durable = durable or root
        self.datasets = root / "datasets"
        self.code = root / "code"
        self.jobs = root / "jobs"
        self.checkpoints = root / "checkpoints"
        self.snapshots = root / "snapshots"
        self.names = root / "names"  # Each name is a link to its job, because making a link is atomic.
        self.unfinished = root / "unfinished"
        self.uncatalogued = root / "uncatalogued"
        self.services = root / "services"
        self.bad_nodes = root / "bad-nodes"
        self.uploads = root / "uploads"
        self.cache = root / "cache"
        self.toolkits = self.durable / "toolkits"

    @property
    def deployment_names(self) -> Path:
        return self.durable / "deployments" / "names"

    def check_format(self) -> None:
        """Raise ComputeAIError if a newer computeai has written this workspace."""
        for folder in {self.root, self.durable}:
            # Whatever goes on to use an unreadable workspace reports the fault.
            with log.on_error("cannot read the workspace's format", OSError):
                found = files.read_format(folder / "format.json")
                if found > FORMAT:
                    raise ComputeAIError(
                        f"the workspace {folder} was written by a newer computeai",
                        f"It has format {found}; this version reads format {FORMAT}. Nothing was changed.",
                        "upgrade computeai, or export COMPUTEAI_WORKSPACE=/another/folder",
                    )

    def prepare(self) -> None:
        """Make the workspace's folders, unless they exist."""
        for folder in {self.root, self.durable}:
            make_private(folder)
            if not (folder / "format.json").exists():
                files.replace(folder / "format.json", {"format": FORMAT})
        contents = (self.datasets, self.code, self.jobs, self.checkpoints, self.snapshots)
        bookkeeping = (self.bad_nodes, self.names, self.unfinished, self.uncatalogued, self.cache)
        for folder in (*contents, *bookkeeping):
            folder.mkdir(exist_ok=True)

    def job(self, job_id: str) -> "JobFolder":
        return JobFolder(self.jobs / job_id)

    def named(self, name: str) -> "JobFolder | None":
        """Return the job that holds a name, if any does."""
        if "/" in name or not name.isprintable():
            return None
        try:
            return self.job((self.names / name).readlink().name)
        except OSError:  # The name is missing, too long, or no link.
            return None

    def all_jobs(self) -> Iterator["JobFolder"]:
        """Return every job, newest first. An id starts with the time of its submit."""
        return map(self.job, sorted(names_in(self.jobs), reverse=True))

    def recent_jobs(self, count: int) -> list["JobFolder"]:
        """Return the newest `count` jobs and all that are unfinished, newest first."""
        ids = {*heapq.nlargest(count, names_in(self.jobs)), *(job.id for job in self.unfinished_jobs())}
        return [self.job(job_id) for job_id in sorted(ids, reverse=True)]

    def unfinished_jobs(self) -> list["JobFolder"]:
        """Return the jobs that are not yet known to have ended, newest first."""
        ids = {name.partition("@")[0] for name in names_in(self.unfinished)}
        return [self.job(job_id) for job_id in sorted(ids, reverse=True)]


class JobFolder:
    """The paths of one job. docs/files.md says what each holds."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = path.name
        self.workspace = Workspace(path.parent.parent)
        self.spec = path / "spec.json"
        self.requests = path / "requests"
        self.snapshots = path / "snapshots"
        self.rows = path / "sweep.jsonl"
        self.script = path / "script"  # This is the user's own sbatch script, if the job wraps one.
        self.handovers = path / "handovers"
        self.preempted = path / "preempted"  # It names the elements that have asked to be requeued.
        self.tasks = path / "tasks"
        self.checkpoints = self.workspace.checkpoints / self.id
        self.recipe = self.workspace.root / "recipes" / self.id  # A fine-tune or an evaluation has its inputs here.
        self.catalogued = path / "catalogued.json"
        self.uncatalogued = self.workspace.uncatalogued / self.id
        self.overview = self.workspace.cache / "sweeps" / f"{self.id}.json"
        self.followers = path / "followers"  # It names the jobs that come after this one.
        self.met = path / "met"  # It names the jobs that this job comes after, which completed and were removed.

    @property
    def start_files(self) -> Path:
        """Return the folder of a fork's copy of the checkpoint that it starts from."""
        return self.path / "start" / "files"

    @property
    def start_record(self) -> Path:
        return self.path / "start" / "start.json"

    def find_name(self) -> str:
        """Return the name that links to this job, or else its id. This is slow, and meant for a damaged job."""
        for name in names_in(self.workspace.names):
            job = self.workspace.named(name)
            if job and job.id == self.id:
                return name
        return self.id

    @property
    def search(self) -> "SearchRecords":
        from computeai_hpc.storage.workspace.search import SearchRecords

        return SearchRecords(self.path)

    def budget_spent(self, request: int) -> Path:
        """Return the file which says that the budget has no room for more of this submission's tasks."""
        return self.request(request, "spent")

    def inputs(self, request: int) -> Path:
        """Return the folder of links to the datasets and shared code that a submission has pinned."""
        return self.path / "inputs" / str(request)

    def request(self, number: int, suffix: str = "json") -> Path:
        """Return the record of a run, resume or cancel, or with `suffix` a file that belongs to that request."""
        return self.requests / f"{number}.{suffix}"

    def marker(self, request: int) -> Path:
        """Return the file that marks a submission as unfinished.

        Each submission has its own, so that clearing the mark of an ended submission cannot hide a later `resume`.
        """
        return self.workspace.unfinished / f"{self.id}@{request}"

    def handover(self, slurm_id: str) -> Path:
        return self.handovers / f"{slurm_id}.json"

    def scheduler_log(self, slurm_id: str | None) -> Path:
        return self.path / (f"slurm-{slurm_id}.log" if slurm_id else "local.log")

    def steps_log(self, slurm_id: str, task: int) -> Path:
        """Return where srun prints for a task that runs side by side with others."""
        return self.scheduler_log(f"{slurm_id}-{task}")

    def supervisor_log(self, name: str) -> Path:
        """Return where a supervisor logs what it does before its first attempt."""
        return self.path / f"supervisor-{name}.log"

    def task(self, index: int = 0) -> "TaskFolder":
        return TaskFolder(self, index)


class TaskFolder:
    """The paths of one task. A plain job has the single task 0."""

    def __init__(self, job: JobFolder, index: int) -> None:
        self.job = job
        self.index = index
        self.path = job.tasks / str(index)
        self.cwd = self.path / "cwd"
        self.unpacked = self.path / "unpacked.json"  # It names the snapshot that is in cwd.
        self.output = self.path / "output"
        self.checkpoints = job.checkpoints / str(index)
        self.attempts = self.path / "attempts"
        self.set_aside = self.path / "set-aside"
        self.shares_folder = self.path / "shares-folder"  # Another job runs in place in the same folder.
        self.kept = self.path / "kept"
        self.previous = self.path / "previous"
        self.autosaves = self.path / "autosaves"
        self.exports = self.path / "exports"
        # A file on another file system cannot be renamed to those folders, and gets a hidden one of this name.
        self.beside = f".computeai-{job.id}-{index}"

    @property
    def start(self) -> Path:
        """Return where a fork's task has its copy of the checkpoint, if that has no other place."""
        return self.path / "start"

    def attempt(self, number: int) -> "AttemptFolder":
        return AttemptFolder(self.attempts / str(number))

    def attempt_numbers(self) -> list[int]:
        return sorted(int(name) for name in names_in(self.attempts) if name.isdecimal())


class AttemptFolder:
    """The paths of one attempt of a task."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.number = int(path.name)
        self.events = path / "events.jsonl"
        self.closed = path / "closed.json"  # It has the ending, if a later supervisor had to write that.
        self.heartbeat = path / "pulse.json"
        self.setup = path / "setup.sh"
        self.batch_shell = path / "setup-once.sh"
        self.requeue_asked = path / "requeue-asked"  # A function of the Executor has saved itself on SIGUSR2.
        self.successor_asked = path / "successor-asked"  # A deployment's next model does not fit beside its last.
        self.orders = path / "orders.json"
        self.probe = path / "probe"
        self.parsed_options = path / "options.jsonl"  # The probe saw the script's parsers return these values.
        self.timings = path / "timings"
        self.stacks = path / "stacks"
        self.packages = path / "packages"
        self.ray_token = path / "ray-token"
        self.outlook = path / "outlook.json"
        self.supervisor_log = path / "supervisor.log"

    def log(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.log"

    def launcher_log(self, rank: int) -> Path:
        """Return where a rank's launcher logs the errors that it works around. Most launchers never create it."""
        return self.path / f"launcher-{rank}.log"

    def exit(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.exit.json"

    def parsed_metrics(self, rank: int) -> Path:
        return self.path / f"parsed-{rank}.jsonl"

    def logged_metrics(self, rank: int) -> Path:
        return self.path / f"logged-{rank}.jsonl"

    def seen_metrics(self, rank: int) -> Path:
        return self.path / f"seen-{rank}.jsonl"

    def usage(self, node: int) -> Path:
        return self.path / f"usage-{node}.jsonl"
