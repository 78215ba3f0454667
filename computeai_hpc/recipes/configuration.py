"""Make LLaMA-Factory's settings: ours, the user's, and those that an adapter was trained with."""

import json
import re
from pathlib import Path
from typing import Any, Literal

import yaml

from computeai_hpc.errors import InputError

Method = Literal["lora", "qlora", "full", "freeze"]
Stage = Literal["sft", "dpo", "ppo", "rm", "kto", "pt"]
FILE = "llamafactory.yaml"
# --set may not change these. Each comes with what to type instead.
_RESERVED = {
    "model_name_or_path": "MODEL",
    "dataset": "--data",
    "dataset_dir": "--data",
    "output_dir": "computeai path JOB",
    "resume_from_checkpoint": "computeai resume JOB",
    "stage": "--stage",
    "finetuning_type": "--method",
}
_TOKENIZER_SETTINGS = ("resize_vocab", "add_tokens", "add_special_tokens")


def _parse_value(text: str) -> object:
    """Read a value as JSON or else as text. YAML would read 5e-5 as text, and "no" as false."""
    if text == "None":
        return None
    if text in ("True", "False"):
        return text == "True"
    try:
        return json.loads(re.sub(r"^\.(?=\d)", "0.", text))  # JSON does not know .5.
    except ValueError:
        return text


def parse(typed: list[str]) -> dict[str, Any]:
    """Return the settings that the user has typed as KEY=VALUE."""
    settings = {}
    for text in typed:
        key, equals, value = text.partition("=")
        key = key.strip().lstrip("-").replace("-", "_")
        if not equals or not re.fullmatch(r"\w+", key, re.ASCII):
            raise InputError(f'--set "{text}" is not KEY=VALUE', fix="--set learning_rate=5e-5")
        if key in _RESERVED:
            raise InputError(f"--set cannot change {key}", fix=_RESERVED[key])
        settings[key] = _parse_value(value.strip())
    return settings


def make_defaults(method: Method, stage: Stage, datasets: int) -> dict[str, Any]:
    """Return our own settings. The length limit is not among them, since it follows from the rows."""
    is_adapter = method in ("lora", "qlora")
    learning_rate = 1e-4 if is_adapter else 1e-5
    if stage not in ("sft", "pt", "rm"):
        learning_rate /= 20
    quantization = {"quantization_bit": 4, "quantization_method": "bnb"} if method == "qlora" else {}
    return {
        "stage": stage,
        "do_train": datasets > 0,
        "finetuning_type": "lora" if is_adapter else method,
        **quantization,
        "dataset": ",".join(f"rows-{number}" for number in range(1, datasets + 1)),
        "dataset_dir": ".",
        "template": "tokenizer",
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 8,
        "learning_rate": learning_rate,
        "num_train_epochs": 3,
        "lr_scheduler_type": "cosine",
        "logging_steps": 1,
        "save_steps": 500,
        "save_total_limit": 2,
        "disable_tqdm": True,
        "report_to": "none",
    }


def make_model_settings(path: str) -> dict[str, Any]:
    """Return the settings that start from a whole model."""
    settings = {"model_name_or_path": path}
    config = Path(path, "config.json")
    # LLaMA-Factory looks for linear layers, and GPT-2 has a class of its own for them.
    if config.is_file() and re.search(rb'"model_type":\s*"gpt2"', config.read_bytes()):
        settings["lora_target"] = "c_attn,c_proj,c_fc"
    return settings


def make_adapter_settings(path: str) -> dict[str, Any]:
    """Return the settings that go on from an adapter. Its base's tokenizer must get the same new tokens again."""
    settings: dict[str, Any] = {"adapter_name_or_path": path}
    file = Path(path, FILE)
    if file.is_file():
        earlier = yaml.safe_load(file.read_text("utf-8"))
        settings |= {key: earlier[key] for key in _TOKENIZER_SETTINGS if key in earlier}
        if earlier.get("resize_vocab") and earlier.get("template"):
            settings["template"] = earlier["template"]
    return settings


def write(folder: Path, settings: dict[str, Any]) -> str:
    """Write the settings into a job's folder, and return their text."""
    text = yaml.safe_dump(settings, sort_keys=False)
    (folder / FILE).write_text(text)
    return text
