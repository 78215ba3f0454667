"""Choose the files of a hub's model that are worth downloading. Most models are there several times over."""

import os
import re
from collections import defaultdict

_OTHER_FRAMEWORKS = (
    ".bin", ".gguf", ".h5", ".msgpack", ".ot", ".onnx", ".onnx_data", ".tflite", ".pt", ".pth", ".mlmodel", ".xml",
)  # fmt: skip
_PICKLED = "pytorch_model.bin"
_STEP_FOLDER = re.compile(r"\d+_\w+")
_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
# These GGUF files go with a model, and are not one.
_COMPANION = re.compile(r"mmproj|imatrix", re.IGNORECASE)
# The first is the usual balance between size and quality.
_QUANTISATIONS = ("q4_k_m", "q4_k", "q4_0", "q5_k_m", "q6_k", "q8_0")


def needed(sizes: dict[str, int]) -> list[str]:
    """Return one copy of the weights, and all files that are not weights."""
    if any(name.endswith(".safetensors") for name in sizes) or {"config.json", _PICKLED} <= sizes.keys():
        return [name for name in sizes if not name.endswith(_OTHER_FRAMEWORKS) or _is_only_copy(name, sizes)]
    kept = _choose_quantisation(sizes)
    return [name for name in sizes if name in kept or not (kept and name.endswith(".gguf"))]


def _is_only_copy(name: str, sizes: dict[str, int]) -> bool:
    """Return whether a file has the weights of the model, or of a step such as 2_Dense, that no safetensors has."""
    folder, file_name = os.path.split(name)
    if file_name != _PICKLED or (folder and not _STEP_FOLDER.fullmatch(folder)):
        return False
    return not any(other.endswith(".safetensors") and os.path.dirname(other) == folder for other in sizes)


def _choose_quantisation(sizes: dict[str, int]) -> list[str]:
    """Return the shards of the preferred quantisation, or else those of the smallest."""
    shards = defaultdict(list)
    for name in sizes:
        if name.endswith(".gguf") and not _COMPANION.search(os.path.basename(name)):
            shards[_SHARD.sub("", name)].append(name)

    def preference(model: str) -> tuple[int, int, str]:
        ranks = (rank for rank, quantisation in enumerate(_QUANTISATIONS) if quantisation in model.lower())
        return next(ranks, len(_QUANTISATIONS)), sum(sizes[name] for name in shards[model]), model

    return shards[min(shards, key=preference)] if shards else []
