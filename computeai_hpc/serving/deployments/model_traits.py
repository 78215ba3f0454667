"""Read what an engine's options depend on from a Hugging Face folder."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple


class Heads(NamedTuple):
    attention: int
    key_value: int


def settings(path: Path) -> dict[str, Any]:
    """Return a JSON file's object, or an empty one. The engine tells better than we could what is wrong with it."""
    with suppress(OSError, ValueError):
        if isinstance(found := json.loads(path.read_bytes()), dict):
            return found
    return {}


def heads(model: Path) -> Heads | None:
    config = settings(model / "config.json")
    # A model that also takes images keeps its language model's settings apart.
    config = config.get("text_config") or config.get("llm_config") or config
    attention = config.get("num_attention_heads") or config.get("n_head")
    if not isinstance(attention, int):
        return None
    key_value = config.get("num_key_value_heads")
    return Heads(attention, key_value if key_value and isinstance(key_value, int) else attention)


def adapter_rank(adapter: Path) -> int:
    """Return the largest rank, since single layers may have their own."""
    config = settings(adapter / "adapter_config.json")
    ranks = [config.get("r"), *(config.get("rank_pattern") or {}).values()]
    return max((rank for rank in ranks if isinstance(rank, int)), default=0)


def added_tokens(model: Path) -> set[str]:
    listed = settings(model / "tokenizer.json").get("added_tokens", [])
    numbered = settings(model / "tokenizer_config.json").get("added_tokens_decoder", {})
    return {token.get("content", "") for token in (*listed, *numbered.values())}


def chat_template(model: Path) -> str:
    with suppress(OSError):
        return (model / "chat_template.jinja").read_text("utf-8", "replace")
    for name in ("tokenizer_config.json", "chat_template.json"):
        found = settings(model / name).get("chat_template")
        if isinstance(found, list):  # It has one template for plain chat, and others such as one for tools.
            by_name = {one.get("name"): one.get("template") for one in found}
            found = by_name.get("tool_use") or by_name.get("default")
        if isinstance(found, str):
            return found
    return ""
