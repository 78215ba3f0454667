"""computeai_hpc.Executor. submitit imports this for every user of AutoExecutor, so it starts light."""

import os
import shlex
import sys
from pathlib import Path
from typing import Any

import submitit
from submitit.auto import auto
from submitit.core import utils

from computeai_hpc.executor import bundle
from computeai_hpc.executor.job import Job

_CONSTRUCTOR = ("max_num_timeout", "max_pickle_size_gb", "python")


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
        super().__init__(folder)
        self.max_num_timeout, self.max_pickle_size_gb, self.python = max_num_timeout, max_pickle_size_gb, python
        self.cluster = self.name()
        for key, value in prefixed.items():
            prefix, _, name = key.partition("_")
            if prefix in ("slurm", "computeai") and name in _CONSTRUCTOR:
                setattr(self, name, value)
            elif prefix not in ("local", "debug"):
                raise TypeError(f"Executor() got an unexpected keyword argument {key!r}")

    @classmethod
    def name(cls) -> str:
        return "computeai"

    @classmethod
    def affinity(cls) -> int:
        """Never chosen by AutoExecutor unasked."""
        return -1

    def _internal_update_parameters(self, **kwargs: Any) -> None:
        from computeai_hpc.executor import parameters

        self.parameters.update(parameters.normalised(kwargs))

    def _internal_process_submissions(
        self, delayed_submissions: list[utils.DelayedSubmission]
    ) -> list[submitit.Job[Any]]:
        from computeai_hpc.errors import ComputeAIError

        try:
            return self._submit(delayed_submissions)
        except ComputeAIError as error:
            raise utils.FailedSubmissionError(str(error)) from None

    def _submit(self, submissions: list[utils.DelayedSubmission]) -> list[submitit.Job[Any]]:
        from msgspec.structs import replace

        from computeai_hpc.client import Client
        from computeai_hpc.errors import InputError
        from computeai_hpc.executor import parameters
        from computeai_hpc.jobs.submission.naming import new_id
        from computeai_hpc.jobs.submission.submit import NameInUseError
        from computeai_hpc.spec.job import JobSpec, overlay

        can_save = all(
            hasattr(s.function, "checkpoint") or hasattr(s.function, "__submitit_checkpoint__") for s in submissions
        )
        spec = parameters.to_spec(self.parameters, slices=self.max_num_timeout + 1 if can_save else 1)
        client, job_id, count = Client(dict(os.environ)), new_id(), len(submissions)
        # Written before sbatch, so that the job needs nothing more of this process.
        path = utils.JobPaths.get_first_id_independent_folder(self.folder) / f"{job_id}.pickles"
        bundle.write(path, submissions, self.max_pickle_size_gb * 2**30)
        python = shlex.split(self.python) if self.python else [sys.executable]
        command = [*python, "-u", "-m", "computeai_hpc.executor.worker", str(self.folder), str(path)]
        command += ["--merge"] * bool(self.parameters.get("stderr_to_stdout"))
        command += [f"--imports={folder}" for folder in _folder_of_the_script()]
        spec = overlay(spec, JobSpec(command=command, launcher="torch"))
        if count > 1:
            spec = overlay(JobSpec(max_parallel=min(count, self.parameters.get("array_parallelism", 256))), spec)
            spec = overlay(spec, JobSpec(array=f"0-{count - 1}"))
        else:
            spec = replace(spec, pack=None, max_parallel=None)
        while True:
            name = client.jobs.free_name(self.parameters.get("job_name", "submitit"))
            try:
                plan = client.jobs.submit(replace(spec, name=name), os.getcwd(), job_id).plan
                break
            except NameInUseError:
                continue  # by a submit that raced ours
            except InputError:
                path.unlink()
                raise
        ranks, jobs = range(plan.allocation.ranks), list[submitit.Job[Any]]()
        for index, lasting_id in enumerate(client.jobs.lasting_ids(job_id)):
            jobs.append(Job[Any](self.folder, lasting_id, ranks).attach(job_id, index if count > 1 else None, path))
        return jobs


def _folder_of_the_script() -> list[str]:
    """Return the folder that Python put on its path for the submitting script, whose modules a pickle may name."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    folder = script and os.path.dirname(os.path.realpath(script))
    return [folder] if folder and folder in sys.path else []


def _let_slurm_parameters_through() -> None:
    """AutoExecutor drops every slurm_* parameter unless the cluster is "slurm", and has no hook against it."""
    construct, update = auto.flexible_init, auto.AutoExecutor._internal_update_parameters

    def flexible_init(cls: type[submitit.Executor], folder: str | Path, **kwargs: Any) -> submitit.Executor:
        return cls(folder, **kwargs) if issubclass(cls, Executor) else construct(cls, folder, **kwargs)

    def update_parameters(self: auto.AutoExecutor, **kwargs: Any) -> None:
        if isinstance(self._executor, Executor):
            self._executor._internal_update_parameters(**kwargs)
        else:
            update(self, **kwargs)

    auto.flexible_init = flexible_init
    auto.AutoExecutor._internal_update_parameters = update_parameters  # type: ignore[method-assign]


_let_slurm_parameters_through()
