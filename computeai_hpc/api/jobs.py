"""A job, a sweep, or one task of a sweep."""

from __future__ import annotations

from collections import deque
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack

from computeai_hpc.api import conversion
from computeai_hpc.api.connection import open_client, warn
from computeai_hpc.api.options import PathText, ResumeOptions, RunOptions, Several, SeveralPaths, Words
from computeai_hpc.client import log_reading, metric_records, waiting
from computeai_hpc.client.arguments import new_job_id
from computeai_hpc.client.text import jobs as job_text
from computeai_hpc.common.units import plural
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.spec.values import Value, parse_value

if TYPE_CHECKING:
    from computeai_hpc.client.types import CheckpointReport, JobDiff, JobStatus, MetricsSource, Submitted, VersionInfo


class JobFailedError(ComputeAIError):
    """A job has ended without completing."""


class JobHandle:
    """A job, a sweep, or one task of a sweep. Get one from `Cluster.run` or `Cluster.job`.

    It holds only names, so every answer is current, and it can be pickled or shared between threads.
    """

    def __init__(self, cluster: str, job_id: str, name: str, notes: list[str] | None = None) -> None:
        self._cluster = cluster
        self.id = job_id
        self.name = name
        self.notes = notes or []  # The command line prints these after a submit.

    def __repr__(self) -> str:
        return f"<Job {self.name}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JobHandle) and (self._cluster, self.id) == (other._cluster, other.id)

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def reference(self) -> str:
        """Return what stands for the job in an option such as `after`. A name may be another job's, or a model's."""
        return self.id

    def status(self) -> JobStatus:
        """Return all that `computeai status --json` gives. If Slurm is out of reach, `query_error` says so."""
        with open_client(self._cluster) as client:
            return client.jobs.status(self.id)

    def _read_brief_status(self) -> JobStatus:
        with open_client(self._cluster) as client:
            return client.jobs.status(self.id, brief=True)

    @property
    def state(self) -> str:
        """Return the present state, such as PENDING, RUNNING, COMPLETED, STOPPED, FAILED or CANCELLED."""
        status = self._read_brief_status()
        waiting.raise_if_query_failed([status])
        return str(status.state)

    @property
    def parameters(self) -> dict[str, Value]:
        """Return the values that its sweep gives this task, with numbers as numbers."""
        return {name: parse_value(text) for name, text in self._read_brief_status().parameters.items()}

    def wait(self, timeout: float | str | timedelta | None = None, *, check: bool = False) -> str:
        """Wait for the job to end, through any interruptions, and return its state.

        After `timeout`, where a number is seconds, this raises WaitTimeoutError and the job goes on. With `check`, it
        raises JobFailedError unless the job has completed, as `computeai wait` exits with 1.
        """
        deadline = conversion.to_deadline(timeout)
        with open_client(self._cluster) as client:
            status = deque(waiting.poll_status(client, self.id, warn, deadline), maxlen=1)[0]
        waiting.raise_if_unfinished(status)
        if check and status.state != "COMPLETED":
            lines = [job_text.format_failure_tail(status), *job_text.format_task_failures(status)]
            raise JobFailedError(job_text.format_headline(status), "\n".join(filter(None, lines)), status.next or "")
        return str(status.state)

    def why(self) -> str:
        """Explain why the job waits, or why each attempt ended."""
        with open_client(self._cluster) as client:
            return "\n".join(job_text.format_explanation(client.jobs.why(self.id)))

    def logs(self, *, attempt: int | None = None, rank: int = 0, role: str | None = None) -> str:
        """Return what one rank has written so far, in each attempt in turn or in the given one."""
        rank = conversion.to_kind(rank, "rank", int)
        if rank < 0:
            raise InputError(f"there is no rank {rank}", "Ranks are counted from 0.")
        text = bytearray()
        with open_client(self._cluster) as client:
            status = log_reading.read_single_task(client, self.id)
            if role is not None:
                rank = log_reading.find_rank_in_job(status, role, rank)
            follower = log_reading.LogFollower(client, rank, 1, lambda _, data: text.extend(data))
            if attempt is None:
                follower.catch_up(status)
            else:
                follower.catch_up_attempt(status.id, conversion.to_kind(attempt, "attempt", int))
        return text.decode(errors="replace")

    def metrics(
        self,
        *,
        by: Literal["epoch", "step"] | None = None,
        sort: str | None = None,
        source: MetricsSource | None = None,
        usage: bool = False,
    ) -> list[dict[str, Any]]:
        """Return the rows of `computeai metrics`, which `pandas.DataFrame` takes as they are.

        A job has a row for each epoch or step. A sweep has a row for each task, the best first, or with `by` the rows
        of all its tasks. A sweep's rows have its parameters as columns.
        """
        query = metric_records.MetricsQuery(
            plot=None,
            by=conversion.to_choice(by, "by", ("epoch", "step")),
            sort=conversion.to_text_or_none(sort, "sort"),
            source=conversion.to_choice(source, "source", metric_records.SOURCES),
            usage=usage,
        )
        with open_client(self._cluster) as client:
            status = client.jobs.status(self.id)
            records = metric_records.read(client, [status], query).records
            if not all(task.parameters for task in status.tasks):  # A sampler may have drawn more values meanwhile.
                status = client.jobs.status(self.id)
        return _add_parameters(records, {task.name: task.parameters for task in status.tasks})

    def checkpoints(self) -> list[CheckpointReport]:
        """Return the checkpoints, oldest first, as `computeai checkpoints --json` gives them."""
        with open_client(self._cluster) as client:
            return client.jobs.checkpoints(self.id)

    def model(self) -> VersionInfo:
        """Return the version that the completed job's model has become in the registry."""
        with open_client(self._cluster) as client:
            status = client.jobs.status(self.id)
            version = client.models.item(status.model) if status.model else None
        # A sweep's model is that of its best task alone.
        if version and version.lineage and version.lineage.attempt.startswith(f"{self.id}/"):
            return version
        detail = "\n".join([job_text.format_headline(status), *status.warnings])
        raise ComputeAIError(f"{self.name} has no model in the registry", detail, "cluster.models.add(job)")

    def dataset(self) -> VersionInfo:
        """Return the version that holds the results of a completed `infer` job."""
        with open_client(self._cluster) as client:
            status = client.jobs.status(self.id)
            if status.progress and status.progress.dataset:
                return client.datasets.item(status.progress.dataset)
        detail = "\n".join([job_text.format_headline(status), *status.warnings])
        raise ComputeAIError(f"{self.name} has made no dataset", detail, "job.wait(check=True), on a job of infer")

    def get(self, paths: SeveralPaths = (), *, output: PathText | None = None, force: bool = False) -> Path:
        """Copy the job's outputs, or those that match `paths`, to a folder on this machine, and return the folder.

        The default is ./NAME. A repeat copies only what is missing or has changed.
        """
        folder = conversion.to_folder(self.name if output is None else output, "output")
        with open_client(self._cluster) as client:
            result = client.results.get(self.id, folder, conversion.to_texts(paths, "paths"), bool(force))
        for note in result.notes:
            warn(note)
        if result.missed:
            title = f"the job kept changing {result.missed[0]}"
            raise ComputeAIError(title, f"{plural(len(result.missed), 'file')} could not be copied.", "get() again")
        return Path(folder)

    def diff(self, other: JobHandle | str) -> JobDiff:
        """Return how another job differs from this one, as `computeai diff --json` gives it. This job is `a`."""
        reference = other.id if isinstance(other, JobHandle) else conversion.to_text(other, "other")
        with open_client(self._cluster) as client:
            return client.results.diff(self.id, reference)

    def tasks(self) -> list[JobHandle]:
        """Return a sweep's tasks, in the order of their numbers. Any other job is its own only task."""
        tasks = self.status().tasks
        return [JobHandle(self._cluster, f"{self.id}/{task.task}", task.name) for task in tasks] or [self]

    def best(self, sort: str | None = None) -> JobHandle:
        """Return the task that `metrics` ranks first so far. `sort` is METRIC, METRIC:min or METRIC:max."""
        with open_client(self._cluster) as client:
            name = metric_records.find_best(client.jobs.scores(self.id), conversion.to_text_or_none(sort, "sort")).name
        if name == self.name:
            return self
        return JobHandle(self._cluster, f"{self.id}/{name.partition('/')[2]}", name)

    def cancel(self) -> None:
        """Stop the job, until it is resumed. Its files stay."""
        with open_client(self._cluster) as client:
            client.jobs.cancel(self.id)

    def resume(
        self,
        args: Words = (),
        *,
        fresh_code: bool = False,
        failed: bool = False,
        stopped: bool = False,
        **options: Unpack[ResumeOptions],
    ) -> None:
        """Continue the ended job from its checkpoint. `args` are added to its command, and options replace its own."""
        conversion.check_names(options, ResumeOptions.__annotations__)
        changes = conversion.make_spec(options, conversion.to_words(args, "args"))
        with open_client(self._cluster) as client:
            submitted = client.jobs.resume(self.id, changes, bool(fresh_code), bool(failed), only_stopped=bool(stopped))
        self.notes = list_notes(submitted)

    def rerun(
        self,
        args: Words = (),
        *,
        same_code: bool = False,
        replace_args: bool = False,
        unset: Several | None = None,
        **options: Unpack[RunOptions],
    ) -> JobHandle:
        """Submit a new job with this job's options and the changes given, as `computeai rerun` does.

        Each option in `args` replaces the script's argument of that name, or else is added.
        """
        conversion.check_names(options, RunOptions.__annotations__)
        changes = conversion.make_spec(options, conversion.to_words(args, "args"))
        left_out = conversion.to_texts(unset, "unset")
        with open_client(self._cluster) as client:
            new = client.jobs.rerun(self.id, changes, new_job_id(), bool(same_code), bool(replace_args), left_out)
        return JobHandle(self._cluster, new.id, new.name, list_notes(new))

    def remove(self) -> None:
        """Delete the ended job, with its logs, outputs and checkpoints. Nobody is asked."""
        with open_client(self._cluster) as client:
            client.jobs.remove(self.id)


def list_notes(submitted: Submitted) -> list[str]:
    """Return what the command line prints as notes after a submit."""
    return [*submitted.plan.notes, *submitted.said.splitlines()]


def _add_parameters(records: list[dict[str, Any]], by_task: dict[str, dict[str, str]]) -> list[dict[str, Any]]:
    """Return a sweep's rows with their tasks' parameters, as numbers. A column that holds anything else is kept."""
    pairs = [(record, by_task.get(record["job"], {})) for record in records]
    taken = {name for record, given in pairs for name, text in given.items() if record.get(name, text) != text}
    return [
        record | {f"given_{name}" if name in taken else name: parse_value(text) for name, text in given.items()}
        for record, given in pairs
    ]
