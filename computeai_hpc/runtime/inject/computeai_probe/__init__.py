"""The probe: an observer inside the user's Python, which reports facts and carries out the supervisor's orders.

It needs only the standard library of Python 3.8. Every Python of a job loads it, so the modules that are imported
here put off their own slower imports until they need them.
"""

from . import files, hooking, packages, stacks, variables

# Each module of a library, with the function that hooks it just after its import.
_HOOKS = {
    "accelerate.accelerator": "accelerate:hook_accelerator",
    "argparse": "argparse:hook_parser",
    "click.core": "click:hook_command",
    "deepspeed.runtime.engine": "deepspeed:hook_engine",
    "h5py._hl.files": "writers:hook_hdf5",
    "keras.src.backend.jax.trainer": "keras:hook_fit",
    "keras.src.backend.tensorflow.trainer": "keras:hook_fit",
    "keras.src.backend.torch.trainer": "keras:hook_fit",
    "keras.src.callbacks.callback_list": "keras:hook_callbacks",
    "keras.src.callbacks": "logged:hook_keras",
    "keras.src.saving.saving_api": "keras:hook_saving",
    "lightning.fabric.fabric": "lightning:hook_fabric",
    "lightning.fabric.plugins.environments.slurm": "lightning:hook_slurm",
    "lightning.pytorch.trainer.connectors.logger_connector.logger_connector": "logged:hook_lightning",
    "lightning.pytorch.trainer.trainer": "lightning:hook_trainer",
    "lightning_fabric.fabric": "lightning:hook_fabric",
    "lightning_fabric.plugins.environments.slurm": "lightning:hook_slurm",
    "orbax.checkpoint._src.checkpointers.async_checkpointer": "orbax:hook_async_checkpointer",
    "orbax.checkpoint._src.checkpointers.checkpointer": "orbax:hook_checkpointer",
    "pathlib": "pathlib:hook_path",
    "pyarrow.parquet.core": "writers:hook_parquet",
    "pytorch_lightning.trainer.connectors.logger_connector.logger_connector": "logged:hook_lightning",
    "pytorch_lightning.trainer.trainer": "lightning:hook_trainer",
    "safetensors.flax": "safetensors:hook_files",
    "safetensors.numpy": "safetensors:hook_files",
    "safetensors.tensorflow": "safetensors:hook_files",
    "safetensors.torch": "safetensors:hook_files",
    "tensorboardX.writer": "logged:hook_summary_writer",
    "torch._dynamo.eval_frame": "models:hook_compiler",
    "torch.distributed.checkpoint.state_dict_loader": "distributed:hook_loader",
    "torch.distributed.checkpoint.state_dict_saver": "distributed:hook_saver",
    "torch.distributed.elastic.agent.server.local_elastic_agent": "torchrun:hook_agent",
    "torch.jit._recursive": "models:hook_scripting",
    "torch.nn.modules.module": "models:hook_modules",
    "torch.optim.optimizer": "pytorch:hook_optimizers",
    "torch.serialization": "pytorch:hook_serialization",
    "torch.utils.data._utils.signal_handling": "pytorch:hook_loader_workers",
    "torch.utils.data.dataloader": "loaders:hook_loader",
    "torch.utils.tensorboard.writer": "logged:hook_summary_writer",
    "transformers.modeling_utils": "transformers:hook_models",
    "transformers.trainer": "transformers:hook_trainer",
    "transformers.trainer_callback": "logged:hook_trainer",
    "wandb.sdk.lib.noop_run": "logged:hook_wandb",
    "wandb.sdk.wandb_run": "logged:hook_wandb",
}


def install() -> None:
    packages.record()
    hooking.hook_after_import(_HOOKS)
    files.watch()
    variables.watch()
    stacks.watch()
