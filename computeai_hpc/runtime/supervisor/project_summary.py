"""Tell a job's project how the job uses its GPUs, so that `usage` can show idle hours to the other members."""

import os
import pwd
import threading
import time
from pathlib import Path

from computeai_hpc.common import log
from computeai_hpc.runtime.supervisor.idleness import GpuSeconds, Idleness
from computeai_hpc.storage import gpu_hours

# A supervisor may be killed, so it also writes as it goes.
_FIRST_AFTER = 300
_EVERY = 1800
_WRITING_TAKES = 3


class ProjectSummary:
    """Writes from a thread of its own, since a project's folder that hangs must not hold up the job."""

    def __init__(self, project_folder: Path, slurm_id: str, idleness: Idleness) -> None:
        self._project_folder = project_folder
        self._slurm_id = slurm_id
        self._idleness = idleness
        self._written = GpuSeconds()
        self._written_at = time.time()
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Have the rest written, without waiting for that."""
        self._is_over.set()

    def close(self) -> None:
        """Have the rest written, and wait a moment for that."""
        self.finish()
        self._thread.join(_WRITING_TAKES)

    def _run(self) -> None:
        pause = _FIRST_AFTER
        while not self._is_over.wait(pause):
            self._write()
            pause = min(2 * pause, _EVERY)
        self._write()

    def _write(self) -> None:
        """Add what has been measured since the last line. After a failure, the next line covers both stretches."""
        total = self._idleness.total
        if total == self._written:
            return
        now = time.time()
        summary = gpu_hours.GpuSummary(
            slurm_id=self._slurm_id,
            since=round(self._written_at, 1),
            until=round(now, 1),
            gpus=self._idleness.asked,
            measured=round(total.measured - self._written.measured, 1),
            idle=round(total.idle - self._written.idle, 1),
        )
        with log.on_error("The summary of the GPUs' use could not be left in the project's folder.", OSError, KeyError):
            user = os.environ.get("SLURM_JOB_USER") or pwd.getpwuid(os.getuid()).pw_name
            gpu_hours.append(self._project_folder, user, summary)
            self._written = total
            self._written_at = now


def start_summary(template: str | None, slurm_id: str | None, idleness: Idleness) -> ProjectSummary | None:
    """Start the summary, if the job's account has a folder. Only Slurm knows which account is the user's default."""
    account = os.environ.get("SLURM_JOB_ACCOUNT")
    if not (template and slurm_id and account):
        return None
    return ProjectSummary(Path(template.replace("{project}", account)), slurm_id, idleness)
