"""Load a model of timm, Transformers or sentence-transformers with that library. Runs in the user's Python.

The login node has recognised the model, and the names of its tensors say what it does.
"""

import json
import os
from pathlib import Path
from typing import Any

import computeai_gpus as gpus
import computeai_sentences as sentences
import computeai_timm
import computeai_transformers as transformers
from computeai_rows import gives_labels
from computeai_stages import Stages


def _choose_loader(settings: Any) -> Any:
    inputs = [tensor["name"] for tensor in settings["inputs"]]
    if "text_pair" in inputs:
        return sentences.load_cross_encoder
    if inputs == ["text"]:
        return transformers.load_text_classifier if gives_labels(settings) else sentences.load_embedder
    if inputs == ["audio"]:
        return transformers.load_sound_classifier if gives_labels(settings) else transformers.load_transcriber
    config = json.loads(Path(settings["path"], "config.json").read_bytes())
    if not config.get("architectures"):
        return computeai_timm.load
    return transformers.load_picture_classifier if gives_labels(settings) else transformers.load_picture_embedder


def load(settings: Any) -> Stages:
    # All files are in the model's folder. On a node with no network, a look at the hub would hang.
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its threads would not outlive a fork.
    import torch

    device = gpus.for_torch(settings)
    torch.set_num_threads(settings["threads"])
    stages = _choose_loader(settings)(settings, device)
    return Stages(stages.prepare, torch.inference_mode()(stages.finish))
