"""What submitit.JobEnvironment() is inside a job, and what SIGTERM and SIGUSR2 do there."""

import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import ClassVar, NoReturn

from submitit.core import utils
from submitit.slurm.slurm import SlurmJobEnvironment

from computeai_hpc.common import files
from computeai_hpc.storage.workspace.layout import PICKLED_STATE, AttemptFolder


class FailedWithResult(Exception):
    """A function raises this from its error, to fail its task and still give its caller a result."""

    def __init__(self, result: object) -> None:
        super().__init__()
        self.result = result


def locate_saved_state() -> Path:
    """Return the file for what the function's checkpoint() has returned.

    It lies among the checkpoints, where a newer file counts as progress. Its name ranks it below the function's own.
    """
    return Path(os.environ["CHECKPOINT_DIR"], PICKLED_STATE)


def has_checkpoint_method(function: object) -> bool:
    """Return whether submitit can ask this callable to save itself."""
    return hasattr(function, "checkpoint") or hasattr(function, "__submitit_checkpoint__")


def _declined() -> NoReturn:
    # Pickles of waiting jobs name this function, so it keeps its name and its module.
    raise utils.UncompletedJobError("Job not requeued because: checkpoint function returned None.")


class ComputeaiJobEnvironment(SlurmJobEnvironment):
    """What submitit.JobEnvironment() returns inside a job. It reads the ranks from the launcher's variables."""

    _env: ClassVar[dict[str, str]] = SlurmJobEnvironment._env | {
        "num_tasks": "WORLD_SIZE",
        "num_nodes": "GROUP_WORLD_SIZE",
        "node": "NODE_RANK",
        "global_rank": "RANK",
        "local_rank": "LOCAL_RANK",
    }

    @property
    def job_id(self) -> str:
        """Return an id that is the same in every attempt, even after a resubmission."""
        return os.environ["COMPUTEAI_JOB_ID"]

    @property
    def raw_job_id(self) -> str:
        return os.environ.get("SLURM_JOB_ID") or self.job_id

    def _handle_signals(self, paths: utils.JobPaths, submission: utils.DelayedSubmission) -> None:
        """Save on SIGTERM too. submitit ignores it, but at most sites it is all the notice that a preemption gives."""
        handlers = _SignalHandlers(submission, self.global_rank)
        if handlers.can_save:
            signal.signal(signal.SIGTERM, handlers.on_sigterm)
        signal.signal(self._usr_sig(), handlers.on_requeue_signal)


class _SignalHandlers:
    """Calls the function's checkpoint() on a signal.

    Forked workers inherit the handlers, with a stale copy of the function, so only the first process acts on them.
    """

    def __init__(self, submission: utils.DelayedSubmission, rank: int) -> None:
        self.can_save = has_checkpoint_method(submission.function)
        self._submission = submission
        self._rank = rank
        self._pid = os.getpid()
        self._attempt = AttemptFolder(Path(os.environ["COMPUTEAI_ATTEMPT_DIR"]))
        self._saved_mark = self._attempt.path / "checkpointed"
        self._is_leaving = False

    def on_sigterm(self, *_: object) -> None:
        if os.getpid() != self._pid:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        if self._is_leaving:
            return
        self._is_leaving = True
        if self._rank:
            # This rank goes on, since rank 0's checkpoint() may need it to.
            threading.Thread(target=self._leave_once_saved, daemon=True).start()
            return
        following = self._submission._checkpoint_function()
        self._save_and_leave(following or utils.DelayedSubmission(_declined))

    def on_requeue_signal(self, number: int, _: object) -> None:
        if os.getpid() != self._pid or self._rank or self._is_leaving:
            return
        self._is_leaving = True
        following = self._submission._checkpoint_function() if self.can_save else self._submission
        if following is None:
            _declined()
        self._attempt.requeue_asked.touch()
        if not self.can_save:
            sys.exit(128 + number)
        self._save_and_leave(following)

    def _save_and_leave(self, following: utils.DelayedSubmission) -> NoReturn:
        # submitit's own way of saving fails for good once a process has been killed in the middle of it.
        with files.draft(locate_saved_state()) as draft:
            following.dump(draft)
            draft.replace(locate_saved_state())
        self._saved_mark.touch()
        sys.exit(128 + signal.SIGTERM)

    def _leave_once_saved(self) -> None:
        # NFS would remember that the name is missing, while a listing is always fresh.
        while self._saved_mark.name not in files.names_in(self._attempt.path):
            time.sleep(0.2)
        os._exit(128 + signal.SIGTERM)
