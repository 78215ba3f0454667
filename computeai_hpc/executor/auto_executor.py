"""Let `submitit.AutoExecutor(cluster="computeai")` take the slurm_* parameters that programs already pass.

The docs promise that such a program needs no other change. But AutoExecutor drops every slurm_* parameter unless the
cluster is "slurm", before any method of a plugin is called, so a job would lose its partition and its account without
a word. submitit has no hook against that, so two of its functions are wrapped. Both wrappers call the original, with
the same arguments, for every executor but ours. `computeai_hpc.Executor` needs neither.
"""

from pathlib import Path
from typing import Any

import submitit
from submitit.auto import auto


def let_slurm_parameters_through(ours: type[submitit.Executor]) -> None:
    """Have AutoExecutor pass its parameters, unfiltered, to executors of this class."""
    original_init = auto.flexible_init
    original_update = auto.AutoExecutor._internal_update_parameters

    def flexible_init(cls: type[submitit.Executor], folder: str | Path, **kwargs: Any) -> submitit.Executor:
        if issubclass(cls, ours):
            return cls(folder, **kwargs)
        return original_init(cls, folder, **kwargs)

    def update_parameters(self: auto.AutoExecutor, **kwargs: Any) -> None:
        if isinstance(self._executor, ours):
            self._executor._internal_update_parameters(**kwargs)
        else:
            original_update(self, **kwargs)

    auto.flexible_init = flexible_init
    auto.AutoExecutor._internal_update_parameters = update_parameters  # type: ignore[method-assign]
