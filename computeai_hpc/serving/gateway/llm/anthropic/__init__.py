"""Between Anthropic's Messages and OpenAI's chat completions."""

from computeai_hpc.serving.gateway.llm.anthropic.for_callers import ChunksToMessageEvents, answer_from_openai
from computeai_hpc.serving.gateway.llm.anthropic.for_providers import request_from_openai, without_our_thinking
from computeai_hpc.serving.gateway.llm.anthropic.from_callers import request_to_openai
from computeai_hpc.serving.gateway.llm.anthropic.from_providers import EventsToChunks, answer_to_openai
from computeai_hpc.serving.gateway.llm.protocol import Untranslatable

__all__ = [
    "ChunksToMessageEvents",
    "EventsToChunks",
    "Untranslatable",
    "answer_from_openai",
    "answer_to_openai",
    "request_from_openai",
    "request_to_openai",
    "without_our_thinking",
]
