"""Without Slurm, a supervisor is a detached process on this machine: one for each part of a submission."""

import fcntl
import os
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from computeai_hpc.cluster.schedulers.base import Scheduler
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.storage.workspace.history import JobRecords
from computeai_hpc.storage.workspace.layout import JobFolder
from computeai_hpc.storage.workspace.records import LocalProcess


class LocalScheduler(Scheduler):
    name = "local"
    has_queue = False
    has_compute_nodes = False
    has_accounts = False


def this_process() -> LocalProcess:
    return LocalProcess(os.uname().nodename, os.getpid())


def start(command: list[str], job: JobFolder, request: int, part: int, environ: Mapping[str, str]) -> LocalProcess:
    # The supervisor inherits this lock, which outlives it by nothing: a pid may be given to another process.
    with job.request(request, f"{part}.lock").open("wb") as lock, job.scheduler_log(None).open("ab") as log:
        fcntl.flock(lock, fcntl.LOCK_EX)
        supervisor = subprocess.Popen(
            [*command, str(part)],
            cwd=job.path,
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
    return LocalProcess(os.uname().nodename, supervisor.pid)


def is_alive(job: JobFolder, request: int, part: int) -> bool:
    return _is_locked(job.request(request, f"{part}.lock"))


def has_supervisor(job: JobFolder) -> bool:
    return any(map(_is_locked, job.requests.glob("*.lock")))


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def send(records: JobRecords, request: int, part: int, signal_number: int) -> None:
    for process in records.receipt(request).processes[part : part + 1]:
        if process.host != os.uname().nodename:
            raise ComputeAIError(f"this job runs on {process.host}", fix=f"the same command on {process.host}")
        if is_alive(records.folder, request, part):
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal_number)
