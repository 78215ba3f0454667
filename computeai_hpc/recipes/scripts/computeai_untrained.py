"""Find a stop token that a model cannot learn to write.

Some base models come with a chat template whose tokens were never in their training text. The output layer then has
nearly the same row for each of them, and no change to the other layers makes one likelier than its twins.
"""

from pathlib import Path
from typing import Any

from safetensors import safe_open

_NEIGHBOURS = 32  # Tokens that were added together stand together.
_ALIKE = 0.1  # This is the distance between two rows, as a share of a row's length.
_OUTPUT_LAYERS = ("lm_head.weight", "embed_tokens.weight")  # The second serves as both where weights are tied.
_NAMING_LAYERS = ("lora_target", "additional_target", "freeze_extra_modules")


def trains_output_layer(settings: dict[str, Any]) -> bool:
    """Return whether training with these settings changes the output layer."""
    if settings["finetuning_type"] == "full" or settings.get("resize_vocab"):
        return True
    named = " ".join(str(settings.get(key)) for key in _NAMING_LAYERS)
    return "lm_head" in named or "embed_tokens" in named


def _output_rows(model: str, start: int, end: int) -> Any:
    """Read these rows alone, since a login node may not have room for the model."""
    for layer in _OUTPUT_LAYERS:
        for path in sorted(Path(model).glob("*.safetensors")):
            with safe_open(path, "pt") as weights:
                names = weights.keys()
                for name in names:
                    if name.endswith(layer):
                        stored = weights.get_slice(name)
                        return stored[start : min(end, stored.get_shape()[0])].float()
    return None


def has_twin(model: str, token: int) -> bool:
    """Return whether a nearby token has nearly the same row in the output layer."""
    start = max(token - _NEIGHBOURS, 0)
    rows = _output_rows(model, start, token + _NEIGHBOURS + 1)
    if rows is None or token - start >= len(rows):
        return False
    own = rows[token - start]
    alike = (rows - own).norm(dim=1) <= _ALIKE * own.norm()
    return int(alike.sum()) > 1
