"""Read what a model's folder says of its chat template, its stop tokens and its context."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text("utf-8"))) if path.is_file() else {}


def plain_template(tokenizer: Any) -> str:
    """Return the template for a model that has none. It begins as the model's own texts do."""
    template = Path(__file__).with_name("computeai_plain.jinja").read_text("utf-8")
    if tokenizer.bos_token and tokenizer.encode("a")[0] == tokenizer.bos_token_id:
        return "{{- bos_token -}}\n" + template
    return template


def read_template(tokenizer: Any, model: str, adapter: str | None) -> Any:
    """Return the template that an adapter was trained with, or else the model's. Several come as a dict, by name."""
    if adapter and not isinstance(tokenizer.chat_template, dict):
        path = Path(adapter, "chat_template.jinja")
        if path.is_file():
            return path.read_text("utf-8")
        saved = _read_json(Path(adapter, "tokenizer_config.json")).get("chat_template")
        if isinstance(saved, str):
            return saved
    # A model for images may keep it with its processor.
    return tokenizer.chat_template or _read_json(Path(model, "chat_template.json")).get("chat_template")


def _read_generation_config(model: str, adapter: str | None) -> dict[str, Any]:
    saved = _read_json(Path(adapter, "generation_config.json")) if adapter else {}
    return saved or _read_json(Path(model, "generation_config.json"))


def declared_stops(tokenizer: Any, model: str, adapter: str | None) -> list[int]:
    """Return the tokens at which an engine would stop."""
    config = _read_generation_config(model, adapter) or _read_json(Path(model, "config.json"))
    given = config.get("eos_token_id")
    listed = given if isinstance(given, list) else [given]
    every = dict.fromkeys([*listed, tokenizer.eos_token_id])
    return [token for token in every if token is not None and token < len(tokenizer)]


def save_stops(folder: Path, stops: list[int], model: str, adapter: str | None) -> None:
    """Have engines stop where the result was taught to."""
    path = folder / "generation_config.json"
    config = _read_json(path) or _read_generation_config(model, adapter)
    config.pop("_from_model_config", None)  # With it, Transformers may go back to config.json's tokens.
    path.write_text(json.dumps(config | {"eos_token_id": stops}, indent=2))


def read_context(config: Any) -> int | None:
    """Return how many tokens the model takes, if its configuration says."""
    with suppress(ValueError):  # It has several parts for text.
        config = config.get_text_config()
    stated = (getattr(config, name, None) for name in ("max_position_embeddings", "seq_length", "max_seq_len"))
    context = next((length for length in stated if isinstance(length, int) and length > 0), None)
    scaling = getattr(config, "rope_scaling", None) or {}
    if context and "yarn" in (scaling.get("rope_type"), scaling.get("type")):
        original = scaling.get("original_max_position_embeddings") or context
        factor = scaling.get("factor") or 1
        return max(context, int(original * factor))
    return context
