"""computeai_hpc.Executor. submitit imports this for every user of AutoExecutor, so most imports wait for a submit."""

import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import submitit
from submitit.core import utils

from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.executor import auto_executor, bundle
from computeai_hpc.executor.job import Job

if TYPE_CHECKING:
    from computeai_hpc.client import Client
    from computeai_hpc.spec.job import JobSpec
    from computeai_hpc.spec.plan import Plan

_CONSTRUCTOR_PARAMETERS = ("max_num_timeout", "max_pickle_size_gb", "python")
_DEFAULT_ARRAY_PARALLELISM = 256  # This is submitit's own default.


class Executor(submitit.Executor):
    """Takes the parameters of AutoExecutor and of SlurmExecutor, and options of `computeai run` such as retries."""

    job_class = Job

    def __init__(
        self,
        folder: str | Path,
        max_num_timeout: int = 3,
        max_pickle_size_gb: float = 1.0,
        python: str | None = None,
        **prefixed: Any,
    ) -> None:
        """Take SlurmExecutor's arguments, also under AutoExecutor's names, such as slurm_max_num_timeout."""
        super().__init__(folder)
        self.max_num_timeout = max_num_timeout
        self.max_pickle_size_gb = max_pickle_size_gb
        self.python = python
        self.cluster = self.name()
        for key, value in prefixed.items():
            prefix, _, name = key.partition("_")
            if prefix in ("slurm", "computeai") and name in _CONSTRUCTOR_PARAMETERS:
                setattr(self, name, value)
            elif prefix not in ("local", "debug"):
                raise TypeError(f"Executor() got an unexpected keyword argument {key!r}")

    @classmethod
    def name(cls) -> str:
        return "computeai"

    @classmethod
    def affinity(cls) -> int:
        """Return a rank so low that AutoExecutor never chooses this executor unasked."""
        return -1

    def _internal_update_parameters(self, **kwargs: Any) -> None:
        from computeai_hpc.executor import parameters

        self.parameters.update(parameters.normalise(kwargs))

    def _internal_process_submissions(
        self, delayed_submissions: list[utils.DelayedSubmission]
    ) -> list[submitit.Job[Any]]:
        try:
            return self.submit_labelled(delayed_submissions, {})[1]
        except ComputeAIError as error:
            raise utils.FailedSubmissionError(str(error)) from None

    def submit_labelled(
        self, submissions: list[utils.DelayedSubmission], labels: dict[str, list[str]]
    ) -> tuple[str, list[submitit.Job[Any]]]:
        """Submit the functions as one job. Each label has a value for each function, and shows as a parameter.

        Return the job's name, and submitit's job for each function. Raise ComputeAIError if the submit fails.
        """
        from computeai_hpc.client import Client
        from computeai_hpc.executor import parameters
        from computeai_hpc.executor.environment import has_checkpoint_method
        from computeai_hpc.jobs.submission.naming import new_id

        can_save = all(has_checkpoint_method(submission.function) for submission in submissions)
        spec = parameters.to_spec(self.parameters, slices=self.max_num_timeout + 1 if can_save else 1)
        client = Client(dict(os.environ))
        job_id = new_id()
        # The pickles are written before sbatch, so that the job needs nothing more of this process.
        pickles = utils.JobPaths.get_first_id_independent_folder(self.folder) / f"{job_id}.pickles"
        bundle.write(pickles, submissions, self.max_pickle_size_gb * 2**30)
        spec = self._add_tasks(spec, pickles, len(submissions))
        try:
            plan = self._submit_under_free_name(client, spec, job_id, labels)
        except InputError:
            pickles.unlink()
            raise
        jobs: list[submitit.Job[Any]] = []
        for index, lasting_id in enumerate(client.jobs.lasting_ids(job_id)):
            task = index if len(submissions) > 1 else None
            job = Job[Any](self.folder, lasting_id, range(plan.allocation.ranks))
            jobs.append(job.attach(job_id, task, pickles))
        return plan.name, jobs

    def _add_tasks(self, spec: "JobSpec", pickles: Path, count: int) -> "JobSpec":
        """Return the spec with the worker as its command, and as an array if there are several functions."""
        from msgspec.structs import replace

        from computeai_hpc.spec.job import JobSpec, overlay

        spec = overlay(spec, JobSpec(command=self._make_worker_command(pickles), launcher="torch"))
        if count <= 1:
            return replace(spec, pack=None, tasks_per_gpu=None, max_parallel=None)
        parallelism = self.parameters.get("array_parallelism", _DEFAULT_ARRAY_PARALLELISM)
        spec = overlay(JobSpec(max_parallel=min(count, parallelism)), spec)
        return overlay(spec, JobSpec(array=f"0-{count - 1}"))

    def _make_worker_command(self, pickles: Path) -> list[str]:
        python = shlex.split(self.python) if self.python else [sys.executable]
        command = [*python, "-u", "-m", "computeai_hpc.executor.worker", str(self.folder), str(pickles)]
        if self.parameters.get("stderr_to_stdout"):
            command.append("--merge")
        script_folder = _locate_script_folder()
        if script_folder:
            command.append(f"--imports={script_folder}")
        return command

    def _submit_under_free_name(
        self, client: "Client", spec: "JobSpec", job_id: str, labels: dict[str, list[str]]
    ) -> "Plan":
        from msgspec.structs import replace

        from computeai_hpc.jobs.submission.job_files import NameInUseError

        while True:
            name = client.jobs.free_name(self.parameters.get("job_name", "submitit"))
            with suppress(NameInUseError):  # Another submit has taken the name just now.
                return client.jobs.submit(replace(spec, name=name), os.getcwd(), job_id, labels=labels).plan


def _locate_script_folder() -> str | None:
    """Return the folder that Python put on its path for the submitting script, whose modules a pickle may name."""
    script: str | None = getattr(sys.modules["__main__"], "__file__", None)
    if not script:
        return None
    folder = os.path.dirname(os.path.realpath(script))
    return folder if folder in sys.path else None


# submitit imports its plugins when the first AutoExecutor is made, just before it calls the functions that this wraps.
auto_executor.let_slurm_parameters_through(Executor)
