"""hydra/launcher=computeai: Hydra's own submitit launcher, through our executor. It takes the same settings."""

from contextlib import suppress
from dataclasses import dataclass

# Hydra imports every plugin, also for users who lack hydra-submitit-launcher.
with suppress(ImportError):
    from hydra.core.config_store import ConfigStore
    from hydra_plugins.hydra_submitit_launcher import config, submitit_launcher

    class ComputeaiLauncher(submitit_launcher.BaseSubmititLauncher):
        _EXECUTOR = "computeai"

    @dataclass
    class ComputeaiConf(config.SlurmQueueConf):
        _target_: str = "hydra_plugins.computeai_launcher.ComputeaiLauncher"

    ConfigStore.instance().store(group="hydra/launcher", name="computeai", node=ComputeaiConf(), provider="computeai")
