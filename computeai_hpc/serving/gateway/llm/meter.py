"""The count of one try's tokens, kept up to date in its entry of the ledger."""

import math
from typing import Any

import msgspec

from computeai_hpc.serving.gateway.llm import pricing
from computeai_hpc.serving.gateway.llm.protocol import Json, Tokens
from computeai_hpc.serving.gateway.llm.upstreams import Upstream
from computeai_hpc.storage.deployments.ledger import LedgerEntry

_BYTES_IN_A_TOKEN = 4
_TOKENS_IN_A_FILE = 1000  # An image takes about this many, whatever its bytes.
_PROMPT_FIELDS = ("system", "instructions", "messages", "prompt", "suffix", "input", "documents")
_SCHEMA_FIELDS = ("tools", "functions", "response_format", "text", "output_config")
_LABELS = ("role", "type")
_FILES = ("image_url", "video_url", "audio_url", "input_audio", "file", "input_image", "input_file", "base64", "url")


def _measure_text(value: Any) -> int:
    if isinstance(value, str):
        return len(value.encode(errors="replace"))
    if isinstance(value, dict):
        return sum(_measure_text(inner) for key, inner in value.items() if key not in _LABELS)
    return sum(map(_measure_text, value)) if isinstance(value, list) else 0


def _measure_prompt(value: Any) -> int:
    match value:
        case int():  # A prompt may be a list of tokens.
            return _BYTES_IN_A_TOKEN
        case list():
            return sum(map(_measure_prompt, value))
        case {"type": "tool_use", "input": arguments}:
            return len(msgspec.json.encode(arguments))
        case {"type": kind} if kind in _FILES:
            return _TOKENS_IN_A_FILE * _BYTES_IN_A_TOKEN
        case dict():
            return sum(_measure_prompt(inner) for key, inner in value.items() if key not in _LABELS)
    return _measure_text(value)


def guess_input(request: Json) -> int:
    """Return an estimate of a request's tokens, for when the upstream gives no count."""
    size = _measure_prompt([request.get(name) for name in _PROMPT_FIELDS])
    size += sum(len(msgspec.json.encode(request[name])) for name in _SCHEMA_FIELDS if request.get(name))
    return math.ceil(size / _BYTES_IN_A_TOKEN)


def _record(entry: LedgerEntry, tokens: Tokens) -> None:
    entry.tokens_in = tokens.input
    entry.tokens_out = tokens.output
    entry.cache_read = tokens.cache_read
    entry.cache_write = tokens.cache_write
    entry.cache_write_1h = tokens.cache_write_1h


def clear(entry: LedgerEntry) -> None:
    """Make an entry count nothing, after a try that nobody pays for."""
    _record(entry, Tokens())
    entry.owed = entry.cost = 0
    entry.estimated = False


class TokenMeter:
    """Counts one try's tokens by the upstream's figures, and until those come by what it has seen."""

    def __init__(self, entry: LedgerEntry, upstream: Upstream) -> None:
        self.guessed_input = 0
        self.usage: Json = {}  # This is the upstream's final count, in the form of a chat completion.
        self.early_usage: Json = {}  # This count came before the latest output, so it is too low.
        self.pieces = 0
        self._size = 0
        self._entry = entry
        self._price = upstream.price
        self._protocol = upstream.provider.protocol if upstream.provider else None
        self._cost = upstream.provider.find_cost(upstream.model) if upstream.provider else None

    def note_output(self, output: Any) -> None:
        """Take note of a piece of the model's output."""
        if size := _measure_text(output):
            self.pieces += 1
            self._size += size
            self.early_usage = self.usage or self.early_usage
            self.usage = {}

    def note_usage(self, usage: Json | None) -> None:
        """Take note of the upstream's count, unless it is the zeros that some upstreams put for no count."""
        if usage and any(Tokens.from_usage(usage)):
            self.usage = usage

    def count(self) -> None:
        """Write the tokens so far, and what they come to, into the ledger's entry."""
        tokens = Tokens.from_usage(self.usage or self.early_usage)
        if not tokens.input:
            tokens = tokens._replace(input=self.guessed_input)
        if not self.usage:
            tokens = tokens._replace(output=max(tokens.output, self.pieces, self._size // _BYTES_IN_A_TOKEN))
        _record(self._entry, tokens)
        self._entry.estimated = not self.usage
        self._entry.owed = pricing.amount(self._price, tokens, self._protocol)
        if self._cost:
            self._entry.cost = pricing.amount(self._cost, tokens, self._protocol)

    def report(self) -> Json:
        """Return the usage that the caller is told, in the form of a chat completion."""
        self.count()
        entry = self._entry
        counts = {"prompt_tokens": entry.tokens_in, "completion_tokens": entry.tokens_out}
        return self.usage | counts | {"total_tokens": entry.tokens_in + entry.tokens_out, "cost": entry.owed}
