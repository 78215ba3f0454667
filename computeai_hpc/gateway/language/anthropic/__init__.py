"""Between Anthropic's Messages and OpenAI's chat completions."""

from computeai_hpc.gateway.language.anthropic.for_callers import ChunksToEvents, answer_from_openai
from computeai_hpc.gateway.language.anthropic.for_providers import request_from_openai, without_our_thinking
from computeai_hpc.gateway.language.anthropic.from_callers import request_to_openai
from computeai_hpc.gateway.language.anthropic.from_providers import EventsToChunks, answer_to_openai
from computeai_hpc.gateway.language.protocol import Untranslatable

__all__ = [
    "ChunksToEvents",
    "EventsToChunks",
    "Untranslatable",
    "answer_from_openai",
    "answer_to_openai",
    "request_from_openai",
    "request_to_openai",
    "without_our_thinking",
]
