"""A whole answer, put together from its stream, and a stream made from a whole answer."""

import json

from computeai_hpc.serving.gateway.llm.protocol import BadAnswer, Json, without

# Some engines repeat these in every piece. Any other text goes on from the last piece.
_NAMES = ("role", "id", "type", "name")


def _extend(whole: Json, piece: Json) -> None:
    """Add a piece of a stream to what has been put together so far."""
    for name, value in piece.items():
        before = whole.get(name)
        if isinstance(value, dict):
            whole[name] = before or {}
            _extend(whole[name], value)
        elif not before:
            whole[name] = before if value is None else value
        elif isinstance(value, str | list) and name not in _NAMES:
            whole[name] = before + value


def _drop_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


class WholeCompletion:
    """Puts a chat completion that has one choice together from its chunks."""

    def __init__(self) -> None:
        self._answer: Json = {}
        self._choice: Json = {"index": 0, "finish_reason": None}
        self._message: Json = {"role": "assistant", "content": None}
        self._calls: list[Json] = []
        self._by_index: dict[int, Json] = {}

    def _add_to_call(self, piece: Json) -> None:
        index = piece.get("index") or 0
        call = self._by_index.get(index)
        # Some providers give every call the same index, and only a new id tells them apart.
        if call is None or (piece.get("id") and call.get("id") not in (None, piece["id"])):
            call = self._by_index[index] = {"type": "function"}
            self._calls.append(call)
        _extend(call, without(piece, "index"))

    def feed(self, chunk: Json) -> None:
        self._answer |= _drop_nulls(chunk)
        for choice in (chunk.get("choices") or [])[:1]:
            delta = choice.get("delta") or {}
            self._choice |= _drop_nulls(without(choice, "delta"))
            _extend(self._message, without(delta, "tool_calls"))
            for piece in delta.get("tool_calls") or ():
                self._add_to_call(piece)

    def answer(self) -> Json:
        message = dict(self._message)
        if self._calls:
            message |= {"content": message["content"] or None, "tool_calls": self._calls}
        elif message["content"] is None and not message.get("refusal"):
            message["content"] = ""
        choices = [self._choice | {"message": message}]
        return without(self._answer, "obfuscation") | {"object": "chat.completion", "choices": choices}


class WholeMessage:
    """Puts one of Anthropic's messages together from its events."""

    def __init__(self) -> None:
        self._message: Json = {}
        self._blocks: dict[int, Json] = {}

    def feed(self, event: Json) -> None:
        match event:
            case {"type": "message_start", "message": message}:
                self._message = dict(message)
            case {"type": "content_block_start", "index": index, "content_block": block}:
                self._blocks[index] = dict(block)
            case {"type": "content_block_delta", "index": index, "delta": {"citation": citation}}:
                _extend(self._blocks[index], {"citations": [citation]})
            case {"type": "content_block_delta", "index": index, "delta": delta}:
                _extend(self._blocks[index], without(delta, "type"))
            case {"type": "message_delta", "delta": delta}:
                counts = _drop_nulls(event.get("usage") or {})
                self._message |= without(event, "type", "delta", "usage") | delta
                self._message["usage"] = self._message["usage"] | counts

    def answer(self) -> Json:
        content = []
        for block in self._blocks.values():
            try:
                if arguments := block.pop("partial_json", ""):
                    block["input"] = json.loads(arguments)
                content.append(block)
            except json.JSONDecodeError:  # A call that was cut off is left out.
                if self._message.get("stop_reason") == "tool_use":
                    raise BadAnswer("its model called a tool with arguments that are not JSON") from None
        return self._message | {"content": content}


def _make_delta(message: Json) -> Json:
    calls = [call | {"index": index} for index, call in enumerate(message.get("tool_calls") or ())]
    return message | {"tool_calls": calls or None}


def as_chunk(completion: Json) -> Json:
    """Return a whole chat completion as the only chunk of a stream."""
    if not completion.get("choices"):
        raise BadAnswer("its answer is empty")
    chunk: Json = completion | {"choices": []}
    for choice in completion["choices"]:
        converted = without(choice, "message") | {"finish_reason": choice.get("finish_reason") or "stop"}
        if "message" in choice:  # /v1/completions has only text.
            chunk["object"] = "chat.completion.chunk"
            converted["delta"] = _make_delta(choice["message"])
        chunk["choices"].append(converted)
    return chunk


def _split_block(block: Json) -> tuple[Json, list[Json]]:
    """Return the block as it starts, and its deltas."""
    match block:
        case {"type": "text", "text": text}:
            return block | {"text": ""}, [{"type": "text_delta", "text": text}]
        case {"type": "thinking", "thinking": thinking}:
            signed = {"type": "signature_delta", "signature": block.get("signature", "")}
            return block | {"thinking": "", "signature": ""}, [{"type": "thinking_delta", "thinking": thinking}, signed]
        case {"input": arguments} if arguments:
            return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(arguments)}]
    return block, []


def as_events(message: Json) -> list[Json]:
    """Return a whole message as the events of a stream."""
    ending = {name: message.get(name) for name in ("stop_reason", "stop_sequence")}
    events: list[Json] = [{"type": "message_start", "message": message | dict.fromkeys(ending) | {"content": []}}]
    for index, block in enumerate(message["content"]):
        empty, deltas = _split_block(block)
        events.append({"type": "content_block_start", "index": index, "content_block": empty})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    return [*events, {"type": "message_delta", "delta": ending, "usage": message["usage"]}, {"type": "message_stop"}]
