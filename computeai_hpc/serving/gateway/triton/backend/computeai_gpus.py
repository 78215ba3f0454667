"""Take a worker's GPU in each framework, or say why that cannot be done. Runs in the user's Python."""

import os
import sys
from pathlib import Path
from typing import Any, Callable

Run = Callable[["dict[str, Any]"], Any]
Settings = Any
_DRIVERS = ("/dev/nvidiactl", "/dev/kfd")


class NoGpuError(Exception):
    def __init__(self, library: str, reason: str) -> None:
        super().__init__(
            f"{library} cannot use the GPU that it was given: {reason}.\n"
            f"That is in {sys.executable}. Give a --python whose libraries suit this node, or --gpus 0."
        )


def for_torch(settings: Settings) -> str:
    """Take this worker's GPU in PyTorch, and return the device's name."""
    import torch

    if not settings["gpus"]:
        return "cpu"
    if not (torch.version.cuda or torch.version.hip):
        raise NoGpuError("torch", f"{torch.__version__} is built for CPUs only")
    if os.path.exists("/dev/kfd") and not torch.version.hip and not torch.cuda.is_available():
        raise NoGpuError("torch", f"{torch.__version__} is built for NVIDIA's GPUs, and these are AMD's")
    device = f"cuda:{settings['device'] % max(torch.cuda.device_count(), 1)}"
    try:
        # A GPU that is too old for this build is found, and fails only at its first kernel.
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        raise NoGpuError("torch", str(error).strip().splitlines()[0].rstrip(".")) from None
    torch.cuda.set_device(device)
    return device


def for_onnxruntime(settings: Settings) -> "list[Any]":
    """Return the providers to ask for."""
    import onnxruntime

    if not settings["gpus"]:
        return ["CPUExecutionProvider"]
    for name in ("CUDAExecutionProvider", "MIGraphXExecutionProvider", "ROCMExecutionProvider"):
        if name in onnxruntime.get_available_providers():
            return [(name, {"device_id": settings["device"]}), "CPUExecutionProvider"]
    raise NoGpuError("onnxruntime", "it is built for CPUs only, unlike onnxruntime-gpu")


def for_tensorflow(settings: Settings) -> None:
    """Make this worker's GPU the only one that TensorFlow sees."""
    import tensorflow

    gpus = tensorflow.config.list_physical_devices("GPU")
    if settings["gpus"] and not gpus:
        is_built = tensorflow.test.is_built_with_gpu_support()
        raise NoGpuError("tensorflow", "it finds no driver or libraries" if is_built else "it is built for CPUs only")
    if gpus:
        own = gpus[settings["device"] % len(gpus)]
        tensorflow.config.set_visible_devices(own, "GPU")
        tensorflow.config.experimental.set_memory_growth(own, True)  # The next version then fits beside this one.


def check_imported(settings: Settings) -> None:
    """Raise NoGpuError if none of the frameworks that are imported can use a GPU. With none, nothing is known."""
    if not settings["gpus"]:
        return
    problems = []
    for name, check in (
        ("torch", for_torch),
        ("onnxruntime", for_onnxruntime),
        ("jax", _check_jax),
        ("tensorflow", _check_tensorflow),
    ):
        if name in sys.modules:
            try:
                check(settings)
            except NoGpuError as error:
                problems.append(error)
            else:
                return
    if problems:
        raise problems[0]


def _may_use_a_gpu() -> bool:
    """Return whether this process has opened a GPU's driver, or has children that may have."""
    opened = (os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())
    has_children = any(path.read_text() for path in Path(f"/proc/self/task/{os.getpid()}").glob("children"))
    return has_children or any(path in _DRIVERS for path in opened)


def checked_in_use(run: Run, settings: Settings) -> Run:
    """Make a loader's own function fail if it gives its first answer without having touched a GPU."""
    is_checked = not settings["gpus"] or not any(map(os.path.exists, _DRIVERS))

    def checked(given: "dict[str, Any]") -> Any:
        nonlocal is_checked
        results = run(given)
        if not is_checked and not _may_use_a_gpu():
            raise NoGpuError("the loader's code", "it has answered without opening the GPU")
        is_checked = True
        return results

    return checked


def _check_jax(settings: Settings) -> None:
    if sys.modules["jax"].default_backend() == "cpu":
        raise NoGpuError("jax", "it finds only CPUs")


def _check_tensorflow(settings: Settings) -> None:
    if not sys.modules["tensorflow"].config.list_physical_devices("GPU"):
        raise NoGpuError("tensorflow", "it finds only CPUs")
