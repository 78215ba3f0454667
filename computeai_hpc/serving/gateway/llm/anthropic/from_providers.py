"""A provider's Messages answer, as a chat completion."""

import time

from computeai_hpc.serving.gateway.llm.anthropic.blocks import call_of
from computeai_hpc.serving.gateway.llm.protocol import Json, ending_of, kept

_FINISH_REASONS = {"end_turn": "stop", "stop_sequence": "stop", "tool_use": "tool_calls", "refusal": "content_filter"}


def _finish_reason(stop_reason: str | None) -> str:
    """Every other reason, such as a full context or a pause, leaves the answer unfinished."""
    return _FINISH_REASONS.get(stop_reason or "end_turn", "length")


def _total(counts: list[Json], name: str) -> int:
    return sum(one.get(name) or 0 for one in counts)


def _usage(usage: Json) -> Json:
    """OpenAI counts the cached tokens among those of the prompt, and Anthropic beside them."""
    # A compaction is charged for, and is not in the totals.
    steps = [usage, *(step for step in usage.get("iterations") or () if step["type"] == "compaction")]
    read = _total(steps, "cache_read_input_tokens")
    written = _total(steps, "cache_creation_input_tokens")
    prompt = _total(steps, "input_tokens") + read + written
    completion = _total(steps, "output_tokens")
    details = {"cached_tokens": read, "cache_write_tokens": written}
    if for_an_hour := (usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens"):
        details["cache_write_1h_tokens"] = for_an_hour
    made = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": details,
    }
    if thought := (usage.get("output_tokens_details") or {}).get("thinking_tokens"):
        made["completion_tokens_details"] = {"reasoning_tokens": thought}
    return made


def answer_to_openai(answer: Json) -> Json:
    blocks = answer["content"]
    finish = _finish_reason(answer.get("stop_reason"))
    if blocks and blocks[-1].get("input") == {} and ending_of(finish) != "stop":  # It was cut off before its arguments.
        blocks = blocks[:-1]
    message: Json = {"role": "assistant", "content": "".join(one["text"] for one in blocks if one["type"] == "text")}
    if calls := [call_of(block) for block in blocks if block["type"] == "tool_use"]:
        message["tool_calls"] = calls
    if reasoning := "".join(block["thinking"] for block in blocks if block["type"] == "thinking"):
        message["reasoning_content"] = reasoning
    return {
        "id": answer["id"],
        "object": "chat.completion",
        "created": int(time.time()),
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": _usage(answer["usage"]),
    }


class EventsToChunks:
    def __init__(self) -> None:
        self._own: Json = {"object": "chat.completion.chunk", "created": int(time.time())}
        self._calls: dict[int, int] = {}  # by block
        self._without_arguments: int | None = None  # the block of the last call, until it has some
        self._usage: Json = {}

    @property
    def usage_so_far(self) -> Json:
        """The input is counted at the start, so it is known even for a stream that breaks off."""
        return _usage(self._usage)

    def _chunk(self, delta: Json, finish: str | None = None) -> Json:
        return self._own | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    def _arguments(self, block: int, text: str) -> list[Json]:
        if block not in self._calls:
            return []
        self._without_arguments = None
        return [self._chunk({"tool_calls": [{"index": self._calls[block], "function": {"arguments": text}}]})]

    def _end_call(self) -> list[Json]:
        """A call without arguments looks like one that was cut off before them. Only what follows tells them apart."""
        if self._without_arguments is None:
            return []
        return self._arguments(self._without_arguments, "{}")

    def _begin_block(self, block: int, content: Json) -> list[Json]:
        chunks = self._end_call()
        if content["type"] == "tool_use":
            call: Json = call_of(content) | {"index": self._calls.setdefault(block, len(self._calls))}
            call["function"]["arguments"] = ""
            self._without_arguments = block
            chunks.append(self._chunk({"tool_calls": [call]}))
        return chunks

    def feed(self, event: Json) -> list[Json]:
        match event:
            case {"type": "message_start", "message": message}:
                self._own["id"] = message["id"]
                self._usage = dict(message["usage"])
                return [self._chunk({"role": "assistant", "content": ""})]
            case {"type": "content_block_start", "index": block, "content_block": content}:
                return self._begin_block(block, content)
            case {"type": "content_block_delta", "delta": {"text": text}}:
                return [self._chunk({"content": text})]
            case {"type": "content_block_delta", "delta": {"thinking": text}}:
                return [self._chunk({"reasoning_content": text})]
            case {"type": "content_block_delta", "index": block, "delta": {"partial_json": text}} if text:
                return self._arguments(block, text)
            case {"type": "message_delta", "delta": delta}:
                usage = event.get("usage") or {}
                self._usage |= kept(usage, *usage)
                finish = _finish_reason(delta.get("stop_reason"))
                chunks = self._end_call() if ending_of(finish) == "stop" else []
                return [*chunks, self._chunk({}, finish) | {"usage": self.usage_so_far}]
        return []
