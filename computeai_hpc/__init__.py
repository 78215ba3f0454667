"""Machine learning on Slurm."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from computeai_hpc.client.connect.triton import triton_client
    from computeai_hpc.executor.executor import Executor

__all__ = ["Executor", "triton_client"]
__version__ = "0.1.0"
_MODULES = {"Executor": "executor.executor", "triton_client": "client.connect.triton"}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Late, since every command and every rank imports this package.
    from importlib import import_module

    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
