"""Fail unless PyTorch can compute on the job's devices.

Its arguments are COUNT [npu].
It runs in an engine's own Python. Tools' commands get its text, since an image cannot see this file.
"""

import sys
from typing import Any


def device_kind(torch: Any) -> str:
    if sys.argv[2:] == ["npu"]:
        __import__("torch_npu")
        return "npu"
    for kind in ("xpu", "mps"):
        is_available = getattr(getattr(torch, kind, None), "is_available", None)
        if is_available and is_available():
            return kind
    return "cuda"  # AMD's builds use this name too.


def compute(torch: Any, count: int) -> None:
    kind = device_kind(torch)
    for index in range(count):
        # A build with no code for the GPU still calls it available, and fails only at its first operation.
        ones = torch.ones(8, 8, device=torch.device(kind, index))
        if (ones @ ones).sum().item() != 512:
            raise RuntimeError("a product of matrices came out wrong")


def main() -> None:
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        return  # The engine has another Python than the one on PATH, so nothing can be told from here.
    try:
        compute(torch, int(sys.argv[1]))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        print("If this build does not suit the GPUs, set torch_build, or name an environment that does.", flush=True)
        sys.exit(f"PyTorch {torch.__version__} cannot use the job's GPUs: {reason}")


main()
