"""Runs LLaMA-Factory as one rank of a job, in LLaMA-Factory's own Python."""

import dataclasses
import os
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import computeai
import torch
import yaml
from llamafactory.train.tuner import export_model, run_exp
from transformers import TrainerCallback

SAVE_EVERY = 900  # seconds, whatever save_steps says
_MODEL = ("model_name_or_path", "adapter_name_or_path", "template", "trust_remote_code")
_HALVES = {"bf16", "fp16", "pure_bf16"}


class Steward(TrainerCallback):  # type: ignore[misc]
    """Records the metrics, and saves when the job is told to stop."""

    def __init__(self) -> None:
        self._saved, self._is_stopping = time.monotonic(), computeai.stop_requested()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        wishes = torch.tensor(
            [computeai.stop_requested(), time.monotonic() - self._saved > SAVE_EVERY], dtype=torch.int32
        )
        if torch.distributed.is_initialized():  # all ranks must save at the same step
            torch.distributed.all_reduce(wishes := wishes.to(args.device))
        self._is_stopping = bool(wishes[0])
        control.should_save |= bool(wishes.any())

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


def train(settings: dict[str, Any], folder: Path) -> None:
    callbacks: list[TrainerCallback] = [Steward()]
    if torch.accelerator.is_available():
        usual = (
            {"bf16": True} if not torch.cuda.is_available() or torch.cuda.is_bf16_supported(False) else {"fp16": True}
        )
    else:
        print("computeai: no GPU is found, so this trains on the CPU", flush=True)
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # or a checkpoint cannot be loaded
        usual = {"use_cpu": True, **({"ddp_backend": "gloo"} if os.environ["WORLD_SIZE"] != "1" else {})}  # type: ignore[dict-item]
    if settings.keys() & _HALVES:
        usual = {key: value for key, value in usual.items() if not key.endswith("16")}
    if "use_cpu" in usual and not any(map(settings.get, _HALVES)):
        callbacks.append(SinglePrecision())
    # Its own search would take a torn checkpoint.
    own: dict[str, Any] = {
        "output_dir": str(folder),
        "overwrite_output_dir": True,
        "cache_dir": os.path.abspath("cache"),
    }
    if (last := computeai.resume_checkpoint()) and last.name.startswith("checkpoint-") and settings["stage"] != "ppo":
        print(f"computeai: going on from {last.name}", flush=True)
        own["resume_from_checkpoint"] = str(last)
    run_exp(usual | own | settings, callbacks)


def main(words: list[str]) -> None:
    settings = yaml.safe_load(Path("llamafactory.yaml").read_text())
    work, output = Path(os.environ["CHECKPOINT_DIR"]), Path(os.environ["JOB_OUTPUT_DIR"])
    if settings["do_train"]:
        train(dict(settings), work)
    if os.environ["RANK"] != "0":
        return
    if "merge" in words:
        adapter = {"adapter_name_or_path": str(work)} if settings["do_train"] else {}
        export_model({key: settings[key] for key in _MODEL if key in settings} | adapter | {"export_dir": str(output)})
    else:
        for path in filter(Path.is_file, work.iterdir()):
            shutil.move(path, output / path.name)
    shutil.copyfile("llamafactory.yaml", output / "llamafactory.yaml")


if __name__ == "__main__":
    if sys.argv[1] == "keys":
        from llamafactory.hparams.parser import _TRAIN_ARGS

        print(*(field.name for kind in _TRAIN_ARGS for field in dataclasses.fields(kind)))
    else:
        main(sys.argv[1:])
