"""Choose the parsers by which vLLM tells tool calls and reasoning from the rest of an answer.

A model writes these as its chat template shows them. So the template decides, and a fine-tune needs no known name.
"""

import re
import time
from pathlib import Path
from typing import NamedTuple

from computeai_hpc.common import log
from computeai_hpc.serving.deployments import model_traits


class _Format(NamedTuple):
    marks: tuple[str, ...]  # The template has all of these.
    tools: str
    thinking: str = "qwen3"  # This parser reads <think>, if the model writes that.
    needs_token: bool = False  # vLLM does not start with this parser unless the first mark is a token of the model's.


# The first match counts. The bars in DeepSeek's marks are full-width ones.
_FORMATS = (
    _Format(("<|tool_call>",), "gemma4"),
    _Format(("[TOOL_CALLS]",), "mistral", needs_token=True),
    _Format(("<seed:tool_call>",), "seed_oss"),
    _Format(("<minimax:tool_call>",), "minimax_m2", "minimax_m2"),
    _Format(("<|tool_calls_section_begin|>",), "kimi_k2", "kimi_k2"),
    _Format(("<arg_key>",), "glm47", "glm47"),
    _Format(("<tool_call>", "<function="), "qwen3_coder"),
    _Format(("<\uff5ctool\u2581calls\u2581begin\uff5c>", "```json"), "deepseek_v3", needs_token=True),
    _Format(("<\uff5ctool\u2581calls\u2581begin\uff5c>",), "deepseek_v31", needs_token=True),
    _Format(("<|tool_call_start|>",), "lfm2", needs_token=True),
    _Format(("<|python_start|>",), "llama4_pythonic"),
    _Format(("<|start_header_id|>", "ipython"), "llama3_json"),
    _Format(("<function_calls>", "<functions>"), "olmo3", "olmo3"),
    _Format(("<|tool|>",), "phi4_mini_json"),
    _Format(("<tool_call>",), "hermes"),
)
# This parser takes any tokenizer, and leaves an answer with no call in it as it is.
_ANY_OTHER = _Format((), "hermes")


def for_vllm(model: Path) -> list[str]:
    """Return the options with which vLLM parses this model's tool calls and reasoning."""
    tool_parser, reasoning_parser = _choose_parsers(model)
    words = ["--enable-auto-tool-choice", "--tool-call-parser", tool_parser]
    if reasoning_parser:
        words += ["--reasoning-parser", reasoning_parser]
    return words


def _choose_parsers(model: Path) -> tuple[str, str | None]:
    # vLLM reads this family's answers, reasoning and all, by code that serves no other.
    if model_traits.read_settings(model / "config.json").get("model_type") == "gpt_oss":
        return "openai", None
    template = model_traits.read_chat_template(model)
    for known in _FORMATS:
        if _has_format(model, template, known):
            return known.tools, _choose_reasoning_parser(template, known)
    # The parser "hf" follows the model's own description of its answers, and vLLM does not start without one.
    described = model_traits.read_settings(model / "tokenizer_config.json").get("response_template")
    fields = described.get("fields", {}) if isinstance(described, dict) else {}
    if "tool_calls" in fields:
        has_reasoning = "thinking" in fields or "reasoning_content" in fields
        return "hf", "hf" if has_reasoning else None
    return _ANY_OTHER.tools, _choose_reasoning_parser(template, _ANY_OTHER)


def _has_format(model: Path, template: str, known: _Format) -> bool:
    if not all(mark in template for mark in known.marks):
        return False
    # A distilled model has its teacher's template, with the tokens of the model that it was made from.
    return not known.needs_token or known.marks[0] in model_traits.read_added_tokens(model)


def _choose_reasoning_parser(template: str, known: _Format) -> str | None:
    if known.tools == "gemma4":
        return "gemma4"
    # These parsers take an answer with no </think> for nothing but thought. A model that does not think gets none.
    return known.thinking if _thinks_unasked(template) else None


def _thinks_unasked(template: str) -> bool:
    """Return whether a model with this template reasons before it answers, unless it is told not to."""
    if "<think>" not in template:
        return False
    usual = _render_prompt(template)
    if usual.endswith("<think>"):
        return True
    # Other models open the thought themselves. Their template can only close it beforehand, when it is told to.
    return not usual.endswith("</think>") and _render_prompt(template, enable_thinking=False).endswith("</think>")


def _render_prompt(template: str, **switches: bool) -> str:
    """Return the text after which the model begins its answer, or "" if the template needs more than we have."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # Transformers has a tag of its own, which marks the assistant's words and adds none.
    plain = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", template)
    plain = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", plain)
    messages = [{"role": "user", "content": "Hello"}]
    try:
        text = environment.from_string(plain).render(
            messages=messages, add_generation_prompt=True, strftime_now=time.strftime, **switches
        )
    except Exception as error:  # A template is a program, and can raise anything.
        log.debug("the chat template cannot be rendered: %r", error)
        return ""
    return text.strip()
