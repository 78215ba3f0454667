"""Run LLaMA-Factory as one rank of a job."""

import os
import sys
import time
from pathlib import Path
from typing import Any

import computeai
import computeai_blocks
import torch
from llamafactory.train.tuner import export_model, run_exp
from transformers import TrainerCallback

SAVE_EVERY = 900  # A checkpoint is saved after this many seconds, whatever save_steps says.
_MODEL_SETTINGS = (
    "model_name_or_path",
    "adapter_name_or_path",
    "template",
    "trust_remote_code",
    "resize_vocab",
    "add_tokens",
    "add_special_tokens",
)
_HALF_PRECISIONS = {"bf16", "fp16", "pure_bf16"}


class JobCallback(TrainerCallback):  # type: ignore[misc]
    """Records the metrics, and saves when the job is told to stop."""

    def __init__(self) -> None:
        self._saved = time.monotonic()
        self._is_stopping = computeai.stop_requested()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        reasons_to_save = torch.tensor(
            [computeai.stop_requested(), time.monotonic() - self._saved > SAVE_EVERY], dtype=torch.int32
        )
        if torch.distributed.is_initialized():  # All ranks must save at the same step.
            reasons_to_save = reasons_to_save.to(args.device)
            torch.distributed.all_reduce(reasons_to_save)
        self._is_stopping = bool(reasons_to_save[0])
        control.should_save |= bool(reasons_to_save.any())

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved = time.monotonic()
        if self._is_stopping:
            if torch.distributed.is_initialized():
                torch.distributed.barrier()
            sys.exit(143)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        numbers = {
            name: value for name, value in logs.items() if isinstance(value, float) and name not in ("epoch", "step")
        }
        if state.is_world_process_zero and "train_runtime" not in logs:
            computeai.log(step=state.global_step, **numbers)


class SinglePrecision(TrainerCallback):  # type: ignore[misc]
    """LLaMA-Factory leaves frozen weights in the file's 16 bits. Most CPUs emulate those, and cannot mix the two."""

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        for weight in model.parameters():
            if weight.dtype in (torch.bfloat16, torch.float16):
                weight.data = weight.data.float()


def _make_device_settings(device: str, settings: dict[str, Any]) -> dict[str, Any]:
    if device == "cpu":
        if os.environ.get("WORLD_SIZE", "1") == "1":
            return {"use_cpu": True}
        return {"use_cpu": True, "ddp_backend": "gloo"}
    if settings.keys() & _HALF_PRECISIONS:
        return {}
    if device == "cuda" and not torch.cuda.is_bf16_supported(False):
        return {"fp16": True}
    return {"bf16": True}


def train(settings: dict[str, Any], device: str, folder: Path) -> None:
    """Train into the folder, from the job's last checkpoint if there is one."""
    callbacks: list[TrainerCallback] = [JobCallback()]
    if device == "cpu":
        print("computeai: this job has no GPU, so it trains on CPUs", flush=True)
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # Otherwise a checkpoint cannot be loaded.
        if not any(map(settings.get, _HALF_PRECISIONS)):
            callbacks.append(SinglePrecision())
    # LLaMA-Factory's own search would take a torn checkpoint.
    own: dict[str, Any] = {
        "output_dir": str(folder),
        "overwrite_output_dir": True,
        "cache_dir": os.path.abspath("cache"),
    }
    last = computeai.resume_checkpoint()
    if last and last.name.startswith("checkpoint-") and settings["stage"] != "ppo":
        print(f"computeai: going on from {last.name}", flush=True)
        own["resume_from_checkpoint"] = str(last)
    computeai_blocks.install()
    run_exp(_make_device_settings(device, settings) | own | settings, callbacks)


def merge(settings: dict[str, Any], device: str, adapter: str, folder: Path) -> None:
    """Write the model with an adapter merged into it to the folder."""
    model = {key: settings[key] for key in _MODEL_SETTINGS if key in settings}
    export_device = "cpu" if device == "cpu" else "auto"
    export_model(model | {"adapter_name_or_path": adapter, "export_dir": str(folder), "export_device": export_device})
