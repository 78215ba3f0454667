"""A provider's Messages answer, as a chat completion."""

import time

from computeai_hpc.serving.gateway.llm.anthropic.blocks import to_tool_call
from computeai_hpc.serving.gateway.llm.protocol import Json, classify_ending, pick_fields

_FINISH_REASONS = {"end_turn": "stop", "stop_sequence": "stop", "tool_use": "tool_calls", "refusal": "content_filter"}


def _convert_stop_reason(stop_reason: str | None) -> str:
    """Return the finish reason. Any reason that is not listed, such as a pause, leaves the answer unfinished."""
    return _FINISH_REASONS.get(stop_reason or "end_turn", "length")


def _sum_counts(steps: list[Json], name: str) -> int:
    return sum(step.get(name) or 0 for step in steps)


def _convert_usage(usage: Json) -> Json:
    """Return the usage in OpenAI's form, which counts cached tokens among the prompt's and not beside them."""
    # A compaction is charged for, and is not in the totals.
    steps = [usage, *(step for step in usage.get("iterations") or () if step["type"] == "compaction")]
    read = _sum_counts(steps, "cache_read_input_tokens")
    written = _sum_counts(steps, "cache_creation_input_tokens")
    prompt = _sum_counts(steps, "input_tokens") + read + written
    completion = _sum_counts(steps, "output_tokens")
    details = {"cached_tokens": read, "cache_write_tokens": written}
    if for_an_hour := (usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens"):
        details["cache_write_1h_tokens"] = for_an_hour
    converted = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": details,
    }
    if thought := (usage.get("output_tokens_details") or {}).get("thinking_tokens"):
        converted["completion_tokens_details"] = {"reasoning_tokens": thought}
    return converted


def _convert_content(blocks: list[Json]) -> Json:
    text = "".join(block["text"] for block in blocks if block["type"] == "text")
    message: Json = {"role": "assistant", "content": text}
    if calls := [to_tool_call(block) for block in blocks if block["type"] == "tool_use"]:
        message["tool_calls"] = calls
    if reasoning := "".join(block["thinking"] for block in blocks if block["type"] == "thinking"):
        message["reasoning_content"] = reasoning
    return message


def answer_to_openai(answer: Json) -> Json:
    """Return a whole message as a chat completion."""
    blocks = answer["content"]
    finish = _convert_stop_reason(answer.get("stop_reason"))
    # A tool call that was cut off before its arguments is left out.
    if blocks and blocks[-1].get("input") == {} and classify_ending(finish) != "stop":
        blocks = blocks[:-1]
    return {
        "id": answer["id"],
        "object": "chat.completion",
        "created": int(time.time()),
        "choices": [{"index": 0, "message": _convert_content(blocks), "finish_reason": finish}],
        "usage": _convert_usage(answer["usage"]),
    }


class EventsToChunks:
    """Turns the events of Messages into the chunks of a chat completion."""

    def __init__(self) -> None:
        self._common_fields: Json = {"object": "chat.completion.chunk", "created": int(time.time())}
        self._calls: dict[int, int] = {}  # by block
        self._without_arguments: int | None = None  # the block of the last call, until it has some
        self._usage: Json = {}

    @property
    def usage_so_far(self) -> Json:
        """Return the usage. The input is counted at the start, so it is known even for a stream that breaks off."""
        return _convert_usage(self._usage)

    def _make_chunk(self, delta: Json, finish: str | None = None) -> Json:
        return self._common_fields | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    def _write_arguments(self, block: int, text: str) -> list[Json]:
        if block not in self._calls:
            return []
        self._without_arguments = None
        return [self._make_chunk({"tool_calls": [{"index": self._calls[block], "function": {"arguments": text}}]})]

    def _end_call(self) -> list[Json]:
        """Give the last call empty arguments if it has had none. Until now it might have been cut off before them."""
        if self._without_arguments is None:
            return []
        return self._write_arguments(self._without_arguments, "{}")

    def _begin_block(self, block: int, content: Json) -> list[Json]:
        chunks = self._end_call()
        if content["type"] == "tool_use":
            call: Json = to_tool_call(content) | {"index": self._calls.setdefault(block, len(self._calls))}
            call["function"]["arguments"] = ""
            self._without_arguments = block
            chunks.append(self._make_chunk({"tool_calls": [call]}))
        return chunks

    def feed(self, event: Json) -> list[Json]:
        """Return the chunks for an event, which may be none."""
        match event:
            case {"type": "message_start", "message": message}:
                self._common_fields["id"] = message["id"]
                self._usage = dict(message["usage"])
                return [self._make_chunk({"role": "assistant", "content": ""})]
            case {"type": "content_block_start", "index": block, "content_block": content}:
                return self._begin_block(block, content)
            case {"type": "content_block_delta", "delta": {"text": text}}:
                return [self._make_chunk({"content": text})]
            case {"type": "content_block_delta", "delta": {"thinking": text}}:
                return [self._make_chunk({"reasoning_content": text})]
            case {"type": "content_block_delta", "index": block, "delta": {"partial_json": text}} if text:
                return self._write_arguments(block, text)
            case {"type": "message_delta", "delta": delta}:
                usage = event.get("usage") or {}
                self._usage |= pick_fields(usage, *usage)
                finish = _convert_stop_reason(delta.get("stop_reason"))
                chunks = self._end_call() if classify_ending(finish) == "stop" else []
                return [*chunks, self._make_chunk({}, finish) | {"usage": self.usage_so_far}]
        return []
