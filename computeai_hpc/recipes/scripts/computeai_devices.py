"""Find the device to compute on, and prove that it works."""

import os
from typing import Any

import torch
from computeai_refusal import Refusal

_FIX = "--python, --module or --image with a PyTorch that suits these GPUs; or --gpus 0, to use CPUs"


def _find_accelerator() -> str | None:
    """Name the accelerator. torch.accelerator would do so, but only from PyTorch 2.6 on."""
    for kind in ("cuda", "xpu", "npu"):
        if hasattr(torch, kind) and getattr(torch, kind).is_available():
            return kind
    return "mps" if torch.backends.mps.is_available() else None


def _summarise(error: Exception) -> str:
    return "\n".join(str(error).strip().splitlines()[:2])


def _explain_no_accelerator() -> str:
    if not torch.version.cuda and not torch.version.hip:
        return "It was built for CPUs only."
    if torch.version.cuda and os.path.exists("/dev/kfd"):
        return f"It was built for CUDA {torch.version.cuda}, and this node has AMD GPUs, which need a ROCm build."
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else f"ROCm {torch.version.hip}"
    try:
        torch.cuda.init()  # Unlike is_available, this passes on the driver's own complaint.
    except Exception as error:
        return f"It was built for {build}, and says: {_summarise(error)}"
    return f"It was built for {build}, and sees no GPU."


def _test_device(kind: str, index: int) -> str | None:
    """Compute something, since a build that lacks the GPU's architecture still calls it available."""
    try:
        ones: Any = torch.ones(8, 8, device=f"{kind}:{index}")
        (ones @ ones).sum().item()
    except Exception as error:
        why = f"A small operation on {kind}:{index} failed: {_summarise(error)}"
        if kind == "cuda":
            why += f"\nThis build has code for {', '.join(torch.cuda.get_arch_list())}."
        return why
    return None


def _find_problem(kind: str | None) -> str | None:
    if kind is None:
        return _explain_no_accelerator()
    count = 1 if kind == "mps" else getattr(torch, kind).device_count()
    indexes = list(range(count))
    # A rank that touched another's GPU would keep memory there.
    if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1:
        indexes = [int(os.environ["LOCAL_RANK"]) % count]
    return next(filter(None, (_test_device(kind, index) for index in indexes)), None)


def choose() -> str:
    """Return a kind of device, such as "cuda" or "cpu". Refuse the CPU to a job that was given GPUs."""
    is_given = os.environ["COMPUTEAI_HAS_GPUS"] == "1"
    # Whatever GPUs a Slurm job sees without having asked for them may be another job's.
    if not is_given and "SLURM_JOB_ID" in os.environ:
        return "cpu"
    kind = _find_accelerator()
    problem = _find_problem(kind)
    if kind and not problem:
        return kind
    if is_given:
        raise Refusal(f"this job was given GPUs, and PyTorch {torch.__version__} cannot use them", problem, _FIX)
    return "cpu"
