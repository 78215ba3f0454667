"""Machine learning on Slurm."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from computeai_hpc.executor.executor import Executor

__all__ = ["Executor"]
__version__ = "0.1.0"


def __getattr__(name: str) -> "type[Executor]":
    if name != "Executor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Late, since every command and every rank imports this package.
    from importlib import import_module

    executor: type[Executor] = import_module("computeai_hpc.executor.executor").Executor
    return executor
