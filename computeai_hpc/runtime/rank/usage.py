"""Sample what a job uses on one node."""

import os
import re
import subprocess
import time
from pathlib import Path

from computeai_hpc.common import files, log
from computeai_hpc.common.units import MEGABYTE
from computeai_hpc.runtime.rank.processes import descendants
from computeai_hpc.storage.workspace.samples import UsageSample

_NO_DEVICE = r"No (CUDA|HIP) GPUs are available|no (CUDA|ROCm)-capable device is detected"
# A build for NVIDIA's GPUs also says these on a node that has another maker's.
_NO_CUDA = (
    r"CUDA driver initialization failed|Found no NVIDIA driver|only supported with GPUs, no GPUs found"
    r"|requires at least one CUDA device|No visible GPU devices|CUDA_ERROR_NO_DEVICE"
)
NO_GPUS = f"{_NO_DEVICE}|{_NO_CUDA}"
_QUERY = ["nvidia-smi", "--query-gpu=index,uuid,utilization.gpu,memory.used", "--format=csv,noheader,nounits"]


def _select_rows(table: str, visible: str | None) -> list[list[str]]:
    """Return the rows of the job's own GPUs, each with the four fields that the query names."""
    lines = [line.replace(" ", "").split(",") for line in table.splitlines()]
    rows = [fields for fields in lines if len(fields) == 4]
    if visible is None:
        return rows
    names = visible.split(",")
    if visible and len(rows) <= len(names):
        # Slurm hides the other GPUs here, so the list has only the job's, and is numbered anew.
        return rows
    return [[index, uuid, *rest] for index, uuid, *rest in rows if index in names or uuid in names]


def parse_gpus(table: str, visible: str | None) -> tuple[float | None, int | None]:
    """Return the mean use in percent and the total memory of the GPUs that CUDA_VISIBLE_DEVICES names."""
    rows = _select_rows(table, visible)
    percents = [int(percent) for _, _, percent, _ in rows if percent.isdecimal()]
    megabytes = [int(used) for _, _, _, used in rows if used.isdecimal()]
    mean_percent = sum(percents) / len(percents) if percents else None
    total_memory = sum(megabytes) * MEGABYTE if megabytes else None
    return mean_percent, total_memory


def _measure_gpus() -> tuple[float | None, int | None]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    # Slurm sets the variable for every job that has GPUs.
    if visible == "" or (visible is None and "SLURM_JOB_ID" in os.environ):
        return None, None
    try:
        table = subprocess.check_output(
            _QUERY, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True, timeout=20
        )
    except (FileNotFoundError, PermissionError, subprocess.CalledProcessError):
        return None, None  # The node has no NVIDIA driver.
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("nvidia-smi gave no answer.", error=error)
        return None, None
    return parse_gpus(table, visible)


def misses_gpus_by_mistake(output: str) -> bool:
    """Return whether this output complains of missing GPUs, although the node's are in order."""
    if not re.search(NO_GPUS, output):
        return False
    import shutil  # Every rank imports this module, and few get this far.

    if shutil.which("nvidia-smi"):
        _, memory = _measure_gpus()
        return memory is not None
    return not re.search(_NO_DEVICE, output)


def sample_for_ever(path: Path, launchers: list[int]) -> None:
    """Append samples of what the processes below these launchers use, ever less often as the job goes on."""
    began = time.monotonic()
    sampled_at = began
    cpu_seconds_before = 0.0
    while True:
        time.sleep(min(max(1.0, (sampled_at - began) / 4), 60.0))
        processes = descendants(launchers)
        now = time.monotonic()
        cpu_seconds = sum(process.cpu_seconds for process in processes)
        gpu_percent, gpu_memory = _measure_gpus()
        sample = UsageSample(
            host=os.uname().nodename,
            seconds=round(now - began, 1),
            cpus=round(max(0.0, cpu_seconds - cpu_seconds_before) / (now - sampled_at), 2),
            memory=sum(process.memory for process in processes),
            gpu_percent=gpu_percent,
            gpu_memory=gpu_memory,
        )
        sampled_at = now
        cpu_seconds_before = cpu_seconds
        with log.on_error("A sample of the node's usage could not be written.", OSError):
            files.append(path, sample)
