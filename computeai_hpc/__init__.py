"""Machine learning on Slurm. To use it from Python, begin with `computeai_hpc.connect()`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from computeai_hpc.api.cluster import Cluster, connect
    from computeai_hpc.api.deployments import DeploymentHandle
    from computeai_hpc.api.jobs import JobFailedError, JobHandle
    from computeai_hpc.api.options import RunOptions
    from computeai_hpc.client.connect.triton import triton_client
    from computeai_hpc.client.waiting import WaitTimeoutError
    from computeai_hpc.errors import ComputeAIError, InputError, UnreachableError
    from computeai_hpc.executor.executor import Executor

__all__ = [
    "Cluster",
    "ComputeAIError",
    "DeploymentHandle",
    "Executor",
    "InputError",
    "JobFailedError",
    "JobHandle",
    "RunOptions",
    "UnreachableError",
    "WaitTimeoutError",
    "connect",
    "triton_client",
]
__version__ = "0.1.0"
_MODULES = {
    "Cluster": "api.cluster",
    "ComputeAIError": "errors",
    "Executor": "executor.executor",
    "InputError": "errors",
    "JobHandle": "api.jobs",
    "JobFailedError": "api.jobs",
    "RunOptions": "api.options",
    "DeploymentHandle": "api.deployments",
    "UnreachableError": "errors",
    "WaitTimeoutError": "client.waiting",
    "connect": "api.cluster",
    "triton_client": "client.connect.triton",
}


def __dir__() -> list[str]:
    return [*globals(), *__all__]


# A type checker that saw this function would accept any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # Late, since every command and every rank imports this package.
        from importlib import import_module

        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
