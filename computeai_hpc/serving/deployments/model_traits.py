"""Read what an engine's options depend on from a Hugging Face folder."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from computeai_hpc.common import log


class Heads(NamedTuple):
    attention: int
    key_value: int


def read_settings(path: Path) -> dict[str, Any]:
    """Return a JSON file's object, or an empty one. The engine explains better than we could what is wrong with it."""
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        log.debug("%s is not used: %r", path, error)
        return {}
    return settings if isinstance(settings, dict) else {}


def read_heads(model: Path) -> Heads | None:
    """Return the model's numbers of attention heads, or None if its configuration does not give them."""
    config = read_settings(model / "config.json")
    # A model that also takes images keeps its language model's settings apart.
    config = config.get("text_config") or config.get("llm_config") or config
    attention = config.get("num_attention_heads") or config.get("n_head")
    if not isinstance(attention, int):
        return None
    key_value = config.get("num_key_value_heads")
    return Heads(attention, key_value if key_value and isinstance(key_value, int) else attention)


def read_adapter_rank(adapter: Path) -> int:
    """Return the largest rank, since single layers may have their own."""
    config = read_settings(adapter / "adapter_config.json")
    ranks = [config.get("r"), *(config.get("rank_pattern") or {}).values()]
    return max((rank for rank in ranks if isinstance(rank, int)), default=0)


def read_added_tokens(model: Path) -> set[str]:
    """Return the tokens that have been added to the tokenizer's vocabulary."""
    listed = read_settings(model / "tokenizer.json").get("added_tokens", [])
    numbered = read_settings(model / "tokenizer_config.json").get("added_tokens_decoder", {})
    return {token.get("content", "") for token in (*listed, *numbered.values())}


def read_chat_template(model: Path) -> str:
    """Return the template that the model uses for a chat with tools, or "" if it has none."""
    try:
        return (model / "chat_template.jinja").read_text("utf-8", "replace")
    except OSError as error:
        log.debug("the chat template has no file of its own: %r", error)
    for name in ("tokenizer_config.json", "chat_template.json"):
        template = read_settings(model / name).get("chat_template")
        if isinstance(template, list):  # There is one template for plain chat, and others such as one for tools.
            by_name = {entry.get("name"): entry.get("template") for entry in template}
            template = by_name.get("tool_use") or by_name.get("default")
        if isinstance(template, str):
            return template
    return ""
