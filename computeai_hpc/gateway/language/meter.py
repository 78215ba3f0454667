"""The count of one try's tokens, kept up to date in its entry of the ledger."""

import math
from typing import Any

from computeai_hpc.gateway.language import pricing
from computeai_hpc.gateway.language.protocol import Json, Tokens
from computeai_hpc.gateway.language.upstreams import Upstream
from computeai_hpc.gateway.ledger import Entry

_BYTES_IN_A_TOKEN = 4
_PROMPT_FIELDS = ("system", "instructions", "messages", "prompt", "input", "tools")
_NOT_TEXT = ("role", "type", "source", "input_audio")


def _size_of_text(value: Any) -> int:
    if isinstance(value, str):
        return 0 if value.startswith("data:") else len(value.encode(errors="replace"))
    if isinstance(value, dict):
        return sum(_size_of_text(inner) for key, inner in value.items() if key not in _NOT_TEXT)
    return sum(map(_size_of_text, value)) if isinstance(value, list) else 0


def guess_input(request: Json) -> int:
    return math.ceil(_size_of_text([request.get(name) for name in _PROMPT_FIELDS]) / _BYTES_IN_A_TOKEN)


def _record(entry: Entry, tokens: Tokens) -> None:
    entry.tokens_in = tokens.input
    entry.tokens_out = tokens.output
    entry.cache_read = tokens.cache_read
    entry.cache_write = tokens.cache_write
    entry.cache_write_1h = tokens.cache_write_1h


def clear(entry: Entry) -> None:
    _record(entry, Tokens())
    entry.owed = entry.cost = 0
    entry.estimated = False


class Meter:
    """It goes by the upstream's figures. Until those come, it goes by what has been seen."""

    def __init__(self, entry: Entry, upstream: Upstream) -> None:
        self.guessed_input = 0
        self.usage: Json = {}  # the upstream's last word, in the form of a chat completion
        self.early_usage: Json = {}  # what it said of the input as it began
        self.pieces = 0
        self._size = 0
        self._entry = entry
        self._price = upstream.price
        self._protocol = upstream.provider.protocol if upstream.provider else None
        self._cost = upstream.provider.cost_of(upstream.model) if upstream.provider else None

    def saw(self, output: Any) -> None:
        if size := _size_of_text(output):
            self.pieces += 1
            self._size += size

    def count(self) -> None:
        tokens = Tokens.in_chat(self.usage or self.early_usage)
        if not tokens.input:
            tokens = tokens._replace(input=self.guessed_input)
        if not self.usage:
            tokens = tokens._replace(output=max(self.pieces, self._size // _BYTES_IN_A_TOKEN))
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
