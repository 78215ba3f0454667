"""Sample what a job uses on one node."""

import os
import re
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from computeai_hpc.common import files
from computeai_hpc.common.units import MEGABYTE
from computeai_hpc.runtime.rank.processes import descendants
from computeai_hpc.storage.workspace.records import UsageSample

_NO_DEVICE = r"No (CUDA|HIP) GPUs are available|no (CUDA|ROCm)-capable device is detected"
# A build for NVIDIA's GPUs also says these on a node that has another maker's.
_NO_CUDA = (
    r"CUDA driver initialization failed|Found no NVIDIA driver|only supported with GPUs, no GPUs found"
    r"|requires at least one CUDA device|No visible GPU devices|CUDA_ERROR_NO_DEVICE"
)
NO_GPUS = f"{_NO_DEVICE}|{_NO_CUDA}"
_QUERY = ["--query-gpu=index,uuid,utilization.gpu,memory.used", "--format=csv,noheader,nounits"]


def parse_gpus(table: str, visible: str | None) -> tuple[float | None, int | None]:
    """Mean use in percent, and memory in all."""
    rows = [row for line in table.splitlines() if len(row := line.replace(" ", "").split(",")) == 4]
    # Where Slurm hides the other GPUs, the list is ours already, and is numbered anew.
    if visible is not None and (not visible or len(rows) > len(visible.split(","))):
        rows = [row for row in rows if set(row[:2]) & set(visible.split(","))]
    percents, memory = ([int(row[column]) for row in rows if row[column].isdecimal()] for column in (2, 3))
    return sum(percents) / len(percents) if percents else None, sum(memory) * MEGABYTE if memory else None


def _gpus() -> tuple[float | None, int | None]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "" if "SLURM_JOB_ID" in os.environ else None)
    if visible != "":
        with suppress(OSError, subprocess.SubprocessError):  # also where there is no such program
            table = subprocess.check_output(
                ["nvidia-smi", *_QUERY], stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True, timeout=20
            )
            return parse_gpus(table, visible)
    return None, None


def misses_gpus_by_mistake(output: str) -> bool:
    """Say whether this output complains of missing GPUs, although the node's are in order."""
    if not re.search(NO_GPUS, output):
        return False
    if shutil.which("nvidia-smi"):
        return _gpus()[1] is not None
    return not re.search(_NO_DEVICE, output)


def sample_for_ever(path: Path, launchers: list[int]) -> None:
    start = before = time.monotonic()
    used_before = 0.0
    while True:
        time.sleep(min(max(1.0, (before - start) / 4), 60.0))
        processes, now = descendants(launchers), time.monotonic()
        used = sum(process.cpu_seconds for process in processes)
        gpu_percent, gpu_memory = _gpus()
        sample = UsageSample(
            host=os.uname().nodename,
            seconds=round(now - start, 1),
            cpus=round(max(0.0, used - used_before) / (now - before), 2),
            memory=sum(process.memory for process in processes),
            gpu_percent=gpu_percent,
            gpu_memory=gpu_memory,
        )
        before, used_before = now, used
        with suppress(OSError):
            files.append(path, sample)
