"""hydra/launcher=computeai: Hydra's own submitit launcher, through our executor. It takes the same settings."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

# Hydra imports every plugin, also for users who lack hydra-submitit-launcher. So the rest is imported on first use.
with suppress(ImportError):
    from hydra.core.config_store import ConfigStore
    from hydra_plugins.hydra_submitit_launcher import config, submitit_launcher

    class ComputeaiLauncher(submitit_launcher.BaseSubmititLauncher):
        _EXECUTOR = "computeai"

        def setup(self, **given: Any) -> None:
            from computeai_hpc.executor import multirun

            super().setup(**given)
            multirun.check_sweeper(self)

        def launch(self, job_overrides: Any, initial_job_idx: int) -> Any:
            from computeai_hpc.executor import multirun

            return multirun.launch(self, job_overrides, initial_job_idx)

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            from computeai_hpc.executor import multirun

            return multirun.raise_if_failed(super().__call__(*args, **kwargs))

    @dataclass
    class ComputeaiConf(config.SlurmQueueConf):
        _target_: str = "hydra_plugins.computeai_launcher.ComputeaiLauncher"
        wait: bool = True  # If it is false, the multirun returns once its jobs are queued.
        tasks_per_gpu: int | None = None

    ConfigStore.instance().store(group="hydra/launcher", name="computeai", node=ComputeaiConf(), provider="computeai")
