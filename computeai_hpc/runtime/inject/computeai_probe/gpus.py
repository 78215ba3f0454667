"""End a script that trains on the CPU because its framework cannot use the GPUs that the job holds."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

_DRIVERS = ("/dev/nvidiactl", "/dev/kfd")
_LISTS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


@functools.lru_cache(maxsize=None)
def _are_held() -> bool:
    """Return whether this process has NVIDIA's or AMD's GPUs, and has not hidden them on purpose."""
    is_hidden = any(os.environ.get(name) in ("", "-1") for name in _LISTS)
    return os.environ.get("COMPUTEAI_HAS_GPUS") == "1" and not is_hidden and any(map(os.path.exists, _DRIVERS))


def _end(library: str, reason: str) -> None:
    raise SystemExit(
        f"computeai: {library} cannot use this job's GPUs, and would train on the CPU: {reason}. "
        f"That is in {sys.executable}."
    )


def check_torch(optimizer: Any) -> None:
    """Look at an optimizer's first step. Before that, the script may use PyTorch only to load data."""
    torch = sys.modules["torch"]
    if not _are_held() or "jax" in sys.modules or torch.cuda.is_available():
        return
    if all(weight.device.type == "cpu" for group in optimizer.param_groups for weight in group["params"]):
        _end_if_torch_is_unusable(torch)


def _end_if_torch_is_unusable(torch: Any) -> None:
    if not (torch.version.cuda or torch.version.hip):
        _end("PyTorch", f"{torch.__version__} is built for CPUs only")
    if os.path.exists("/dev/kfd") and not torch.version.hip:
        _end("PyTorch", f"{torch.__version__} is built for NVIDIA's GPUs, and these are AMD's")
    try:
        torch.cuda.init()
    except RuntimeError as error:
        _end("PyTorch", " ".join(str(error).split())[:300].rstrip("."))


def check_keras(backend: str) -> None:
    """End the script if this backend of Keras finds none of the job's GPUs."""
    if not _are_held():
        return
    if backend == "tensorflow" and not sys.modules["tensorflow"].config.list_physical_devices("GPU"):
        _end("TensorFlow", "it finds no GPU, and says why near the top of this log")
    if backend == "jax" and sys.modules["jax"].default_backend() == "cpu":
        _end("JAX", "it finds no GPU")
