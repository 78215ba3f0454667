"""What submitit.JobEnvironment() is inside a job, and what SIGTERM does there."""

import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import ClassVar

from submitit.core import utils
from submitit.slurm.slurm import SlurmJobEnvironment

from computeai_hpc.workspace import files


def saved_state() -> Path:
    """Among the checkpoints, where a newer one counts as progress; named so that the function's own come first."""
    return Path(os.environ["CHECKPOINT_DIR"], "submitit_state.pkl")


def _declined() -> None:
    raise utils.UncompletedJobError("Job not requeued because: checkpoint function returned None.")


class ComputeaiJobEnvironment(SlurmJobEnvironment):
    _env: ClassVar[dict[str, str]] = SlurmJobEnvironment._env | {
        "num_tasks": "WORLD_SIZE",
        "num_nodes": "GROUP_WORLD_SIZE",
        "node": "NODE_RANK",
        "global_rank": "RANK",
        "local_rank": "LOCAL_RANK",
    }

    @property
    def job_id(self) -> str:
        """The same in every attempt, even after a resubmission."""
        return os.environ["COMPUTEAI_JOB_ID"]

    @property
    def raw_job_id(self) -> str:
        return os.environ.get("SLURM_JOB_ID") or self.job_id

    def _handle_signals(self, paths: utils.JobPaths, submission: utils.DelayedSubmission) -> None:
        """submitit ignores SIGTERM, which at most sites is all the notice that a preemption gives."""
        if not any(hasattr(submission.function, name) for name in ("checkpoint", "__submitit_checkpoint__")):
            return
        saved = Path(os.environ["COMPUTEAI_ATTEMPT_DIR"], "checkpointed")

        def leave_once_saved() -> None:
            while not saved.exists():
                time.sleep(0.2)
            os._exit(128 + signal.SIGTERM)

        def on_sigterm(*_: object) -> None:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if self.global_rank:  # it goes on, since rank 0's checkpoint() may need it to
                return threading.Thread(target=leave_once_saved, daemon=True).start()
            following = submission._checkpoint_function() or utils.DelayedSubmission(_declined)
            with files.draft(saved_state()) as draft:  # submitit's own way fails for good once it has been killed
                following.dump(draft)
                draft.replace(saved_state())
            saved.touch()
            sys.exit(128 + signal.SIGTERM)

        signal.signal(signal.SIGTERM, on_sigterm)
