"""Read what the scheduler has printed during the present attempt."""

import os
import re
from pathlib import Path

from computeai_hpc.common import files, log


class SchedulerLog:
    """The file that takes the supervisor's stderr, and with it the messages of Slurm and srun."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.start = 0  # The present attempt's part of the file begins at this offset.

    def begin_attempt(self) -> None:
        self.start = files.size(self.path)

    def read(self) -> str:
        """Return the end of the present attempt's part."""
        # A broken mount must not keep the job from its requeue.
        with log.on_error("The scheduler's log could not be read.", OSError):
            return files.read_end(self.path, self.start)
        return ""


class UserScriptLog(SchedulerLog):
    """The stderr that a user's own sbatch script has chosen, where Slurm's messages lie among other lines."""

    def __init__(self, slurm_job_id: str) -> None:
        super().__init__(Path(os.path.realpath("/proc/self/fd/2")))
        self._about_this_job = re.compile(rf"^.*(?:\*\*\* JOB {slurm_job_id} |Exceeded job memory limit).*$", re.M)

    def read(self) -> str:
        """Return only Slurm's lines about this job.

        The rest is the script's output, the endings of its steps, and the lines of other elements that share the file.
        """
        return "\n".join(self._about_this_job.findall(super().read()))
